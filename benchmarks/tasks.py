"""What each task, kind of input and LoRA achieve on public data: `make bench-tasks`."""

import argparse
import csv
import json
import math
import random
import re
import tempfile
import time
from pathlib import Path

from running import MINILM, read_metrics, read_rows, run, run_bertsmith, run_trainer, write_rows

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
DISTILBERT = "distilbert/distilbert-base-uncased"
SMALL_DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def train(data, **settings):
    with tempfile.TemporaryDirectory() as out:
        run_bertsmith(data, out=out, **settings)
        return read_metrics(Path(out))


def show_accuracy(name, metrics):
    verdict = metrics["verdict"]
    scores = f"{verdict['model']['accuracy']:.1%}, TF-IDF {verdict['baselines']['tfidf']['accuracy']:.1%}"
    print(f"{name}: {scores}, on {verdict['rows']} {verdict['split']} rows", flush=True)


def show_perplexity(name, metrics):
    change = f"{metrics['start']['perplexity']:,.1f} to {metrics['val']['perplexity']:,.1f}"
    print(f"{name}: perplexity {change}, in {metrics['steps']} updates", flush=True)


def first_lines(path, count, folder):
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)[:count]
    (folder / path.name).write_text("".join(lines), encoding="utf-8")
    return folder / path.name


def perplexity(data, folder):
    import torch
    import transformers

    name, block, path = "distilbert/distilgpt2", 512, first_lines(data / "wikitext-2/test.txt", 300, folder)
    ours = train(data / "wikitext-2/valid.txt", val_file=path, task="causal_lm", block_size=block, epochs=0)
    ids = transformers.AutoTokenizer.from_pretrained(name)(path.read_text(encoding="utf-8"), verbose=False)["input_ids"]
    model, blocks = transformers.AutoModelForCausalLM.from_pretrained(name), torch.tensor([ids]).split(block, dim=1)
    with torch.no_grad():
        loss = sum(model(each, labels=each).loss.item() * (each.numel() - 1) for each in blocks)
    direct = math.exp(loss / (len(ids) - len(blocks)))
    print(f"distilgpt2 on {len(ids):,} tokens: perplexity {ours['val']['perplexity']:.4f}, directly {direct:.4f}")


def masked(data, folder):
    val = first_lines(data / "wikitext-2/test.txt", 1000, folder)
    settings = {"task": "masked_lm", "model_name": SMALL_BERT, "block_size": 128, "epochs": 1}
    show_perplexity("WikiText, masked", train(data / "wikitext-2/valid.txt", val_file=val, **settings))


def japanese(data, folder):
    config = {"model_type": "gpt2", "n_positions": 128, "n_embd": 64, "n_layer": 2, "n_head": 2}
    (folder / "small.json").write_text(json.dumps(config))
    settings = {
        "task": "causal_lm",
        "model_config_file": folder / "small.json",
        "tokenizer_name": "distilbert/distilgpt2",
    }
    settings |= {"text_col": "sentence1", "line_by_line": True, "epochs": 1, "lr": 3e-3}
    show_perplexity("JNLI, from scratch", train(data / "jnli/valid-v1.3.json", **settings))


def windows(data, _):
    for policy in ("truncate", "windows"):
        settings = {"label_col": "Category", "max_seq_length": 128, "long_text": policy, "train_size": 0.7}
        show_accuracy(f"BBC, {policy}", train(data / "bbc-news/bbc_news_train.csv", model_name=SMALL_BERT, **settings))


def windows_cost(data, _):
    """Of the default, with MiniLM, beside reading only the first window."""
    for policy in ("truncate", "windows"):
        settings = {"label_col": "Category", "long_text": policy, "train_size": 0.7, "epochs": 0}
        start = time.perf_counter()
        metrics = train(data / "bbc-news/bbc_news_train.csv", model_name=MINILM, **settings)
        cut = sum(metrics["truncated_rows"].values())
        show_accuracy(f"BBC, {policy}, in {time.perf_counter() - start:.0f} s with {cut} rows cut", metrics)


def columns(data, _):
    text = {
        "text_col": '["Title", "Review Text"]',
        "label_col": "Recommended IND",
        "test_file": "test.csv",
        "epochs": 1,
        "model_name": MINILM,
    }
    numbers = {"numeric_cols": '["Rating", "Age", "Positive Feedback Count"]'}
    categories = {"categorical_cols": '["Division Name", "Department Name", "Class Name"]'}
    for name, settings in (("text", text), ("text and columns", text | numbers | categories)):
        show_accuracy(f"Clothing, {name}", train(data / "clothing-reviews/val.csv", **settings))


def chinese(data, _):
    settings = {"text_col": "review", "model_name": MULTILINGUAL, "max_seq_length": 64, "epochs": 1}
    show_accuracy("waimai-10k", train(data / "waimai-10k/waimai_10k.csv", **settings))


