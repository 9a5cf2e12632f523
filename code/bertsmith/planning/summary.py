"""Showing a job's settings and its plan, as lines for the log or as JSON."""

from collections.abc import Callable, Collection
from typing import Any

from bertsmith.errors import Fault, listing, merged, plural, quote
from bertsmith.job import Prepared, describe_model
from bertsmith.planning.given import unused_settings
from bertsmith.planning.plan import DataSummary, Plan
from bertsmith.planning.prepare import PreparedModel
from bertsmith.process import log
from bertsmith.settings.by_target import SOLE, nested
from bertsmith.settings.resolve import Resolved, describe_values
from bertsmith.tasks import TASKS
from bertsmith.training.levelling import stops_when_level

LABELS_SHOWN = 12
DEFAULTS_PER_LINE = 4


def log_settings(resolved: Resolved) -> None:
    """Given values first, each with its origin; then the defaults, which need no line each."""
    spec = TASKS[resolved.settings.task]
    hidden = {*resolved.faulty, *unused_settings(spec), "max_windows"}  # the plan says how much of a text is read
    hidden.add("model_name")  # and which model it is
    if not resolved.settings.unlabelled_file:
        hidden.add("label_budget")
    if spec.is_language_model:
        hidden.add("label_col")
    lines = ["Settings:"]
    defaults = []
    for key, value in resolved.settings.model_dump(mode="json").items():
        if value in (None, []):
            continue
        if key in resolved.origins:
            lines.append(f"  {describe_values({key: value})} ({resolved.origins[key]})")
        elif key not in hidden:
            defaults.append((key, value))
    for start in range(0, len(defaults), DEFAULTS_PER_LINE):
        lines.append(f"  {describe_values(dict(defaults[start : start + DEFAULTS_PER_LINE]))} (default)")
    log("\n".join(lines))


def log_plan(plan: Plan, show: Callable[[Fault], str] = str) -> None:
    """Then raises its errors."""
    findings = plan.findings
    lines = []
    if plan.data:
        # After an error, what was read as labels may be the texts.
        lines += ["Data:", *_data_lines(plan.data, with_labels=not findings.errors)]
    if findings.notes:
        lines += ["Notes:", *(f"  {show(note)}" for note in merged(findings.notes))]
    if plan.data and plan.candidates:
        lines += ["Plan:", *_choice_lines(plan), *_training_lines(plan.candidates[0], plan.data, plan.origins)]
    lines += [f"Warning: {show(warning)}" for warning in merged(findings.warnings)]
    for line in lines:
        log(line)
    findings.raise_errors(show)


def _data_lines(data: DataSummary, with_labels: bool) -> list[str]:
    unit = "line" if data.is_corpus else "row"
    lines = [f"  {split}: {plural(rows, unit)} from {data.names[split]}" for split, rows in data.rows.items()]
    for target, by_split in data.label_counts.items():
        if with_labels and (counts := by_split.get("train")):
            labels = [f"{quote(label)} {count:,}" for label, count in counts.items()]
            owner = "" if target == SOLE else f" of {quote(target)}"
            lines.append(f"  {plural(len(labels), 'label')}{owner}: {listing(labels, LABELS_SHOWN)}")
    return lines


def _choice_lines(plan: Plan) -> list[str]:
    if not plan.sample:
        return []
    return [
        f"  Choose among these by their linear probes, on {plural(len(plan.sample.rows), 'row')}:",
        *(f"    {describe_model(each.source.title, each.settings)}" for each in plan.candidates),
        "  What follows is for the first.",
    ]


def _training_lines(model: PreparedModel, data: DataSummary, given: Collection[str]) -> list[str]:
    prepared = model.prepared
    config = prepared.feature_config
    if config.long_text == "windows":
        unit = f"per window, in up to {plural(config.max_windows, 'window')}"
    else:
        unit = "per row" if data.is_corpus else "of each text"
    lines = [
        f"  Start from {model.source.title}, and train on {plural(prepared.schedule.rows, 'row')} "
        f"({plural(prepared.tokens, 'token')}), reading up to {config.max_seq_length} tokens {unit}.",
        f"  {_describe_updates(prepared)}",
    ]
    if stops_when_level(model.settings, given) and (prepared.folds or "val" in prepared.stores):
        lines.append("  Stop sooner if the validation score levels.")
    if prepared.folds:
        lines.append(f"  Before that, cross-validate in {prepared.folds} folds.")
    return lines


def _describe_updates(prepared: Prepared) -> str:
    schedule = prepared.schedule
    if not schedule.steps:
        return f"Do no fine-tuning, because epochs is 0. Run on {plural(schedule.replicas, 'replica')}."
    batch_size = min(schedule.batch_size, schedule.rows)
    return (
        f"Run {plural(schedule.steps, 'update')} over {plural(schedule.epochs, 'epoch')} on "
        f"{plural(schedule.replicas, 'replica')}, in batches of {plural(batch_size, 'row')}, "
        f"at a peak learning rate of {prepared.lr:g}."
    )


def as_json(plan: Plan) -> dict[str, Any]:
    data, findings = plan.data, plan.findings
    by_target = {target: _labels_json(data, target) for target in data.label_sets} if data else {}
    prepared = plan.candidates[0].prepared if plan.candidates else None
    return {
        "ok": not findings.errors,
        **_labels_json(None, SOLE),
        **(nested(by_target) if by_target else {}),
        "rows": data.rows if data else {},
        "repeated_rows": dict(prepared.repeated_rows) if prepared else {},
        "truncated_rows": dict(prepared.truncated_rows) if prepared else {},
        "plan": _schedule_json(prepared) if prepared else None,
        "candidates": [
            {"model": each.source.title, **each.settings.model_dump(include={"layers", "pair_encoding"})}
            for each in plan.candidates
            if plan.sample
        ],
        "errors": [_fault_json(fault) for fault in findings.errors],
        "warnings": [_fault_json(fault) for fault in findings.warnings],
        "notes": [_fault_json(fault) for fault in findings.notes],
    }


def _labels_json(data: DataSummary | None, target: str) -> dict[str, object]:
    label_set = data.label_sets[target] if data else None
    return {
        "multi_label": label_set.multi_label if label_set else None,
        "labels": list(label_set.labels) if label_set else [],
        "label_counts": data.label_counts[target] if data else {},
    }


def _fault_json(fault: Fault) -> dict[str, object]:
    return {"message": fault.message, "file": fault.file, "row": fault.row}


def _schedule_json(prepared: Prepared) -> dict[str, float]:
    schedule = prepared.schedule
    return {
        "rows": schedule.rows,
        "tokens": prepared.tokens,
        "max_seq_length": prepared.feature_config.max_seq_length,
        "global_batch_size": schedule.batch_size,
        "replicas": schedule.replicas,
        "epochs": schedule.epochs,
        "steps": schedule.steps,
        "warmup_steps": schedule.warmup_steps,
        "lr": prepared.lr,
        "folds": prepared.folds,
    }
