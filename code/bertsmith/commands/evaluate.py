"""`bertsmith evaluate`."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bertsmith import stopping
from bertsmith.data.inherit import inherit
from bertsmith.data.sources import Source, find_named, find_split
from bertsmith.errors import Findings, UserError, merged, names, plural, refuse_unknown_options
from bertsmith.files import (
    CHANGED_ROWS,
    METRICS,
    PREDICTIONS,
    REPORT,
    Inputs,
    read_json_object,
    require_writable,
    scratch_folder,
    write_json,
)
from bertsmith.models.layout import MANIFEST
from bertsmith.models.saved import UNFINISHED, SavedModel
from bertsmith.planning.given import find_inputs
from bertsmith.process import log, log_metrics
from bertsmith.report import ReportData
from bertsmith.settings.by_target import SOLE, ByTarget
from bertsmith.settings.resolve import Flags, Resolved, merge
from bertsmith.settings.schema import EVALUATE_KEYS, Settings
from bertsmith.staging import publishing
from bertsmith.tasks import TASKS, checked_by_target
from bertsmith.tasks.base import EvaluatedModel
from bertsmith.tasks.supervised.spec import SupervisedSpec
from bertsmith.tasks.supervised.stored import score_saved, shared_targets
from bertsmith.training.progress import metric_line

LABEL_KEYS = ("label_separator", "label_file", "label_map")


def evaluate(
    model: Path, data: Path | Inputs, out: Path | None, against: Path | None, flags: Flags, fail_if_worse: bool
) -> int:
    refuse_unknown_options("evaluate", flags, EVALUATE_KEYS)
    if fail_if_worse and not against:
        raise UserError("--fail-if-worse needs a model to compare with. Give it as --against.")
    findings = Findings()
    inputs = find_inputs(data, findings)
    resolved = merge({inputs.flags_origin: flags}, findings)
    findings.raise_errors()
    if out:
        _require_place(out)
    with stopping.interrupting(), scratch_folder() as scratch, ExitStack() as stack:
        saved = stack.enter_context(SavedModel.open(model))
        rival = stack.enter_context(SavedModel.open(against)) if against else None
        resolved = resolved.with_defaults({"label_map": _label_map(saved, rival)})
        stored = _evaluated(model, saved, resolved, inputs, findings)
        if out:
            _require_apart(out, stored.source)
        spec = _spec_of(stored)
        other = None
        if against and rival:
            shared = _with_labels_of(stored, rival, resolved)
            other = _evaluated(against, rival, shared, inputs, findings, is_rival=True)
        scored = score_saved(spec, stored, other, scratch, findings)
        results, manifest = scored.summarize(fail_if_worse), stored.manifest
        summary = {"task": manifest.task, "model": stored.title, "finished": manifest.finished, **results.summary}
        report = ReportData(
            title=stored.source.name,
            base_model=stored.title,
            rejection=results.rejection,
            summary=summary,
            losses=(),
            settings=stored.settings.model_dump(mode="json", include=set(EVALUATE_KEYS)),
            origins=resolved.origins,
            warnings=[warning.with_excerpt() for warning in merged(findings.warnings)],
            notes=[note.with_excerpt() for note in merged(findings.notes)],
            is_training=False,
        )
        if out:
            with publishing(out, METRICS, [CHANGED_ROWS]) as folder:
                write_json(folder / METRICS, summary)
                scored.write_report(folder / REPORT, report)
                scored.write_predictions(folder)
    if cut := summary["truncated_rows"]["test"]:
        log(f"Warning: {plural(cut, 'row')} had more text than the model reads, and the rest was cut.")
    for line in results.log_lines:
        log(line)
    log_metrics(metric_line("test", summary["test"]))
    if results.rejection:
        raise UserError(results.rejection)
    return 0


def _spec_of(model: EvaluatedModel) -> SupervisedSpec:
    spec = TASKS[model.manifest.task]
    if not isinstance(spec, SupervisedSpec):
        raise UserError(
            "evaluate needs labelled rows. For a language model's perplexity, run `bertsmith train` with "
            "that model as model_name, the text as test_file, and epochs 0."
        )
    return spec


def _label_map(saved: SavedModel, rival: SavedModel | None) -> object:
    """That of the model's training, or else of the other's, so that both are judged by the newer labels."""
    own = saved.training_settings().label_map
    if own or not rival or rival.manifest.by_target.keys() != saved.manifest.by_target.keys():
        return own
    return rival.training_settings().label_map


def _evaluated(
    path: Path, saved: SavedModel, resolved: Resolved, inputs: Inputs, findings: Findings, is_rival: bool = False
) -> EvaluatedModel:
    manifest, earlier = saved.manifest, saved.training_settings()
    if not manifest.finished:
        findings.warn(UNFINISHED, str(path))
    settings = saved.settings_to_read(resolved.settings.model_copy(update={"targets": earlier.targets}))
    if not is_rival:
        settings = _checked_by_target(settings, resolved, findings)
    source = find_split("train", settings, inputs, False, findings) if inputs.train_file else None
    source = source or find_named(str(inputs.folder), "FILE", [Path()])
    source = saved.source_to_read(source, settings, "text_col" in resolved.origins)
    changes = inherit(
        earlier, settings, {*resolved.origins, "group_col"}, source.parts[0], "test", TASKS[manifest.task].read_part
    )
    settings = settings.model_copy(update=changes)
    if manifest.text_pair_col and not settings.text_pair_col:
        settings = settings.model_copy(update={"text_pair_col": "text_pair"})
    return EvaluatedModel(str(path), saved, settings, replace(inputs, train_file=source.name), source)


def _with_labels_of(model: EvaluatedModel, rival: SavedModel, given: Resolved) -> Resolved:
    """Each model reads its own inputs, and both are judged by the same labels."""
    ours = {theirs: model.settings.by_target[name] for name, theirs in shared_targets(model, rival).items()}
    labels: dict[str, object] = {"label_col": tuple(column for own in ours.values() for column in own.label_col)}
    for key in LABEL_KEYS:
        values = ByTarget({name: getattr(own, key) for name, own in ours.items()})
        labels[key] = values.get(SOLE, values)
    origins = {**given.origins, **dict.fromkeys(labels, "")}
    return Resolved(given.settings.model_copy(update=labels), origins, frozenset())


def _checked_by_target(settings: Settings, given: Resolved, findings: Findings) -> Settings:
    if settings.label_map and "label_map" not in TASKS[settings.task].settings:
        findings.error(f"The task {settings.task} has no use for label_map. Leave it out.")
    if len(settings.by_target) > 1 and "label_col" in given.origins:
        findings.error(f"label_col is given, but the model answers {names(settings.by_target)}. Name the columns so.")
    settings = checked_by_target(settings, findings)
    findings.raise_errors()
    return settings


def _require_place(out: Path) -> None:
    require_writable(out)
    if (out / MANIFEST).exists() or ((out / METRICS).is_file() and "history" in read_json_object(out / METRICS)):
        raise UserError("Holds what a training job wrote, which must not be overwritten. Choose another.", str(out))


def _require_apart(out: Path, source: Source) -> None:
    for result in filter(Path.exists, (out / name for name in (PREDICTIONS, CHANGED_ROWS, METRICS))):
        if any(result.samefile(path) for part in source.parts for path in part.files):
            raise UserError("Is being scored, and the results would replace it. Choose another --out.", str(result))
