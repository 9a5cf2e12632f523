"""`bertsmith check`, and the summary of a job that `train` and `submit` print too."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertsmith import stopping
from bertsmith.aws import container
from bertsmith.aws.options import InstanceOptions
from bertsmith.commands.gpu_use import Cluster, check_batch, check_cluster, rented
from bertsmith.commands.prepare import Checked, Flags, check_inputs, prepare, prepare_candidates, resolve_settings
from bertsmith.errors import Fault, Findings, UserError, listing, merged, plural, quote
from bertsmith.files import Hosts, Inputs, local_inputs, scratch_folder
from bertsmith.hardware import detect_machine, has_gpu_device
from bertsmith.job import Prepared
from bertsmith.process import log, log_json
from bertsmith.settings.resolve import Resolved, validated
from bertsmith.tasks import TASKS, unused_settings

LABELS_SHOWN = 12

Show = Callable[[Fault], str]


def check(data: Path | None, flags: Flags, as_json: bool) -> int:
    summary = check_job(data, flags, quiet=as_json)
    if as_json:
        log_json(summary)
    return 0 if summary["ok"] else 2


def check_job(data: Path | Inputs | None, flags: Flags, quiet: bool) -> dict[str, Any]:
    """Unless it is `quiet`, it logs the summary and raises the errors."""
    findings, checked, prepared = Findings(), Checked(None, None), None
    with stopping.interrupting(), findings.collecting():
        inputs = find_inputs(data, findings)
        own = {key: value for key, value in flags.items() if key in InstanceOptions.model_fields}
        cluster = _named_cluster(validated(InstanceOptions, own))
        resolved = resolve_settings(inputs, {key: value for key, value in flags.items() if key not in own}, findings)
        if not quiet:
            log("\n".join(settings_lines(resolved)))
        checked, prepared = run_checks(resolved, inputs, cluster, findings)
    if not quiet:
        log_summary(checked, prepared, findings, Fault.with_excerpt if sys.stdout.isatty() else str)
        warnings = f", with {plural(len(findings.warnings), 'warning')}" if findings.warnings else ""
        log(f"Ready to train{warnings}.")
    return summary_json(checked, prepared, findings)


def run_checks(
    resolved: Resolved, inputs: Inputs, cluster: Cluster | None, findings: Findings
) -> tuple[Checked, Prepared | None]:
    """Every check, with the tokens thrown away afterwards. Without a cluster, the job is one for this machine."""
    with scratch_folder() as scratch:
        resolved, found = check_inputs(resolved, inputs, scratch, findings)
        settings, prepared = resolved.settings, None
        if cluster:
            check_cluster(settings, cluster, findings)
        if found.dataset and found.model and not findings.errors:
            with findings.collecting():
                if cluster is None:  # only now, since to look at this machine's GPUs takes seconds
                    check_cluster(settings, cluster := _own_cluster(inputs), findings)
                with _without_torch():
                    prepared = prepare(
                        settings, found.dataset, found.model, cluster.replicas(settings), scratch, findings
                    )
                    prepare_candidates(settings, found, prepared, scratch, findings)
                check_batch(settings, prepared, cluster, findings)
    return found, prepared


def find_inputs(data: Path | Inputs | None, findings: Findings) -> Inputs:
    if isinstance(data, Inputs):
        return data
    return container.job_inputs(findings) if data is None else local_inputs(data)


def count_hosts(hosts: Hosts | None) -> int:
    return len(hosts.names) if hosts else 1


def log_summary(checked: Checked, prepared: Prepared | None, findings: Findings, show: Show = str) -> None:
    """Then raises the errors."""
    for line in _summary_lines(checked, prepared, findings, show):
        log(line)
    findings.raise_errors(show)


def _named_cluster(options: InstanceOptions) -> Cluster | None:
    if options.instance_type is None:
        if options.instance_count > 1:
            raise UserError("--instance-count needs an --instance-type, such as ml.g5.xlarge.")
        return None
    from bertsmith.aws.requests import require_shape

    require_shape(options.instance_type, "TrainingInstanceType", "--instance-type")
    return rented(options.instance_type, options.instance_count)


def _own_cluster(inputs: Inputs) -> Cluster:
    if inputs.instance_type:
        return rented(inputs.instance_type, count_hosts(inputs.hosts))
    return Cluster(count_hosts(inputs.hosts), detect_machine().gpus if has_gpu_device() else 0)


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


def settings_lines(resolved: Resolved) -> list[str]:
    """Given values first, each with its origin; then the defaults, which need no line each."""
    values = resolved.settings.model_dump(mode="json")
    spec = TASKS[resolved.settings.task]
    idle = unused_settings(spec) + ["label_col"] * spec.is_language_model
    idle += ["max_windows"]  # the plan says how much of a text is read
    values = {key: value for key, value in values.items() if key not in idle or key in resolved.origins}
    shown = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items() if value not in (None, [])}
    given = [f"  {key} = {shown[key]} ({resolved.origins[key]})" for key in shown if key in resolved.origins]
    defaults = [f"{key} = {shown[key]}" for key in shown if key not in {*resolved.origins, *resolved.faulty}]
    rows = (", ".join(defaults[start : start + 4]) for start in range(0, len(defaults), 4))
    return ["Settings:", *given, *(f"  {row} (default)" for row in rows)]


def _summary_lines(checked: Checked, prepared: Prepared | None, findings: Findings, show: Show) -> list[str]:
    lines = ["Data:"] if checked.dataset else []
    if dataset := checked.dataset:
        unit = "line" if checked.is_corpus else "row"
        lines += [f"  {split}: {plural(len(rows), unit)} from {rows.name}" for split, rows in dataset.splits.items()]
        # After an error, what was read as labels may be the texts.
        if not findings.errors and (counts := dataset.label_counts().get("train")):
            labels = [f"{quote(label)} {count:,}" for label, count in counts.items()]
            lines.append(f"  {plural(len(labels), 'label')}: {listing(labels, LABELS_SHOWN)}")
    if findings.notes:
        lines += ["Notes:", *(f"  {show(note)}" for note in merged(findings.notes))]
    if prepared and checked.model:
        config, schedule = prepared.feature_config, prepared.schedule
        unit = "per row" if checked.is_corpus else "of each text"
        if config.long_text == "windows":
            unit = f"per window, in up to {plural(config.max_windows, 'window')}"
        lines += [
            "Plan:",
            f"  Start from {checked.model.title}, and train on {plural(schedule.rows, 'row')} "
            f"({plural(prepared.tokens, 'token')}), reading up to {config.max_seq_length} tokens {unit}.",
            f"  {_describe_updates(prepared)}",
        ]
        if prepared.folds:
            lines.append(f"  Before that, cross-validate in {prepared.folds} folds.")
    return lines + [f"Warning: {show(warning)}" for warning in merged(findings.warnings)]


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


def summary_json(checked: Checked, prepared: Prepared | None, findings: Findings) -> dict[str, Any]:
    dataset, label_set = checked.dataset, checked.label_set
    return {
        "ok": not findings.errors,
        "multi_label": label_set and label_set.multi_label,
        "labels": list(label_set.labels) if label_set else [],
        "rows": {split: len(rows) for split, rows in dataset.splits.items()} if dataset else {},
        "repeated_rows": dict(prepared.repeated_rows) if prepared else {},
        "truncated_rows": dict(prepared.truncated_rows) if prepared else {},
        "label_counts": dataset.label_counts() if dataset else {},
        "plan": prepared and _schedule_json(prepared),
        "errors": [_fault_json(fault) for fault in findings.errors],
        "warnings": [_fault_json(fault) for fault in findings.warnings],
        "notes": [_fault_json(fault) for fault in findings.notes],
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
