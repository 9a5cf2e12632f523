"""What the tasks with labelled rows share: reading the rows, holding some out, and tokenizing them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data.checks import STAND_INS, check_lengths, check_vocabulary
from bertsmith.data.columns import fit_columns
from bertsmith.data.featurizer import FeatureConfig, Featurizer
from bertsmith.data.formats import ReadPart, read_part
from bertsmith.data.holdout import assign_folds, hold_out
from bertsmith.data.numbers import check_numbers
from bertsmith.data.rows import Rows
from bertsmith.data.splits import read_table, read_tables
from bertsmith.data.store import Store, write_store
from bertsmith.data.table import TEXT, Indices, Mask, Table, join_texts
from bertsmith.errors import Findings, UserError, first_line, names, plural
from bertsmith.files import TRAINED_ROWS, Inputs
from bertsmith.job import FOLDS
from bertsmith.models.config import position_limit
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import LITTLE_DATA, Settings
from bertsmith.tasks.base import StoredModel, Tokenized

DEFAULT_FOLDS = 5


@dataclass(frozen=True)
class RowLabels:
    """What a task has made of a table's label cells."""

    labelled: Mask
    blank: Mask  # a row that is neither has a fault, which has been reported
    targets: sparse.csr_array  # as in Rows


@dataclass(frozen=True)
class Partition:
    """How the training file's rows are used."""

    splits: Mapping[str, Rows]  # as they were read
    scored: Mask  # held out or, with folds, in one of them
    folds: Indices  # empty without cross-validation
    trained_on: Indices  # checksums, with those of the starting model's rows

    @property
    def val_rows(self) -> int:
        return int(self.scored.sum()) or len(self.splits.get("val", ()))


def read_labelled(
    settings: Settings, inputs: Inputs, findings: Findings, reader: ReadPart = read_part
) -> dict[str, Table]:
    if both := [column for column in settings.input_cols if column in settings.label_col]:
        key = "text_col" if both[0] in settings.text_col else "the inputs"
        findings.error(
            f"{names(both)} is in both {key} and label_col, so the model would see the answer. Remove it from one."
        )
    if twice := [column for column, count in Counter(settings.input_cols).items() if count > 1]:
        findings.warn(f"{names(twice)} is named as more than one kind of input, and is read as each.")
    tables = read_tables(settings, inputs, findings, reader)
    return {split: _without_empty_texts(table, settings, findings) for split, table in tables.items()}


def read_to_score(model: StoredModel, findings: Findings, reader: ReadPart = read_part) -> Table:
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
        empty &= pc.or_(pc.utf8_is_space(column), pc.equal(column, "")).to_numpy()
    if empty.any():
        findings.warnings.append(
            table.locations.fault(np.flatnonzero(empty), "The text is empty", "Left out of training and scoring.")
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
        groups = pc.if_else(pc.is_in(groups, pa.array([*STAND_INS, "NA"], TEXT)), pa.scalar("", TEXT), groups)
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


def count_trained_on(model: StoredModel, rows: Rows, findings: Findings) -> int:
    if (seen := np.flatnonzero(np.isin(rows.checksums, rows_trained_on(model.folder)) & rows.labelled)).size:
        cause = f"The model {model.title} was trained on the text"
        findings.warnings.append(rows.locations.fault(seen, cause, "That inflates its score. Remove these rows."))
    return seen.size


def rows_trained_on(checkpoint: Path) -> Indices:
    """The checksums of the rows that a model of ours has learned from, if it recorded them."""
    path = checkpoint.absolute().parent / TRAINED_ROWS
    if not (checkpoint.name == "model_out" and path.is_file()):
        return np.zeros(0, np.uint32)
    try:
        return np.load(path, allow_pickle=False).astype(np.uint32)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot be read ({first_line(error)}). Copy the model again.", str(path)) from None


def with_validation(
    splits: Mapping[str, Rows], settings: Settings, model: ModelSource, findings: Findings
) -> Partition:
    train, earlier = splits["train"], rows_trained_on(Path(model.checkpoint))
    for rows in (splits[split] for split in ("val", "test") if split in splits and earlier.size):
        if (known := np.flatnonzero(np.isin(rows.checksums, earlier) & rows.labelled)).size:
            fix = "That inflates the score. Remove these rows from this file."
            findings.warnings.append(rows.locations.fault(known, "The starting model was trained on the text", fix))
    if "val" not in splits:
        scored, folds = _choose_scored(train, np.isin(train.checksums, earlier), settings, findings)
    else:
        scored, folds = np.zeros(len(train), bool), np.zeros(0, int)
        if settings.folds:
            findings.warn("folds is ignored, because the job has validation rows.")
    learned = train.checksums if folds.size else train.checksums[~scored]
    partition, test = Partition(splits, scored, folds, np.union1d(earlier, learned)), splits.get("test")
    if settings.min_score is not None and not (partition.val_rows or (test and test.labelled.any())):
        findings.error("min_score needs labelled validation or test rows. Set val_file, or add rows.")
    if settings.model_candidates and not partition.val_rows:
        findings.error("model_candidates needs validation rows to compare the models on. Set val_file, or add rows.")
    return partition


def _choose_scored(train: Rows, seen: Mask, settings: Settings, findings: Findings) -> tuple[Mask, Indices]:
    """Rows that the starting model has `seen` are scored only if there are no others."""
    count, no_folds = settings.folds, np.zeros(0, int)
    if count is None:
        count = DEFAULT_FOLDS * (len(train) <= LITTLE_DATA and settings.format_version > 1)
    for excluded in [seen, None] if seen.any() else [None]:
        attempt = Findings()
        folds = assign_folds(train, count, settings, attempt, excluded) if count else no_folds
        if folds.max(initial=0) == 0:
            folds, attempt = no_folds, Findings()
        if (scored := folds >= 0 if folds.size else hold_out(train, settings, attempt, excluded)).any():
            break
    findings.extend(attempt)
    if not scored.any():
        return scored, no_folds
    if seen.any() and excluded is None:
        findings.warn(
            "The starting model was trained on the validation rows too, which inflates the score. Add new rows."
        )
    elif seen.any():
        findings.note(
            f"The starting model was trained on {plural(int(seen.sum()), 'row')}, so only the others are scored."
        )
    how = f"scored by cross-validation in {folds.max() + 1} folds" if folds.size else "held out"
    findings.note(f"There is no validation file, so {plural(int(scored.sum()), 'row')} will be {how}.", train.name)
    return scored, folds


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
    for name, array in ({TRAINED_ROWS: partition.trained_on} | ({FOLDS: folds} if folds.size else {})).items():
        np.save(extras.setdefault(name, scratch / f"{name}.npy"), array)
    # The split is a copy of every text, which need not be in memory beside the store's pages.
    locations = splits["train"].locations
    del splits, rows
    pa.default_memory_pool().release_unused()
    train, added = Store(stores["train"]), featurizer.special_tokens.size
    check_lengths(locations, train, config, position_limit(model.config), findings)
    check_vocabulary(whole, locations, train, tokenizer.unk_token_id, added, findings)
    return Tokenized(stores, config, int(folds.max(initial=-1)) + 1, extras)
