"""Test accuracy on BANKING77 with every default, from few rows and from all: `make bench-accuracy`."""

import argparse
import csv
import random
import tempfile
from pathlib import Path
from statistics import fmean

from running import MINILM, read_rows, run, run_bertsmith, run_trainer, write_rows

TARGET = 0.9
SEEDS = (42, 1, 2)
PLANTED = 0.05  # the share of labels that are made wrong


def few_shot(options, folder):
    """With no validation file. The last run of each file holds rows out instead of cross-validating."""
    _table("Rows a class", "Run", "Test accuracy", "Cross-validated accuracy", "Fine-tuned", "Seconds")
    for shots in (5, 10):
        train = _few_shot_file(options, shots)
        for settings in [*({"random_state": seed} for seed in SEEDS), {"folds": 0}]:
            log = run_bertsmith(train, test_file=folder / "test.csv", **settings)
            test, val = (log.values(f"{split}_accuracy")[-1] for split in ("test", "val"))
            is_tuned = not any(line.startswith("Saved epoch 0") for _, line in log.lines)
            print(
                f"| {shots} | {settings} | {test:.2%} | {val:.2%} | {is_tuned} | {log.lines[-1][0]:.0f} |", flush=True
            )


def setfit(options, folder):
    command = [Path(__file__).with_name("with_setfit.py"), _few_shot_file(options, 10)]
    log = run(command, {"test": folder / "test.csv", "model": MINILM, "out": folder}, options.setfit_python)
    print(f"\nSetFit, 10 rows a class: {log.values('accuracy')[-1]:.2%} in {log.lines[-1][0]:.0f} s", flush=True)


def wrong_labels(options, folder):
    rows, shares = read_rows(_few_shot_file(options, 10), "text", "label"), []
    labels = sorted({label for _, label in rows})
    for seed in SEEDS:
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
    _table("Run", "Test accuracy", "Training seconds", "With start-up")
    ours, theirs, train, test = [], [], folder / "train.csv", folder / "test.csv"
    for name, settings, end in (("`epochs` 0", {"epochs": 0}, "Fitted"), ("every default", {}, "Saved epoch")):
        log = run_bertsmith(train, test_file=test, **settings)
        ours += _report(f"bertsmith, {name}", log.values("test_accuracy")[-1], log.when("The head is"), log.when(end))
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
    return options.data.resolve() / f"banking77-few-shot/train_{shots}.csv"


def _table(*headings):
    print(f"\n| {' | '.join(headings)} |", "|" + " --- |" * len(headings), sep="\n")


def _report(name, accuracy, start, end):
    """Returns the times, if the run reached the target."""
    print(f"| {name} | {accuracy:.1%} | {end - start:.0f} | {end:.0f} |", flush=True)
    return [(end - start, end)] if accuracy >= TARGET else []


def main():
    runs = {each.__name__: each for each in (few_shot, wrong_labels, full, setfit)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds banking77/ and banking77-few-shot/")
    parser.add_argument("--runs", nargs="+", choices=runs, default=runs)
    parser.add_argument("--rates", type=float, nargs="*", default=[2e-4, 4e-4, 8e-4], help="for the Trainer to try")
    parser.add_argument("--setfit-python", default=".venv-setfit/bin/python")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("train.csv", "test.csv"):
            write_rows(Path(folder, name), read_rows(options.data / "banking77" / name, "text", "category"))
        for name in options.runs:
            runs[name](options, Path(folder))


if __name__ == "__main__":
    main()
