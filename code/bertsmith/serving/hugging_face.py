"""A classifier's answers in the shapes of Hugging Face's inference containers, which call transformers' pipeline."""

from typing import Any

from bertsmith.errors import UserError
from bertsmith.models.manifest import Manifest
from bertsmith.serving.records import Record
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Prediction, ranked

COLUMNS = ("label", "score")


def require_classifier(manifest: Manifest) -> None:
    if manifest.targets:
        raise UserError(
            f"response_format huggingface has room for one answer, but this model gives {len(manifest.targets)}, one "
            "for each of its targets. Leave it out."
        )
    if not TASKS[manifest.task].has_scores:
        raise UserError(f"response_format huggingface is for classifiers, but this model's task is {manifest.task}.")


def is_list(record: Record) -> bool:
    """The pipeline wraps the answer to a lone input only if that is a text, and top_k is not given."""
    if record.shape == "text":
        return record.top_k is None or record.all_scores
    return record.shape == "list"


def answer(record: Record, prediction: Prediction, manifest: Manifest, declines: bool) -> object:
    """The shape has no place for a flag, so where the model declines it names no label."""
    if record.top_k:
        return [] if declines else _entries(record, prediction, manifest)
    return {"label": None, "score": 0.0} if declines else _entries(record, prediction, manifest)[0]


def csv_rows(record: Record, prediction: Prediction, manifest: Manifest, is_alone: bool) -> list[list[object]]:
    """Among other inputs, each has one row, so that the rows can be told apart."""
    entries = _entries(record if is_alone else Record(), prediction, manifest)
    return [list(entry.values()) for entry in entries]


def _entries(record: Record, prediction: Prediction, manifest: Manifest) -> list[dict[str, Any]]:
    """The answer first, except that return_all_scores keeps the labels' own order."""
    pairs = prediction["scores"].items() if record.all_scores else ranked(prediction, manifest, record.top_k or 1)
    return [{"label": label, "score": score} for label, score in pairs]
