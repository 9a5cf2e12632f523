"""Train and serve a text classifier the same way on a laptop, in Docker and on Amazon SageMaker."""

from importlib import import_module
from typing import TYPE_CHECKING

from bertsmith.charted import metric_definitions
from bertsmith.errors import UserError

if TYPE_CHECKING:
    from bertsmith.api import Evaluation, Run, check, evaluate, train
    from bertsmith.serving.predictor import Predictor

__version__ = "0.2.0"
__all__ = [
    "METRIC_DEFINITIONS",
    "Evaluation",
    "Predictor",
    "Run",
    "UserError",
    "check",
    "evaluate",
    "metric_definitions",
    "train",
]

METRIC_DEFINITIONS = metric_definitions()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        """These take seconds to import, so that waits for their first use."""
        if name not in __all__:
            raise AttributeError(f"module 'bertsmith' has no attribute {name!r}")
        return getattr(import_module("bertsmith.serving.predictor" if name == "Predictor" else "bertsmith.api"), name)
