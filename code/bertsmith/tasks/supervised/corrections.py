"""Finding the rows that an edited suspect_labels.csv means. It goes by their texts, since rows move."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from bertsmith.data.formats import read_inputs
from bertsmith.data.formats.batches import whole_table
from bertsmith.data.labelling_files import unescaped
from bertsmith.data.rows import without_spacing
from bertsmith.data.sources import Part, Source
from bertsmith.data.splits import read_table
from bertsmith.data.table import Table, describe_columns, join_texts
from bertsmith.errors import Findings, UserError, names, plural
from bertsmith.files import ORIGINAL_LABEL as ORIGINAL
from bertsmith.settings.schema import Settings

LABEL = "label"
OPTIONAL = ("file", "row", "id", "text_pair", "target")

Key = tuple[bytes, bytes]  # a row's text and its pair


@dataclass(frozen=True)
class Row:
    split: str
    index: int
    id: str
    file: str
    number: str  # as a spreadsheet shows it


@dataclass(frozen=True)
class Corrections:
    """Of one target."""

    table: Table  # its labels are under LABEL
    lines: Mapping[str, Mapping[int, int]]  # by split: for some of its rows, the one of `table` that has its label
    is_alone: bool  # whether the job has no other target, which the file might be meant for

    def report(self, changed: int, findings: Findings) -> None:
        if changed or findings.is_sample or not self.is_alone:
            findings.note(f"It changes the label of {plural(changed, 'row')}.", self.table.name)
        else:
            findings.warn(f"It changes no label. Write each correction in the column {LABEL}.", self.table.name)


def read_corrections(source: Source, settings: Settings, findings: Findings) -> Table | None:
    """In the columns that we wrote, whatever the job's own are called."""
    table = read_table(source, Settings.model_validate({}), findings, lambda part, *_: _read(part, settings, findings))
    targets = set(table.cells["target"].to_pylist()) if table and len(settings.by_target) > 1 else set()
    if unknown := sorted(targets - settings.by_target.keys()):
        message = f"Its column target must name one of {names(settings.by_target)} in each row."
        raise UserError(message, source.name, excerpt=f"It has {names(unknown, 3)}.")
    return table


def _read(part: Part, settings: Settings, findings: Findings) -> Table:
    columns = ("text", LABEL, ORIGINAL, *OPTIONAL)
    table = whole_table(read_inputs(part, columns, Settings.model_validate({}), findings, settings.encoding))
    if not table.has(("text", LABEL)):
        sentence, excerpt = describe_columns(table)
        message = f"Needs the columns text and {LABEL}, as suspect_labels.csv has them. {sentence}"
        raise UserError(message, table.name, excerpt=excerpt)
    cells = {name: unescaped(column) for name, column in table.with_empty((ORIGINAL, *OPTIONAL)).cells.items()}
    is_filled = [any(map(str.strip, row)) for row in zip(*(each.to_pylist() for each in cells.values()), strict=True)]
    return replace(table, cells=cells).keep(np.array(is_filled, bool))


