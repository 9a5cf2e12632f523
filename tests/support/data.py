"""Small tables for tests, and where the larger ones are."""

import csv
import json
import random
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "local_test/ml/input/data/training"
MULTI_LABEL_SAMPLE = ROOT / "local_test/multi_label"

CUES = {"billing": "invoice", "delivery": "parcel", "login": "password"}
LABELS = list(CUES)
FILLER = ["my", "the", "is", "not", "here", "please", "help", "again", "today", "wrong", "late", "why", "still"]
WORDS = [*CUES.values(), *FILLER]

TARGETS = {"team": "classification", "topic": "classification", "tags": "classification", "price": "regression"}

# The job in fast-bert's README.
HYPERPARAMETERS = {
    **{"epochs": 6, "lr": 5e-3, "max_seq_length": 512, "train_batch_size": 8},
    **{"lr_schedule": "warmup_cosine", "warmup_steps": 500, "optimizer_type": "lamb"},
}
TRAINING_CONFIG = {
    **{"run_text": "imdb_reviews", "finetuned_model": None, "do_lower_case": "True", "label_file": "labels.csv"},
    **{"train_file": "train_sample.csv", "val_file": "val_sample.csv", "text_col": "text", "label_col": '["label"]'},
    **{"multi_label": "False", "grad_accumulation_steps": "1", "fp16_opt_level": "O1", "fp16": "False"},
    **{"model_type": "roberta", "model_name": "roberta-base", "logging_steps": "300"},
}


def public_data(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not beside this checkout")
    return path


def messages(count, seed=0, multi_label=False, longest=30):
    """(text, labels) pairs of very uneven length. One word gives each label away."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        labels = [LABELS[index % 3]]
        if multi_label:
            labels = [label for bit, label in enumerate(LABELS) if (index + 1) >> bit & 1]
        words = [CUES[label] for label in labels] + rng.choices(FILLER, k=rng.choice([2, 3, 5, longest]))
        rng.shuffle(words)
        rows.append((" ".join(words), labels))
    return rows


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def write_messages(path, rows, multi_label=False):
    cells = [(text, json.dumps(labels) if multi_label else labels[0]) for text, labels in rows]
    return write_csv(path, [("text", "label"), *cells])


def tickets(count, seed=0, missing=0.0):
    """Rows with four targets. `topic` determines `team`, and a share of each target's cells is empty."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        team, is_late, repeats = LABELS[index % 3], index % 2, rng.randrange(4)
        tags = [tag for tag in ("help", "wrong") if rng.random() < 0.5]
        cues = [*[CUES[team]] * 2, *["late" if is_late else "today"] * 2, *tags * 2, *["again"] * repeats]
        words = cues + rng.sample(["my", "the", "is", "not", "here", "please", "why", "still"], 4)
        rng.shuffle(words)
        labels = {"team": team, "topic": f"{team} {'late' if is_late else 'now'}", "tags": json.dumps(tags)}
        labels["price"] = 1000 + 250 * repeats
        rows.append({"text": " ".join(words)} | {key: "" if rng.random() < missing else labels[key] for key in labels})
    return rows


def write_records(path, rows):
    return write_csv(path, [rows[0].keys(), *(row.values() for row in rows)])


def write_folder(folder, train=30, val=9, multi_label=False):
    write_messages(folder / "train.csv", messages(train, 0, multi_label), multi_label)
    write_messages(folder / "val.csv", messages(val, 1, multi_label), multi_label)
    return folder


def write_lines(path, count, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{text}\n" for text, _ in messages(count, seed)))
    return path


def write_rich(path, count, seed=0):
    """With a column of each kind. Every input tells something of the label."""
    rows = [
        (
            text,
            f"{CUES[label]} why",
            f"{LABELS.index(label)},{row % 7}" * bool(row % 5),
            label[0] * (row % 4 > 0),
            label,
        )
        for row, (text, (label,)) in enumerate(messages(count, seed))
    ]
    return write_csv(path, [("text", "reply", "amount", "team", "label"), *rows])


def write_job(base, hyperparameters, **config_files):
    """An /opt/ml tree. Returns the training channel, still empty."""
    (base / "input/config").mkdir(parents=True)
    for name, content in {"hyperparameters": hyperparameters, **config_files}.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(content))
    (base / "input/data/training").mkdir(parents=True)
    return base / "input/data/training"


def write_imdb_job(base, **overrides):
    channel = write_job(base, {key: str(value) for key, value in HYPERPARAMETERS.items()} | overrides)
    for path in public_data("fast-bert-samples/imdb_movie_reviews").iterdir():
        shutil.copyfile(path, channel / path.name)
    (channel / "config").mkdir()
    (channel / "config/training_config.json").write_text(json.dumps(TRAINING_CONFIG))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def val_scores(out, results="results"):
    """{label: score} for each validation row."""
    rows = read_csv(out / results / "val_predictions.csv")
    return [{key[6:]: float(value) for key, value in row.items() if key.startswith("score_")} for row in rows]


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def entity_rows(count, seed=0, longest=30):
    """Texts and their spans. "invoice" is a DOC, and "parcel" a THING, together with a "late" before it."""
    rows = []
    for text, _ in messages(count, seed, multi_label=True, longest=longest):
        found = re.finditer(r"(invoice)|(late )?parcel", text)
        rows.append((text, [[*match.span(), "DOC" if match[1] else "THING"] for match in found]))
    return rows


def write_entities(path, count, seed=0, longest=30):
    return write_jsonl(path, ({"text": text, "label": spans} for text, spans in entity_rows(count, seed, longest)))


def number_rows(count, seed=0, longest=5):
    """Texts, and a price of about 1,000, 1,200 or 1,400 that one word gives away."""
    rng = random.Random(seed)
    rows = messages(count, seed, longest=longest)
    return [(text, round(1000 + 200 * LABELS.index(label) + rng.gauss(0, 20), 2)) for text, (label,) in rows]


def write_numbers(path, count, seed=0, longest=5, scale=1):
    rows = ((text, value * scale) for text, value in number_rows(count, seed, longest))
    return write_csv(path, [("text", "label"), *rows])
