"""A classifier's data: reading labelled rows, checking the labels as a whole, and tokenizing."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data import limits
from bertsmith.data.checks import STAND_INS, check_lengths, check_vocabulary
from bertsmith.data.columns import check_numbers, fit_columns
from bertsmith.data.featurizer import FeatureConfig, Featurizer
from bertsmith.data.rows import LabelSet, Rows, hold_out
from bertsmith.data.sources import find_label_file
from bertsmith.data.splits import read_tables
from bertsmith.data.store import Store, write_store
from bertsmith.data.table import Table, join_texts
from bertsmith.errors import Findings, UserError, listing, names, plural, quote, suggestion
from bertsmith.files import Inputs
from bertsmith.models.folders import describe_saved
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import Settings
from bertsmith.tasks.classification.label_set import (
    LabelFile,
    align,
    make_label_set,
    read_label_file,
    respell,
    rows_with,
)
from bertsmith.tasks.classification.labels import SEPARATORS, ParsedLabels, choose_form, clean_label, parse_labels

MIN_MISTAKES = 3  # that target_precision must allow among the validation rows


RARE_ROWS, RARE_RATIO = 10, 5  # fewer rows than this, while another label has this many times more
ENOUGH_TO_JUDGE = 20


@dataclass(frozen=True)
class LabelledDataset:
    label_set: LabelSet
    splits: Mapping[str, Rows]

    def label_counts(self) -> dict[str, dict[str, int]]:
        return {
            split: {
                name: int(count)
                for index, (name, count) in enumerate(zip(self.label_set.all_names, rows.label_counts, strict=True))
                if count or index < len(self.label_set.labels)
            }
            for split, rows in self.splits.items()
        }

    def tokenize(
        self,
        settings: Settings,
        tokenizer: Any,
        config: FeatureConfig,
        limit: int | None,
        scratch: Path,
        findings: Findings,
    ) -> tuple[dict[str, Path], FeatureConfig]:
        splits = _with_validation(self.splits, settings, findings)
        _require_rows_to_score(settings, splits, findings)
        columns = fit_columns(splits["train"].cells, settings.numeric_cols, settings.categorical_cols, findings)
        config = config.model_copy(update={"columns": columns})
        featurizer, stores = Featurizer(tokenizer, config), {}
        for split, rows in splits.items():
            if len(rows):
                stores[split] = scratch / f"{split}.arrow"
                write_store(stores[split], rows, featurizer)
        train = Store(stores["train"])
        check_lengths(splits["train"], train, config, limit, findings)
        check_vocabulary(splits["train"], train, tokenizer.unk_token_id, featurizer.special_tokens.size, findings)
        return stores, config


def read_dataset(settings: Settings, inputs: Inputs, findings: Findings) -> LabelledDataset | None:
    """None if the training file's labels cannot be read at all."""
    if both := [column for column in settings.input_cols if column in settings.label_col]:
        key = "text_col" if both[0] in settings.text_col else "the inputs"
        findings.error(
            f"{names(both)} is in both {key} and label_col, so the model would see the answer. Remove it from one."
        )
    if twice := [column for column, count in Counter(settings.input_cols).items() if count > 1]:
        findings.warn(f"{names(twice)} is named as more than one kind of input, and is read as each.")
    tables = read_tables(settings, inputs, findings)
    tables = {split: _without_empty_texts(table, settings, findings) for split, table in tables.items()}
    with findings.collecting():
        label_set, parsed = _read_labels(tables, settings, inputs, findings)
        if label_set:
            splits = {
                split: _usable_rows(table, split, parsed.get(split), label_set, settings, findings)
                for split, table in tables.items()
                if table.has(settings.input_cols)
            }
            return LabelledDataset(label_set, splits)
    return None


def _read_labels(
    tables: Mapping[str, Table], settings: Settings, inputs: Inputs, findings: Findings
) -> tuple[LabelSet | None, dict[str, ParsedLabels]]:
    columns = settings.label_col
    tables = {split: table for split, table in tables.items() if table.has(columns)}
    cells = {
        split: set(map(clean_label, table.cells[columns[0]].unique().to_pylist())) for split, table in tables.items()
    }
    label_file = _label_file(settings, inputs, set().union(*cells.values()), findings)
    if "train" not in tables:
        return None, {}
    listed = label_file.labels if label_file else ()
    form = choose_form(settings, cells["train"] - {""}, listed)
    joined = f"; names are joined by {quote(form.separator)}" if form.separator else ""
    findings.note(f"{'Multi' if form.multi_label else 'Single'}-label, because {form.reason}{joined}.")

    parsed = {split: parse_labels(table, columns, form, listed, findings) for split, table in tables.items()}
    if (count := max(len(listed), *(len(split.names) for split in parsed.values()))) > limits.LABELS:
        message = f"There are {count:,} different labels, and the limit is {limits.LABELS:,}. Is label_col right?"
        raise UserError(message, tables["train"].name)
    if form.kind == "names":
        parsed = respell(parsed, label_file, findings)
    return make_label_set(parsed, tables, form, label_file, findings), parsed


