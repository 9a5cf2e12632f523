"""What a job achieves on public data, with every default and no model named: `make bench-accuracy`."""

import argparse
import pkgutil
import tempfile
from pathlib import Path

RUNS = {  # by the module that has them, which is imported only if it is needed
    "small": "small_sets",
    "coverage": "honest_score",
    **dict.fromkeys(("few_shot", "wrong_labels", "full", "setfit"), "banking77"),
    **dict.fromkeys(("goemotions", "clinc150"), "decisions"),
    **dict.fromkeys(("snli", "stsb"), "pairs"),
    **dict.fromkeys(("clothing_targets", "clinc_targets"), "several_targets"),
    **dict.fromkeys(("banking77_loop", "clothing_loop", "large_pool"), "labelling"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), required=True, help="holds the public sets")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--sets", nargs="+", default=["clothing", "toxic", "sms", "ethos", "corefx"], help="in small/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1, 2], help="for the runs on few rows")
    parser.add_argument("--shots", type=int, nargs="+", choices=(5, 10), default=[5, 10], help="of BANKING77")
    parser.add_argument("--rates", type=float, nargs="*", default=[2e-4, 4e-4, 8e-4], help="for the Trainer to try")
    parser.add_argument("--setfit-python", default=".venv-setfit/bin/python")
    parser.add_argument("--out", type=Path, help="keeps the jobs' folders, from which a stopped run resumes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.runs:
            folder = Path(options.out or scratch, name).resolve()
            folder.mkdir(parents=True, exist_ok=True)
            pkgutil.resolve_name(f"{RUNS[name]}:{name}")(options, folder)


if __name__ == "__main__":
    main()
