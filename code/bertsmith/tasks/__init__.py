"""The registry of tasks. The rest of the code reaches a task only through its TaskSpec. Imports no torch."""

from dataclasses import replace

from bertsmith.errors import Findings
from bertsmith.files import Inputs
from bertsmith.settings.resolve import KEYS, Resolved
from bertsmith.settings.schema import MODEL_KEYS, Settings, TaskName
from bertsmith.tasks import classification, lm, ner, regression
from bertsmith.tasks.base import TaskSpec

TASKS: dict[TaskName, TaskSpec] = {
    "classification": classification.SPEC,
    "regression": regression.SPEC,
    "ner": ner.SPEC,
    "masked_lm": lm.MASKED_SPEC,
    "causal_lm": lm.CAUSAL_SPEC,
}
# Without these a model would read less, leak between splits, or break a promise. Others only tune it.
NEVER_IGNORED = (
    "text_pair_col",
    "numeric_cols",
    "categorical_cols",
    "group_col",
    "target_precision",
    "min_label_precision",
)


def apply_task(resolved: Resolved, inputs: Inputs, findings: Findings) -> Resolved:
    """Settle which task the job has, take that task's defaults, and reset the settings of other tasks."""
    if not resolved.faulty.isdisjoint({"task", "mlm"}):  # with the task in doubt, so is every other check
        return replace(resolved, faulty=frozenset(KEYS))
    # fast-bert had a container for each kind of model, so its jobs name no task.
    resolved = ner.as_fast_bert_job(resolved, inputs)
    settings, origins = resolved.settings, dict(resolved.origins)
    if "task" not in origins and (key := next((key for key in lm.SETTINGS if key in origins), None)):
        settings, origins["task"] = (
            settings.model_copy(update={"task": lm.implied_task(settings)}),
            f"follows from {key}",
        )
    spec = TASKS[settings.task]
    spec.check_settings(settings, findings)
    defaults = {key: Settings.model_fields[key].default for key in unused_settings(spec)}
    if ignored := [key for key, default in defaults.items() if getattr(settings, key) != default]:
        _report_ignored(ignored, settings.task, findings)
    if "long_text" not in origins or "long_text" not in spec.settings:
        asks_for_a_cut = "max_seq_length" in origins and "max_windows" not in origins
        defaults["long_text"] = "truncate" if asks_for_a_cut or "long_text" not in spec.settings else "windows"
    defaults |= {key: value for key, value in spec.defaults.items() if key not in origins}
    if settings.model_candidates and "model_candidates" in spec.settings:
        if others := [key for key in MODEL_KEYS if key in origins]:
            findings.error(f"model_candidates chooses the model, but {others[0]} is set too. Leave one of them out.")
        defaults["model_name"] = settings.model_candidates[0]
    if settings.folds and "folds" in spec.settings and "train_size" in origins:
        findings.warn("train_size is ignored, because folds is given.")
    if "folds" not in origins and ("train_size" in origins or settings.early_stopping_patience):
        defaults["folds"] = 0
    return Resolved(settings.model_copy(update=defaults), origins, resolved.faulty)


def _report_ignored(keys: list[str], task: TaskName, findings: Findings) -> None:
    if needed := [key for key in keys if key in NEVER_IGNORED]:
        findings.error(f"The task {task} has no use for {', '.join(needed)}. Leave that out, or set another task.")
    else:
        findings.warn(f"The task {task} has no use for {', '.join(keys)}, so that is ignored.")


def unused_settings(spec: TaskSpec) -> list[str]:
    """The settings that only other tasks use."""
    return list(dict.fromkeys(key for other in TASKS.values() for key in other.settings if key not in spec.settings))
