"""Reading the files of the labelling loop: unlabelled texts, weak labels, and a to_label.csv that is filled in."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data import limits
from bertsmith.data.formats import read_inputs, read_part
from bertsmith.data.formats.batches import whole_table
from bertsmith.data.formats.dialects import DELIMITERS
from bertsmith.data.sources import Part, Source
from bertsmith.data.splits import read_table, read_tables
from bertsmith.data.table import TEXT, Mask, Table, normalize_name
from bertsmith.errors import Findings
from bertsmith.files import Inputs, unescape_formula
from bertsmith.settings.schema import Settings

POOL, WEAK = "unlabelled", "weak"  # beside the splits
ID_NAMES = {"id", "index", "", "unnamed: 0"}  # but not category_id, which may hold the labels
MOST = 0.8
SOURCE_COLUMNS = {"file", "row", "text"}  # by which a to_label.csv is known


def read_with_sides(
    settings: Settings, inputs: Inputs, sources: Mapping[str, Source], findings: Findings
) -> dict[str, Table]:
    """A table for each split, and for each of POOL and WEAK that is among the `sources`."""
    readers = {POOL: _read_unlabelled, WEAK: _read_weak}
    sides = {side: sources[side] for side in readers if side in sources}
    is_train = {side for side in sides if "train" in sources and sides[side].places == sources["train"].places}
    tables = read_tables(settings, inputs, findings, partial(_read_split, is_train))
    if "train" in tables and not settings.targets:
        tables["train"] = _without_empty_labels(tables["train"], settings)
    for side in (side for side in sides if side == WEAK or side not in is_train):
        table = read_table(sides[side], settings, findings, readers[side])
        if table and (table.unlabelled or table.has(settings.label_col)):
            tables[side] = table
    return tables


def _read_split(sides: Collection[str], part: Part, split: str, settings: Settings, findings: Findings) -> Table:
    """`sides` are those that name the training file too."""
    if split != "train" or settings.targets:
        return read_labelled(part, split, settings, findings)
    if WEAK in sides:  # its labels are no person's
        return _read_unlabelled(part, split, settings, findings)
    if POOL in sides:
        return _read_pool_in_training(part, settings, findings)
    attempt = Findings(is_sample=findings.is_sample)
    table = read_labelled(part, split, settings, attempt)
    if not table.cells and _is_bare_lines(part, settings):
        return _read_unlabelled(part, split, settings, findings)
    findings.extend(attempt)
    names = map(normalize_name, (*settings.input_cols, settings.id_col or ""))
    has_only_texts = table.has(settings.input_cols) and {*ID_NAMES, *names} >= set(map(normalize_name, table.header))
    return replace(table, unlabelled=has_only_texts and not table.has(settings.label_col))


def _read_pool_in_training(part: Part, settings: Settings, findings: Findings) -> Table:
    """If only some of its rows have labels, it is named for the others."""
    attempt = Findings(is_sample=findings.is_sample)
    table = _read_unlabelled(part, "train", settings, attempt, settings.label_col)
    is_filled = _is_filled(table, settings)
    if is_filled.any() and not is_filled.all():
        return read_labelled(part, "train", settings, findings)
    findings.extend(attempt)
    if is_filled.any():
        fix = "To train on them, leave unlabelled_file out."
        findings.warn(f"Is named as unlabelled_file, so its labels are ignored. {fix}", table.name)
    return _without_labels(table, settings)


def read_labelled(part: Part, split: str, settings: Settings, findings: Findings) -> Table:
    """As `read_part`, but a to_label.csv has its own names for the columns, and its own escapes."""
    attempt = Findings(is_sample=findings.is_sample)
    table = read_part(part, split, settings, attempt)
    header = set(map(normalize_name, table.header))
    has_our_answers = "label" in header and not header.isdisjoint({"predicted", "confidence"})
    if not (header >= SOURCE_COLUMNS and (has_our_answers or settings.targets)):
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
    return _with_ids(table, settings).with_empty(settings.text_col)  # it has the texts joined


def _names_in_our_file(table: Table, settings: Settings) -> dict[str, str]:
    """For each of the job's columns, as far as the file can have it."""
    ours = {settings.text_pair_col: "text_pair", settings.id_col: "id"}
    if len(settings.label_col) == 1 and not settings.targets:
        ours[settings.label_col[0]] = "label"
    others = (*settings.numeric_cols, *settings.categorical_cols, *settings.label_col, settings.group_col, *ours)
    names = {column: column if column in table.cells else ours.get(column, column) for column in others if column}
    texts = {column: column for column in settings.text_col}
    return names | (texts if table.has(settings.text_col) else {settings.text_col[0]: "text"})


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


def _read_unlabelled(part: Part, split: str, settings: Settings, findings: Findings, more: Sequence[str] = ()) -> Table:
    columns = (*settings.input_cols, *filter(None, [settings.id_col]), *more)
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
    is_empty = table.has(settings.label_col) and not _is_filled(table, settings).any()
    return _without_labels(table, settings) if is_empty else table


def _is_filled(table: Table, settings: Settings) -> Mask:
    columns = (table.cells[name] for name in settings.label_col if name in table.cells)
    masks = [pc.match_substring_regex(column, r"\S").to_numpy() for column in columns]
    return np.any([np.zeros(len(table), bool), *masks], axis=0)


def _without_labels(table: Table, settings: Settings) -> Table:
    cells = {name: column for name, column in table.cells.items() if name not in settings.label_col}
    return replace(table, cells=cells, unlabelled=True)


def unescaped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pa.chunked_array([list(map(unescape_formula, column.to_pylist()))], TEXT)
