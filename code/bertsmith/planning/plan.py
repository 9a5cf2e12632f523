"""The plan of a job, for `check`, `train` and `submit` alike.

A setting that was not given comes from the task, the starting model, the data and the model, in that order. Nothing
after the plan changes a setting or applies a default.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from bertsmith.data.rows import LabelSet
from bertsmith.data.saved_plan import SavedPlan
from bertsmith.errors import Findings
from bertsmith.files import Inputs
from bertsmith.job import ChoiceSample
from bertsmith.models.source import ModelSource, find_model
from bertsmith.planning.candidates import Start, check_model, default_starts, further_starts, prepare_candidates
from bertsmith.planning.defaults import data_defaults
from bertsmith.planning.gpu_use import Cluster, check_batch, check_cluster
from bertsmith.planning.inheritance import read_inheriting
from bertsmith.planning.prepare import PreparedModel
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import MODEL_KEYS, Settings
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Dataset

# With one of these at its default for want of a valid value, further faults would be false alarms.
DATA_KEYS = {
    *("train_file", "text_col", "label_col", "targets", "label_separator"),
    *("header", "encoding", "delimiter", "quoting"),
}


@dataclass(frozen=True)
class DataSummary:
    """What remains of the data once its rows are in the token store. All but the labels are by split."""

    names: Mapping[str, str]
    rows: Mapping[str, int]
    label_counts: Mapping[str, Mapping[str, Mapping[str, int]]]  # these two are by target first
    label_sets: Mapping[str, LabelSet | None]
    is_corpus: bool


@dataclass(frozen=True)
class Plan:
    """As much as could be settled. A job can run only if the findings have no error."""

    findings: Findings
    origins: Mapping[str, str] = field(default_factory=dict)  # of the settings that were given or inherited
    data: DataSummary | None = None
    model: ModelSource | None = None  # the first candidate's, which is known even if the data is at fault
    candidates: tuple[PreparedModel, ...] = ()  # several only where validation is to choose among them
    sample: ChoiceSample | None = None  # on which it chooses


def plan(
    asked: Resolved,
    inputs: Inputs,
    cluster: Cluster | Callable[[], Cluster],
    scratch: Path,
    findings: Findings,
    saved: SavedPlan | None = None,
) -> Plan:
    """The quick checks come first, and report all their faults at once. They need neither transformers nor torch.

    A cluster that takes time to detect is given as a function, which is called only once they have passed.
    With `saved`, the job keeps the defaults and the split of a checkpoint.
    """
    resolved, dataset, starts = _find_data_and_starts(asked, inputs, scratch, findings, saved)
    for start in starts:
        with findings.collecting():
            check_model(start.resolved.settings, start.model, findings)
    if isinstance(cluster, Cluster):
        check_cluster(resolved.settings, cluster, findings)

    candidates: list[PreparedModel] = []
    sample = None
    if dataset and starts and not findings.errors and not findings.is_sample:
        with findings.collecting():
            if not isinstance(cluster, Cluster):
                cluster = cluster()
                check_cluster(resolved.settings, cluster, findings)
            replicas = cluster.replicas(resolved.settings)
            with _without_torch():
                candidates, sample = prepare_candidates(starts, dataset, replicas, scratch, findings, saved)
            check_batch(candidates[0].settings, candidates[0].prepared, cluster, findings)

    data = _summarize(dataset, resolved.settings) if dataset else None
    return Plan(findings, resolved.origins, data, starts[0].model if starts else None, tuple(candidates), sample)


def _find_data_and_starts(
    asked: Resolved, inputs: Inputs, scratch: Path, findings: Findings, saved: SavedPlan | None
) -> tuple[Resolved, Dataset | None, list[Start]]:
    """A named model is found before the data, which may be read as that model's was. A default suits the data."""
    resolved = asked.pinning(saved.defaults(asked, 0)).following(saved.conventions) if saved else asked
    can_find = resolved.faulty.isdisjoint(MODEL_KEYS)
    is_named = "model" in inputs.channels or not resolved.decided.isdisjoint({*MODEL_KEYS, "model_candidates"})
    model: ModelSource | None = None
    dataset: Dataset | None = None

    of_model = Findings()  # reported after those of the data
    if can_find and is_named:
        with of_model.collecting():
            model = find_model(resolved.settings, inputs, scratch, of_model)
    if resolved.faulty.isdisjoint(DATA_KEYS):
        resolved, dataset = read_inheriting(resolved, model, inputs, findings)
    findings.extend(of_model)

    starts = []
    if model:
        starts = [Start(resolved, model), *further_starts(asked, resolved, inputs, scratch, findings, saved)]
    elif can_find and not is_named:
        with findings.collecting():
            starts = default_starts(resolved, dataset, inputs, scratch, findings)
        if saved:  # of a release whose jobs chose no model
            starts = starts[:1]
    starts = [replace(start, resolved=_with_data_defaults(start.resolved, dataset)) for start in starts]
    return starts[0].resolved if starts else _with_data_defaults(resolved, dataset), dataset, starts


def _with_data_defaults(resolved: Resolved, dataset: Dataset | None) -> Resolved:
    settings = resolved.settings
    return resolved.with_defaults(data_defaults(settings, TASKS[settings.task], dataset)) if dataset else resolved


def _summarize(dataset: Dataset, settings: Settings) -> DataSummary:
    return DataSummary(
        names={split: rows.name for split, rows in dataset.splits.items()},
        rows={split: len(rows) for split, rows in dataset.splits.items()},
        label_counts={target: dataset.label_counts(target) for target in dataset.label_sets},
        label_sets=dataset.label_sets,
        is_corpus=TASKS[settings.task].is_language_model,
    )


@contextmanager
def _without_torch() -> Iterator[None]:
    """transformers imports torch if it can, which doubles the time to load a tokenizer."""
    if "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
