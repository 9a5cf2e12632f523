"""Deciding which rows are trained on and which are scored. A row that a model has learned from is never scored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from bertsmith.data.holdout import hold_out_of_people
from bertsmith.data.rows import Rows
from bertsmith.data.saved_plan import Holdout, SavedPlan, SavedSplit
from bertsmith.data.table import Indices, Mask
from bertsmith.errors import Findings, plural
from bertsmith.models.source import ModelSource
from bertsmith.models.trained_rows import TrainedRows, lacks_record
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import EvaluatedModel


@dataclass(frozen=True)
class Partition:
    splits: Mapping[str, Rows]  # by file
    scored: Mask  # of the training file's rows: held out or, with folds, in one of them
    folds: Indices  # empty without cross-validation
    trained_on: TrainedRows  # with those of the starting model
    repeated_rows: Mapping[str, int]  # by split: how many are not scored, because they repeat a training row
    split: SavedSplit

    @property
    def val_rows(self) -> int:
        return int(self.scored.sum()) or len(self.splits.get("val", ()))


def partition_rows(
    splits: Mapping[str, Rows],
    settings: Settings,
    model: ModelSource,
    findings: Findings,
    saved: SavedPlan | None,
    learns: bool = True,
) -> Partition:
    """A resumed job keeps the split that it `saved`. One that `learns` nothing keeps the starting weights."""
    train = splits["train"]
    trained_on = TrainedRows.of_model(Path(model.checkpoint))
    seen = np.zeros(len(train), bool) if "val" in splits else trained_on.holds(train)
    earlier = saved.split_of(splits, seen, settings) if saved else None
    holdout = earlier.holdout() if earlier else _hold_out(splits, seen, settings, findings)
    _report_holdout(train, seen, holdout, findings)
    learned = train.labelled & learns
    if not holdout.cross_validates:
        learned &= ~holdout.scored
    trained_on = trained_on.including(train, learned)

    kept = dict(splits)
    repeats: dict[str, Mask] = {}
    if "val" in splits:
        val = splits["val"]
        found = _repeats(val, train, learned, trained_on)
        repeats["val"] = earlier.repeated_in_val() if earlier else found
        kept["val"] = val.keep(~repeats["val"])
        _report_repeats(val, found & ~repeats["val"], "This job began with them, so they inflate its score.", findings)
    if "test" in splits:
        repeats["test"] = _repeats(splits["test"], train, learned, trained_on)
        kept["test"] = replace(splits["test"], repeated=repeats["test"])
    for split, repeated in repeats.items():
        _report_repeats(splits[split], repeated, _outcome(splits[split], repeated), findings)

    partition = Partition(
        splits=kept,
        scored=holdout.scored,
        folds=holdout.folds,
        trained_on=trained_on,
        repeated_rows={split: int(repeated.sum()) for split, repeated in repeats.items()},
        split=SavedSplit.of(splits, holdout, repeats.get("val", np.zeros(0, bool))),
    )
    _require_scores(partition, settings, findings)
    return partition


def mark_repeats(model: EvaluatedModel, rows: Rows, findings: Findings) -> Rows:
    """For `evaluate`."""
    if lacks_record(model.saved.checkpoint):
        findings.warn(
            f"The model {model.title} has no record of its training rows. If any are here, its score is too high."
        )
    repeated = TrainedRows.of_model(model.saved.checkpoint).holds(rows) & rows.labelled
    if repeated.any():
        cause = f"The model {model.title} was trained on the text"
        findings.warnings.append(rows.locations.fault(np.flatnonzero(repeated), cause, _outcome(rows, repeated)))
    return replace(rows, repeated=repeated)


def _hold_out(splits: Mapping[str, Rows], seen: Mask, settings: Settings, findings: Findings) -> Holdout:
    if "val" not in splits:
        return hold_out_of_people(splits["train"], seen, settings, findings)
    if settings.folds:
        findings.warn("folds is ignored, because the job has validation rows.")
    return Holdout(np.zeros(len(splits["train"]), bool))


def _report_holdout(train: Rows, seen: Mask, holdout: Holdout, findings: Findings) -> None:
    if (seen & holdout.scored).any():  # only in a split that a checkpoint saved
        findings.warn("The starting model was trained on the validation rows too, which inflates the score.")
    elif seen.any():
        report = findings.note if holdout.scored.any() else findings.warn
        report(f"The starting model was trained on {plural(int(seen.sum()), 'row')}, so those are not scored.")
    if scored := int(holdout.scored.sum()):
        how = (
            f"scored by cross-validation in {holdout.folds.max() + 1} folds" if holdout.cross_validates else "held out"
        )
        findings.note(f"There is no validation file, so {plural(scored, 'row')} will be {how}.", train.name)


def _require_scores(partition: Partition, settings: Settings, findings: Findings) -> None:
    test = partition.splits.get("test")
    has_score = partition.val_rows or (test is not None and test.scored.any())
    if settings.min_score is not None and not has_score:
        findings.error(
            "min_score needs labelled validation or test rows that are new to the model. Set val_file, or add rows."
        )


def _repeats(rows: Rows, train: Rows, learned: Mask, trained_on: TrainedRows) -> Mask:
    return (trained_on.holds(rows) | shares_a_group(rows, train, learned)) & rows.labelled


def shares_a_group(rows: Rows, train: Rows, learned: Mask) -> Mask:
    if rows.groups is None or train.groups is None:
        return np.zeros(len(rows), bool)
    is_learned = pc.is_in(rows.groups, train.groups.filter(learned).unique())
    return pc.and_(is_learned, pc.not_equal(rows.groups, "")).to_numpy()


def _report_repeats(rows: Rows, repeated: Mask, outcome: str, findings: Findings) -> None:
    if repeated.any():
        also = "" if rows.groups is None else ", or a value of group_col,"
        cause = f"A text{also} that the model is trained on appears again, perhaps as a near repeat,"
        findings.warnings.append(rows.locations.fault(np.flatnonzero(repeated), cause, outcome))


def _outcome(rows: Rows, repeated: Mask) -> str:
    if (rows.labelled & ~repeated).any():
        return "Left out of every score, which they would inflate."
    return "No other row is left, so this file gives no score. Label some new rows."
