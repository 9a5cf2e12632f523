"""What the tasks with labelled rows share: reading the rows, and tokenizing them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data.checks import check_lengths, unreadable_texts
from bertsmith.data.columns import fit_columns
from bertsmith.data.featurizer import FeatureConfig, Featurizer
from bertsmith.data.formats import ReadPart, read_part
from bertsmith.data.missing import MISSING_TEXTS
from bertsmith.data.numbers import check_numbers
from bertsmith.data.rows import Rows
from bertsmith.data.splits import read_table, read_tables
from bertsmith.data.store import Store, write_store
from bertsmith.data.table import TEXT, Mask, Table, join_texts
from bertsmith.errors import Findings, names
from bertsmith.files import TRAINED_ROWS, Inputs
from bertsmith.job import FOLDS
from bertsmith.models.config import position_limit
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import EvaluatedModel, Tokenized
from bertsmith.tasks.partition import Partition


@dataclass(frozen=True)
class RowLabels:
    """What a task has made of a table's label cells."""

    labelled: Mask
    blank: Mask  # a row that is neither has a fault, which has been reported
    targets: sparse.csr_array  # as in Rows


def read_labelled(
    settings: Settings, inputs: Inputs, findings: Findings, reader: ReadPart = read_part
) -> dict[str, Table]:
    if both := [column for column in settings.input_cols if column in settings.label_col]:
        key = "text_col" if both[0] in settings.text_col else "the inputs"
        findings.error(
            f"{names(both)} is in both {key} and label_col, so the model would see the answer. Remove it from one."
        )
    if twice := [column for column, count in Counter(settings.input_cols).items() if count > 1]:
        findings.note(f"{names(twice)} is named as more than one kind of input, and is read as each.")
    tables = read_tables(settings, inputs, findings, reader)
    return {split: _without_empty_texts(table, settings, findings) for split, table in tables.items()}


def read_to_score(model: EvaluatedModel, findings: Findings, reader: ReadPart = read_part) -> Table:
    """For `evaluate`, as a job reads its test file."""
    table = read_table(model.source, model.settings, findings, reader)
    findings.raise_errors()
    assert table is not None
    return _without_empty_texts(table, model.settings, findings)


def _without_empty_texts(table: Table, settings: Settings, findings: Findings) -> Table:
    """A row stays if it has anything else for the model to read."""
    if not table.has(settings.input_cols):
        return table
    empty = np.ones(len(table), bool)
    for name in settings.input_cols:
        column = table.cells[name]
        empty &= pc.or_(pc.utf8_is_space(column), pc.is_in(column, pa.array(["", *MISSING_TEXTS], TEXT))).to_numpy()
    if empty.any():
        cause = "The text is empty, or a placeholder such as nan or #N/A,"
        findings.warnings.append(
            table.locations.fault(np.flatnonzero(empty), cause, "Left out of training and scoring.")
        )
    return table.keep(~empty)


def make_rows(
    table: Table,
    split: str,
    labels: RowLabels | None,
    settings: Settings,
    findings: Findings,
    width: int = 0,
    lists: Mapping[str, pa.Array] | None = None,
) -> Rows:
    """For a table that has no label column, `width` is that of the other splits' targets."""
    texts, ids = join_texts([table.cells[name] for name in settings.text_col]), table.cells.get(settings.id_col or "")
    pairs = table.cells.get(settings.text_pair_col or "")
    cells = {name: table.cells[name] for name in (*settings.numeric_cols, *settings.categorical_cols)}
    if (groups := table.cells.get(settings.group_col or "")) is not None:
        groups = pc.utf8_trim_whitespace(groups)
        groups = pc.if_else(pc.is_in(groups, pa.array([*MISSING_TEXTS, "NA"], TEXT)), pa.scalar("", TEXT), groups)
    check_numbers(table, settings.numeric_cols, findings)
    if labels:
        _report_blanks(table, split, labels, settings, findings)
    else:
        if split == "test":
            findings.note(f"Has no column {names(settings.label_col)}, so it is predicted but not scored.", table.name)
        nothing = np.zeros(len(table), bool)
        labels = RowLabels(nothing, ~nothing, sparse.csr_array((len(table), width), dtype=np.float32))
    return Rows(
        table.name, texts, ids, labels.targets, labels.labelled, table.locations, pairs, cells, groups, lists or {}
    )


def _report_blanks(table: Table, split: str, labels: RowLabels, settings: Settings, findings: Findings) -> None:
    if split == "test" and labels.blank.all():
        findings.note("No row has a label, so it is predicted but not scored.", table.name)
    elif labels.blank.any():
        cause = "A label cell is empty" + ", or holds a placeholder such as NA or -1," * (len(settings.label_col) > 1)
        outcome = "Predicted, but not scored." if split == "test" else "Left out."
        findings.warnings.append(table.locations.fault(np.flatnonzero(labels.blank), cause, outcome))
    if split != "test" and (labels.blank.all() or not (labels.labelled.any() or findings.errors)):
        findings.error_of_all_rows("No row has both a text and a label.", table.name)


def require_labelled(rows: Rows, findings: Findings) -> None:
    """Raises the errors in a file that `evaluate` has read."""
    if not (rows.labelled.any() or findings.errors):
        findings.error("No row has both a text and a label. To predict without labels, use predict.", rows.name)
    findings.raise_errors()


def tokenize_splits(
    partition: Partition,
    extra_rows: Mapping[str, Rows | None],
    settings: Settings,
    tokenizer: Any,
    config: FeatureConfig,
    model: ModelSource,
    scratch: Path,
    findings: Findings,
    make_featurizer: Callable[[Any, FeatureConfig], Featurizer] = Featurizer,
) -> Tokenized:
    splits, folds, whole = dict(partition.splits), partition.folds, partition.splits["train"]
    if partition.scored.any() and not folds.size:
        splits |= {"train": whole.keep(~partition.scored), "val": whole.keep(partition.scored)}
    columns = fit_columns(splits["train"].cells, settings.numeric_cols, settings.categorical_cols, findings)
    config = config.model_copy(update={"columns": columns})
    featurizer, stores = make_featurizer(tokenizer, config), {}
    for name, rows in {**splits, **extra_rows}.items():
        if rows:
            stores[name] = scratch / f"{name}.arrow"
            write_store(stores[name], rows, featurizer)
    extras = {name: stores.pop(name) for name in extra_rows if name in stores}
    partition.trained_on.save(extras.setdefault(TRAINED_ROWS, scratch / TRAINED_ROWS))
    if folds.size:
        np.save(extras.setdefault(FOLDS, scratch / f"{FOLDS}.npy"), folds)
    # The split is a copy of every text, which need not be in memory beside the store's pages.
    locations = {split: splits[split].locations for split in stores}
    del splits, rows
    pa.default_memory_pool().release_unused()
    limit = position_limit(model.config)
    truncated = {
        split: check_lengths(locations[split], Store(path), config, limit, findings) for split, path in stores.items()
    }
    added = featurizer.special_tokens.size
    if fault := unreadable_texts(whole, locations["train"], Store(stores["train"]), tokenizer.unk_token_id, added):
        (findings.errors if model.may_lack_the_language else findings.warnings).append(fault)
    fold_count = int(folds.max(initial=-1)) + 1
    return Tokenized(stores, config, fold_count, extras, partition.repeated_rows, truncated, partition.split)
