"""Scoring a stored classifier on new rows, alone or against another. None of its training data is needed."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.store import Store, write_store
from bertsmith.data.table import Indices, Mask
from bertsmith.distributed import usable_device
from bertsmith.errors import Findings, UserError, not_finite, plural
from bertsmith.files import CHANGED_ROWS, PREDICTIONS, write_csv
from bertsmith.tasks.base import Cells, EvaluatedModel, Evaluation, Results
from bertsmith.tasks.classification.dataset import read_for_evaluation
from bertsmith.tasks.classification.evaluate import (
    ClassifierMetrics,
    SplitResult,
    below_min_score,
    score_lines,
    score_splits,
)
from bertsmith.tasks.classification.metrics import Against, difference_interval, exact_match, measure, score
from bertsmith.tasks.classification.model import load_torch_pipeline
from bertsmith.tasks.classification.pipeline import ClassificationPipeline
from bertsmith.tasks.classification.postprocessing import labels_cell
from bertsmith.tasks.classification.report import write_predictions, write_report
from bertsmith.tasks.comparing import CHANGED_HEADER, log_findings, match_labels, match_rows, row_counts


def evaluate_stored(model: EvaluatedModel, other: EvaluatedModel | None, scratch: Path, findings: Findings) -> Results:
    """The file is checked for both models before either is loaded."""
    if other and other.manifest.multi_label != model.manifest.multi_label:
        raise UserError("One model is single-label and the other multi-label, so their scores cannot be compared.")
    label_set, rows = read_for_evaluation(model, findings)
    other_data = read_for_evaluation(other, findings) if other else None
    log_findings(findings)
    scored, pipeline = _score(model, label_set, rows, scratch / "rows.arrow")
    result, against, changed = scored.splits["test"], None, list[Cells]()
    if other and other_data:
        against, changed = _compare(scored, _score(other, *other_data, scratch / "other.arrow")[0], other.title)

    def write_files(folder: Path) -> None:
        write_predictions(folder / PREDICTIONS, result.store, result.served, scored.label_set)
        if against:
            write_csv(folder / CHANGED_ROWS, changed, CHANGED_HEADER)

    least = model.settings.min_score
    return Results(
        summary=row_counts(result.store) | scored.summary(["test"]) | {"against": against and asdict(against)},
        log_lines=[*score_lines(scored), *([against.sentence] if against else [])],
        rejection=below_min_score(least, scored.main_metric) or _answers_too_many_unknown(least, result),
        write_predictions=write_files,
        write_report=partial(write_report, metrics=scored, explain=pipeline.explain, against=against, changed=changed),
    )


def _answers_too_many_unknown(least: float | None, result: SplitResult) -> str | None:
    """The headline leaves unknown labels out if the model may abstain. A gate must count those that it answered."""
    counted = ~(result.unknown & result.cross_fitted.abstained)
    if (
        least
        and counted.any()
        and (f1 := score(result.truth[counted], result.cross_fitted.chosen[counted]).f1_macro) < least
    ):
        return (
            f"The model is below min_score, {least:g}. It should have abstained on "
            f"{plural(int((counted & result.unknown).sum()), 'row')} with a label that it does not have. "
            f"With those counted as mistakes, macro F1 is {f1:.3f}."
        )
    return None


def _score(
    model: EvaluatedModel, label_set: LabelSet, rows: Rows, path: Path
) -> tuple[ClassifierMetrics, ClassificationPipeline]:
    pipeline = load_torch_pipeline(model.folder, model.manifest, usable_device(None))
    write_store(path, rows, pipeline.featurize)
    logits, distances = pipeline.forward(store := Store(path))
    if not np.isfinite(logits).all():
        raise not_finite(model.title)
    evaluation = Evaluation(measure(label_set, store, logits), logits, distances)
    return score_splits(label_set, model.manifest.decisions, {"test": store}, {"test": evaluation}, {}), pipeline


def _compare(ours: ClassifierMetrics, theirs: ClassifierMetrics, title: str) -> tuple[Against, list[Cells]]:
    """On the labels that both models know, matched by name."""
    own, other, multi_label = ours.splits["test"], theirs.splits["test"], ours.label_set.multi_label
    shared, other_shared = match_rows(own.store, other.store)
    labels, own_lacks, other_lacks = match_labels(ours.label_set.labels, theirs.label_set.labels)
    names = list(dict.fromkeys([*ours.label_set.all_names, *theirs.label_set.labels]))
    aligned = partial(_aligned, names)
    truth = aligned(own.truth[shared], ours.label_set.all_names)
    after = aligned(own.cross_fitted.chosen[shared], ours.label_set.labels)
    before = aligned(other.cross_fitted.chosen[other_shared], theirs.label_set.labels)
    is_known = np.isin(names, labels)
    if multi_label:
        truth, after, before = (each & is_known for each in (truth, after, before))
    else:  # to give such a row a label that the other model lacks is still a mistake
        kept = truth[:, is_known].any(axis=1)
        shared, truth, after, before = shared[kept], truth[kept], after[kept], before[kept]
    if not shared.size:
        raise UserError("No row has a label that both models know, so they cannot be compared.")
    is_right, was_right = exact_match(truth, after), exact_match(truth, before)
    differing: Indices = np.flatnonzero((after != before).any(axis=1))

    def changed_rows() -> Iterator[Cells]:
        for row, record in zip(differing, own.store.records(own.scored[shared[differing]]), strict=True):
            cells = {
                key: labels_cell([names[index] for index in np.flatnonzero(each[row])], multi_label)
                for key, each in (("label", truth), ("before", before), ("after", after))
            }
            outcome = "fixed" if is_right[row] else "broken" if was_right[row] else "still wrong"
            yield {"file": record["file"], "row": record["row"], "id": ""} | record | cells | {"outcome": outcome}

    against = Against(
        model=title,
        rows=len(shared),
        score=score(truth, before),
        own_score=score(truth, after),
        difference=score(truth, after).f1_macro - score(truth, before).f1_macro,
        interval=difference_interval(truth, after, before),
        changed=len(differing),
        fixed=int((is_right & ~was_right).sum()),
        broken=int((was_right & ~is_right).sum()),
        own_lacks=own_lacks,
        other_lacks=other_lacks,
    )
    return against, list(changed_rows())


def _aligned(names: list[str], cells: Mask, own_names: tuple[str, ...]) -> Mask:
    position, aligned = {name: index for index, name in enumerate(names)}, np.zeros((len(cells), len(names)), bool)
    aligned[:, [position[name] for name in own_names]] = cells
    return aligned
