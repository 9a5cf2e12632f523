"""`train`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from bertsmith import stopping
from bertsmith.commands.checking import Flags, conclude, count_hosts, find_inputs
from bertsmith.commands.gpu_use import Cluster, check_batch, check_cluster
from bertsmith.faults import Findings, merged
from bertsmith.files import require_writable, scratch_folder
from bertsmith.layout import Hosts, Inputs, Outputs
from bertsmith.log import say
from bertsmith.machine import survey
from bertsmith.models.source import Start, weights_folder
from bertsmith.preflight import report
from bertsmith.preflight.inspection import inspect
from bertsmith.preflight.preparation import prepare
from bertsmith.settings.resolve import resolve
from bertsmith.training.job import Job
from bertsmith.training.recipe import take_digests

if TYPE_CHECKING:
    from bertsmith.training.launching.hosts import Crew


def train(data: Path | None, outputs: Outputs, flags: Flags) -> int:
    # The SDK's local mode gives a job a terminal, but what it keeps is a log.
    progress_bar = data is not None and sys.stdout.isatty()
    findings = Findings()
    inputs = find_inputs(data, findings)
    with scratch_folder() as scratch, _crew(inputs.hosts) as crew:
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
        for folder in filter(None, (outputs.model, outputs.results, outputs.checkpoints, outputs.tensorboard)):
            require_writable(folder)
    if dataset and model and not findings.errors:
        from bertsmith.training.hardware import choose_hardware

        with findings.collecting():
            hardware = choose_hardware(settings, machine := survey(), findings)
            cluster = Cluster(count_hosts(inputs.hosts), machine.gpus, inputs.instance_type)
            check_cluster(settings, cluster, findings)
            prepared = prepare(settings, dataset, model, cluster.replicas(settings), scratch, findings)
            check_batch(settings, prepared, cluster, findings)
    conclude(report.summary_lines(inspection, prepared, findings), findings)
    assert dataset and model and prepared

    hosts = f", on each of {count_hosts(inputs.hosts)} hosts" if inputs.hosts else ""
    say(f"Training with {hardware.description}{hosts}.")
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
