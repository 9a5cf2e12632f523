"""What `check` and `train` do, in order. Heavy imports wait until the quick checks have passed."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from bertsmith import stopping
from bertsmith.aws import container
from bertsmith.faults import Findings, JobError, counted
from bertsmith.files import require_writable
from bertsmith.layout import Hosts, Inputs, Outputs, local_inputs
from bertsmith.log import say
from bertsmith.models.source import weights_folder
from bertsmith.preflight import report
from bertsmith.preflight.inspection import Inspection, inspect
from bertsmith.preflight.preparation import prepare
from bertsmith.settings.resolve import resolve
from bertsmith.training.job import Job
from bertsmith.training.recipe import take_digests

if TYPE_CHECKING:
    from bertsmith.training.launching.hosts import Crew

Flags = Mapping[str, object]


def check(data: Path | None, flags: Flags, as_json: bool) -> int:
    findings, inspection, prepared = Findings(), Inspection(None, None), None
    with _scratch() as scratch, stopping.interrupting(), findings.collecting():
        inputs = _inputs(data, findings)
        resolved = resolve(inputs, flags, findings)
        if not as_json:
            say("\n".join(report.settings_lines(resolved)))
        settings, inspection = resolved.settings, inspect(resolved, inputs, scratch, findings)
        if inspection.dataset and inspection.model and not findings.errors:
            with _without_torch():
                replicas = (settings.processes or 1) * _count(inputs.hosts)
                prepared = prepare(settings, inspection.dataset, inspection.model, replicas, scratch, findings)
    if as_json:
        say(json.dumps(report.as_json(inspection, prepared, findings), indent=2))
        return 2 if findings.errors else 0
    _conclude(report.summary_lines(inspection, prepared, findings), findings)
    say(
        f"Ready to train, with {counted(len(findings.warnings), 'warning')}."
        if findings.warnings
        else "Ready to train."
    )
    return 0


def train(data: Path | None, outputs: Outputs, flags: Flags) -> int:
    # The SDK's local mode gives a job a terminal, but what it keeps is a log.
    progress_bar = data is not None and sys.stdout.isatty()
    findings = Findings()
    inputs = _inputs(data, findings)
    with _scratch() as scratch, _crew(inputs.hosts) as crew:
        with stopping.interrupting():
            job = _plan_job(inputs, outputs, flags, scratch, progress_bar, findings)
            pa.default_memory_pool().release_unused()

            from bertsmith.training.launching.launch import launch

        launch(job, scratch, crew)
    return 0


def _crew(hosts: Hosts | None) -> "AbstractContextManager[Crew | None]":
    if hosts is None:
        return nullcontext()
    from bertsmith.training.launching.hosts import joining

    return joining(hosts)


def _plan_job(
    inputs: Inputs, outputs: Outputs, flags: Flags, scratch: Path, progress_bar: bool, findings: Findings
) -> Job:
    """The rows are in memory only until this returns; from then on there is just the token store."""
    prepared = None
    resolved = resolve(inputs, flags, findings)
    say("\n".join(report.settings_lines(resolved)))
    settings, inspection = resolved.settings, inspect(resolved, inputs, scratch, findings)
    dataset, model = inspection.dataset, inspection.model
    with findings.collecting():
        for folder in filter(None, (outputs.model, outputs.results, outputs.checkpoints)):
            require_writable(folder)
    if dataset and model and not findings.errors:
        from bertsmith.training.hardware import choose_hardware, survey

        with findings.collecting():
            hardware = choose_hardware(settings, survey(), findings)
            prepared = prepare(settings, dataset, model, hardware.replicas * _count(inputs.hosts), scratch, findings)
    _conclude(report.summary_lines(inspection, prepared, findings), findings)
    assert dataset and model and prepared

    say(f"Training with {hardware.description}{f', on each of {_count(inputs.hosts)} hosts' if inputs.hosts else ''}.")
    model_folder = weights_folder(model.checkpoint)
    metadata = inputs.folder / "labels_metadata.json"
    return Job(
        settings=settings,
        label_set=dataset.label_set,
        prepared=prepared,
        model_title=model.title,
        model_folder=model_folder,
        digests=take_digests(prepared, model_folder),
        hosts=inputs.hosts,
        labels_metadata=metadata if metadata.is_file() and not inputs.train_file else None,
        outputs=outputs,
        device_type=hardware.device_type,
        precision=hardware.precision,
        progress_bar=progress_bar,
    )


def _inputs(data: Path | None, findings: Findings) -> Inputs:
    return container.job_inputs(findings) if data is None else local_inputs(data)


def _count(hosts: Hosts | None) -> int:
    return len(hosts.names) if hosts else 1


def _conclude(summary: list[str], findings: Findings) -> None:
    for line in summary:
        say(line)
    if findings.errors:
        raise JobError(report.error_text(findings), status=2)


@contextmanager
def _scratch() -> Iterator[Path]:
    """Tokens and unpacked models live here, so nothing cached outlives its data or settings."""
    with tempfile.TemporaryDirectory(prefix="bertsmith-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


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
