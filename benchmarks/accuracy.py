"""BANKING77 with every default, and the time to 90% beside the tuned Trainer: `make bench-accuracy`."""

import argparse
import tempfile
from pathlib import Path

from running import MINILM, read_rows, run_bertsmith, run_trainer, write_rows

TARGET = 0.9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds banking77/")
    parser.add_argument("--rates", type=float, nargs="*", default=[2e-4, 4e-4, 8e-4], help="for the Trainer to try")
    options = parser.parse_args()
    print("| Run | Test accuracy | Training seconds | With start-up |", "|" + " --- |" * 4, sep="\n")
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        train, test = (
            write_rows(Path(folder, name), read_rows(options.data / "banking77" / name, "text", "category"))
            for name in ("train.csv", "test.csv")
        )
        for name, settings, end in (("`epochs` 0", {"epochs": 0}, "Fitted"), ("every default", {}, "Saved epoch")):
            log = run_bertsmith(train, test_file=test, **settings)
            ours += _report(
                f"bertsmith, {name}", log.values("test_accuracy")[-1], log.when("The head is"), log.when(end)
            )
        for rate in options.rates:
            log = run_trainer(train, test=test, model=MINILM, lr=rate, target=TARGET)
            end = max(seconds for seconds, line in log.lines if line.startswith("step=")) - log.values("testing")[-1]
            name = f"Trainer, rate {rate:g}, {log.values('step')[-1]:.0f} updates"
            theirs += _report(name, log.values("accuracy")[-1], log.when("started"), end)
    if ours and theirs:
        training, whole = (slow / quick for slow, quick in zip(min(theirs), min(ours), strict=True))
        print(f"\nbertsmith reached {TARGET:.0%} {training:.1f}x sooner, or {whole:.1f}x with start-up.")
    else:
        print(f"\n{'The Trainer' if ours else 'bertsmith'} did not reach {TARGET:.0%}.")


def _report(name, accuracy, start, end):
    """Returns the times, if the run reached the target."""
    print(f"| {name} | {accuracy:.1%} | {end - start:.0f} | {end:.0f} |", flush=True)
    return [(end - start, end)] if accuracy >= TARGET else []


if __name__ == "__main__":
    main()
