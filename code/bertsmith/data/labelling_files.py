"""Reading the files of the labelling loop: unlabelled texts, weak labels, and a to_label.csv that is filled in."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data import limits
from bertsmith.data.formats import read_inputs, read_part
from bertsmith.data.formats.batches import whole_table
from bertsmith.data.formats.dialects import DELIMITERS
from bertsmith.data.sources import Part, Place, Source
from bertsmith.data.splits import read_table, read_tables
from bertsmith.data.table import TEXT, Table, normalize_name
from bertsmith.errors import Findings
from bertsmith.files import Inputs, unescape_formula
from bertsmith.settings.schema import Settings

POOL, WEAK = "unlabelled", "weak"  # beside the splits
ID_NAMES = {"id", "index", "", "unnamed: 0"}  # but not category_id, which may hold the labels
MOST = 0.8
SOURCE_COLUMNS = {"file", "row", "id", "text"}  # with which our own lists of rows begin


def read_with_sides(
    settings: Settings, inputs: Inputs, sides: Mapping[str, Source], findings: Findings
) -> dict[str, Table]:
    """A table for each split, and for each of POOL and WEAK that the job has."""
    readers = {POOL: _read_unlabelled, WEAK: _read_weak}
    elsewhere = {place for side in readers if side in sides for place in sides[side].places}
    read = set[Place]()
    tables = read_tables(settings, inputs, findings, partial(_read_split, elsewhere, read))
    if "train" in tables and not settings.targets:
        tables["train"] = _without_empty_labels(tables["train"], settings)
    for side, reader in readers.items():
        if side not in sides or (side == POOL and sides[side].places <= read):
            continue
        table = read_table(sides[side], settings, findings, reader)
        if table and (table.unlabelled or table.has(settings.label_col)):
            tables[side] = table
    return tables


def _read_split(
    elsewhere: Collection[Place], read: set[Place], part: Part, split: str, settings: Settings, findings: Findings
) -> Table:
    """The labels of a training file that is named `elsewhere` too are no person's. Such a file is added to `read`."""
    if split != "train" or settings.targets:
        return read_labelled(part, split, settings, findings)
    if part.place in elsewhere:
        read.add(part.place)
        return _read_unlabelled(part, split, settings, findings)
    attempt = Findings(is_sample=findings.is_sample)
    table = read_labelled(part, split, settings, attempt)
    if not table.cells and _is_bare_lines(part, settings):
        return _read_unlabelled(part, split, settings, findings)
    findings.extend(attempt)
    names = map(normalize_name, (*settings.input_cols, settings.id_col or ""))
    has_only_texts = table.has(settings.input_cols) and {*ID_NAMES, *names} >= set(map(normalize_name, table.header))
    return replace(table, unlabelled=has_only_texts and not table.has(settings.label_col))


def read_labelled(part: Part, split: str, settings: Settings, findings: Findings) -> Table:
    """As `read_part`, but a to_label.csv has its own names for the columns, and its own escapes."""
    attempt = Findings(is_sample=findings.is_sample)
    table = read_part(part, split, settings, attempt)
    header = set(map(normalize_name, table.header))
    if not (header >= SOURCE_COLUMNS and ("confidence" in header or settings.targets)):
        findings.extend(attempt)
        return table

    names = _names_in_our_file(table, settings)
    as_ours = {
        "text_col": tuple(names[column] for column in settings.text_col if column in names),
        "label_col": tuple(names[column] for column in settings.label_col),
        **{key: names.get(getattr(settings, key)) for key in ("text_pair_col", "id_col")},
    }
    table = read_part(part, split, settings.model_copy(update=as_ours), findings)
    cells = {column: unescaped(table.cells[name]) for column, name in names.items() if name in table.cells}
    table = replace(table, cells=cells, chosen_files=frozenset([table.name]))
    return table.with_empty(settings.text_col)  # it has them joined


def _names_in_our_file(table: Table, settings: Settings) -> dict[str, str]:
    """For each of the job's columns, as far as the file can have it."""
    ours = {settings.text_pair_col: "text_pair", settings.id_col: "id"}
    if len(settings.label_col) == 1 and not settings.targets:
        ours[settings.label_col[0]] = "label"
    others = (*settings.numeric_cols, *settings.categorical_cols, *settings.label_col, settings.group_col, *ours)
    names = {column: column if column in table.cells else ours.get(column, column) for column in others if column}
    return names | {settings.text_col[0]: "text"}


def _is_bare_lines(part: Part, settings: Settings) -> bool:
    """A .txt file is, unless most of its lines have a delimiter, which may set off a label."""
    if part.suffix != ".txt" or part.documents:
        return False
    table = _read_unlabelled(part, "train", settings, Findings())
    if not table.plain:
        return False
    lines = table.cells[settings.text_col[0]]
    counts = (pc.sum(pc.match_substring(lines, mark)).as_py() or 0 for mark in DELIMITERS)
    return bool(max(counts) < MOST * (pc.sum(pc.not_equal(lines, "")).as_py() or 0))


def _read_unlabelled(part: Part, split: str, settings: Settings, findings: Findings) -> Table:
    columns = (*settings.input_cols, *filter(None, [settings.id_col]))
    table = whole_table(read_inputs(part, columns, settings, findings))
    return replace(_with_ids(table, settings), unlabelled=True)


def _read_weak(part: Part, split: str, settings: Settings, findings: Findings) -> Table:
    """Without a label column, its other columns are read too, since each may be a label's probability."""
    attempt = Findings(is_sample=findings.is_sample)
    table = read_part(part, "train", settings, attempt)
    taken = {*ID_NAMES, *map(normalize_name, (*settings.input_cols, settings.id_col or "", settings.group_col or ""))}
    others = tuple(dict.fromkeys(name for name in table.header if normalize_name(name) not in taken))
    if table.has(settings.label_col) or not 1 < len(others) <= limits.LABELS:
        findings.extend(attempt)
        return _with_ids(table, settings)
    table = read_part(part, "train", settings.model_copy(update={"label_col": others}), findings)
    return replace(_with_ids(table, settings), unlabelled=True)


def _with_ids(table: Table, settings: Settings) -> Table:
    return table.with_empty(filter(None, [settings.id_col, settings.group_col]))


def _without_empty_labels(table: Table, settings: Settings) -> Table:
    """A label column in which nothing is written yet is as good as none."""
    if not table.has(settings.label_col):
        return table
    if any(pc.any(pc.match_substring_regex(table.cells[name], r"\S")).as_py() for name in settings.label_col):
        return table
    cells = {name: column for name, column in table.cells.items() if name not in settings.label_col}
    return replace(table, cells=cells, unlabelled=True)


def unescaped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pa.chunked_array([list(map(unescape_formula, column.to_pylist()))], TEXT)
