"""Train and serve a text classifier the same way on a laptop, in Docker and on Amazon SageMaker."""

from importlib import import_module
from typing import TYPE_CHECKING

from bertsmith.faults import UserError
from bertsmith.metric_definitions import METRIC_DEFINITIONS

if TYPE_CHECKING:
    from bertsmith.serving.predictor import Predictor

__version__ = "0.1.0"
__all__ = ["METRIC_DEFINITIONS", "Predictor", "UserError"]


def __getattr__(name: str) -> object:
    """The predictor brings in torch, which takes seconds."""
    if name != "Predictor":
        raise AttributeError(f"module 'bertsmith' has no attribute {name!r}")
    return import_module("bertsmith.serving.predictor").Predictor