def entities(data, _):
    files = {
        "train_file": "wnut17train.conll",
        "val_file": "emerging.dev.conll",
        "test_file": "emerging.test.annotated",
    }
    verdict = train(data / "wnut17", task="ner", model_name=DISTILBERT, **files)["verdict"]
    scores = verdict["model"]["f1_micro"], *verdict["interval"], verdict["baselines"]["dictionary"]["f1_micro"]
    print("WNUT-17: test F1 {:.3f} ({:.3f} to {:.3f}), dictionary {:.3f}".format(*scores), flush=True)


def wnut_records(path):
    blocks = re.split(r"\n\s*\n", path.read_text(encoding="utf-8").strip())
    sentences = (zip(*(line.split("\t") for line in block.split("\n")), strict=True) for block in blocks)
    return [{"tokens": tokens, "ner_tags": tags} for tokens, tags in sentences]


def stsb_records(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [{"text": text, "pair": pair, "label": float(label)} for text, pair, label in csv.reader(file)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def trainer_entities(data, folder):
    names = ("wnut17train.conll", "emerging.test.annotated")
    rows, test = (write_records(folder / name, wnut_records(data / "wnut17" / name)) for name in names)
    log = run_trainer(rows, task="ner", model=DISTILBERT, batch=16, lr=1e-4, padding="batch", test=test)
    print(f"WNUT-17, Trainer: test F1 {log.values('score')[0]:.3f}", flush=True)


def trainer_numbers(data, folder):
    names = ("stsb-en-train.csv", "stsb-en-test.csv")
    rows, test = (write_records(folder / name, stsb_records(data / "stsb" / name)) for name in names)
    log = run_trainer(rows, task="regression", model=MINILM, batch=16, lr=1e-4, padding="batch", test=test)
    print(f"STS-B, Trainer: test Spearman {log.values('score')[0]:.3f}", flush=True)


def speed(data, folder):
    """One epoch over a sample, after a warm-up, in batches of the same size."""
    for task, model, records, own in (
        ("ner", DISTILBERT, wnut_records(data / "wnut17/wnut17train.conll"), {}),
        ("regression", MINILM, stsb_records(data / "stsb/stsb-en-train.csv"), {"text_pair_col": "pair"}),
    ):
        path = write_records(
            folder / "sample.jsonl", random.Random(0).sample(records, count := 480 if own == {} else 800)
        )
        logs = {
            "bertsmith": run_bertsmith(
                path, task=task, model_name=model, epochs=2, train_size=1, global_batch_size=16, **own
            ),
            "stock Trainer": run_trainer(path, task=task, model=model, batch=16, padding="batch"),
            "tuned Trainer": run_trainer(path, task=task, model=model, batch=16, padding="grouped"),
        }
        rates = {name: count / (log.when("epoch=2;") - log.when("epoch=1;")) for name, log in logs.items()}
        for name, rate in rates.items():
            print(f"{task}, {name}: {rate:.1f} rows a second ({rates['bertsmith'] / rate:.2f}x)", flush=True)


def adapted_run(data, folder, name, **settings):
    """On the first 20 of BANKING77's intents, with 40 training rows of each."""
    rows, test = (read_rows(data / f"banking77/{split}.csv", "text", "category") for split in ("train", "test"))
    intents, rng = sorted({label for _, label in rows})[:20], random.Random(0)
    by_intent = [[row for row in rows if row[1] == intent] for intent in intents]
    sample = write_rows(folder / "sample.csv", [row for own in by_intent for row in rng.sample(own, min(40, len(own)))])
    test = write_rows(folder / "test.csv", [row for row in test if row[1] in intents])
    with tempfile.TemporaryDirectory() as out:
        log = run_bertsmith(sample, out=out, test_file=test, train_size=1, checkpoint_steps=20, **settings)
        size = max(sum(path.stat().st_size for path in step.iterdir()) for step in Path(out).glob("checkpoints/step-*"))
        accuracy, tokens = read_metrics(Path(out))["test"]["accuracy"], log.values("tokens_per_second")[-1]
    training = log.training_peak_mb
    print(f"{name}: {accuracy:.1%}, {training:,.0f} MB, checkpoint {size / 1e6:,.0f} MB, {tokens:.0f} tokens a second")


def full(data, folder):
    adapted_run(data, folder, "roberta-base, all weights", model_name="FacebookAI/roberta-base")


def lora(data, folder):
    adapted_run(data, folder, "roberta-base, LoRA", model_name="FacebookAI/roberta-base", lora_rank=16)


def decoder(data, folder):
    adapted_run(data, folder, "SmolLM2-135M, LoRA", model_name=SMALL_DECODER, lora_rank=16)
    print(*(line for _, line in run([Path(__file__).with_name("adapters.py")], {}).lines[-2:]), sep="", end="")


def main():
    runs = (perplexity, masked, japanese, windows, windows_cost, columns, chinese, entities)
    runs = {each.__name__: each for each in (*runs, trainer_entities, trainer_numbers, speed, full, lora, decoder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the public sets")
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs)
    options = parser.parse_args()
    for name in options.runs:
        with tempfile.TemporaryDirectory() as folder:
            runs[name](options.data.resolve(), Path(folder))


if __name__ == "__main__":
    main()
