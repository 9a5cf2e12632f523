"""Where a model goes wrong: the labels it confuses, and rows whose own label is the likelier fault."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from bertsmith.data.table import Mask
from bertsmith.evaluation.assessment import Judged
from bertsmith.evaluation.metrics import widened

SHOWN_PAIRS, SHOWN_ROWS = 12, 20
CONFIDENT = 0.7
MOST_LABELS_PAIRED = 5  # a row that is wrong in more than that many labels points to no pair


@dataclass(frozen=True)
class Confusion:
    truth: str
    answer: str
    rows: int
    share: float  # of the rows with the true label


@dataclass(frozen=True)
class Suspect:
    file: str
    row: int
    text: str
    given: list[str]
    answer: list[str]
    confidence: float


def confusions(judged: Judged, names: Sequence[str]) -> list[Confusion]:
    """For multi-label, a label that was missed with one that was wrongly given to the same row."""
    truth, chosen = judged.truth, widened(judged.fair.chosen, judged.truth)
    pairs = Counter[tuple[int, int]]()
    for row in np.flatnonzero((truth != chosen).any(axis=1)):
        missed, added = np.flatnonzero(truth[row] & ~chosen[row]), np.flatnonzero(chosen[row] & ~truth[row])
        if max(len(missed), len(added)) <= MOST_LABELS_PAIRED:
            pairs.update(product(missed.tolist(), added.tolist()))
    support = truth.sum(axis=0)
    return [
        Confusion(names[true], names[given], count, count / support[true])
        for (true, given), count in pairs.most_common(SHOWN_PAIRS)
    ]


def suspects(splits: Sequence[Judged], names: Sequence[str], multi_label: bool) -> list[Suspect]:
    def named(cells: Mask) -> list[str]:
        return [names[index] for index in np.flatnonzero(cells).tolist()]

    found = []
    for judged in splits:
        answers, known = judged.fair, judged.truth[:, : judged.fair.scores.shape[1]]
        if multi_label:
            # Most labels are absent and score near 0, so only a label that the model insists on is telling.
            confidence = np.where(answers.chosen & ~known, answers.scores, 0).max(axis=1)
        else:
            confidence = np.where(known.any(axis=1) & (known != answers.chosen).any(axis=1), answers.scores.max(1), 0)
        worst = np.argsort(-confidence, kind="stable")[:SHOWN_ROWS]
        worst = worst[confidence[worst] >= CONFIDENT]
        for index, record in zip(worst, judged.store.records(judged.labelled[worst]), strict=True):
            given, answer = named(judged.truth[index]), named(answers.chosen[index])
            found.append(Suspect(record["file"], record["row"], record["text"], given, answer, confidence[index]))
    return sorted(found, key=lambda suspect: -suspect.confidence)[:SHOWN_ROWS]
