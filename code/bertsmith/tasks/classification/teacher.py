"""A classifier beside the source of its weak labels, on the rows that both a person and that teacher labelled."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bertsmith.errors import plural
from bertsmith.job import Metrics
from bertsmith.tasks.classification.metrics import MACRO_F1, tally_of
from bertsmith.tasks.classification.results import ClassResult
from bertsmith.tasks.supervised.metrics import Interval
from bertsmith.tasks.supervised.side_rows import NOT_ASKED, TEACHER

NOT_COMPARED = "No scored row is in the weak file too, so the model is not compared with its teacher."


@dataclass(frozen=True)
class TeacherComparison:
    rows: int
    score: Metrics  # the teacher's
    own_score: Metrics
    interval: Interval  # of the model's lead in macro F1

    @property
    def sentence(self) -> str:
        standing = "not clearly different from"
        if self.interval[0] > 0:
            standing = "better than"
        elif self.interval[1] < 0:
            standing = "worse than"
        ours, theirs = self.own_score, self.score
        return (
            f"On the {plural(self.rows, 'row')} that both a person and the weak file labelled, the model is {standing} "
            f"its teacher: macro F1 is {ours['f1_macro']:.3f} against {theirs['f1_macro']:.3f}, and accuracy "
            f"{ours['accuracy']:.1%} against {theirs['accuracy']:.1%}."
        )


def compare_with_teacher(results: Iterable[ClassResult]) -> TeacherComparison | None:
    """On all of these splits together. The model has not trained on the teacher's label for any of their rows."""
    ours, theirs = [], []
    for result in results:
        answers = result.store.gather(TEACHER, result.scored)
        chosen = np.zeros_like(result.truth)
        is_asked = np.array([NOT_ASKED not in labels for labels in answers], bool)
        for index in np.flatnonzero(is_asked):
            chosen[index, answers[index]] = True
        ours.append(result.tally()[is_asked])
        theirs.append(tally_of(result.truth, chosen)[is_asked])
    if not sum(map(len, ours)):
        return None
    own, other = np.concatenate(ours), np.concatenate(theirs)
    return TeacherComparison(
        len(own), MACRO_F1.figures(other), MACRO_F1.figures(own), MACRO_F1.lead_interval(own, other)
    )
