"""Validation scores of hyperparameters across data sets, from which the defaults are chosen. No test file is read.

python benchmarks/defaults.py --data DIR --sets few-shot sparse --grid lr=5e-5,1e-4 epochs=3,8
"""

import argparse
import csv
import itertools
import json
import random
import tempfile
from pathlib import Path

from running import MINILM, read_rows, run_bertsmith, write_rows


def _emotions(data, name):
    names = (data / "goemotions/emotions.txt").read_text().split()
    with (data / "goemotions" / name).open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    return [(text, json.dumps([names[int(index)] for index in ids.split(",")])) for text, ids, _ in rows]


def _hate(data):
    rows = read_rows(data / "wild/Ethos_Dataset_Binary.csv", "comment", "isHate", delimiter=";")
    return [(text, "hate" if float(share) >= 0.5 else "other") for text, share in rows]


def _banking(data):
    return read_rows(data / "banking77/train.csv", "text", "category")


def _issues(data):
    return read_rows(data / "wild/corefx-issues-train.tsv", "Title", "Area", delimiter="\t")


SETS = {  # the rows, and how many of them are for training and for validation
    "large": (_banking, 8000, 2000),
    "few-shot": (_banking, 600, 600),
    "imbalanced": (_issues, 1000, 600),
    "binary": (_hate, 400, 400),
    "sparse": (lambda data: _emotions(data, "train.tsv"), 2000, 1000),
}


def write_set(name, data, folder):
    read, train, val = SETS[name]
    rows = random.Random(0).sample(read(data), train + val)
    write_rows(folder / "train.csv", rows[:train])
    write_rows(folder / "val.csv", rows[train:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--grid", nargs="*", default=[], metavar="SETTING=A,B")
    options = parser.parse_args()
    grid = {key: values.split(",") for key, _, values in (entry.partition("=") for entry in options.grid)}
    for name, values in itertools.product(options.sets, itertools.product(*grid.values())):
        config = dict(zip(grid, values, strict=True))
        with tempfile.TemporaryDirectory() as folder:
            write_set(name, options.data, Path(folder))
            log = run_bertsmith(folder, model_name=options.model, max_seq_length=64, logging_steps=0, **config)
        *by_epoch, saved = (f"{100 * score:.1f}" for score in log.values("val_f1_macro"))
        print(name, config, f"macro F1 {saved}; by epoch:", *by_epoch, f"({log.when('Saved'):.0f} s)", flush=True)


if __name__ == "__main__":
    main()
