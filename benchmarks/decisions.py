"""Thresholds on GoEmotions and abstaining on CLINC150, with every other default: `make bench-decisions`."""

import argparse
import json
from pathlib import Path

from running import read_metrics, run_bertsmith

# The highest, in steps of 0.005, that costs the validation rows at most half a point of in-scope accuracy.
CLINC_PRECISION = 0.97


def goemotions(data, out):
    run_bertsmith(data, out=out, test_file="test.tsv", label_file="emotions.txt", text_col=0, label_col=1)
    for split in ("val", "test"):
        scores = read_metrics(out)[split]
        print(
            f"GoEmotions {split} macro F1: {scores['f1_macro_untuned']:.3f} at 0.5, {scores['f1_macro']:.3f} as served"
        )


def clinc150(data, out):
    """No out-of-scope row is trained on."""
    from bertsmith import Predictor

    parts = {"train_file": "train", "val_file": "val+oos_val", "test_file": "test+oos_test"}
    files = {key: f"data_full.json#{part}" for key, part in parts.items()}
    run_bertsmith(data, out=out, text_col=0, label_col=1, target_precision=CLINC_PRECISION, **files)
    rows, predictor = json.loads((data / "data_full.json").read_text(encoding="utf-8")), Predictor(out / "model")
    inside, outside = (predictor.predict(text for text, _ in rows[part]) for part in ("test", "oos_test"))
    answers = list(zip(inside, (label for _, label in rows["test"]), strict=True))
    forced = sum(max(each["scores"], key=each["scores"].get) == label for each, label in answers) / len(answers)
    accuracy = sum(each["labels"] == [label] for each, label in answers) / len(answers)
    recall = sum(each["abstained"] for each in outside) / len(outside)
    print(f"CLINC150 test: {accuracy:.2%} in scope ({forced:.2%} never abstaining), {recall:.1%} out-of-scope recall")


def main():
    sets = {each.__name__: each for each in (goemotions, clinc150)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds goemotions/ and clinc150/")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="a run that is already there resumes")
    parser.add_argument("--sets", nargs="+", choices=sets, default=sets)
    options = parser.parse_args()
    for name in options.sets:
        sets[name](options.data / name, options.out / name)


if __name__ == "__main__":
    main()
