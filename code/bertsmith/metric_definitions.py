"""What SageMaker needs to chart a job's metrics, and a tuner to aim at one."""

_SCORES = (
    *("loss", "accuracy", "f1_macro", "f1_micro", "accuracy_thresh", "roc_auc", "fbeta"),
    *("calibration_error", "answered", "answered_precision", "perplexity"),
)

METRIC_DEFINITIONS = [
    {"Name": f"{split}:{name}", "Regex": f"{split}_{name}=([0-9.eE+-]+);"}
    for split, names in (("train", ("loss",)), ("val", _SCORES), ("test", _SCORES))
    for name in names
]
