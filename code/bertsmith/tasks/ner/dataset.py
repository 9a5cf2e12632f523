"""An entity model's data: texts with their spans."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data.checks import check_texts, detect_language
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.label_files import read_tag_names
from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.saved_plan import SavedPlan
from bertsmith.data.store import Store
from bertsmith.data.table import FileFormat, Indices, Mask, Table, fault_in_rows
from bertsmith.data.tags import labels_of
from bertsmith.errors import Findings, UserError, listing, names, quote, suggestion
from bertsmith.files import Inputs
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import DEFAULT_EPOCHS, Settings
from bertsmith.tasks.base import EvaluatedModel, Tokenized
from bertsmith.tasks.labelled import (
    RowLabels,
    make_rows,
    read_labelled,
    read_to_score,
    require_labelled,
    tokenize_splits,
)
from bertsmith.tasks.ner import require_offsets
from bertsmith.tasks.ner.annotations import Entity, read_entities
from bertsmith.tasks.ner.columns import read_part
from bertsmith.tasks.ner.featurizer import WordFeaturizer, words_of
from bertsmith.tasks.ner.spelling import merge_types, spelled_as
from bertsmith.tasks.ner.words import WORD, find_all, is_inside_word
from bertsmith.tasks.partition import mark_repeats, partition_rows
from bertsmith.tasks.retraining import check_labels_stay, earlier_model

ENTITIES = "entities"  # in Rows.lists and in the store: each one's start, end, and index in LabelSet.all_names
MAX_TYPES = 1000
RARE_ENTITIES = 10
BATCH_ROWS, BATCH_CHARACTERS = 16, 16_000
MIN_UPDATES, MAX_EPOCHS = 500, 20  # the head starts at random, and first learns to answer O everywhere
SAMPLE_ROWS, MIN_CUT, MIN_CUT_SHARE = 1000, 5, 0.02  # of entities that begin or end inside a word


@dataclass(frozen=True)
class EntityDataset:
    label_set: LabelSet
    splits: Mapping[str, Rows]
    training_format: FileFormat
    listed_types: Sequence[str] | None  # those of label_file

    def language(self) -> str | None:
        return detect_language(self.splits["train"].texts) if self.splits["train"] else None

    def label_counts(self) -> dict[str, dict[str, int]]:
        """Of entities, not of rows."""
        return {split: _counts(rows, self.label_set) for split, rows in self.splits.items()}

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
        require_offsets(tokenizer, model.title)
        check_labels_stay(earlier_model(model, "ner"), self.label_set.labels, self.listed_types, findings)
        learns = settings.epochs != 0 or bool(settings.max_steps)
        partition, train = partition_rows(self.splits, settings, model, findings, saved, learns), self.splits["train"]
        val = partition.splits.get("val") or train.keep(partition.scored)
        if len(val) and (absent := [label for label, count in _counts(val, self.label_set).items() if not count]):
            findings.warn(f"No validation row has {names(absent, 20)}, so the score does not measure that.", val.name)
        if by_subword := _often_cuts_words(train):
            findings.note("Many entities begin or end inside a word, so each token is tagged, and not each word.")
        config = config.model_copy(update={"training_format": self.training_format, "tags_subwords": by_subword})
        tokenized = tokenize_splits(
            partition, {}, settings, tokenizer, config, model, scratch, findings, WordFeaturizer
        )
        for path in tokenized.stores.values():
            _check_tokens(Store(path), findings)
        return tokenized


def default_schedule(settings: Settings, dataset: EntityDataset) -> dict[str, object]:
    if not (train := dataset.splits["train"]):
        return {}
    fitting = int(np.clip(BATCH_CHARACTERS // pc.mean(pc.utf8_length(train.texts)).as_py(), 2, BATCH_ROWS))
    batch_size, defaults = settings.global_batch_size or settings.train_batch_size or fitting, dict[str, object]()
    if not settings.train_batch_size:
        defaults["global_batch_size"] = batch_size
    if settings.epochs is None and not settings.max_steps:
        defaults["epochs"] = int(np.clip(ceil(MIN_UPDATES * batch_size / len(train)), DEFAULT_EPOCHS, MAX_EPOCHS))
    return defaults


def read_dataset(settings: Settings, inputs: Inputs, findings: Findings) -> EntityDataset | None:
    tables = read_labelled(settings, inputs, findings, read_part)
    tables = {split: table for split, table in tables.items() if table.has(settings.text_col)}
    tag_names = cache(partial(read_tag_names, settings, inputs, findings))
    entities = {split: _entities(table, settings, tag_names, findings) for split, table in tables.items()}
    if entities.get("train") is None:
        return None
    entities = merge_types(entities, tag_names, findings)
    found = {split: {each.label for row in rows or () for each in row or ()} for split, rows in entities.items()}
    label_set = LabelSet(
        tuple(sorted(found["train"])), False, tuple(sorted(set().union(*found.values()) - found["train"]))
    )
    if (count := len(label_set.all_names)) > MAX_TYPES:
        message = f"There are {count:,} types of entity, and the limit is {MAX_TYPES:,}. Is label_col right?"
        findings.error(message, tables["train"].name)
        return None
    entity_count = sum(len(row or ()) for row in entities["train"] or ())
    if entity_count >= 2 * RARE_ENTITIES and len(label_set.labels) > 0.9 * entity_count:  # then the types are texts
        findings.error("Almost every entity has a type of its own. Check label_col.", tables["train"].name)
        return None
    every = {
        split: _rows(table, split, entities[split], label_set, settings, findings) for split, table in tables.items()
    }
    splits = {split: rows if split == "test" else rows.keep(rows.labelled) for split, rows in every.items()}
    if not (label_set.labels or findings.errors):
        message = "No row has an entity, so there is nothing to learn. Check label_col."
        findings.error_of_all_rows(message, tables["train"].name)
    _check_types(splits, label_set, findings)
    check_texts(splits, findings)
    listed_types = labels_of(tuple(tag_names())) if settings.label_file else None
    return EntityDataset(label_set, splits, tables["train"].format, listed_types)


def read_for_evaluation(model: EvaluatedModel, findings: Findings) -> tuple[LabelSet, Rows]:
    table, labels = read_to_score(model, findings, read_part), model.manifest.labels
    entities = _entities(
        table, model.settings, partial(read_tag_names, model.settings, model.inputs, findings), findings
    )
    entities = spelled_as(labels, entities, findings)
    found = {each.label for row in entities or () for each in row or ()}
    label_set = LabelSet(labels, False, tuple(sorted(found - set(labels))))
    require_labelled(rows := _rows(table, "test", entities, label_set, model.settings, findings), findings)
    if found and found.isdisjoint(labels):
        message = f"No entity type is one of the model's, which are {names(labels, 5)}. Check the model and label_col."
        raise UserError(message, table.name, excerpt=f"The file's are {names(sorted(found), 5)}.")
    _check_unseen(rows, label_set, findings)
    return label_set, mark_repeats(model, rows, findings)


def entities_of(store: Store, rows: Indices) -> list[Indices]:
    return [each.reshape(-1, 3) for each in store.gather(ENTITIES, rows)]


def _entities(
    table: Table, settings: Settings, tag_names: Callable[[], Sequence[str]], findings: Findings
) -> list[list[Entity] | None] | None:
    return read_entities(table, settings, tag_names, findings) if table.has(settings.label_col) else None


def _rows(
    table: Table,
    split: str,
    entities: list[list[Entity] | None] | None,
    label_set: LabelSet,
    settings: Settings,
    findings: Findings,
) -> Rows:
    index, labels = {label: at for at, label in enumerate(label_set.all_names)}, None
    numbers = [[(*each[:2], index[each.label]) for each in row or ()] for row in entities or [None] * len(table)]
    if entities is not None:
        labelled = np.array([row is not None for row in entities], bool)
        pairs = np.array(sorted({(row, label) for row, each in enumerate(numbers) for *_, label in each}), int)
        present = sparse.csr_array(
            (np.ones(len(pairs), np.float32), tuple(pairs.reshape(-1, 2).T)), shape=(len(table), len(index))
        )
        labels = RowLabels(labelled, ~labelled & (not findings.errors), present)
    flat = pa.array([[number for each in row for number in each] for row in numbers], pa.list_(pa.int32()))
    return make_rows(table, split, labels, settings, findings, len(index), {ENTITIES: flat})


def _counts(rows: Rows, label_set: LabelSet) -> dict[str, int]:
    counts = Counter(rows.lists[ENTITIES].flatten().to_numpy()[2::3].tolist())
    return {name: counts[at] for at, name in enumerate(label_set.all_names) if counts[at] or name in label_set.labels}


def _check_types(splits: Mapping[str, Rows], label_set: LabelSet, findings: Findings) -> None:
    train = splits["train"]
    counts = _counts(train, label_set)
    findings.note(
        f"Each label's count is of entities, and not of rows. In all there are {sum(counts.values()):,}.", train.name
    )
    if rare := [f"{quote(label)} {count}" for label, count in counts.items() if count < RARE_ENTITIES]:
        fix = f"A type needs {RARE_ENTITIES} or more to be learned at all. Add some, or merge types."
        findings.warn(f"There are very few entities of some types: {listing(rare)}. {fix}", train.name)
    for rows in splits.values():
        _check_unseen(rows, label_set, findings)


def _check_unseen(rows: Rows, label_set: LabelSet, findings: Findings) -> None:
    if unseen := [label for label in _counts(rows, label_set) if label in label_set.unseen]:
        where = np.unique(rows.positives[:, len(label_set.labels) :].nonzero()[0])
        cause = f"The type {names(unseen)}, which the model is not trained on, appears"
        fix = f"These entities count as missed.{suggestion(unseen[0], label_set.labels)}"
        findings.warnings.append(rows.locations.fault(where, cause, fix))


def _is_cut(words: Indices, entities: Indices) -> Mask:
    """For each entity's start and end, whether it lies inside one of the words."""
    ends, after = entities[:, :2], np.searchsorted(words[:, 1], entities[:, :2], "right")
    return np.append(words[:, 0], np.iinfo(np.int32).max)[after] < ends


