"""Train and serve a text classifier the same way on a laptop, in Docker and on Amazon SageMaker."""

from importlib import import_module
from typing import TYPE_CHECKING

from bertsmith.errors import UserError

if TYPE_CHECKING:
    from bertsmith.api import Evaluation, Run, check, evaluate, train
    from bertsmith.serving.predictor import Predictor

__version__ = "0.2.0"
__all__ = ["METRIC_DEFINITIONS", "Evaluation", "Predictor", "Run", "UserError", "check", "evaluate", "train"]

# What SageMaker needs to chart a job's metrics, and a tuner to aim at one. A tuner takes at most twenty.
_SCORES = ("loss", "accuracy", "f1_macro", "f1_micro", "roc_auc", "answered", "answered_precision", "perplexity")
_BY_SPLIT = {"train": ("loss",), "val": (*_SCORES, "accuracy_thresh", "fbeta", "calibration_error"), "test": _SCORES}

METRIC_DEFINITIONS = [
    {"Name": f"{split}:{name}", "Regex": f"{split}_{name}=([0-9.eE+-]+);"}
    for split, names in _BY_SPLIT.items()
    for name in names
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        """These take seconds to import, so that waits for their first use."""
        if name not in __all__:
            raise AttributeError(f"module 'bertsmith' has no attribute {name!r}")
        return getattr(import_module("bertsmith.serving.predictor" if name == "Predictor" else "bertsmith.api"), name)
