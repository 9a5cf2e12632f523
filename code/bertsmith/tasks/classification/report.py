"""A classifier's part of report.html, its model card, and its prediction files."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from bertsmith.data.rows import POSITIVE, Example, LabelSet
from bertsmith.data.store import Store
from bertsmith.data.table import Mask
from bertsmith.files import write_csv
from bertsmith.report import Chart, ReportData, learning_curves, line_chart, write_page
from bertsmith.tasks.base import Cells
from bertsmith.tasks.classification.calibration import calibration_error, reliability
from bertsmith.tasks.classification.evaluate import ClassifierMetrics, SplitResult
from bertsmith.tasks.classification.explain import Explain, Span
from bertsmith.tasks.classification.headline import headline
from bertsmith.tasks.classification.metrics import Against, exact_match, widened
from bertsmith.tasks.classification.postprocessing import TOP_LABELS, PredictionArrays, labels_cell, ranked_cells

TEMPLATES = Path(__file__).with_name("templates")
MIN_IN_BIN = 5
CURVE_POINTS = 50


SHOWN_PAIRS, SHOWN_ROWS = 12, 20
SHOWN_CHARACTERS, MARKED_WORDS = 300, 3
MAX_LABELS_IN_MATRIX = 12
CONFIDENT = 0.7
MAX_LABELS_PAIRED = 5  # a row that is wrong in more than that many labels points to no pair


def write_report(
    path: Path,
    report: ReportData,
    metrics: ClassifierMetrics,
    explain: Explain,
    has_unlabelled: bool = False,
    against: Against | None = None,
    changed: Sequence[Cells] = (),
) -> None:
    main_metric, label_set = metrics.main_metric, metrics.label_set
    second = {"f1_micro": "micro F1"} if label_set.multi_label else {"accuracy": "accuracy"}
    details: dict[str, object] = {
        "headline": headline(report, metrics, has_unlabelled, against),
        "curves": learning_curves(report, "Validation", {"f1_macro": "macro F1", **second}),
        "against": against,
        "changed": changed,
    }
    if main_metric:
        result = metrics.splits[main_metric.split]
        details |= _calibration(result, label_set.multi_label) | {
            "labels": sorted(report.summary["per_label"].items(), key=lambda row: (row[1]["f1"] is None, row[1]["f1"])),
            "confusions": confusions(result, label_set.all_names),
            "matrix": confusion_matrix(result, label_set),
            "mistakes": confident_mistakes(list(metrics.splits.values()), label_set, explain),
            "abstaining": _abstaining(result) if metrics.decisions.abstention else None,
        }
    write_page(path, TEMPLATES / "report.html", report, main_metric=main_metric, decisions=metrics.decisions, **details)


def write_card(path: Path, report: ReportData, metrics: ClassifierMetrics) -> None:
    write_page(path, TEMPLATES / "card.md", report, main_metric=metrics.main_metric, decisions=metrics.decisions)


def _calibration(result: SplitResult, multi_label: bool) -> dict[str, object]:
    after, before = (
        reliability(each, result.truth, multi_label) for each in (result.cross_fitted.scores, result.uncalibrated)
    )
    series = {
        name: [(each.score, each.hit_rate) for each in bins if each.count >= MIN_IN_BIN]
        for name, bins in (("as served", after), ("uncalibrated", before))
    }
    chart = line_chart("Share that is right", "score", {**series, "ideal": [(0, 0), (1, 1)]})
    return {"reliability": chart, "uncalibrated_error": calibration_error(before)}


def _abstaining(result: SplitResult) -> Chart | None:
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


def confusions(result: SplitResult, names: Sequence[str]) -> list[Confusion]:
    """For multi-label, a label that was missed with one that was wrongly given to the same row."""
    truth, chosen = result.truth, widened(result.cross_fitted.chosen, result.truth)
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


def confusion_matrix(result: SplitResult, label_set: LabelSet) -> dict[str, list[int]]:
    """For each true label that has rows, how often each label was the answer."""
    if label_set.multi_label or len(label_set.all_names) > MAX_LABELS_IN_MATRIX:
        return {}
    counts = result.truth.T.astype(int) @ result.cross_fitted.chosen
    return {label: row.tolist() for label, row in zip(label_set.all_names, counts, strict=True) if row.any()}


def confident_mistakes(splits: Sequence[SplitResult], label_set: LabelSet, explain: Explain) -> list[Mistake]:
    def named(cells: Mask) -> list[str]:
        return [label_set.all_names[index] for index in np.flatnonzero(cells).tolist()]

    found = []
    for result in splits:
        predictions, known = result.cross_fitted, result.truth[:, : result.cross_fitted.scores.shape[1]]
        if label_set.multi_label:
            # Most labels are absent and score near 0, so only a label that the model insists on is telling.
            confidence = np.where(predictions.chosen & ~known, predictions.scores, 0).max(axis=1)
        else:
            confidence = np.where(
                known.any(axis=1) & (known != predictions.chosen).any(axis=1), predictions.scores.max(1), 0
            )
        worst = np.argsort(-confidence, kind="stable")[:SHOWN_ROWS]
        found += [(float(confidence[index]), result, index) for index in worst if confidence[index] >= CONFIDENT]

    def described(confidence: float, result: SplitResult, index: int) -> Mistake:
        row, truth, chosen = result.scored[[index]], result.truth[index], result.cross_fitted.chosen[index]
        (record,), (example,) = result.store.records(row), result.store.examples(row)
        pieces = _marked(example, partial(explain, labels=chosen & ~truth[: len(chosen)]))
        return Mistake(
            record["file"], record["row"], record.get("id", ""), pieces, named(truth), named(chosen), confidence
        )

    return [described(*each) for each in sorted(found, key=lambda each: -each[0])[:SHOWN_ROWS]]


def _marked(example: Example, explain: Callable[[Example], list[Span]]) -> list[tuple[str, bool]]:
    """Only what is shown is explained, which keeps the cost small."""
    shown = replace(example, text=example.text[:SHOWN_CHARACTERS], pair=example.pair[:SHOWN_CHARACTERS])
    spans, pieces = explain(shown)[:MARKED_WORDS], list[tuple[str, bool]]()
    strong = [span for span in spans if span["weight"] > max(0, spans[0]["weight"] / 3)]
    for column, text, whole in (("text", shown.text, example.text), ("text_pair", shown.pair, example.pair)):
        own = [span for span in strong if span.get("column", "text") == column]
        cuts = sorted([0, len(text), *(span[end] for span in own for end in ("start", "end"))])
        pieces += [(" / ", False)] * bool(pieces and text)
        pieces += [(text[start:end], index % 2 == 1) for index, (start, end) in enumerate(pairwise(cuts))]
        pieces += [("…", False)] * (text != whole)
    return pieces


def write_predictions(path: Path, store: Store, predictions: PredictionArrays, label_set: LabelSet) -> None:
    def records() -> Iterator[Cells]:
        for row, (source, truth) in enumerate(zip(store.records(), _truths(store, label_set), strict=True)):
            scores = zip(label_set.labels, predictions.scores[row].astype(np.float32), strict=True)
            by_label = {f"score_{label}": score for label, score in scores}
            yield {**source, "ground_truth": truth, "predicted": _predicted(predictions, row, label_set), **by_label}

    write_csv(path, records())


def write_test_result(path: Path, store: Store, predictions: PredictionArrays, label_set: LabelSet) -> None:
    def records() -> Iterator[Cells]:
        for row, (source, truth) in enumerate(zip(store.records(), _truths(store, label_set), strict=True)):
            scores = dict(zip(label_set.labels, predictions.scores[row].astype(np.float32), strict=True))
            ranking = ranked_cells(scores, TOP_LABELS)
            answer = dict.fromkeys(ranking) if predictions.abstained[row] else ranking
            record: Cells = {"text": source["text"], "ground_truth": truth, **answer}
            yield record | ({"id": source["id"]} if "id" in source else {})

    write_csv(path, records())


def _predicted(predictions: PredictionArrays, row: int, label_set: LabelSet) -> str:
    chosen = [label_set.labels[index] for index in np.flatnonzero(predictions.chosen[row])]
    return "" if predictions.abstained[row] else labels_cell(chosen, label_set.multi_label)


def _truths(store: Store, label_set: LabelSet) -> Iterator[str]:
    names = label_set.all_names
    for row, labelled in enumerate(store.labelled):
        present = np.flatnonzero(store.targets(np.array([row]), len(names))[0] >= POSITIVE)
        yield labels_cell([names[index] for index in present], label_set.multi_label) if labelled else ""
