"""What a job with several targets has one of for each, and the names that keep those apart."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bertsmith.errors import Fault, Findings, quote

SOLE = ""  # the name of the target of a model that has only one
MAX_TARGETS = 32

# The settings that may be given for each target.
BY_TARGET_KEYS = (
    *("multi_label", "label_separator", "label_file", "label_descriptions", "class_weights", "label_smoothing"),
    *("target_precision", "min_label_precision", "target_recall", "min_score", "label_map"),
)


class ByTarget(dict[str, Any]):
    """Stands in a job's settings in place of one value. `Settings.by_target` gives each target its own."""


def qualified(target: str, key: str) -> str:
    """The name of a target's metric, column or output among those of the others."""
    return key if target == SOLE else f"{target}/{key}"


def unqualified(target: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """One target's share of values whose keys are qualified."""
    prefix = qualified(target, "")
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def nested(by_target: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """As a prediction or a JSON file has them: a sole target's keys as they are, and several under "targets"."""
    return dict(by_target[SOLE]) if SOLE in by_target else {"targets": dict(by_target)}


def file_suffixes(targets: Collection[object]) -> list[str]:
    """For each target's files, since a column's name may not do for one."""
    return [f"-{number}" for number in range(1, len(targets) + 1)] if len(targets) > 1 else [""]


def line_about(target: str, line: str) -> str:
    """For the log, in which a warning still begins as one."""
    if target == SOLE:
        return line
    warning, text = ("Warning: ", line.removeprefix("Warning: ")) if line.startswith("Warning: ") else ("", line)
    return f"{warning}Target {quote(target)}: {text}"


@contextmanager
def about_target(target: str, findings: Findings) -> Iterator[Findings]:
    """Collects the faults of checks that were written for a job's only target, and says which they are of."""
    if target == SOLE:
        with findings.collecting():
            yield findings
        return
    own = Findings(is_sample=findings.is_sample)
    with own.collecting():
        yield own
    findings.errors += [_about(target, fault) for fault in own.errors]
    findings.warnings += [_about(target, fault) for fault in own.warnings]
    findings.notes += [replace(fault, message=line_about(target, fault.message)) for fault in own.notes]


def _about(target: str, fault: Fault) -> Fault:
    """A setting that the message names is written another way for one of several targets."""
    column = json.dumps(target, ensure_ascii=False)
    hints = {
        ("label_col",): "Here, targets takes the place of label_col.",
        ("task",): f"This target's task is set in targets, as in {{{column}: TASK}}.",
        BY_TARGET_KEYS: f"A setting for this target alone is written {{{column}: VALUE}}.",
    }
    words = set(re.findall(r"\w+", fault.message))
    needed = [hint for keys, hint in hints.items() if words.intersection(keys)]
    return replace(fault, message=line_about(target, " ".join([fault.message, *needed])))
