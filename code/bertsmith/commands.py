"""What each command does, in order. Heavy imports wait until the quick checks have passed."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from bertsmith import stopping
from bertsmith.aws import container
from bertsmith.faults import Findings, counted, merged
from bertsmith.files import require_writable, scratch_folder
from bertsmith.layout import Hosts, Inputs, Outputs, local_inputs
from bertsmith.log import complain, say
from bertsmith.models.saved import UNFINISHED, opening
from bertsmith.models.source import Start, weights_folder
from bertsmith.preflight import report
from bertsmith.preflight.inspection import Inspection, inspect
from bertsmith.preflight.preparation import prepare
from bertsmith.serving import tables
from bertsmith.serving.options import read_options
from bertsmith.serving.writer import write_predictions
from bertsmith.settings.resolve import resolve
from bertsmith.training.job import Job
from bertsmith.training.recipe import take_digests

if TYPE_CHECKING:
    from bertsmith.training.launching.hosts import Crew

Flags = Mapping[str, object]


def check(data: Path | None, flags: Flags, as_json: bool) -> int:
    findings, inspection, prepared = Findings(), Inspection(None, None), None
    with scratch_folder() as scratch, stopping.interrupting(), findings.collecting():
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
    with scratch_folder() as scratch, _crew(inputs.hosts) as crew:
        with stopping.interrupting():
            job = _plan_job(inputs, outputs, flags, scratch, progress_bar, findings)
            pa.default_memory_pool().release_unused()

            from bertsmith.training.launching.launch import launch

        launch(job, scratch, crew)
    return 0


def predict(model: Path, file: str, out: Path | None, flags: Flags) -> int:
    """Standard output has only the predictions."""
    with stopping.interrupting(), opening(model) as (folder, manifest), _seekable(file) as name:
        sound = tables.check_file(name, manifest, flags, out)
        if not manifest.finished:
            complain(UNFINISHED)
        for warning in merged(sound.findings.warnings):
            complain(f"Warning: {warning}")

        from bertsmith.serving.predictor import load

        rows = write_predictions(sound, load(folder, manifest))
    if out:
        complain(f"Wrote {counted(rows, 'prediction')} to {out}.")
    return 0


def serve(model: Path | None, flags: Flags) -> int:
    from bertsmith.serving import server

    server.serve(model or container.model_dir(), read_options(flags))
    raise stopping.Stop


@contextmanager
def _seekable(file: str) -> Iterator[str]:
    """Readers pass over a file more than once, so a pipe is copied first."""
    if file != "-" and (os.path.isfile(file) or os.path.isdir(file) or not os.path.exists(file)):
        yield file
        return
    with scratch_folder() as scratch, Path(file).open("rb") if file != "-" else os.fdopen(os.dup(0), "rb") as source:
        with (scratch / "stdin").open("wb") as copy:
            shutil.copyfileobj(source, copy)
        yield str(scratch / "stdin")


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
        for folder in filter(None, (outputs.model, outputs.results, outputs.checkpoints, outputs.tensorboard)):
            require_writable(folder)
    if dataset and model and not findings.errors:
        from bertsmith.machine import survey
        from bertsmith.training.hardware import choose_hardware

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
        label_set=inspection.label_set,
        prepared=prepared,
        origins=dict(resolved.origins),
        warnings=[str(warning) for warning in merged(findings.warnings)],
        data_title=dataset.splits["train"].name,
        start=Start(model_folder, model.title, prepared.vocabulary.pad_id, settings.dropout, model.has_weights),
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
