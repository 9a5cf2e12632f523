"""Store what this version writes, for test_stored.py. Run it for a new format or task; never replace an archive."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import conftest  # noqa: F401  (for its environment)
from support import planting
from support.data import (
    LABELS,
    TARGETS,
    messages,
    tickets,
    write_csv,
    write_entities,
    write_folder,
    write_lines,
    write_messages,
    write_numbers,
    write_records,
    write_rich,
)
from support.forms import hub_parquet, json_lines, save
from support.planting import plant
from support.running import predict, run
from support.tiny import save_language_model, save_model

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 32}
SMALL_GPT2 = {"n_embd": 8, "n_layer": 1, "n_positions": 32}
RICH = {"text_pair_col": "reply", "numeric_cols": "amount", "categorical_cols": "team", "long_text": "windows"}
JOBS = {
    "rich": RICH | {"target_precision": 0.99, "max_seq_length": 16},
    "multi_label": {"target_precision": 0.5},
    "hub": {"folds": 0},
    "mean": {"folds": 2, "pooling": "mean"},
    "typed": {"text_col": ["text", "stars"], "numeric_cols": "stars"},
    "masked": {"task": "masked_lm", "line_by_line": True},
    "causal": {"task": "causal_lm", "block_size": 32},
    "ner": {"task": "ner", "max_seq_length": 16},
    "regression": {"task": "regression"},
    "targets": {"targets": json.dumps(TARGETS), "target_precision": 0.9},
    "rare": {"target_recall": '{"login": 0.9}', "pooling": "mean"},
    "apart": {"task": "regression", "text_pair_col": "reply", "pair_encoding": "apart"},
    "frozen": {"layers": 3, "frozen_layers": 2, "pooling": "mean"},
    "lora": {"lora_rank": 2},
    "pairs": {"text_pair_col": "reply", "folds": 0, "train_size": 0.7},
    "grouped": {"group_col": "user", "folds": 2},
    "retrained": {"lr": 1e-4},  # only until format 2, which scored the rows that the starting model had seen
}


def prepare(name, job):
    """Returns the file to predict."""
    if name in ("masked", "causal"):
        family, shape = ("bert", SMALL) if name == "masked" else ("gpt2", SMALL_GPT2)
        save_language_model(job / "start", family, **shape)
        write_lines(job / "data/train.txt", 40), write_lines(job / "data/val.txt", 8, 1)
        save(job / "data/train.txt", (job / "data/train.txt").read_text().replace("why", "[SEP] <|endoftext|>", 3))
        (job / "rows.txt").write_text("my [MASK] is late\nwhy [SEP] is <|endoftext|> the [MASK] wrong\n")
        return job / "rows.txt"
    shape = SMALL | {"num_hidden_layers": 4} if name == "frozen" else SMALL
    save_model(job / "start", "roberta" if name == "typed" else "bert", **shape)
    if name == "hub":  # with near repeats and special tokens, and no validation file
        rows = [(f"@user{n} {text} [SEP]", LABELS.index(label)) for n, (text, (label,)) in enumerate(messages(26) * 2)]
        return save(job / "data/train.parquet", hub_parquet(*map(list, zip(*rows, strict=True)), LABELS))
    if name == "mean":
        return write_messages(job / "data/train.csv", messages(96))
    if name == "pairs":  # each in both orders
        pairs = [
            (text, reply, label) for (text, (label,)), (reply, _) in zip(messages(36), messages(36, 1), strict=True)
        ]
        swapped = [(reply, text, label) for text, reply, label in pairs]
        return write_csv(job / "data/train.csv", [("text", "reply", "label"), *pairs, *swapped])
    if name == "grouped":  # with a text that every group has
        rows = [(text if n % 4 else "please help", label, n // 4) for n, (text, (label,)) in enumerate(messages(96))]
        return write_csv(job / "data/train.csv", [("text", "label", "user"), *rows])
    if name == "retrained":  # on the same rows, from a model that abstains
        path = write_messages(job / "data/train.csv", messages(60))
        run("train", path, out=job / "first", model_name=job / "start", epochs=0, target_precision=0.5).ok()
        shutil.rmtree(job / "start"), (job / "first/model").rename(job / "start"), shutil.rmtree(job / "first")
        return path
    if name == "typed":
        records = [{"text": text, "stars": n / 8, "label": label} for n, (text, (label,)) in enumerate(messages(48))]
        save(job / "data/train.jsonl", json_lines(records))
        return save(job / "data/val.jsonl", json_lines([*records[:9], records[9] | {"label": "NA"}]))
    if name == "ner":
        write_entities(job / "data/train.jsonl", 48)
        return write_entities(job / "data/val.jsonl", 12, 1)
    if name == "targets":
        for seed, (split, count) in enumerate({"train": 64, "val": 48}.items()):
            rows = [row | {"price": row["price"] and row["price"] / 1000} for row in tickets(count, seed, 0.1)]
            write_records(job / f"data/{split}.csv", rows)
    elif name == "apart":
        for seed, split in enumerate(("train", "val")):
            pairs = zip(messages(48, seed), messages(48, seed + 2), strict=True)
            rows = [(text, reply, len({*text.split()} & {*reply.split()}) / 10) for (text, _), (reply, _) in pairs]
            write_csv(job / f"data/{split}.csv", [("text", "reply", "label"), *rows])
    elif name == "rare":
        rows = [row for place, row in enumerate(messages(72)) if row[1] != ["login"] or place < 24]
        write_messages(job / "data/train.csv", rows), write_messages(job / "data/val.csv", messages(33, 1))
    elif name == "rich":
        write_rich(job / "data/train.csv", 48), write_rich(job / "data/val.csv", 33, 1)
    elif name == "regression":  # labels near 1, since answers are compared within 0.001
        write_numbers(job / "data/train.csv", 48, scale=0.001), write_numbers(job / "data/val.csv", 33, 1, scale=0.001)
    else:
        write_folder(job / "data", 48, 33, multi_label=name == "multi_label")
    return job / "data/val.csv"


def store(name, job):
    """The finished model with its answers, and the checkpoint of the same job stopped in its second epoch."""
    rows = prepare(name, job)
    settings = {"epochs": 3, "global_batch_size": 16, "lr": 0.01, "dropout": 0} | JOBS[name]
    train = {"model_name": job / "start", **settings}
    run("train", job / "data", out=job / "finished", **train).ok()
    assert run("train", job / "data", out=job / "stopped", **train, **plant(planting.signal_in_update, 5)).status == 143
    for spent in ("finished/checkpoints", "finished/results", "stopped/model", "stopped/results"):
        shutil.rmtree(job / spent)
    about = {"settings": settings, "rows": str(rows.relative_to(job)), "answers": predict(job / "finished/model", rows)}
    (job / "about.json").write_text(json.dumps(about))


if __name__ == "__main__":
    target = Path(__file__).parent / "stored" / sys.argv[1]
    assert not list(target.parent.glob(f"{target.name}.*")), "that archive exists"
    with tempfile.TemporaryDirectory() as folder:
        for each in sys.argv[2:] or JOBS.keys() - {"retrained"}:
            store(each, Path(folder, each))
        shutil.make_archive(target, "xztar", folder)
