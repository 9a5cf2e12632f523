"""A classifier's data: reading labelled rows, holding some out, and tokenizing."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data import limits
from bertsmith.data.checks import STAND_INS, check_lengths, check_vocabulary, detect_language
from bertsmith.data.columns import check_numbers, fit_columns
from bertsmith.data.featurizer import FeatureConfig, Featurizer
from bertsmith.data.holdout import assign_folds, hold_out
from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.sources import find_label_file
from bertsmith.data.splits import read_table, read_tables
from bertsmith.data.store import Store, write_store
from bertsmith.data.table import TEXT, FileFormat, Indices, Mask, Table, join_texts
from bertsmith.errors import Findings, UserError, first_line, listing, names, plural, quote
from bertsmith.files import TRAINED_ROWS, Inputs
from bertsmith.job import FOLDS
from bertsmith.models.config import position_limit
from bertsmith.models.folders import describe_saved
from bertsmith.models.manifest import Manifest
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import LITTLE_DATA, Settings
from bertsmith.tasks.base import StoredModel, Tokenized
from bertsmith.tasks.classification.label_checks import check_measured, check_task
from bertsmith.tasks.classification.label_set import (
    LabelFile,
    align,
    make_label_set,
    read_label_file,
    respell,
    rows_with,
    without_placeholders,
)
from bertsmith.tasks.classification.label_texts import read_label_texts
from bertsmith.tasks.classification.labels import ParsedLabels, choose_form, clean_label, parse_labels

DEFAULT_FOLDS = 5
MAX_UNLABELLED = 20_000
LABEL_TEXTS, UNLABELLED = "label_texts", "unlabelled"  # in Prepared.extras
MIN_MISTAKES = 3  # that target_precision must allow among the validation rows


@dataclass(frozen=True)
class LabelledDataset:
    label_set: LabelSet
    splits: Mapping[str, Rows]
    training_format: FileFormat
    label_texts: Rows | None
    unlabelled: Rows | None  # of the training file

    def language(self) -> str | None:
        return detect_language(self.splits["train"].texts) if self.splits.get("train") else None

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
        model: ModelSource,
        scratch: Path,
        findings: Findings,
    ) -> Tokenized:
        _compare_labels(self.label_set, model, findings)
        earlier = _rows_trained_on(Path(model.checkpoint))
        splits, held, folds = _with_validation(self.splits, self.label_set, settings, earlier, findings)
        _require_rows_to_score(settings, splits, int((folds >= 0).sum()) or len(splits.get("val", ())), findings)
        columns = fit_columns(splits["train"].cells, settings.numeric_cols, settings.categorical_cols, findings)
        config = config.model_copy(update={"columns": columns, "training_format": self.training_format})
        featurizer, stores = Featurizer(tokenizer, config), {}
        for name, rows in {**splits, LABEL_TEXTS: self.label_texts, UNLABELLED: self.unlabelled}.items():
            if rows:
                stores[name] = scratch / f"{name}.arrow"
                write_store(stores[name], rows, featurizer)
        extras = {name: stores.pop(name) for name in (LABEL_TEXTS, UNLABELLED) if name in stores}
        learned = self.splits["train"].checksums[~held]
        if _keeps_every_weight(settings, self.label_set, model):
            findings.note("epochs is 0 and no label is new, so the weights stay as they are. Nothing is learned.")
            learned = learned[:0]
        arrays = {TRAINED_ROWS: np.union1d(earlier, learned)} | ({FOLDS: folds} if folds.size else {})
        for name, array in arrays.items():
            np.save(extras.setdefault(name, scratch / f"{name}.npy"), array)
        # The split is a copy of every text, which need not be in memory beside the store's pages.
        locations = splits["train"].locations
        del splits, rows
        pa.default_memory_pool().release_unused()
        train, added = Store(stores["train"]), featurizer.special_tokens.size
        check_lengths(locations, train, config, position_limit(model.config), findings)
        check_vocabulary(self.splits["train"], locations, train, tokenizer.unk_token_id, added, findings)
        return Tokenized(stores, config, int(folds.max(initial=-1)) + 1, extras)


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
            every = {
                split: _rows(table, split, parsed.get(split), label_set, settings, findings)
                for split, table in tables.items()
                if table.has(settings.input_cols)
            }
            splits = {split: rows if split == "test" else rows.keep(rows.labelled) for split, rows in every.items()}
            label_texts = None
            with findings.collecting():
                label_texts = read_label_texts(settings, inputs, label_set, findings)
            unlabelled = _unlabelled(every["train"]) if "train" in every else None
            return LabelledDataset(label_set, splits, tables["train"].format, label_texts, unlabelled)
    return None


def read_for_evaluation(model: StoredModel, findings: Findings) -> tuple[LabelSet, Rows, int]:
    """As a job reads its test file, but with the model's labels. Also counts the rows that it was trained on."""
    settings, manifest = model.settings, model.manifest
    table = read_table(model.source, settings, findings)
    findings.raise_errors()
    assert table is not None
    table = _without_empty_texts(table, settings, findings)
    cells = set(map(clean_label, table.cells[settings.label_col[0]].unique().to_pylist()))
    label_file = _label_file(settings, model.inputs, cells, findings) if settings.label_file else None
    guesses_ids = label_file is None and manifest.label_ids is None
    by_id = {str(index): label for index, label in enumerate(manifest.labels)} if guesses_ids else manifest.label_ids
    known = label_file or LabelFile(f"{model.title}/labels.csv", manifest.labels, by_id or {})

    form = choose_form(settings, cells - {""}, known.labels)
    raw = parse_labels(table, settings.label_col, form, known.labels, findings)
    parsed, tables = {"test": raw}, {"test": table}
    if form.kind == "names":
        parsed = without_placeholders(respell(parsed, tables, known, findings), tables, known, settings, findings)
    found = parsed["test"].names
    label_set = LabelSet(manifest.labels, manifest.multi_label, tuple(sorted(set(found) - set(manifest.labels))))
    rows = _rows(table, "test", parsed["test"], label_set, settings, findings)
    if not (rows.labelled.any() or findings.errors):
        findings.error("No row has both a text and a label. To predict without labels, use predict.", table.name)
    findings.raise_errors()

    if found and set(found).isdisjoint(manifest.labels):
        message = (
            f"The labels are {names(found, 5)}, but the model's are {names(manifest.labels, 5)}. "
            "Check the model and label_col. If the labels are ids, give their names in label_file."
        )
        raise UserError(message, table.name)
    if guesses_ids and set(raw.names).isdisjoint(manifest.labels) and found:
        findings.warn(
            f"The labels are read as ids in the model's order, so 0 is {quote(manifest.labels[0])}. "
            "If they are numbered another way, give their names in label_file.",
            table.name,
        )
    if (unknown := rows_with(rows.targets, range(len(manifest.labels), len(label_set.all_names)))).size:
        cause = f"The model does not have the label {names(label_set.unseen, 5)}, which appears"
        findings.warnings.append(rows.locations.fault(unknown, cause, "It cannot answer these rows correctly."))
    if (seen := np.flatnonzero(np.isin(rows.checksums, _rows_trained_on(model.folder)) & rows.labelled)).size:
        cause = f"The model {model.title} was trained on the text"
        findings.warnings.append(rows.locations.fault(seen, cause, "That inflates its score. Remove these rows."))
    return label_set, rows, seen.size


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
    if len(columns) == 1:
        check_task(cells["train"] - {""}, form, bool(listed or settings.multi_label), tables["train"].name, findings)

    parsed = {split: parse_labels(table, columns, form, listed, findings) for split, table in tables.items()}
    if (count := max(len(listed), *(len(split.names) for split in parsed.values()))) > limits.LABELS:
        message = f"There are {count:,} different labels, and the limit is {limits.LABELS:,}. Is label_col right?"
        raise UserError(message, tables["train"].name)
    if form.kind == "names":
        parsed = respell(parsed, tables, label_file, findings)
        parsed = without_placeholders(parsed, tables, label_file, settings, findings)
    return make_label_set(parsed, tables, form, label_file, findings), parsed


