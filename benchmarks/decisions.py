"""Thresholds on GoEmotions and abstaining on CLINC150, with every other default."""

import json
from statistics import fmean

from running import read_metrics, run_bertsmith

MAX_COST = 0.005  # of the validation rows' in-scope accuracy, which abstaining may take
PRECISIONS = (0.98, 0.975, 0.97, 0.965, 0.96, 0.955, 0.95)


def goemotions(options, folder):
    settings = {"test_file": "test.tsv", "label_file": "emotions.txt", "text_col": 0, "label_col": 1}
    log = run_bertsmith(options.data / "goemotions", out=folder, **settings)
    print(f"\nGoEmotions: {log.model}, in {log.seconds:.0f} s")
    for split in ("val", "test"):
        scores = read_metrics(folder)[split]
        print(f"{split} macro F1: {scores['f1_macro_untuned']:.3f} at 0.5, {scores['f1_macro']:.3f} as served")


def clinc150(options, folder):
    """No out-of-scope row is trained on. The target is the highest that the validation rows can afford."""
    from bertsmith import Predictor

    data = options.data / "clinc150"
    rows = json.loads((data / "data_full.json").read_text(encoding="utf-8"))
    parts = {"train_file": "train", "val_file": "val+oos_val", "test_file": "test+oos_test"}
    files = {key: f"data_full.json#{part}" for key, part in parts.items()}
    for precision in PRECISIONS:  # after the first, the job only fits its cut-off again
        log = run_bertsmith(data, out=folder, text_col=0, label_col=1, target_precision=precision, **files)
        predictor = Predictor(folder / "model")
        served, forced = _in_scope_accuracy(predictor, rows["val"])
        print(f"CLINC150 val, target {precision}: {served:.2%} in scope ({forced:.2%} never abstaining)", flush=True)
        if forced - served <= MAX_COST:
            break
    served, forced = _in_scope_accuracy(predictor, rows["test"])
    recall = fmean(each["abstained"] for each in predictor.predict(text for text, _ in rows["oos_test"]))
    print(f"{log.model}, test: {served:.2%} in scope ({forced:.2%} never abstaining), {recall:.1%} out-of-scope recall")


def _in_scope_accuracy(predictor, rows):
    """As served, and without abstaining."""
    texts, labels = zip(*rows, strict=True)
    answers = list(zip(predictor.predict(texts), labels, strict=True))
    served = fmean(each["labels"] == [label] for each, label in answers)
    forced = fmean(max(each["scores"], key=each["scores"].get) == label for each, label in answers)
    return served, forced
