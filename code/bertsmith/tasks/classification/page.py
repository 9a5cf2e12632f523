"""A classifier's part of report.html, and its file of test results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product

import numpy as np

from bertsmith.data.rows import Example, LabelSet
from bertsmith.data.table import Matrix
from bertsmith.report import Chart, line_chart
from bertsmith.tasks.base import Cells
from bertsmith.tasks.classification.answers import log_odds
from bertsmith.tasks.classification.calibration import calibration_error, reliability
from bertsmith.tasks.classification.metrics import exact_match, widened
from bertsmith.tasks.classification.postprocessing import TOP_LABELS, ranked_cells, to_scores
from bertsmith.tasks.classification.results import ClassResult
from bertsmith.tasks.supervised.answers import Evidence
from bertsmith.tasks.supervised.reporter import Explain
from bertsmith.tasks.supervised.scorer import Scores

MIN_IN_BIN = 5
CURVE_POINTS = 50
SHOWN_PAIRS, SHOWN_ROWS = 12, 20
SHOWN_CHARACTERS, MARKED_WORDS = 300, 3
MAX_LABELS_IN_MATRIX = 12
CONFIDENT = 0.7
MAX_LABELS_PAIRED = 5  # a row that is wrong in more than that many labels points to no pair


def details(scores: Scores[ClassResult], explain: Explain) -> dict[str, object]:
    result = scores.headline
    if result is None:
        return {}
    label_set = result.target.labels
    return {
        **_calibration(result, label_set.multi_label),
        "confusions": confusions(result, label_set.all_names),
        "matrix": confusion_matrix(result, label_set),
        "mistakes": confident_mistakes(list(scores.splits.values()), explain),
        "abstaining": _abstaining(result) if result.target.manifest.decisions.abstention else None,
    }


def _calibration(result: ClassResult, multi_label: bool) -> dict[str, object]:
    after = reliability(result.cross_fitted.scores, result.truth, multi_label)
    before = reliability(to_scores(result.cross_fitted.logits, multi_label), result.truth, multi_label)
    series = {
        name: [(each.score, each.hit_rate) for each in bins if each.count >= MIN_IN_BIN]
        for name, bins in (("as served", after), ("uncalibrated", before))
    }
    chart = line_chart("Share that is right", "score", {**series, "ideal": [(0, 0), (1, 1)]})
    return {"reliability": chart, "uncalibrated_error": calibration_error(before)}


def _abstaining(result: ClassResult) -> Chart | None:
    right = exact_match(result.truth, result.cross_fitted.chosen)[
        np.argsort(-result.cross_fitted.confidence, kind="stable")
    ]
    counts = np.unique(np.linspace(0, len(right), CURVE_POINTS + 1)[1:].round().clip(min=1).astype(int))
    points = [(count / len(right), right[:count].mean()) for count in counts]
    return line_chart("Precision", "share of rows answered, most confident first", {"precision": points})


@dataclass(frozen=True)
class Confusion:
    truth: str
    answer: str
    rows: int
    share: float  # of the rows with the true label


@dataclass(frozen=True)
class Mistake:
    file: str
    row: int
    id: str
    pieces: list[tuple[str, bool]]  # the start of the text, and whether each piece of it is marked
    given: list[str]
    answer: list[str]
    confidence: float


def confusions(result: ClassResult, names: Sequence[str]) -> list[Confusion]:
    """For multi-label, a label that was missed with one that was wrongly given to the same row."""
    truth = result.truth
    chosen = widened(result.cross_fitted.chosen, result.truth)
    pairs = Counter[tuple[int, int]]()
    for row in np.flatnonzero((truth != chosen).any(axis=1)):
        missed, added = np.flatnonzero(truth[row] & ~chosen[row]), np.flatnonzero(chosen[row] & ~truth[row])
        if max(len(missed), len(added)) <= MAX_LABELS_PAIRED:
            pairs.update(product(missed.tolist(), added.tolist()))
    support = truth.sum(axis=0)
    return [
        Confusion(names[true], names[given], count, count / support[true])
        for (true, given), count in pairs.most_common(SHOWN_PAIRS)
    ]


def confusion_matrix(result: ClassResult, label_set: LabelSet) -> dict[str, list[int]]:
    """For each true label that has rows, how often each label was the answer."""
    if label_set.multi_label or len(label_set.all_names) > MAX_LABELS_IN_MATRIX:
        return {}
    counts = result.truth.T.astype(int) @ result.cross_fitted.chosen
    return {label: row.tolist() for label, row in zip(label_set.all_names, counts, strict=True) if row.any()}


def confident_mistakes(splits: Sequence[ClassResult], explain: Explain) -> list[Mistake]:
    found = []
    for result in splits:
        confidence = _confidence_in_mistakes(result)
        worst = np.argsort(-confidence, kind="stable")[:SHOWN_ROWS]
        found += [(float(confidence[index]), result, index) for index in worst if confidence[index] >= CONFIDENT]
    return [_mistake(*each, explain) for each in sorted(found, key=lambda each: -each[0])[:SHOWN_ROWS]]


def _confidence_in_mistakes(result: ClassResult) -> Matrix:
    """Zero for a row that is right."""
    answers = result.cross_fitted
    known = result.truth[:, : answers.scores.shape[1]]
    if result.target.labels.multi_label:
        # Most labels are absent and score near 0, so only a label that the model insists on is telling.
        return np.where(answers.chosen & ~known, answers.scores, 0).max(axis=1)
    is_mistaken = known.any(axis=1) & (known != answers.chosen).any(axis=1)
    return np.where(is_mistaken, (answers.scores * answers.chosen).sum(axis=1), 0)


def _mistake(confidence: float, result: ClassResult, index: int, explain: Explain) -> Mistake:
    truth = result.truth[index]
    chosen = result.cross_fitted.chosen[index]
    (record,) = result.store.records(result.scored[[index]])
    (example,) = result.store.examples(result.scored[[index]])
    evidence = partial(log_odds, result.target.manifest, chosen & ~truth[: len(chosen)])
    return Mistake(
        file=record["file"],
        row=record["row"],
        id=record.get("id", ""),
        pieces=_marked(example, evidence, explain),
        given=result.names_of(truth),
        answer=result.names_of(chosen),
        confidence=confidence,
    )


def _marked(example: Example, evidence: Evidence, explain: Explain) -> list[tuple[str, bool]]:
    """Only what is shown is explained, which keeps the cost small."""
    shown = replace(example, text=example.text[:SHOWN_CHARACTERS], pair=example.pair[:SHOWN_CHARACTERS])
    spans = explain(shown, evidence)[:MARKED_WORDS]
    strong = [span for span in spans if span["weight"] > max(0, spans[0]["weight"] / 3)]
    pieces: list[tuple[str, bool]] = []
    for column, text, whole in (("text", shown.text, example.text), ("text_pair", shown.pair, example.pair)):
        own = [span for span in strong if span.get("column", "text") == column]
        cuts = sorted([0, len(text), *(span[end] for span in own for end in ("start", "end"))])
        if pieces and text:
            pieces.append((" / ", False))
        pieces += [(text[start:end], index % 2 == 1) for index, (start, end) in enumerate(pairwise(cuts))]
        if text != whole:
            pieces.append(("…", False))
    return pieces


def ranked_records(result: ClassResult) -> Iterator[Cells]:
    """With the columns of fast-bert's test_result.csv."""
    served, labels = result.served, result.target.labels.labels
    for row, source in enumerate(result.store.records()):
        scores = dict(zip(labels, served.scores[row].astype(np.float32), strict=True))
        prediction = {"labels": result.names_of(served.chosen[row]), "scores": scores}
        ranking = ranked_cells(prediction, result.target.manifest, TOP_LABELS)
        answer = dict.fromkeys(ranking) if served.abstained[row] else ranking
        record: Cells = {"text": source["text"], "ground_truth": result.truth_cell(row), **answer}
        yield record | ({"id": source["id"]} if "id" in source else {})
