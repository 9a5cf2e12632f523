"""Scoring whole entities, the dictionary baseline, and the mistakes that the report shows."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith import stopping
from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.store import Store, write_store
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import usable_device
from bertsmith.errors import names
from bertsmith.job import Metrics
from bertsmith.tasks.base import Cells, EvaluatedModel, Evaluation
from bertsmith.tasks.evaluate import Scored, SplitResult, baseline_answers, main_metric
from bertsmith.tasks.metrics import Metric
from bertsmith.tasks.ner.dataset import entities_of
from bertsmith.tasks.ner.model import load_torch_pipeline
from bertsmith.tasks.ner.pipeline import Found, decode_rows
from bertsmith.tasks.ner.words import WORD

TEMPLATES = Path(__file__).with_name("templates")
SHIFTS = (0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, 2.5, 3.0)  # to take off the logit of O; a tie goes to the earlier
MIN_TUNING_ENTITIES, TUNING_FOLDS = 100, 5
DICTIONARY_ROWS, DICTIONARY_WORDS = 200_000, 20
SHOWN_ROWS, SHOWN_CHARACTERS, CONTEXT = 20, 400, 100

F1 = Metric(
    key="f1_micro",
    sign=1,
    of_ratio=lambda ratio: ratio,
    errors=lambda sums: sums[:, 1] - sums[:, 0],
    extremes=lambda sums: ((2, 2), (0, 2)),
    gate="f1_micro",
    titles={"f1_micro": "micro F1", "f1_macro": "macro F1", "precision": "precision", "recall": "recall"},
    baselines={"dictionary": "a dictionary of the training entities"},
)

Span = tuple[int, int, int]  # start, end and type


@dataclass(frozen=True)
class Answers:
    """The entities that were found in each row of a store. One is right if its start, end and type all are."""

    store: Store
    found: Sequence[Sequence[Found]]
    names: tuple[str, ...]

    @cached_property
    def scored(self) -> Indices:
        return np.flatnonzero(self.store.scored)

    @cached_property
    def pairs(self) -> list[tuple[set[Span], set[Span]]]:
        """The true entities and the found ones, of each scored row."""
        truths = (each.tolist() for each in entities_of(self.store, self.scored))
        return [
            ({(start, end, label) for start, end, label in truth}, {each[:3] for each in self.found[row]})
            for row, truth in zip(self.scored, truths, strict=True)
        ]

    @property
    def sums(self) -> Matrix:
        return _sums(self.pairs)

    def sums_of_labels(self, labels: Collection[str]) -> Matrix:
        kept = {at for at, name in enumerate(self.names) if name in labels}
        return _sums([[{span for span in spans if span[2] in kept} for spans in pair] for pair in self.pairs])

    def per_label(self) -> dict[str, dict[str, Any]]:
        """Of the types that are in the rows or in the answers."""
        support, given, hits = Counter[int](), Counter[int](), Counter[int]()
        for true, found in self.pairs:
            for counter, spans in ((support, true), (given, found), (hits, true & found)):
                counter.update(label for *_, label in spans)
        return {
            self.names[at]: {
                "support": support[at],
                "predicted": given[at],
                **_ratios(hits[at], support[at], given[at]),
            }
            for at in sorted(support | given)
        }

    def metrics(self) -> Metrics:
        if not self.pairs:
            return {}
        totals = (sum(map(len, side)) for side in zip(*((a & b, a, b) for a, b in self.pairs), strict=True))
        micro, by_label = _ratios(*totals), [row["f1"] for row in self.per_label().values()]
        return {"f1_micro": micro.pop("f1"), "f1_macro": float(np.mean(by_label)) if by_label else 0.0, **micro}

    def result(self) -> SplitResult:
        is_labelled = self.store.labelled

        def cells(row: int) -> Cells:
            (record,), (truth,) = self.store.records(np.array([row])), entities_of(self.store, np.array([row]))

            def cell(spans: Sequence[Sequence[Any]]) -> str:
                entities = [
                    {"start": start, "end": end, "text": record["text"][start:end], "label": self.names[label]}
                    for start, end, label, *_ in spans
                ]
                return json.dumps(entities, ensure_ascii=False)

            return {
                "ground_truth": cell(truth.tolist()) if is_labelled[row] else "",
                "predicted": cell(self.found[row]),
            }

        return SplitResult(self.store, self.metrics(), self.sums, cells, sums_of_labels=self.sums_of_labels)


def _sums(pairs: Sequence[Sequence[set[Span]]]) -> Matrix:
    return np.array([(2 * len(true & found), len(true) + len(found)) for true, found in pairs], float).reshape(-1, 2)


def _ratios(hits: int, support: int, given: int) -> Metrics:
    f1 = 2 * hits / max(1, support + given)
    return {"precision": hits / given if given else None, "recall": hits / support if support else None, "f1": f1}


def shifted(logits: Matrix, shift: float) -> Matrix:
    return logits - np.eye(1, logits.shape[1], dtype=logits.dtype) * shift


def tune_shift(store: Store, logits: Matrix, labels: tuple[str, ...]) -> tuple[float, Answers]:
    """What to take off the logit of O for the best F1. Cross-entropy leaves a model too slow to mark new names.

    Also returns the answers, each by a shift that was chosen without its row.
    """
    plain = Answers(store, decode_rows(store, logits), labels)
    if sum(len(true) for true, _ in plain.pairs) < MIN_TUNING_ENTITIES or stopping.requested():
        return 0.0, plain
    answers = [plain, *(Answers(store, decode_rows(store, shifted(logits, each)), labels) for each in SHIFTS[1:])]
    sums, folds = [each.sums for each in answers], np.arange(len(store)) % TUNING_FOLDS

    def best(rows: Any) -> int:
        return int(np.argmax([F1.value(each[rows]) for each in sums]))

    choices = [answers[best(folds != fold)] for fold in range(TUNING_FOLDS)]
    return SHIFTS[best(slice(None))], replace(plain, found=[choices[fold].found[row] for row, fold in enumerate(folds)])


def score_splits(
    answers: Mapping[str, Answers], evaluations: Mapping[str, Evaluation], label_set: LabelSet, train: Store | None
) -> Scored:
    splits = {split: each.result() for split, each in answers.items()}
    for split, each in evaluations.items():
        splits[split] = replace(splits[split], metrics=each.metrics | splits[split].metrics, folds=each.folds)

    def baselines(result: SplitResult) -> dict[str, SplitResult]:
        if train is None:
            return {}
        found = baseline_answers(partial(_look_up, train, result.store), train, result)
        return {"dictionary": Answers(result.store, found, label_set.all_names).result()}

    main, paragraph = (
        main_metric(F1, splits, baselines),
        f"This model marks entities in a text: {names(label_set.labels, 6)}.",
    )
    per_label, mistakes = (answers[main.split].per_label(), list(_mistakes(answers[main.split]))) if main else ({}, [])
    if main:
        paragraph += (
            f" It finds {main.model['recall'] or 0:.1%} of them, and {main.model['precision'] or 0:.1%} of what it "
            "marks is exactly right."
        )
    summary = {"labels": label_set.labels, "per_label": per_label}
    return Scored(F1, splits, main, TEMPLATES, paragraph, {"mistakes": mistakes}, summary)


def score_stored(model: EvaluatedModel, data: tuple[LabelSet, Rows], path: Path) -> Scored:
    (label_set, rows), pipeline = data, load_torch_pipeline(model.folder, model.manifest, usable_device(None))
    write_store(path, rows, pipeline.featurize)
    store = Store(path)
    return score_splits({"test": Answers(store, pipeline.find(store), label_set.all_names)}, {}, label_set, None)


def _look_up(train: Store, scored: Store, training_rows: Indices, rows: Indices) -> list[list[Found]]:
    """From left to right, the longest run of words that was an entity in training, with its commonest type."""
    sample, types = (
        training_rows[:: 1 + len(training_rows) // DICTIONARY_ROWS],
        defaultdict[tuple[str, ...], Counter[int]](Counter),
    )
    for record, entities in zip(train.records(sample), entities_of(train, sample), strict=True):
        for start, end, label in entities.tolist():
            types[tuple(WORD.findall(record["text"][start:end]))][label] += 1
    first_words = {words[0] for words in types if words}

    def entities_in(text: str) -> Iterator[Found]:
        matches, free = list(WORD.finditer(text)), 0
        words = tuple(match[0] for match in matches)
        for first in (at for at, word in enumerate(words) if word in first_words):
            stops = range(min(len(words), first + DICTIONARY_WORDS), first, -1) if first >= free else ()
            if stop := next((stop for stop in stops if words[first:stop] in types), None):
                yield (
                    matches[first].start(),
                    matches[stop - 1].end(),
                    types[words[first:stop]].most_common(1)[0][0],
                    1.0,
                )
                free = stop

    return [list(entities_in(record["text"])) for record in scored.records(rows)]


def _mistakes(answers: Answers) -> Iterator[dict[str, Any]]:
    """The rows with the most, each around its first."""
    errors = F1.errors(answers.sums)
    worst = [index for index in np.argsort(-errors, kind="stable")[:SHOWN_ROWS] if errors[index]]
    for index, record in zip(worst, answers.store.records(answers.scored[worst]), strict=True):
        (true, found), text = answers.pairs[index], record["text"]
        start = max(0, min(true ^ found)[0] - CONTEXT) if len(text) > SHOWN_CHARACTERS else 0
        pieces = partial(_pieces, text, start, start + SHOWN_CHARACTERS, true & found, answers.names)
        yield {"id": ""} | record | {"true": list(pieces(true)), "found": list(pieces(found))}


def _pieces(
    text: str, start: int, stop: int, right: set[Span], labels: Sequence[str], spans: set[Span]
) -> Iterator[tuple[str, str | None, bool]]:
    """That part of the text, cut at the spans. A marked piece has its type, and whether it is right."""
    yield "…" * (start > 0), None, False
    for span in sorted(spans):
        if span[1] > start and span[0] < stop:
            yield text[start : span[0]], None, False
            yield text[max(start, span[0]) : (start := min(stop, span[1]))], labels[span[2]], span in right
    yield text[start:stop] + "…" * (stop < len(text)), None, False
