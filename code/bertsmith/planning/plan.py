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
from bertsmith.errors import Findings, quote
from bertsmith.files import Inputs
from bertsmith.models.config import choose_length
from bertsmith.models.source import ModelSource, find_default_model, find_model
from bertsmith.planning.defaults import data_defaults
from bertsmith.planning.gpu_use import Cluster, check_batch, check_cluster
from bertsmith.planning.inheritance import read_inheriting
from bertsmith.planning.prepare import PreparedModel, prepare
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import MODEL_KEYS, Settings
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Dataset

# With one of these at its default for want of a valid value, further faults would be false alarms.
DATA_KEYS = {"train_file", "text_col", "label_col", "label_separator", "header", "encoding", "delimiter", "quoting"}

Start = tuple[Resolved, ModelSource]  # a model to start from, with its settings so far


@dataclass(frozen=True)
class DataSummary:
    """What remains of the data once its rows are in the token store. All but the labels are by split."""

    names: Mapping[str, str]
    rows: Mapping[str, int]
    label_counts: Mapping[str, Mapping[str, int]]
    label_set: LabelSet | None
    is_corpus: bool


@dataclass(frozen=True)
class Plan:
    """As much as could be settled. A job can run only if the findings have no error."""

    findings: Findings
    origins: Mapping[str, str] = field(default_factory=dict)  # of the settings that were given or inherited
    data: DataSummary | None = None
    model: ModelSource | None = None  # the first candidate's, which is known even if the data is at fault
    candidates: tuple[PreparedModel, ...] = ()  # several only where validation is to choose among them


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
    resolved = asked.pinning(saved.defaults(asked, 0)).following(saved.conventions) if saved else asked
    resolved, dataset, model = _find_data_and_model(resolved, inputs, scratch, findings)
    starts = _find_candidates(asked, (resolved, model), inputs, scratch, findings, saved) if model else []
    if isinstance(cluster, Cluster):
        check_cluster(resolved.settings, cluster, findings)

    candidates: list[PreparedModel] = []
    if dataset and starts and not findings.errors and not findings.is_sample:
        with findings.collecting():
            if not isinstance(cluster, Cluster):
                cluster = cluster()
                check_cluster(resolved.settings, cluster, findings)
            replicas = cluster.replicas(resolved.settings)
            with _without_torch():
                candidates = _prepare_all(starts, dataset, replicas, scratch, findings, saved)
            check_batch(candidates[0].settings, candidates[0].prepared, cluster, findings)

    data = _summarize(dataset, resolved.settings) if dataset else None
    return Plan(findings, resolved.origins, data, model, tuple(candidates))


def _find_data_and_model(
    resolved: Resolved, inputs: Inputs, scratch: Path, findings: Findings
) -> tuple[Resolved, Dataset | None, ModelSource | None]:
    """A named model is found before the data, which may be read as that model's was. A default suits the data."""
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
    if dataset:
        resolved = resolved.with_defaults(data_defaults(resolved.settings, TASKS[resolved.settings.task], dataset))
    findings.extend(of_model)
    if can_find and not is_named:
        with findings.collecting():
            model = _default_model(resolved.settings, dataset, inputs, scratch, findings)
            resolved = resolved.with_defaults({"model_name": model.title})
    return resolved, dataset, model


def _default_model(
    settings: Settings, dataset: Dataset | None, inputs: Inputs, scratch: Path, findings: Findings
) -> ModelSource:
    language = dataset.language() if dataset else None
    model = find_default_model(settings, language, inputs, scratch, findings)
    return replace(model, may_lack_the_language=True) if TASKS[settings.task].is_language_model else model


def _find_candidates(
    asked: Resolved, first: Start, inputs: Inputs, scratch: Path, findings: Findings, saved: SavedPlan | None
) -> list[Start]:
    """Each is checked against its config."""
    shared, _ = first
    starts = [first]
    for number, name in enumerate(shared.settings.model_candidates[1:], 1):
        own = shared.pinning(saved.defaults(asked, number)) if saved else shared
        own = own.with_values({"model_name": name})
        with findings.collecting():
            starts.append((own, find_model(own.settings, inputs, scratch / f"model-{number}", findings)))
    for own, model in starts:
        with findings.collecting():
            _check_model(own.settings, model, findings)
    return starts


def _check_model(settings: Settings, model: ModelSource, findings: Findings) -> None:
    spec = TASKS[settings.task]
    stated, actual = settings.model_type, str(model.config.get("model_type"))
    if stated and stated.lower().replace("_", "-") != actual.replace("_", "-"):
        findings.warn(
            f"model_type is {quote(stated)}, but {model.title} is {quote(actual)}. The checkpoint's own type is used."
        )
    if settings.lora_rank and not model.has_weights:
        findings.error("lora_rank freezes the model's weights, but from scratch they are random. Leave it out.")
    spec.check_model(settings, model, findings)
    choose_length(settings, model.config, model.title, "long_text" in spec.settings)


def _prepare_all(
    starts: list[Start], dataset: Dataset, replicas: int, scratch: Path, findings: Findings, saved: SavedPlan | None
) -> list[PreparedModel]:
    """Each candidate has its own settings, tokens and faults, but all are scored on the same rows."""
    (resolved, model), *others = starts
    candidates = [prepare(resolved, dataset, model, replicas, scratch, findings, saved)]
    for number, (own, model) in enumerate(others, 1):
        folder = scratch / f"tokens-{number}"
        folder.mkdir()
        with _about(model, findings) as of_model:
            candidates.append(prepare(own, dataset, model, replicas, folder, of_model, saved))
            if candidates[-1].split != candidates[0].split:
                of_model.error(
                    "One of model_candidates was trained on some of these rows, so the models would be scored on "
                    "different rows. Set val_file to new rows, or leave that model out."
                )
    return candidates


@contextmanager
def _about(model: ModelSource, findings: Findings) -> Iterator[Findings]:
    """Collects a further candidate's faults, and reports those that the first did not have, under its name."""
    own = Findings()
    with own.collecting():
        yield own
    for known, faults in ((findings.errors, own.errors), (findings.warnings, own.warnings)):
        new = [fault for fault in faults if fault not in known]
        known.extend(replace(fault, message=f"With {model.title}: {fault.message}") for fault in new)


def _summarize(dataset: Dataset, settings: Settings) -> DataSummary:
    return DataSummary(
        names={split: rows.name for split, rows in dataset.splits.items()},
        rows={split: len(rows) for split, rows in dataset.splits.items()},
        label_counts=dataset.label_counts(),
        label_set=dataset.label_set,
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