def _label_file(settings: Settings, inputs: Inputs, cells: set[str], findings: Findings) -> LabelFile | None:
    with findings.collecting():
        if part := find_label_file(settings, inputs):
            # Roughly the names in use: the form of the cells is not known until the label file is.
            in_use = (cells | {clean_label(item) for cell in cells for item in re.split(r"""[|;,\[\]'"]""", cell)}) - {
                ""
            }
            return read_label_file(
                part, settings, settings.label_col if len(settings.label_col) > 1 else in_use, findings
            )
    return None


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


def _usable_rows(
    table: Table, split: str, parsed: ParsedLabels | None, label_set: LabelSet, settings: Settings, findings: Findings
) -> Rows:
    texts, ids = join_texts([table.cells[name] for name in settings.text_col]), table.cells.get(settings.id_col or "")
    pairs = table.cells.get(settings.text_pair_col or "")
    cells = {name: table.cells[name] for name in (*settings.numeric_cols, *settings.categorical_cols)}
    check_numbers(table, settings.numeric_cols, findings)
    if parsed is None:
        if split == "test":
            findings.note(f"Has no column {names(settings.label_col)}, so it is predicted but not scored.", table.name)
        nothing = sparse.csr_array((len(table), len(label_set.all_names)), dtype=np.float32)
        return Rows(table.name, texts, ids, nothing, np.zeros(len(table), bool), table.locations, pairs, cells)

    rows = Rows(
        table.name, texts, ids, align(parsed, label_set.all_names), parsed.labelled, table.locations, pairs, cells
    )
    if parsed.blank.any() and not (split == "test" and parsed.blank.all()):
        outcome = "Predicted, but not scored." if split == "test" else "Left out."
        findings.warnings.append(table.locations.fault(np.flatnonzero(parsed.blank), "A label cell is empty", outcome))
    if split == "test":
        return rows
    if parsed.blank.all():
        findings.error("No row has both a text and a label.", table.name)
    return rows.keep(parsed.labelled)


def _require_rows_to_score(settings: Settings, splits: Mapping[str, Rows], findings: Findings) -> None:
    val, test = splits.get("val"), splits.get("test")
    if settings.target_precision and not val:
        findings.error("target_precision needs validation rows to choose its cut-off on. Set val_file, or add rows.")
    elif settings.target_precision and val and len(val) * (1.001 - settings.target_precision) < MIN_MISTAKES:
        findings.warn(
            f"{plural(len(val), 'validation row')} are too few to set the cut-off for target_precision accurately."
        )
    if settings.min_score is not None and not (val or (test and test.labelled.any())):
        findings.error("min_score needs labelled validation or test rows. Set val_file, or add rows.")


def _with_validation(splits: Mapping[str, Rows], settings: Settings, findings: Findings) -> Mapping[str, Rows]:
    if "val" in splits:
        return splits
    train = splits["train"]
    held = hold_out(train, 1 - settings.train_size, settings.random_state)
    if not held.any():
        return splits
    findings.note(f"There is no validation file, so {plural(int(held.sum()), 'row')} will be held out.", train.name)
    return {**splits, "train": train.keep(~held), "val": train.keep(held)}


def check_labels(dataset: LabelledDataset, findings: Findings) -> None:
    train, label_set = dataset.splits.get("train"), dataset.label_set
    if not train:
        return
    if cause := _nothing_to_learn(train, label_set):
        findings.error(f"{cause}, so there is nothing to learn. Add rows, or check label_col.", train.name)
        return
    _check_kind(train, label_set, findings)
    _check_spelling(dataset, findings)
    _check_rarity(train, label_set, findings)
    _check_coverage(dataset, findings)


def _nothing_to_learn(train: Rows, label_set: LabelSet) -> str | None:
    highest, lowest = train.targets.max(axis=0).toarray(), train.targets.min(axis=0).toarray()
    if (highest == lowest).all():
        shared = [label_set.all_names[index] for index in np.flatnonzero(highest)]
        if label_set.multi_label:
            return f"Every row has the same labels ({names(shared) or 'none'})"
        return f"Every row has the one class {quote(shared[0])}"
    if (
        len(train) >= ENOUGH_TO_JUDGE
        and not label_set.multi_label
        and (train.label_counts == 1).sum() > 0.9 * len(train)
    ):
        return "Almost every row has a label of its own"
    return None


