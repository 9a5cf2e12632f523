"""The checks' outcome, for a person and as JSON."""

import json
from dataclasses import asdict
from typing import Any

from bertsmith.data.corpus import Corpus
from bertsmith.data.dataset import Dataset
from bertsmith.faults import Findings, counted, listing, merged, quote
from bertsmith.preflight.inspection import Inspection
from bertsmith.preflight.preparation import Prepared
from bertsmith.settings.resolve import CLASSIFIER_KEYS, LANGUAGE_KEYS, Resolved

LABELS_SHOWN = 12


def settings_lines(resolved: Resolved) -> list[str]:
    """Given values first, each with its origin; then the defaults, which need no line each."""
    values = resolved.settings.model_dump(mode="json")
    idle: tuple[str, ...] = LANGUAGE_KEYS if resolved.settings.classifies else (*CLASSIFIER_KEYS, "label_col")
    idle += ("max_windows",) * (resolved.settings.long_text != "windows")
    values = {key: value for key, value in values.items() if key not in idle or key in resolved.origins}
    shown = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items() if value not in (None, [])}
    given = [f"  {key} = {shown[key]} ({resolved.origins[key]})" for key in shown if key in resolved.origins]
    defaults = [f"{key} = {shown[key]}" for key in shown if key not in {*resolved.origins, *resolved.faulty}]
    rows = (", ".join(defaults[start : start + 4]) for start in range(0, len(defaults), 4))
    return ["Settings:", *given, *(f"  {row} (default)" for row in rows)]


def summary_lines(inspection: Inspection, prepared: Prepared | None, findings: Findings) -> list[str]:
    lines = ["Data:"] if inspection.dataset or findings.notes else []
    if dataset := inspection.dataset:
        unit = "row" if inspection.label_set else "line"
        lines += [f"  {split}: {counted(len(rows), unit)} from {rows.name}" for split, rows in dataset.splits.items()]
        if counts := _label_counts(dataset).get("train"):
            labels = [f"{quote(label)} {count:,}" for label, count in counts.items()]
            lines.append(f"  {counted(len(labels), 'label')}: {listing(labels, LABELS_SHOWN)}")
    lines += [f"  {note}" for note in merged(findings.notes)]
    if prepared and inspection.model:
        plan = prepared.plan
        last = plan.rows - (plan.steps_per_epoch - 1) * plan.batch_size
        ragged = f" (the last of each epoch has {last})" if last < min(plan.batch_size, plan.rows) else ""
        whole = "of each text" if inspection.label_set else "a row"
        unit = "a window" if prepared.reading.long_text == "windows" else whole
        lines += [
            "Plan:",
            f"  {inspection.model.title}, reading up to {prepared.reading.max_seq_length} tokens {unit}",
            f"  {counted(plan.rows, 'training row')}, {counted(prepared.tokens, 'token')}, lr {prepared.lr:g}",
            f"  {counted(plan.steps, 'update')} of {counted(min(plan.batch_size, plan.rows), 'row')}{ragged} in "
            f"{counted(plan.epochs, 'epoch')}, on {counted(plan.replicas, 'replica')}",
        ]
    return lines + [f"Warning: {warning}" for warning in merged(findings.warnings)]


def as_json(inspection: Inspection, prepared: Prepared | None, findings: Findings) -> dict[str, Any]:
    dataset, label_set = inspection.dataset, inspection.label_set
    return {
        "ok": not findings.errors,
        "multi_label": label_set and label_set.multi_label,
        "labels": list(label_set.labels) if label_set else [],
        "rows": {split: len(rows) for split, rows in dataset.splits.items()} if dataset else {},
        "label_counts": _label_counts(dataset),
        "plan": prepared and _plan(prepared),
        "errors": [asdict(fault) for fault in findings.errors],
        "warnings": [asdict(fault) for fault in findings.warnings],
        "notes": [asdict(fault) for fault in findings.notes],
    }


def _plan(prepared: Prepared) -> dict[str, float]:
    plan = prepared.plan
    return {
        "rows": plan.rows,
        "tokens": prepared.tokens,
        "max_seq_length": prepared.reading.max_seq_length,
        "global_batch_size": plan.batch_size,
        "replicas": plan.replicas,
        "epochs": plan.epochs,
        "steps": plan.steps,
        "warmup_steps": plan.warmup_steps,
        "lr": prepared.lr,
    }


def _label_counts(dataset: Dataset | Corpus | None) -> dict[str, dict[str, int]]:
    if not isinstance(dataset, Dataset):
        return {}
    label_set = dataset.label_set
    return {
        split: {
            name: int(count)
            for index, (name, count) in enumerate(zip(label_set.all_names, rows.label_counts, strict=True))
            if count or index < len(label_set.labels)
        }
        for split, rows in dataset.splits.items()
    }
