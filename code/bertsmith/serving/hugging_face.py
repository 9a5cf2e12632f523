"""A classifier's answers in the shapes of Hugging Face's inference containers, which call transformers' pipeline."""

from typing import Any

from bertsmith.serving.inputs import best_scores
from bertsmith.serving.records import Record
from bertsmith.tasks.base import Prediction

COLUMNS = ("label", "score")


def is_list(record: Record) -> bool:
    """The pipeline wraps the answer to a lone input only if that is a text, and top_k is not given."""
    if record.shape == "text":
        return record.top_k is None or record.all_scores
    return record.shape == "list"


def answer(record: Record, prediction: Prediction, declines: bool) -> object:
    """The shape has no place for a flag, so where the model declines it names no label."""
    if record.top_k:
        return [] if declines else _entries(record, prediction)
    return {"label": None, "score": 0.0} if declines else _entries(record, prediction)[0]


def csv_rows(record: Record, prediction: Prediction, is_alone: bool) -> list[list[object]]:
    """Among other inputs, each has one row, so that the rows can be told apart."""
    entries = _entries(record if is_alone else Record(), prediction)
    return [list(entry.values()) for entry in entries]


def _entries(record: Record, prediction: Prediction) -> list[dict[str, Any]]:
    """Best first, except that return_all_scores keeps the labels' own order."""
    chosen = prediction if record.all_scores else best_scores(prediction, record.top_k or 1)
    return [{"label": label, "score": score} for label, score in chosen["scores"].items()]
