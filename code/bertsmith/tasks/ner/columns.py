"""Finding a file's texts and entities, under the names that annotation tools give them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data import formats
from bertsmith.data.formats.conll import COLUMNS as CONLL_COLUMNS
from bertsmith.data.formats.request import ANSWER
from bertsmith.data.sources import Part
from bertsmith.data.table import TEXT, Table, normalize_name
from bertsmith.errors import Findings, UserError, names, quote
from bertsmith.settings.literals import parse_literal, whole_characters
from bertsmith.settings.schema import Settings
from bertsmith.tasks.ner.words import join_tokens

TOKENS = "\0tokens"  # in the table that `read_part` returns, under a name that no file's column has
TEXT_NAMES = ("data.text", "source")
TOKEN_NAMES = ("tokens", "words")
LABEL_NAMES = ("ner_tags", "entities", "spans", "ents", "label", "labels", "tags", "ner", "annotations", "completions")
ANNOTATION_ID = "annotation_id"  # by which Label Studio shows that a row has been read, as Prodigy does by its answer

_SPANS = r"^\s*\[\s*[\[({]"


def read_part(part: Part, split: str, settings: Settings, findings: Findings) -> Table:
    """The text is under text_col, the entities or tags under label_col, and any tokens under TOKENS."""
    text_col, label_col = _column_names(settings)
    label_names = LABEL_NAMES if label_col == "label" else (label_col,)
    columns = (*_stand_ins_for(text_col), *label_names, ANSWER, ANNOTATION_ID)
    table = formats.read_part(part, split, settings, findings, columns)
    is_conll = table.header == CONLL_COLUMNS

    kept = (text_col, TOKENS, settings.id_col, settings.group_col)
    with_text = _with_text(table, text_col)
    cells = {name: column for name, column in with_text.cells.items() if name in kept}
    if chosen := _choose_labels(table, CONLL_COLUMNS[1:] if is_conll else label_names):
        cells[label_col] = _with_blanks_settled(table, chosen, text_col)
        _require_text_for_spans(table, chosen, text_col, findings)
        if chosen != label_col and not is_conll:
            findings.note(f"The entities are read from the column {quote(chosen)}.", table.name)
    return replace(table, cells=cells)


def read_inputs(
    part: Part, columns: Sequence[str], settings: Settings, findings: Findings, trained_encoding: str | None
) -> Iterator[Table]:
    text_col, _ = _column_names(settings)
    for table in formats.read_inputs(part, columns, settings, findings, trained_encoding, _stand_ins_for(text_col)):
        yield _with_text(table, text_col, is_batch=len(table) > 0)


def _column_names(settings: Settings) -> tuple[str, str]:
    for key, columns in (("text_col", settings.text_col), ("label_col", settings.label_col)):
        if len(columns) > 1:
            raise UserError(f"{key} is {names(columns)}, but entities lie in one text. Name one column.")
    return settings.text_col[0], settings.label_col[0]


def _stand_ins_for(text_col: str) -> tuple[str, ...]:
    return (*TEXT_NAMES, *TOKEN_NAMES) if text_col == "text" else TOKEN_NAMES


def _with_text(table: Table, text_col: str, is_batch: bool = False) -> Table:
    """A batch has every column that was asked for, so there an empty one counts as absent."""

    def first(columns: Sequence[str]) -> pa.ChunkedArray | None:
        found = (table.cells[name] for name in columns if name in table.cells)
        return next((each for each in found if not is_batch or pc.any(pc.not_equal(each, "")).as_py()), None)

    if normalize_name(text_col) in TOKEN_NAMES:
        texts = None
        tokens = first([text_col, *TOKEN_NAMES])
    else:
        tokens = first(TOKEN_NAMES)
        texts = first([text_col, *TEXT_NAMES] if tokens is None else [text_col])
    blank = pa.chunked_array([pa.repeat(pa.scalar("", TEXT), len(table))])
    if tokens is not None:
        rows = zip((blank if texts is None else texts).to_pylist(), tokens.to_pylist(), strict=True)
        filled = [text or whole_characters(join_tokens(read_tokens(cell))) for text, cell in rows]
        texts = pa.chunked_array([pa.array(filled, TEXT)])
    if texts is None:
        return table
    return replace(table, cells={**table.cells, text_col: texts, TOKENS: blank if tokens is None else tokens})


def _choose_labels(table: Table, label_names: Sequence[str]) -> str | None:
    present = [name for name in label_names if name in table.cells]
    with_lists = [name for name in present if _holds_lists(table.cells[name])]
    return next(iter(with_lists or present), None)


def _require_text_for_spans(table: Table, labels: str, text_col: str, findings: Findings) -> None:
    has_tokens = any(name in table.cells for name in TOKEN_NAMES)
    has_text = text_col in table.cells and text_col not in TOKEN_NAMES
    if has_tokens and not has_text and pc.any(pc.match_substring_regex(table.cells[labels], _SPANS)).as_py():
        findings.error(
            "The entities are spans, but there is no text for their offsets to count in. Add a column of text, "
            "or give each token a tag.",
            table.name,
        )


def _holds_lists(column: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, r"^\s*[\[{]\s*[^\]}\s]")).as_py())


def _with_blanks_settled(table: Table, name: str, text_col: str) -> pa.ChunkedArray:
    """So that [] is a text without entities, and an empty cell one that nobody has labelled."""
    cells = table.cells[name]
    blank, none = pa.scalar("", TEXT), pa.scalar("[]", TEXT)
    from_label_studio = text_col.startswith("data.") or (text_col not in table.cells and "data.text" in table.cells)
    if from_label_studio and name in ("annotations", "completions"):
        return pc.if_else(pc.equal(cells, none), blank, cells)
    if ANSWER in table.cells:
        cells = pc.if_else(pc.and_(pc.equal(cells, blank), pc.equal(table.cells[ANSWER], "accept")), none, cells)
    if ANNOTATION_ID in table.cells:
        cells = pc.if_else(pc.and_(pc.equal(cells, blank), pc.not_equal(table.cells[ANNOTATION_ID], "")), none, cells)
    return cells


def read_tokens(cell: str) -> list[str]:
    with suppress(ValueError):
        if isinstance(items := parse_literal(cell), list):
            return [str(item.get("text", "") if isinstance(item, dict) else item) for item in items]
    return cell.split()
