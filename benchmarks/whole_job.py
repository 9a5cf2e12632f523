"""How long a default job takes, beside an earlier commit's. It needs a git checkout."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from running import RELEASE, ROOT, code_at, print_header, read_metrics, read_rows, run_bertsmith, using, write_rows

JOBS = ("few_shot", "clothing", "banking77", "wnut17")


def job_of(name, data, folder):
    """Its training file, its settings, and the key of its test score."""

    def banking77(file):
        return write_rows(folder / file, read_rows(data / "banking77" / file, "text", "category"))

    match name:
        case "few_shot":
            return data / "banking77-few-shot/train_10.csv", {"test_file": banking77("test.csv")}, "accuracy"
        case "banking77":
            return banking77("train.csv"), {"test_file": banking77("test.csv")}, "accuracy"
        case "clothing":
            return data / "small/clothing/train.csv", {"test_file": data / "small/clothing/test.csv"}, "f1_macro"
    files = {"val_file": data / "wnut17/emerging.dev.conll", "test_file": data / "wnut17/emerging.test.annotated"}
    return data / "wnut17/wnut17train.conll", {"task": "ner", **files}, "f1_micro"


def run_job(code, train, settings, key):
    with tempfile.TemporaryDirectory() as out, using(code):
        log = run_bertsmith(train, out=out, **settings)
        return log.seconds, read_metrics(Path(out))["test"][key], log.model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True, help="holds the public sets")
    parser.add_argument("--commit", default=RELEASE)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        versions = {options.commit: code_at(options.commit, folder), "this checkout": ROOT / "code"}
        print_header("Job", "Version", "Model", "Test score", "Seconds")
        for name in options.jobs:
            job = job_of(name, options.data, folder)
            turns = [[run_job(code, *job) for code in versions.values()] for _ in range(options.repeats)]
            for version, runs in zip(versions, zip(*turns, strict=True), strict=True):
                seconds, scores, models = zip(*runs, strict=True)
                print(f"| {name} | {version} | {models[0]} | {scores[0]:.3f} | {median(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()
