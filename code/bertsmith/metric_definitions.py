"""What SageMaker needs to chart a job's metrics, and a tuner to aim at one. A tuner takes at most twenty."""

_SCORES = ("loss", "accuracy", "f1_macro", "f1_micro", "roc_auc", "answered", "answered_precision", "perplexity")
_BY_SPLIT = {"train": ("loss",), "val": (*_SCORES, "accuracy_thresh", "fbeta", "calibration_error"), "test": _SCORES}

METRIC_DEFINITIONS = [
    {"Name": f"{split}:{name}", "Regex": f"{split}_{name}=([0-9.eE+-]+);"}
    for split, names in _BY_SPLIT.items()
    for name in names
]
