"""What language models, windows, pairs and columns achieve on public data: `make bench-tasks`."""

import argparse
import json
import math
import tempfile
from pathlib import Path

from running import read_metrics, run_bertsmith

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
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


def columns(data, _):
    text = {
        "text_col": '["Title", "Review Text"]',
        "label_col": "Recommended IND",
        "test_file": "test.csv",
        "epochs": 1,
    }
    numbers = {"numeric_cols": '["Rating", "Age", "Positive Feedback Count"]'}
    categories = {"categorical_cols": '["Division Name", "Department Name", "Class Name"]'}
    for name, settings in (("text", text), ("text and columns", text | numbers | categories)):
        show_accuracy(f"Clothing, {name}", train(data / "clothing-reviews/val.csv", **settings))


def pairs(data, _):
    settings = {
        "text_col": "sentence1",
        "text_pair_col": "sentence2",
        "label_col": "gold_label",
        "test_file": "test.tsv",
    }
    show_accuracy("SNLI sample", train(data / "snli-sample", **settings))


def chinese(data, _):
    settings = {"text_col": "review", "model_name": MULTILINGUAL, "max_seq_length": 64, "epochs": 1}
    show_accuracy("waimai-10k", train(data / "waimai-10k/waimai_10k.csv", **settings))


def main():
    runs = {each.__name__: each for each in (perplexity, masked, japanese, windows, columns, pairs, chinese)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the public sets")
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs)
    options = parser.parse_args()
    for name in options.runs:
        with tempfile.TemporaryDirectory() as folder:
            runs[name](options.data.resolve(), Path(folder))


if __name__ == "__main__":
    main()
