"""Test accuracy on BANKING77 with every default, from few rows and from all."""

import csv
import random
from itertools import product
from pathlib import Path
from statistics import fmean

from running import MINILM, print_header, read_rows, run, run_bertsmith, run_trainer, write_rows

TARGET = 0.9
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
    """Also the time to 90%, beside the tuned Trainer."""
    print_header("Run", "Test accuracy", "Training seconds", "With start-up")
    train, test = (_whole_file(options, folder, name) for name in ("train.csv", "test.csv"))
    ours, theirs = [], []
    for name, settings, end in (("`epochs` 0", {"epochs": 0}, "Fitted"), ("every default", {}, "Saved epoch")):
        log = run_bertsmith(train, test_file=test, **settings)
        accuracy = log.values("test_accuracy")[-1]
        ours += _report(f"bertsmith, {name}: {log.model}", accuracy, log.when("Probing"), log.when(end))
    for rate in options.rates:
        log = run_trainer(train, test=test, model=MINILM, lr=rate, target=TARGET)
        end = max(seconds for seconds, line in log.lines if line.startswith("step=")) - log.values("testing")[-1]
        name = f"Trainer, rate {rate:g}, {log.values('step')[-1]:.0f} updates"
        theirs += _report(name, log.values("accuracy")[-1], log.when("started"), end)
    if ours and theirs:
        training, whole = (slow / quick for slow, quick in zip(min(theirs), min(ours), strict=True))
        print(f"\nbertsmith reached {TARGET:.0%} {training:.1f}x sooner, or {whole:.1f}x with start-up.")
    elif options.rates:
        print(f"\n{'The Trainer' if ours else 'bertsmith'} did not reach {TARGET:.0%}.")


def _few_shot_file(options, shots):
    return options.data / f"banking77-few-shot/train_{shots}.csv"


def _whole_file(options, folder, name):
    return write_rows(folder / name, read_rows(options.data / "banking77" / name, "text", "category"))


def _report(name, accuracy, start, end):
    """Returns the times, if the run reached the target."""
    print(f"| {name} | {accuracy:.1%} | {end - start:.0f} | {end:.0f} |", flush=True)
    return [(end - start, end)] if accuracy >= TARGET else []
