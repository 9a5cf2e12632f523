"""The models that a job may train: finding them, checking them, and preparing the job for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bertsmith.data.saved_plan import SavedPlan
from bertsmith.errors import Findings, UserError, quote
from bertsmith.files import Inputs
from bertsmith.job import ChoiceSample
from bertsmith.models.config import choose_length
from bertsmith.models.depth import check_layers
from bertsmith.models.source import ModelSource, find_model
from bertsmith.planning.choice_sample import draw_sample, is_enough
from bertsmith.planning.prepare import PreparedModel, prepare
from bertsmith.planning.shortlist import fetch_model, find_options, note_skipped
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import Settings
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.supervised.dataset import LabelledDataset

LAYER_SETTINGS = {"layers", "frozen_layers"}  # on which neither the tokens nor any default depends


@dataclass(frozen=True)
class Start:
    """A model to start from, with its settings so far."""

    resolved: Resolved
    model: ModelSource


def default_starts(
    shared: Resolved, dataset: Dataset | None, inputs: Inputs, scratch: Path, findings: Findings
) -> list[Start]:
    """For a job that names no model."""
    settings = shared.settings
    spec = TASKS[settings.task]
    if spec.is_language_model:
        return [Start(shared, replace(find_model(settings, inputs, scratch, findings), may_lack_the_language=True))]
    language = dataset.language() if dataset else None
    return [
        Start(shared.with_defaults({"model_name": option.model.title, **option.values, **variant}), option.model)
        for option in find_options(settings, language, inputs, scratch, findings)
        for variant in spec.variants(settings)
    ]


def further_starts(
    asked: Resolved, shared: Resolved, inputs: Inputs, scratch: Path, findings: Findings, saved: SavedPlan | None
) -> list[Start]:
    """After the first: the rest of model_candidates, or of the shortlist that a stopped job began with."""
    names = shared.settings.model_candidates
    starts = []
    for number in range(1, len(names) or (len(saved.resolved) if saved else 0)):
        own = shared.pinning(saved.defaults(asked, number)) if saved else shared
        folder = scratch / f"model-{number}"
        if names:
            own = own.with_values({"model_name": names[number]})
            with findings.collecting():
                starts.append(Start(own, find_model(own.settings, inputs, folder, findings)))
            continue
        try:
            starts.append(Start(own, fetch_model(own.settings, own.settings.model_name, inputs, folder, findings)))
        except UserError:
            note_skipped(own.settings.model_name, findings)
    return starts


def check_model(settings: Settings, model: ModelSource, findings: Findings) -> None:
    """Against its config alone."""
    spec = TASKS[settings.task]
    stated, actual = settings.model_type, str(model.config.get("model_type"))
    if stated and stated.lower().replace("_", "-") != actual.replace("_", "-"):
        findings.warn(
            f"model_type is {quote(stated)}, but {model.title} is {quote(actual)}. The checkpoint's own type is used."
        )
    if settings.lora_rank and not model.has_weights:
        findings.error("lora_rank freezes the model's weights, but from scratch they are random. Leave it out.")
    if settings.frozen_layers and not model.has_weights:
        findings.error("frozen_layers freezes the model's weights, but from scratch they are random. Leave it out.")
    spec.check_model(settings, model, findings)
    check_layers(settings, model.config, model.title)
    choose_length(settings, model.config, model.title, "long_text" in spec.settings)


def prepare_candidates(
    starts: Sequence[Start], dataset: Dataset, replicas: int, scratch: Path, findings: Findings, saved: SavedPlan | None
) -> tuple[list[PreparedModel], ChoiceSample | None]:
    """Each has its own settings, tokens and faults. If there is a choice, also the rows to make it on."""
    first = prepare(starts[0].resolved, dataset, starts[0].model, replicas, scratch, findings, saved)
    is_listed = bool(first.settings.model_candidates)
    candidates = [first]
    by_tokens = {_apart_from_depth(starts[0]): first}
    for number, start in enumerate(starts[1:], 1):
        if like := by_tokens.get(_apart_from_depth(start)):
            depth = start.resolved.settings.model_dump(include=LAYER_SETTINGS)
            candidates.append(replace(like, settings=like.settings.model_copy(update=depth)))
            continue
        folder = scratch / f"tokens-{number}"
        folder.mkdir()
        with _about(start.model, findings, is_listed) as own:
            candidate = prepare(start.resolved, dataset, start.model, replicas, folder, own, saved)
            if candidate.split != first.split:
                own.error(
                    "One of model_candidates was trained on some of these rows, so the models would be scored on "
                    "different rows. Set val_file to new rows, or leave that model out."
                )
            if not own.errors:
                candidates.append(candidate)
                by_tokens[_apart_from_depth(start)] = candidate
    if findings.errors or not (is_listed or len(candidates) > 1):
        return [first], None

    assert isinstance(dataset, LabelledDataset)
    sample = draw_sample(dataset, candidates)
    if is_listed and not sample.scored_rows:
        findings.error("model_candidates needs more rows to compare the models on. Add rows, or set model_name.")
    elif not is_listed and not is_enough(sample, first):
        findings.note(f"There are too few rows to compare models on, so the model is {first.source.title}.")
        return [first], None
    return candidates, sample


def _apart_from_depth(start: Start) -> str:
    return start.resolved.settings.model_dump_json(exclude=LAYER_SETTINGS)


@contextmanager
def _about(model: ModelSource, findings: Findings, is_listed: bool) -> Iterator[Findings]:
    """Collects a further candidate's faults. Those that the first did not have are reported under its name.

    One that the user did not ask for is no reason to stop.
    """
    own = Findings()
    with own.collecting():
        yield own
    if not is_listed:
        for fault in own.errors[:1] if not findings.errors else ():
            findings.note(f"{model.title} is skipped in choosing the model. {fault.message}")
        findings.notes += [note for note in own.notes if note not in findings.notes and not own.errors]
        return
    for known, faults in ((findings.errors, own.errors), (findings.warnings, own.warnings)):
        new = [fault for fault in faults if fault not in known]
        known.extend(replace(fault, message=f"With {model.title}: {fault.message}") for fault in new)
