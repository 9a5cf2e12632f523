"""What `check` and `train` do, in order. Heavy imports wait until the quick checks have passed."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bertsmith.aws import container
from bertsmith.faults import Findings, JobError, counted
from bertsmith.files import require_writable
from bertsmith.layout import Inputs, Outputs, local_inputs
from bertsmith.log import say
from bertsmith.models.source import weights_folder
from bertsmith.preflight import report
from bertsmith.preflight.inspection import Inspection, inspect
from bertsmith.preflight.preparation import prepare
from bertsmith.settings.resolve import resolve
from bertsmith.training.job import Job

Flags = Mapping[str, object]


def check(data: Path | None, flags: Flags, as_json: bool) -> int:
    findings, inspection, prepared = Findings(), Inspection(None, None), None
    with _scratch() as scratch, findings.collecting():
        inputs = _inputs(data, findings)
        resolved = resolve(inputs, flags, findings)
        if not as_json:
            say("\n".join(report.settings_lines(resolved)))
        settings, inspection = resolved.settings, inspect(resolved, inputs, scratch, findings)
        if inspection.dataset and inspection.model and not findings.errors:
            with _without_torch():
                replicas = settings.processes or 1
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
    with _scratch() as scratch:
        job = _plan_job(data, outputs, flags, scratch, progress_bar)

        from bertsmith.training.launch import launch

        launch(job, scratch)
    return 0


def _plan_job(data: Path | None, outputs: Outputs, flags: Flags, scratch: Path, progress_bar: bool) -> Job:
    """The rows are in memory only until this returns; from then on there is just the token store."""
    findings, prepared = Findings(), None
    inputs = _inputs(data, findings)
    resolved = resolve(inputs, flags, findings)
    say("\n".join(report.settings_lines(resolved)))
    settings, inspection = resolved.settings, inspect(resolved, inputs, scratch, findings)
    dataset, model = inspection.dataset, inspection.model
    with findings.collecting():
        require_writable(outputs.model)
        require_writable(outputs.results)
    if dataset and model and not findings.errors:
        from bertsmith.training.hardware import choose_hardware, survey

        with findings.collecting():
            hardware = choose_hardware(settings, survey(), findings)
            prepared = prepare(settings, dataset, model, hardware.replicas, scratch, findings)
    _conclude(report.summary_lines(inspection, prepared, findings), findings)
    assert dataset and model and prepared

    say(f"Training with {hardware.description}.")
    metadata = inputs.folder / "labels_metadata.json"
    return Job(
        settings=settings,
        label_set=dataset.label_set,
        prepared=prepared,
        model_title=model.title,
        model_folder=weights_folder(model.checkpoint),
        labels_metadata=metadata if metadata.is_file() and not inputs.train_file else None,
        outputs=outputs,
        device_type=hardware.device_type,
        precision=hardware.precision,
        progress_bar=progress_bar,
    )


def _inputs(data: Path | None, findings: Findings) -> Inputs:
    return container.job_inputs(findings) if data is None else local_inputs(data)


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