def _often_cuts_words(train: Rows) -> bool:
    """As in a language that joins endings to names, or where a name is marked without its @."""
    sample = train.keep(np.arange(len(train)) % ceil(len(train) / SAMPLE_ROWS) == 0)
    cut = total = 0
    for example, numbers in zip(sample.examples(slice(None)), sample.lists[ENTITIES].to_pylist(), strict=True):
        cut += int(_is_cut(find_all(WORD, example.text), np.array(numbers, int).reshape(-1, 3)).any(axis=1).sum())
        total += len(numbers) // 3
    return cut >= max(MIN_CUT, MIN_CUT_SHARE * total)


def _check_tokens(store: Store, findings: Findings) -> None:
    """A span that cuts through a word has been reported already."""
    rows, found = np.arange(len(store)), dict[str, list[tuple[int, str]]]()
    for row, words, entities in zip(rows, words_of(store, rows), entities_of(store, rows), strict=True):
        if entities.size and (is_cut := _is_cut(words, entities)).any():
            (record,) = store.records(rows[[row]])
            for entity, side in np.argwhere(is_cut):
                if not is_inside_word(record["text"], entities[entity, side]):
                    example = record["text"][entities[entity, 0] : entities[entity, 1]]
                    found.setdefault(record["file"], []).append((record["row"], example))
                    break
    for file, each in found.items():
        cause = "A span cuts through one of the model's tokens, a link or an @handle,"
        fix = "The model can only mark whole tokens, so it misses these. Another model's tokenizer may fit better."
        findings.warnings.append(
            fault_in_rows(file, [number for number, _ in each], cause, fix, f"The first is {quote(each[0][1])}.")
        )
