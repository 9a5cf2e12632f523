"""Test accuracy on BANKING77 with every default, from few rows and from all."""

import csv
import random
from itertools import product
from pathlib import Path
from statistics import fmean

from running import MINILM, print_header, read_rows, run, run_bertsmith, run_trainer, write_rows

PLANTED = 0.05  # the share of labels that are made wrong


def few_shot(options, folder):
    """With no validation file."""
    print_header("Rows a class", "Seed", "Model", "Test accuracy", "Cross-validated accuracy", "Seconds")
    test_file = _whole_file(options, folder, "test.csv")
    for shots, seed in product(options.shots, options.seeds):
        log = run_bertsmith(_few_shot_file(options, shots), test_file=test_file, random_state=seed)
        test, val = (log.values(f"{split}_accuracy")[-1] for split in ("test", "val"))
        print(f"| {shots} | {seed} | {log.model} | {test:.2%} | {val:.2%} | {log.seconds:.0f} |", flush=True)


def setfit(options, folder):
    command = [Path(__file__).with_name("with_setfit.py"), _few_shot_file(options, 10)]
    test = _whole_file(options, folder, "test.csv")
    log = run(command, {"test": test, "model": MINILM, "out": folder}, options.setfit_python)
    print(f"\nSetFit, 10 rows a class: {log.values('accuracy')[-1]:.2%} in {log.seconds:.0f} s", flush=True)


def wrong_labels(options, folder):
    rows, shares = read_rows(_few_shot_file(options, 10), "text", "label"), []
    labels = sorted({label for _, label in rows})
    for seed in options.seeds:
        rng, noisy, out = random.Random(seed), list(rows), folder / f"noisy-{seed}"
        planted = rng.sample(range(len(rows)), round(PLANTED * len(rows)))
        for row in planted:
            noisy[row] = rows[row][0], rng.choice([label for label in labels if label != rows[row][1]])
        run_bertsmith(write_rows(folder / "noisy.csv", noisy), out=out)
        with (out / "results/suspect_labels.csv").open(newline="", encoding="utf-8") as file:
            first = [int(suspect["row"]) - 2 for suspect in csv.DictReader(file)][: len(rows) // 10]
        shares.append((found := len(set(planted) & set(first))) / len(planted))
        print(f"{found} of {len(planted)} wrong labels are among the first {len(first)} suspects.", flush=True)
    print(f"That is {fmean(shares):.1%}.")


def full(options, folder):
    """Also the time to the tuned Trainer's final accuracy. Each time runs from the start of the process."""
    print_header("Run", "Test accuracy", "Seconds")
    train, test = (_whole_file(options, folder, name) for name in ("train.csv", "test.csv"))
    ours = {}
    for name, settings in (("`epochs` 0", {"epochs": 0}), ("every default", {})):
        log = run_bertsmith(train, test_file=test, **settings)
        ours[name] = accuracy, seconds = log.values("test_accuracy")[-1], log.seconds
        print(f"| bertsmith, {name}: {log.model} | {accuracy:.2%} | {seconds:.0f} |", flush=True)
    finishes = []
    for rate in options.rates:
        accuracy, seconds = _finish(run_trainer(train, test=test, model=MINILM, lr=rate))
        finishes.append((accuracy, seconds))
        print(f"| Trainer, rate {rate:g} | {accuracy:.2%} | {seconds:.0f} |", flush=True)
    if finishes:
        target, their_seconds = max(finishes)
        for name, (accuracy, seconds) in ours.items():
            outcome = "reaches" if accuracy >= target else "misses"
            print(f"With {name}, bertsmith {outcome} {target:.2%}, in {seconds / their_seconds:.2f} of the time.")


def _finish(log):
    """The Trainer's final accuracy, and when it first had that much, less its time on testing."""
    accuracies = log.values("accuracy")
    times = [seconds for seconds, line in log.lines if line.startswith("step=")]
    first = next(index for index, each in enumerate(accuracies) if each >= accuracies[-1])
    return accuracies[-1], times[first] - log.values("testing")[first]


def _few_shot_file(options, shots):
    return options.data / f"banking77-few-shot/train_{shots}.csv"


def _whole_file(options, folder, name):
    return write_rows(folder / name, read_rows(options.data / "banking77" / name, "text", "category"))
