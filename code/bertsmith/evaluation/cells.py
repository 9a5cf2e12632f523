"""The cells that every table of predictions shares."""

import json
import re
from collections.abc import Mapping, Sequence

TOP = 3  # fast-bert's test_result.csv has three label and confidence pairs

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")

Record = dict[str, object]


def ranked(scores: Mapping[str, float], count: int) -> list[tuple[str, float]]:
    return sorted(scores.items(), key=lambda pair: -pair[1])[:count]


def ranked_cells(scores: Mapping[str, float], count: int) -> Record:
    cells: Record = {}
    for place, (label, score) in enumerate(ranked(scores, count), 1):
        cells |= {f"label_{place}": label, f"confidence_{place}": score}
    return cells


def labels_cell(labels: Sequence[str], multi_label: bool) -> str:
    return json.dumps(labels, ensure_ascii=False) if multi_label else labels[0]


def as_text(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running a text as a formula."""
    risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell
