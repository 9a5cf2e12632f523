"""Labelled rows: reading and checking them, for a job or for `evaluate`, then splitting and tokenizing them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from bertsmith.data.checks import check_lengths, check_texts, detect_language, unreadable_texts
from bertsmith.data.columns import fit_columns
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.labelling_files import read_labelled, read_with_sides
from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.saved_plan import SavedPlan
from bertsmith.data.sources import find_sources
from bertsmith.data.splits import read_table, read_tables
from bertsmith.data.store import Store, write_store
from bertsmith.data.table import FileFormat
from bertsmith.errors import Findings, names
from bertsmith.files import Inputs
from bertsmith.job import FOLDS
from bertsmith.models.config import position_limit
from bertsmith.models.layout import TRAINED_ROWS
from bertsmith.models.manifest import Manifest
from bertsmith.models.source import ModelSource
from bertsmith.settings.by_target import about_target, file_suffixes
from bertsmith.settings.schema import SIDE_KEYS, Settings
from bertsmith.tasks.base import EvaluatedModel, Tokenized
from bertsmith.tasks.partition import Partition, mark_repeats, partition_rows
from bertsmith.tasks.retraining import check_labels_stay, earlier_manifests
from bertsmith.tasks.supervised.corrections import read_corrections
from bertsmith.tasks.supervised.row_reading import read_rows
from bertsmith.tasks.supervised.side_rows import labelled_splits, splits_and_pool
from bertsmith.tasks.supervised.spec import SupervisedSpec
from bertsmith.tasks.supervised.targets import LABEL_TEXTS, UNLABELLED, Reading, Targets


@dataclass(frozen=True)
class LabelledDataset:
    spec: SupervisedSpec
    targets: Mapping[str, Targets]  # by name
    splits: Mapping[str, Rows]
    extra_rows: Mapping[str, Rows | None]
    training_format: FileFormat

    @property
    def label_sets(self) -> dict[str, LabelSet | None]:
        return {name: each.label_set for name, each in self.targets.items()}

    def with_label_set(self, target: str, label_set: LabelSet) -> Self:
        return replace(self, targets={**self.targets, target: replace(self.targets[target], label_set=label_set)})

    def language(self) -> str | None:
        train = self.splits.get("train")
        return detect_language(train.texts) if train else None

    def label_counts(self, target: str) -> dict[str, dict[str, int]]:
        by_split = {split: self.targets[target].counts(rows.of_target(target)) for split, rows in self.splits.items()}
        return {split: counts for split, counts in by_split.items() if counts is not None}

    def tokenize(
        self,
        settings: Settings,
        tokenizer: Any,
        config: FeatureConfig,
        model: ModelSource,
        scratch: Path,
        findings: Findings,
        saved: SavedPlan | None,
    ) -> Tokenized:
        self.spec.pipeline_class.check_tokenizer(tokenizer, model.title)
        earlier = earlier_manifests(model, settings)
        learns = self._check_start(settings, earlier, findings)
        partition = partition_rows(self.splits, settings, model, findings, saved, learns)
        train = self.splits["train"]
        val = partition.splits.get("val") or train.keep(partition.scored)
        options: dict[str, Any] = {"training_format": self.training_format}
        for name, own_settings in settings.by_target.items():
            each = self.targets[name]
            with about_target(name, findings) as own:
                each.check_validation(train.having(name), val.having(name), own_settings, earlier.get(name), own)
                options |= each.feature_options(train, own)
        config = config.model_copy(update=options)
        tokenized = self._write_stores(partition, settings, tokenizer, config, model, scratch, findings)
        for each in self.targets.values():
            for path in tokenized.stores.values():
                each.check_tokens(Store(path), findings)
        return tokenized

    def _check_start(self, settings: Settings, manifests: Mapping[str, Manifest], findings: Findings) -> bool:
        """Returns whether any head will learn from the rows."""
        learns = False
        for name, own_settings in settings.by_target.items():
            each, earlier = self.targets[name], manifests.get(name)
            with about_target(name, findings) as own:
                if earlier and each.label_set:
                    check_labels_stay(earlier, each.label_set.labels, each.listed, own)
                if earlier:
                    each.check_earlier(earlier, own)
                learns |= each.learns(own_settings, earlier, own)
        return learns

    def _write_stores(
        self,
        partition: Partition,
        settings: Settings,
        tokenizer: Any,
        config: FeatureConfig,
        model: ModelSource,
        scratch: Path,
        findings: Findings,
    ) -> Tokenized:
        splits = dict(partition.splits)
        folds = partition.folds
        whole = splits["train"]
        if partition.scored.any() and not folds.size:
            splits |= {"train": whole.keep(~partition.scored), "val": whole.keep(partition.scored)}
        columns = fit_columns(splits["train"].cells, settings.numeric_cols, settings.categorical_cols, findings)
        config = config.model_copy(update={"columns": columns})
        featurizer = self.spec.pipeline_class.featurizer_class(tokenizer, config)
        stores = {}
        for name, rows in {**splits, **self.extra_rows}.items():
            if rows:
                stores[name] = scratch / f"{name}.arrow"
                write_store(stores[name], rows, featurizer)
        extras = {name: stores.pop(name) for name in self.extra_rows if name in stores}
        partition.trained_on.save(extras.setdefault(TRAINED_ROWS, scratch / TRAINED_ROWS))
        if folds.size:
            np.save(extras.setdefault(FOLDS, scratch / f"{FOLDS}.npy"), folds)
        # The split is a copy of every text, which need not be in memory beside the store's pages.
        locations = {split: splits[split].locations for split in stores}
        del splits, rows
        pa.default_memory_pool().release_unused()
        limit = position_limit(model.config)
        truncated = {
            split: check_lengths(locations[split], Store(path), config, limit, findings)
            for split, path in stores.items()
        }
        added = featurizer.special_tokens.size
        if fault := unreadable_texts(whole, locations["train"], Store(stores["train"]), tokenizer.unk_token_id, added):
            (findings.errors if model.may_lack_the_language else findings.warnings).append(fault)
        fold_count = int(folds.max(initial=-1)) + 1
        return Tokenized(stores, config, fold_count, extras, partition.repeated_rows, truncated, partition.split)


def read_dataset(
    spec: SupervisedSpec, settings: Settings, inputs: Inputs, findings: Findings
) -> LabelledDataset | None:
    """None if the training file's labels cannot be read at all."""
    _check_columns(settings, findings)
    has_sides = any(getattr(settings, key) for key in SIDE_KEYS)
    sides = find_sources(settings, inputs, False, Findings()) if has_sides else {}  # reading the splits reports faults
    has_pool = "unlabelled_file" in spec.settings
    if has_pool:
        tables = read_with_sides(settings, inputs, sides, findings)
    else:
        tables = read_tables(settings, inputs, findings, spec.read_part)
    with findings.collecting():
        corrections = read_corrections(sides["corrections"], settings, findings) if "corrections" in sides else None
        if read := read_rows(spec, Reading(tables, settings, inputs), findings, corrections):
            targets, every = read
            multi_label = any(each.label_set and each.label_set.multi_label for each in targets.values())
            splits, pool = splits_and_pool(every, multi_label, findings) if has_pool else (labelled_splits(every), None)
            for name, own_settings in settings.by_target.items():
                with about_target(name, findings) as own:
                    targets[name].check({split: rows.having(name) for split, rows in splits.items()}, own_settings, own)
            check_texts(splits, findings)
            extra_rows = {**_label_texts(list(targets.values())), UNLABELLED: pool}
            return spec.relate(LabelledDataset(spec, targets, splits, extra_rows, tables["train"].format), findings)
    return None


def _label_texts(targets: Sequence[Targets]) -> dict[str, Rows | None]:
    """To tokenize beside the splits, by their names in `Prepared.extras`."""
    suffixes = file_suffixes(targets)
    return {LABEL_TEXTS + suffix: each.label_texts for each, suffix in zip(targets, suffixes, strict=True)}


def read_for_evaluation(
    spec: SupervisedSpec, model: EvaluatedModel, findings: Findings
) -> tuple[dict[str, LabelSet | None], Rows]:
    """As a job reads its test file, but with the model's labels."""
    reader = read_labelled if "unlabelled_file" in spec.settings else spec.read_part
    table = read_table(model.source, model.settings, findings, reader)
    findings.raise_errors()
    assert table is not None
    read = read_rows(spec, Reading({"test": table}, model.settings, model.inputs, model), findings)
    findings.raise_errors()
    assert read
    targets = read[0]
    rows = read[1]["test"]
    if not rows.labelled.any():
        message = f"No row has both a text and a label in {names(model.settings.label_col)}."
        findings.error(f"{message} To predict without labels, use predict.", rows.name)
        findings.raise_errors()
    for name, each in targets.items():
        with about_target(name, findings) as own:
            each.check_evaluated(rows.of_target(name), own)
    return {name: each.label_set for name, each in targets.items()}, mark_repeats(model, rows, findings)


def _check_columns(settings: Settings, findings: Findings) -> None:
    if both := [column for column in settings.input_cols if column in settings.label_col]:
        key = "text_col" if both[0] in settings.text_col else "the inputs"
        labels = "targets" if settings.targets else "label_col"
        findings.error(
            f"{names(both)} is in both {key} and {labels}, so the model would see the answer. Remove it from one."
        )
    if twice := [column for column, count in Counter(settings.input_cols).items() if count > 1]:
        findings.note(f"{names(twice)} is named as more than one kind of input, and is read as each.")
