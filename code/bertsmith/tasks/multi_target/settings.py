"""Reading `targets`, and checking the settings that are given for each."""

import json
from collections import Counter
from dataclasses import replace

from bertsmith.charted import log_name
from bertsmith.errors import Findings, names, quote, suggestion
from bertsmith.settings.by_target import BY_TARGET_KEYS, MAX_TARGETS, qualified
from bertsmith.settings.resolve import KEYS, Resolved
from bertsmith.settings.schema import Settings
from bertsmith.tasks import classification, regression

TASK = "multi_target"
MEMBERS = {"classification": classification.SPEC, "regression": regression.SPEC}
# One value of these cannot be meant for two classifiers.
OF_ONE_TARGET = ("label_file", "label_descriptions", "label_separator", "target_recall", "label_map")


def with_targets(resolved: Resolved, findings: Findings) -> Resolved:
    """With the task and the label columns that follow from `targets`. A single one makes a job like any other."""
    settings = resolved.settings
    if fault := _fault(resolved):
        findings.error(fault)
        return replace(resolved, settings=Settings.model_validate({}), origins={}, faulty=frozenset(KEYS))
    if not settings.targets:  # it may yet inherit some
        return resolved

    usual = settings.task if settings.task in MEMBERS else "classification"
    targets = {column: task or usual for column, task in settings.targets.items()}
    without_task = [column for column, task in settings.targets.items() if not (task or "task" in resolved.origins)]
    settings = settings.model_copy(update={"task": TASK, "label_col": tuple(targets), "targets": targets})
    settings = checked_by_target(settings, findings)
    if len(targets) == 1:
        findings.note("targets names one column, so the model answers as with label_col.")
        settings = settings.of_target(*targets)
    origins = {**resolved.origins, **dict.fromkeys(("task", "label_col"), "follows from targets")}
    return replace(resolved, settings=settings, origins=origins, without_task=frozenset(without_task))


def _fault(resolved: Resolved) -> str | None:
    settings = resolved.settings
    if not settings.targets:
        return f"task is {TASK}, but targets is not set. Set it to the columns." if settings.task == TASK else None
    if settings.task not in (TASK, *MEMBERS):
        return f"targets is for classes and numbers, but task is {settings.task}. Leave one of them out."
    if "label_col" in resolved.origins:
        return "targets names the columns to answer, but label_col is set too. Leave one of them out."
    logged = Counter(map(log_name, settings.targets))
    if alike := [column for column in settings.targets if logged[log_name(column)] > 1]:
        return f"The targets {names(alike)} differ only in punctuation, which the log's metrics leave out. Rename one."
    prefixes = tuple(qualified(column, "") for column in settings.targets)
    if below := [column for column in settings.targets if column.startswith(prefixes)]:
        return f"The target {quote(below[0])} has the name of another's output. Rename its column."
    if len(settings.targets) > MAX_TARGETS:
        return (
            f"targets names {len(settings.targets):,} columns, and the limit is {MAX_TARGETS}. "
            "If they are 0/1 columns, give them as label_col, for one multi-label target."
        )
    return None


def checked_by_target(settings: Settings, findings: Findings) -> Settings:
    """Without the settings that are at fault, so that the other checks can run."""
    faults = {key: fault for key in BY_TARGET_KEYS if (fault := _fault_of_setting(key, settings))}
    for fault in faults.values():
        findings.error(fault)
    return settings.model_copy(update={key: Settings.model_fields[key].default for key in faults})


def _fault_of_setting(key: str, settings: Settings) -> str | None:
    targets, given = settings.targets or {}, settings.given_by_target.get(key)
    users = [column for column, task in targets.items() if key == "min_score" or key in MEMBERS[task].settings]
    value = getattr(settings, key)
    if given is None:
        if value and len(targets) > 1 and not users:
            return f"{key} is for classifiers, but every target is a number. Leave it out."
        if value and key in OF_ONE_TARGET and len(users) > 1:
            example = json.dumps({"COLUMN": value}, ensure_ascii=False)
            return f"{key} must say which of {names(users)} it is for, as in {example}."
        return None
    if not targets:
        return f"{key} is given for each target, but targets is not set. Set it, or give one value."
    if unknown := [column for column in given if column not in targets]:
        hint = suggestion(unknown[0], targets) or f" The targets are {names(targets)}."
        return f"{key} names {quote(unknown[0])}, which is not a target.{hint}"
    if numbers := [column for column in given if column not in users]:
        return f"{key} is for classifiers, but the target {quote(numbers[0])} is a number. Leave it out."
    return None
