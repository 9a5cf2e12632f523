"""Refusing texts in the label column, before they become names of labels. Those go into logs and into the model."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data.numbers import is_number
from bertsmith.data.table import TEXT, Indices, Table
from bertsmith.errors import Findings, UserError, quote
from bertsmith.tasks.classification.label_set import count_rows, rows_with
from bertsmith.tasks.classification.labels import ParsedLabels

ENOUGH_TO_JUDGE = 20  # rows
MOST = 0.9
SENTENCE_WORDS = 6
OWN_LABELS = "Almost every row has a label of its own, so there is nothing to learn. Add rows, or check label_col."
SWAPPED = "The labels are more varied than the texts, and longer. Check that text_col and label_col are not swapped."
STRAY_FIX = "Check label_col, and that no cell has shifted. If it is a label, list it in the label file."

_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")


def refuse_texts(
    parsed: Mapping[str, ParsedLabels],
    tables: Mapping[str, Table],
    listed: Collection[str],
    text_col: Sequence[str],
    findings: Findings,
) -> None:
    """A text gives itself away by being in only one row. `listed` are known to be labels."""
    counts = count_rows(parsed.values())
    labels = {*listed, *(name for name, count in counts.items() if count > 1)}
    longest = max(map(_count_words, labels), default=0)
    for split, each in parsed.items():
        table = tables[split]
        lone = [index for index, name in enumerate(each.names) if name not in labels and not is_number(name)]
        if _are_swapped(each, table, text_col):
            raise UserError(SWAPPED, table.name)
        rows = int(each.labelled.sum())
        if rows >= ENOUGH_TO_JUDGE and len(lone) > MOST * max(rows, len(each.names)):
            # A file may begin with one row of each label.
            if not findings.is_sample:
                raise UserError(OWN_LABELS, table.name)
            continue
        long = [index for index in lone if _count_words(each.names[index]) >= max(SENTENCE_WORDS, 2 * longest + 1)]
        swapped = np.intersect1d(rows_with(each.values, lone), _rows_whose_text_is_one_of(labels, table, text_col))
        strays = np.union1d(rows_with(each.values, long), swapped)
        if strays.size:
            first = each.names[each.values[[strays[0]]].indices[0]]
            fault = table.locations.fault(strays, "The label cell seems to hold a text", STRAY_FIX)
            raise UserError(fault.message, fault.file, fault.row, f"The first is {quote(first)}.")


def _count_words(name: str) -> int:
    """Chinese, Japanese and Thai have no spaces, and about two characters to a word."""
    return max(len(name.split()), len(_UNSPACED.findall(name)) // 2)


def _are_swapped(parsed: ParsedLabels, table: Table, text_col: Sequence[str]) -> bool:
    if len(text_col) > 1 or not table.has(text_col):
        return False
    texts = table.cells[text_col[0]].unique()
    if not 1 < len(texts) < len(parsed.names) / 2:
        return False
    return bool(np.mean(list(map(len, parsed.names))) > pc.mean(pc.utf8_length(texts)).as_py())


def _rows_whose_text_is_one_of(labels: Collection[str], table: Table, text_col: Sequence[str]) -> Indices:
    if not table.has(text_col):
        return np.zeros(0, int)
    return np.flatnonzero(pc.is_in(table.cells[text_col[0]], pa.array(list(labels), TEXT)).to_numpy())