def match(corrections: Table, tables: Mapping[str, Table], settings: Settings, findings: Findings) -> Corrections:
    """`settings` are those of one target."""
    targets = corrections.cells["target"].to_pylist()
    is_own = np.array([target in ("", *settings.label_col) for target in targets], bool)
    corrections = corrections.keep(is_own)
    records = pa.table(corrections.cells).to_pylist()
    keys = list(_keys(corrections.cells["text"], corrections.cells["text_pair"] if settings.text_pair_col else None))
    rows_of = _rows_with(set(keys), tables, settings)

    lines_of = defaultdict[tuple[Row, ...], list[int]](list)  # by the rows that a line may mean
    for line, (key, record) in enumerate(zip(keys, records, strict=True)):
        lines_of[_with_id(rows_of[key], record["id"])].append(line)
    if lost := lines_of.pop((), None):
        fix = "Remove those lines, or restore their texts. A spreadsheet keeps every letter only in CSV UTF-8."
        cause = "No row of the job has the text, or has it under this id,"
        fault = corrections.locations.fault(np.array(lost), cause, fix)
        (findings.warnings if findings.is_sample else findings.errors).append(fault)

    lines: dict[str, dict[int, int]] = {split: {} for split in tables}
    has_columns = bool(settings.numeric_cols or settings.categorical_cols)
    files = corrections.locations.file_index
    for rows, every in lines_of.items():
        edited = [line for line in every if _is_edited(records[line])]
        own = [line for line in edited if files[line] == files[edited[-1]]]  # a later file has the last word
        if not own:
            continue
        chosen = _assign(rows, {line: records[line] for line in own}, has_columns)
        if chosen is None:
            cause = "Several rows have this text, and it is not clear which is meant"
            fix = "Give them all the same label, or correct the data file. With id_col, each row is found by its id."
            findings.errors.append(corrections.locations.fault(np.array(own), cause, fix))
        for row, line in (chosen or {}).items():
            lines[row.split][row.index] = line
    return Corrections(corrections, lines, bool(is_own.all()))


def _is_edited(record: Mapping[str, str]) -> bool:
    """A line that nobody has touched must not undo a later change to the data."""
    return not record[ORIGINAL].strip() or record[LABEL].strip() != record[ORIGINAL].strip()


def _with_id(rows: Sequence[Row], given: str) -> tuple[Row, ...]:
    """Of rows that have the same text. A spreadsheet writes the id 0080 as 80."""
    if len(rows) == 1 or not (given and any(row.id for row in rows)):
        return tuple(rows)
    same = [row for row in rows if row.id == given]
    return tuple(same or [row for row in rows if row.id.lstrip("0") == given.removesuffix(".0").lstrip("0")])


def _assign(rows: Sequence[Row], records: Mapping[int, Mapping[str, str]], has_columns: bool) -> dict[Row, int] | None:
    """Each row's line, among rows that have the same text. Only other columns can give those different labels."""
    agree = len({record[LABEL].strip() for record in records.values()}) == 1
    if agree and (len(rows) == 1 or not has_columns):
        return dict.fromkeys(rows, next(iter(records)))
    if len(rows) == len(records) and not has_columns:  # the rows are alike, so any order will do
        return dict(zip(rows, records, strict=True))
    # Only their places are left to go by, if the data has not moved.
    by_place = {(record["file"], record["row"]): line for line, record in records.items()}
    in_place = {row: by_place[row.file, row.number] for row in rows if (row.file, row.number) in by_place}
    return in_place if len(in_place) == len(records) else None


def _rows_with(wanted: set[Key], tables: Mapping[str, Table], settings: Settings) -> dict[Key, list[Row]]:
    rows_of: dict[Key, list[Row]] = {key: [] for key in wanted}
    for split, table in tables.items():
        if not table.has((*settings.input_cols, *settings.label_col)):
            continue
        texts = join_texts([table.cells[name] for name in settings.text_col])
        ids = table.cells.get(settings.id_col or "")
        for index, key in enumerate(_keys(texts, table.cells.get(settings.text_pair_col or ""))):
            if key in wanted:
                file, number = table.locations.at(index)
                rows_of[key].append(Row(split, index, "" if ids is None else ids[index].as_py(), file, str(number)))
    return rows_of


def _keys(texts: pa.ChunkedArray, pairs: pa.ChunkedArray | None) -> Iterator[Key]:
    """Without what a spreadsheet may change: the ends of lines, and an apostrophe at the start."""

    def plain(column: pa.ChunkedArray) -> Iterator[bytes]:
        return (without_spacing(text).lstrip(b"'") for chunk in column.chunks for text in chunk.to_pylist())

    return zip(plain(texts), [b""] * len(texts) if pairs is None else plain(pairs), strict=True)
