"""Finding a file's texts and entities, under the names that annotation tools give them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data import formats
from bertsmith.data.formats.base import ANSWER, Stream, normalize_name
from bertsmith.data.formats.conll import COLUMNS as CONLL_COLUMNS
from bertsmith.data.sources import Part
from bertsmith.data.table import TEXT, Table
from bertsmith.errors import Findings, UserError, names, quote
from bertsmith.settings.schema import Settings
from bertsmith.settings.values import parse_list, whole_characters
from bertsmith.tasks.ner.words import join_tokens

TOKENS = "\0tokens"  # in the table that `read_part` returns, under a name that no file's column has
TEXT_NAMES, TOKEN_NAMES = ("data.text", "source"), ("tokens", "words")
LABEL_NAMES = ("ner_tags", "entities", "spans", "ents", "label", "labels", "tags", "ner", "annotations", "completions")
ANNOTATION_ID = "annotation_id"  # by which Label Studio shows that a row has been read, as Prodigy does by its answer

_PYTHON = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[()]|\b(?:True|False|None)\b|(?<=})\s+(?={)""")
_AS_JSON = {"(": "[", ")": "]", "True": "true", "False": "false", "None": "null"}


def read_part(part: Part, split: str, settings: Settings, findings: Findings, stream: Stream | None = None) -> Table:
    """The text is under text_col, the entities or tags under label_col, and any tokens under TOKENS."""
    if len(settings.text_col) > 1 or len(settings.label_col) > 1:
        key = "text_col" if len(settings.text_col) > 1 else "label_col"
        raise UserError(f"{key} is {names(getattr(settings, key))}, but entities lie in one text. Name one column.")
    (text_col,), (label_col,) = settings.text_col, settings.label_col
    others = (*(TEXT_NAMES if text_col == "text" else ()), *TOKEN_NAMES)
    if stream:
        sink = stream.sink
        joining = replace(stream, sink=lambda batch: sink(_with_text(batch, text_col, in_part=True)))
        return _with_text(formats.read_part(part, split, settings, findings, joining, others), text_col)

    labels = LABEL_NAMES if label_col == "label" else (label_col,)
    table = formats.read_part(part, split, settings, findings, None, (*others, *labels, ANSWER, ANNOTATION_ID))
    if table.header == CONLL_COLUMNS:
        labels = CONLL_COLUMNS[1:]
    from_label_studio = text_col.startswith("data.") or (text_col not in table.cells and "data.text" in table.cells)
    only_tokens = any(name in table.cells for name in TOKEN_NAMES) and (
        text_col in TOKEN_NAMES or text_col not in table.cells
    )
    table = _with_text(table, text_col)
    kept = (text_col, TOKENS, settings.id_col, settings.group_col)
    cells = {name: column for name, column in table.cells.items() if name in kept}
    if present := [name for name in labels if name in table.cells]:
        chosen = next((name for name in present if _holds_lists(table.cells[name])), present[0])
        cells[label_col] = _with_blanks_settled(table, chosen, from_label_studio)
        if only_tokens and pc.any(pc.match_substring_regex(table.cells[chosen], r"^\s*\[\s*[\[({]")).as_py():
            findings.error(
                "The entities are spans, but there is no text for their offsets to count in. Add a column of text, "
                "or give each token a tag.",
                table.name,
            )
        if chosen != label_col and table.header != CONLL_COLUMNS:
            findings.note(f"The entities are read from the column {quote(chosen)}.", table.name)
    return replace(table, cells=cells)


def _with_text(table: Table, text_col: str, in_part: bool = False) -> Table:
    """A batch `in_part` of a file has every column that was asked for, so there an empty one counts as absent."""

    def first(columns: Sequence[str]) -> pa.ChunkedArray | None:
        found = (table.cells[name] for name in columns if name in table.cells)
        return next((each for each in found if not in_part or pc.any(pc.not_equal(each, "")).as_py()), None)

    if normalize_name(text_col) in TOKEN_NAMES:
        texts, tokens = None, first([text_col, *TOKEN_NAMES])
    else:
        texts, tokens = first([text_col]), first(TOKEN_NAMES)
        texts = first(TEXT_NAMES) if texts is None and tokens is None else texts
    blank = pa.chunked_array([pa.repeat(pa.scalar("", TEXT), len(table))])
    if tokens is not None:
        rows = zip((blank if texts is None else texts).to_pylist(), tokens.to_pylist(), strict=True)
        filled = [text or whole_characters(join_tokens(read_tokens(cell))) for text, cell in rows]
        texts = pa.chunked_array([pa.array(filled, TEXT)])
    if texts is None:
        return table
    return replace(table, cells={**table.cells, text_col: texts, TOKENS: blank if tokens is None else tokens})


def _holds_lists(column: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, r"^\s*[\[{]\s*[^\]}\s]")).as_py())


def _with_blanks_settled(table: Table, name: str, from_label_studio: bool) -> pa.ChunkedArray:
    """So that [] is a text without entities, and an empty cell one that nobody has labelled."""
    cells, blank, none = table.cells[name], pa.scalar("", TEXT), pa.scalar("[]", TEXT)
    if from_label_studio and name in ("annotations", "completions"):
        return pc.if_else(pc.equal(cells, none), blank, cells)
    if ANSWER in table.cells:
        cells = pc.if_else(pc.and_(pc.equal(cells, blank), pc.equal(table.cells[ANSWER], "accept")), none, cells)
    if ANNOTATION_ID in table.cells:
        cells = pc.if_else(pc.and_(pc.equal(cells, blank), pc.not_equal(table.cells[ANNOTATION_ID], "")), none, cells)
    return cells


def read_tokens(cell: str) -> list[str]:
    with suppress(ValueError):
        if isinstance(items := read_structure(cell), list):
            return [str(item.get("text", "") if isinstance(item, dict) else item) for item in items]
    return cell.split()


def read_structure(cell: str) -> Any:
    """Lists and objects, as JSON has them or as pandas writes them into a CSV file. Raises ValueError."""

    def as_json(match: re.Match[str]) -> str:
        if match[0].isspace():  # numpy writes no commas
            return ","
        return _AS_JSON.get(match[0]) or json.dumps((parse_list(f"[{match[0]}]") or [""])[0])

    try:
        with suppress(ValueError):
            return json.loads(cell, strict=False)
        with suppress(ValueError):
            return json.loads(_PYTHON.sub(as_json, cell), strict=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if cell.lstrip("[ ").startswith(("{", "(")) or (items := parse_list(cell)) is None:
        raise ValueError("not a list or an object")
    return items