def _label_file(settings: Settings, inputs: Inputs, cells: set[str], findings: Findings) -> LabelFile | None:
    with findings.collecting():
        if part := find_label_file(settings, inputs, findings):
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


def _unlabelled(rows: Rows) -> Rows:
    """Evenly spread, if there are more than are worth predicting. A repeat of a labelled row needs no label."""
    missing, kept = np.flatnonzero(~rows.labelled), np.zeros(len(rows), bool)
    if missing.size:
        missing = missing[~np.isin(rows.fingerprints[missing], rows.fingerprints[rows.labelled])]
    kept[missing[:: 1 + len(missing) // MAX_UNLABELLED]] = True
    return rows.keep(kept)


def _rows(
    table: Table, split: str, parsed: ParsedLabels | None, label_set: LabelSet, settings: Settings, findings: Findings
) -> Rows:
    texts, ids = join_texts([table.cells[name] for name in settings.text_col]), table.cells.get(settings.id_col or "")
    pairs = table.cells.get(settings.text_pair_col or "")
    cells = {name: table.cells[name] for name in (*settings.numeric_cols, *settings.categorical_cols)}
    if (groups := table.cells.get(settings.group_col or "")) is not None:
        groups = pc.utf8_trim_whitespace(groups)
        groups = pc.if_else(pc.is_in(groups, pa.array([*STAND_INS, "NA"], TEXT)), pa.scalar("", TEXT), groups)
    check_numbers(table, settings.numeric_cols, findings)
    if parsed is None:
        if split == "test":
            findings.note(f"Has no column {names(settings.label_col)}, so it is predicted but not scored.", table.name)
        nothing = sparse.csr_array((len(table), len(label_set.all_names)), dtype=np.float32)
        return Rows(table.name, texts, ids, nothing, np.zeros(len(table), bool), table.locations, pairs, cells, groups)

    rows = Rows(
        table.name,
        texts,
        ids,
        align(parsed, label_set.all_names),
        parsed.labelled,
        table.locations,
        pairs,
        cells,
        groups,
    )
    if split == "test" and parsed.blank.all():
        findings.note("No row has a label, so it is predicted but not scored.", table.name)
    elif parsed.blank.any():
        cause = "A label cell is empty" + ", or holds a placeholder such as NA or -1," * (len(settings.label_col) > 1)
        outcome = "Predicted, but not scored." if split == "test" else "Left out."
        findings.warnings.append(table.locations.fault(np.flatnonzero(parsed.blank), cause, outcome))
    if split != "test" and (parsed.blank.all() or not (parsed.labelled.any() or findings.errors)):
        findings.error_of_all_rows("No row has both a text and a label.", table.name)
    return rows


def _require_rows_to_score(settings: Settings, splits: Mapping[str, Rows], val_rows: int, findings: Findings) -> None:
    test = splits.get("test")
    if settings.target_precision and not val_rows:
        findings.error("target_precision needs validation rows to choose its cut-off on. Set val_file, or add rows.")
    elif settings.target_precision and val_rows * (1.001 - settings.target_precision) < MIN_MISTAKES:
        findings.warn(
            f"{plural(val_rows, 'validation row')} are too few to set the cut-off for target_precision accurately."
        )
    if settings.min_label_precision and not val_rows:
        findings.error("min_label_precision needs validation rows to choose thresholds on. Set val_file, or add rows.")
    if settings.min_score is not None and not (val_rows or (test and test.labelled.any())):
        findings.error("min_score needs labelled validation or test rows. Set val_file, or add rows.")
    if settings.model_candidates and not val_rows:
        findings.error("model_candidates needs validation rows to compare the models on. Set val_file, or add rows.")


def _rows_trained_on(checkpoint: Path) -> Indices:
    """The checksums of the rows that a model of ours has learned from, if it recorded them."""
    path = checkpoint.absolute().parent / TRAINED_ROWS
    if not (checkpoint.name == "model_out" and path.is_file()):
        return np.zeros(0, np.uint32)
    try:
        return np.load(path, allow_pickle=False).astype(np.uint32)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot be read ({first_line(error)}). Copy the model again.", str(path)) from None


def _with_validation(
    splits: Mapping[str, Rows], label_set: LabelSet, settings: Settings, earlier: Indices, findings: Findings
) -> tuple[Mapping[str, Rows], Mask, Indices]:
    """Also returns which of the training file's rows are held out, and their folds if there are any."""
    train, no_folds = splits["train"], np.zeros(0, int)
    none_held = np.zeros(len(train), bool)
    for rows in (splits[split] for split in ("val", "test") if split in splits and earlier.size):
        if (known := np.flatnonzero(np.isin(rows.checksums, earlier) & rows.labelled)).size:
            fix = "That inflates the score. Remove these rows from this file."
            findings.warnings.append(rows.locations.fault(known, "The starting model was trained on the text", fix))
    if "val" in splits:
        if settings.folds:
            findings.warn("folds is ignored, because the job has validation rows.")
        return splits, none_held, no_folds

    count = settings.folds
    if count is None:
        count = DEFAULT_FOLDS * (len(train) <= LITTLE_DATA and settings.format_version > 1)
    seen = np.isin(train.checksums, earlier)
    for excluded in [seen, None] if seen.any() else [None]:
        attempt = Findings()
        folds = assign_folds(train, count, settings, attempt, excluded) if count else no_folds
        if folds.max(initial=0) == 0:
            folds, attempt = no_folds, Findings()
        held = none_held if folds.size else hold_out(train, settings, attempt, excluded)
        if (scored := folds >= 0 if folds.size else held).any():
            break
    findings.extend(attempt)
    if not scored.any():
        return splits, none_held, no_folds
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
    val = train.keep(scored)
    check_measured(train, val, label_set, findings)
    return ({**splits, "train": train.keep(~held), "val": val} if held.any() else splits), held, folds


def _earlier_classifier(model: ModelSource) -> Manifest | None:
    return describe_saved(model.checkpoint) if model.has_weights and isinstance(model.checkpoint, Path) else None


def _keeps_every_weight(settings: Settings, label_set: LabelSet, model: ModelSource) -> bool:
    if settings.epochs != 0 or settings.max_steps or settings.numeric_cols or settings.categorical_cols:
        return False
    return (earlier := _earlier_classifier(model)) is not None and set(label_set.labels) <= set(earlier.labels)


def _compare_labels(label_set: LabelSet, model: ModelSource, findings: Findings) -> None:
    """What labels mean is not inherited, since the new file may be for another task. It seldom is."""
    if not (earlier := _earlier_classifier(model)):
        return
    first, is_new = label_set.labels[0], set(earlier.labels).isdisjoint(label_set.labels)
    if is_new and earlier.label_ids and earlier.label_ids.keys() >= set(label_set.labels):
        findings.warn(
            f"The labels are numbers, which the starting model read as ids: {first} was "
            f"{quote(earlier.label_ids[first])}. Here they are new labels. To keep the names, set label_file."
        )
    elif not is_new and earlier.multi_label != label_set.multi_label:
        kind = "multi-label" if earlier.multi_label else "single-label"
        fix = " To keep it so, set multi_label to true." * earlier.multi_label
        findings.warn(f"The starting model is {kind}, and the new one will not be.{fix}")


def check_starting_model(settings: Settings, model: ModelSource, findings: Findings) -> None:
    """What the file lacks is not inherited, so the new model may read less than the earlier one."""
    if not (earlier := _earlier_classifier(model)):
        return
    lost = [f"the column {quote(name)}" for name in earlier.other_cols if name not in settings.input_cols]
    if (
        earlier.labels
        and not (Path(model.checkpoint).parent / TRAINED_ROWS).exists()
        and Path(model.checkpoint).name == "model_out"
    ):
        findings.note(
            "The starting model has no record of its training rows. If any are scored here, the score is too high."
        )
    if earlier.long_text != "truncate" and settings.long_text == "truncate":
        lost.append(f"long texts by {earlier.long_text}")
    if lost:
        findings.warn(
            f"The starting model read {listing(lost)}, and this job does not. "
            "To keep them, give the same columns and settings as in its training."
        )
