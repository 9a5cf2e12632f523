"""The metrics of a job's log that SageMaker is told to chart, and that a tuner can aim at."""

import re
from collections.abc import Mapping, Sequence

from bertsmith.settings.values import read_targets

MAX_METRICS = 20  # that a tuner takes

_CLASSES = ("loss", "accuracy", "f1_macro", "f1_micro", "roc_auc", "answered", "answered_precision", "perplexity")
_TEXT = ("loss", "perplexity")
SCORES = {  # by task
    "classification": _CLASSES,  # with perplexity, since this list is also given to jobs of any task
    "regression": ("loss", "rmse", "mae", "pearson", "spearman", "coverage"),
    "ner": ("loss", "f1_micro", "f1_macro", "precision", "recall"),
    "masked_lm": _TEXT,
    "causal_lm": _TEXT,
}
VALIDATION_ONLY = {"classification": ("accuracy_thresh", "fbeta", "calibration_error")}
# Of each of several targets. The first is its headline.
TARGET_SCORES = {"classification": ("f1_macro", "accuracy"), "regression": ("rmse", "spearman")}


def metric_definitions(
    task: str = "classification", targets: Sequence[str] | Mapping[str, str] | None = None
) -> list[dict[str, str]]:
    """What SageMaker needs to chart the metrics of a job with these settings, and a tuner to aim at one."""
    tasks = {column: own or task for column, own in read_targets(targets or ()).items()}
    if len(tasks) > 1:
        metrics = _of_targets(tasks)
    else:
        task = next(iter(tasks.values()), task)
        val = (*SCORES[task], *VALIDATION_ONLY.get(task, ()))
        metrics = [*(("val", name) for name in val), *(("test", name) for name in SCORES[task])]
    return [
        {"Name": f"{split}:{name}", "Regex": f"{split}_{name}=([0-9.eE+-]+);"}
        for split, name in [("train", "loss"), *metrics][:MAX_METRICS]
    ]


def _of_targets(tasks: Mapping[str, str]) -> list[tuple[str, str]]:
    """The most useful first, since there may not be room for all."""
    metrics = [("val", "score"), ("val", "loss"), ("test", "score")]
    for rank in (0, 1):
        names = [log_name(f"{column}/{TARGET_SCORES[task][rank]}") for column, task in tasks.items()]
        metrics += [(split, name) for split in ("val", "test") for name in names]
    return metrics


def log_name(metric: str) -> str:
    """A column's name may hold anything, such as the marks between a log's metrics or those of a regex."""
    return re.sub(r"[^\w/]+", "_", metric)