def _check_kind(train: Rows, label_set: LabelSet, findings: Findings) -> None:
    labels = set(label_set.labels)
    if label_set.multi_label:
        if len(labels) > 1 and train.positives.sum(axis=1).max() <= 1:
            findings.warn(
                "No row has more than one label. If each has exactly one, set multi_label to false.", train.name
            )
        return
    pieces = ({piece.strip() for piece in re.split(f"[{SEPARATORS}]", label)} for label in label_set.labels)
    if joined := [index for index, parts in enumerate(pieces) if len(parts) > 1 and parts & labels]:
        cause = f"The label looks like several labels joined together, as {quote(label_set.labels[joined[0]])} does,"
        fix = "Each is trained as one class; if they are lists of labels, set multi_label to true."
        if (rows := rows_with(train.positives, joined)).size:
            findings.warnings.append(train.locations.fault(rows, cause, fix))


def _check_spelling(dataset: LabelledDataset, findings: Findings) -> None:
    all_names, splits = dataset.label_set.all_names, list(dataset.splits.values())
    counts = sum((rows.label_counts for rows in splits), np.zeros(len(all_names), int))
    alike = defaultdict(list)
    for index in np.flatnonzero(counts).tolist():
        plain = unicodedata.normalize("NFKC", all_names[index]).casefold()
        alike[re.sub(r"(?<=\D)[\s_-]+(?=.)|\s+|(?<=\D)\.$", "", plain)].append(index)

    def warn(indices: list[int], cause: str, fix: str) -> None:
        rows = next(rows for rows in splits if rows.label_counts[indices].any())
        findings.warnings.append(rows.locations.fault(rows_with(rows.positives, indices), cause, fix))

    for group in alike.values():
        if len(group) > 1:
            group.sort(key=lambda index: -counts[index])
            spellings = listing([f"{quote(all_names[index])} ({plural(counts[index], 'row')})" for index in group])
            cause = f"The labels {spellings} differ only in case or spacing. The rarer spelling is used"
            warn(group[1:], cause, "They are trained as different labels; if they are one, spell them alike.")
    if stand_ins := [index for index, name in enumerate(all_names) if name in STAND_INS and counts[index]]:
        cause = f"The label is {quote(all_names[stand_ins[0]])}, which is often a placeholder for a missing value,"
        warn(stand_ins, cause, "It is trained as a label; empty the cells if it is none.")


def _check_rarity(train: Rows, label_set: LabelSet, findings: Findings) -> None:
    counts = train.label_counts[: len(label_set.labels)]
    largest = len(train) if label_set.multi_label else counts.max()
    rare = np.flatnonzero((counts > 0) & (counts < RARE_ROWS) & (counts * RARE_RATIO <= largest))
    if rare.size:
        shown = [
            f"{quote(label_set.all_names[index])} {counts[index]}" for index in sorted(rare, key=counts.__getitem__)
        ]
        cause = f"{plural(rare.size, 'rare label')} ({listing(shown)}) appear only"
        fix = f"A label needs {RARE_ROWS} rows or more to be learned well; add some, or merge labels."
        findings.warnings.append(train.locations.fault(rows_with(train.positives, rare.tolist()), cause, fix))


def _check_coverage(dataset: LabelledDataset, findings: Findings) -> None:
    train, all_names = dataset.splits["train"], np.array(dataset.label_set.all_names, object)
    untrained = train.label_counts == 0
    if listed := all_names[untrained & (np.arange(len(all_names)) < len(dataset.label_set.labels))].tolist():
        findings.warn(f"No training row has {names(listed)}, so the model cannot learn it.", train.name)
    for split, rows in dataset.splits.items():
        if unseen := np.flatnonzero(untrained & (rows.label_counts > 0)).tolist():
            cause = f"The label {names(all_names[unseen])}, which no training row has, appears"
            fix = f"They count as errors.{suggestion(all_names[unseen[0]], all_names[~untrained])}"
            findings.warnings.append(rows.locations.fault(rows_with(rows.positives, unseen), cause, fix))
        if split == "val" and len(rows) and (unscored := all_names[~untrained & (rows.label_counts == 0)].tolist()):
            findings.warn(f"No validation row has {names(unscored)}, so the score does not measure it.", rows.name)


def check_starting_model(settings: Settings, model: ModelSource, findings: Findings) -> None:
    """Settings are not inherited, so a forgotten flag would retrain a model that reads less."""
    is_saved = model.has_weights and isinstance(model.checkpoint, Path)
    if not (earlier := describe_saved(Path(model.checkpoint)) if is_saved else None):
        return
    lost = [f"the column {quote(name)}" for name in earlier.other_cols if name not in settings.input_cols]
    if earlier.long_text != "truncate" and settings.long_text == "truncate":
        lost.append(f"long texts by {earlier.long_text}")
    if lost:
        findings.warn(
            f"The starting model read {listing(lost)}, and this job does not. "
            "To keep them, give the same settings as in its training."
        )
