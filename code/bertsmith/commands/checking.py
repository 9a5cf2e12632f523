"""`check`, and what `train` and `submit` share with it."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bertsmith import stopping
from bertsmith.aws import container
from bertsmith.faults import Findings, counted
from bertsmith.files import scratch_folder
from bertsmith.layout import Hosts, Inputs, local_inputs
from bertsmith.log import say
from bertsmith.preflight import report
from bertsmith.preflight.inspection import Inspection, inspect
from bertsmith.preflight.preparation import Prepared, prepare
from bertsmith.settings.resolve import Resolved, resolve

Flags = Mapping[str, object]


def check(data: Path | None, flags: Flags, as_json: bool) -> int:
    findings, inspection, prepared = Findings(), Inspection(None, None), None
    with stopping.interrupting(), findings.collecting():
        inputs = find_inputs(data, findings)
        resolved = resolve(inputs, flags, findings)
        if not as_json:
            say("\n".join(report.settings_lines(resolved)))
        inspection, prepared = examine(resolved, inputs, findings)
    if as_json:
        say(json.dumps(report.as_json(inspection, prepared, findings), indent=2))
        return 2 if findings.errors else 0
    conclude(report.summary_lines(inspection, prepared, findings), findings)
    warnings = f", with {counted(len(findings.warnings), 'warning')}" if findings.warnings else ""
    say(f"Ready to train{warnings}.")
    return 0


def examine(resolved: Resolved, inputs: Inputs, findings: Findings) -> tuple[Inspection, Prepared | None]:
    """Every check, with the tokens thrown away afterwards."""
    with scratch_folder() as scratch:
        settings, found, prepared = resolved.settings, inspect(resolved, inputs, scratch, findings), None
        if found.dataset and found.model and not findings.errors:
            with _without_torch(), findings.collecting():
                replicas = (settings.processes or 1) * count_hosts(inputs.hosts)
                prepared = prepare(settings, found.dataset, found.model, replicas, scratch, findings)
    return found, prepared


def find_inputs(data: Path | None, findings: Findings) -> Inputs:
    return container.job_inputs(findings) if data is None else local_inputs(data)


def count_hosts(hosts: Hosts | None) -> int:
    return len(hosts.names) if hosts else 1


def conclude(summary: list[str], findings: Findings) -> None:
    for line in summary:
        say(line)
    findings.raise_errors()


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
