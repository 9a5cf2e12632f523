"""`bertsmith train`."""

import io
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from bertsmith import migration, stopping
from bertsmith.commands.check import count_hosts, find_inputs, log_summary, settings_lines
from bertsmith.commands.gpu_use import Cluster, check_batch, check_cluster
from bertsmith.commands.prepare import Flags, check_inputs, prepare, prepare_candidates, resolve_settings
from bertsmith.errors import Findings, UserError, merged
from bertsmith.files import Hosts, Inputs, Outputs, locked, require_writable, scratch_folder
from bertsmith.hardware import detect_machine
from bertsmith.job import Job, Prepared
from bertsmith.models.source import ModelSource, StartingModel, weights_folder
from bertsmith.outputs import settle
from bertsmith.process import log
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import Settings
from bertsmith.training.fingerprint import (
    checkpoint_manifests,
    is_checkpoint_of,
    model_run_name,
    take_digests,
)

if TYPE_CHECKING:
    from bertsmith.training.launch import HostGroup

NO_CHECKPOINTS = (
    "This job saves no checkpoints, so it would start again if it were interrupted. To have them, set "
    "checkpoint_s3_uri in the SDK, or mount a folder at /opt/ml/checkpoints."
)


def train(data: Path | Inputs | None, outputs: Outputs, flags: Flags) -> int:
    # The SDK's local mode gives a job a terminal, but what it keeps is a log.
    progress_bar = data is not None and sys.stdout.isatty()
    findings = Findings()
    inputs = find_inputs(data, findings)
    writes = inputs.hosts is None or inputs.hosts.rank == 0
    with (
        _host_group(inputs.hosts) as host_group,
        locked(outputs.root or outputs.model) if writes else nullcontext(),
        scratch_folder() as scratch,
    ):
        with stopping.interrupting():
            if writes:
                settle(outputs.model)
            resolved = resolve_settings(inputs, flags, findings)
            log("\n".join(settings_lines(resolved)))

            def prepare_as(version: int) -> Job:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                begun = migration.as_begun(resolved, version)
                return prepare_job(begun, inputs, outputs, folder, progress_bar, deepcopy(findings))

            job = _older_job(migration.formats_to_try(resolved), prepare_as, outputs)
            job = job or prepare_as(Settings.format_version)
            if host_group and (oldest := host_group.oldest_format(job.format_version)) < job.format_version:
                job = prepare_as(oldest)
            if data is None and writes and not outputs.checkpoints:
                log(NO_CHECKPOINTS)
            pa.default_memory_pool().release_unused()

            from bertsmith.training.launch import launch

        launch(job, scratch, host_group)
    return 0


def _host_group(hosts: Hosts | None) -> "AbstractContextManager[HostGroup | None]":
    if hosts is None:
        return nullcontext()
    from bertsmith.training.launch import join_hosts

    return join_hosts(hosts)


def _older_job(formats: Iterable[int], prepare_as: Callable[[int], Job], outputs: Outputs) -> Job | None:
    """A job that has a checkpoint of an old format goes on with the settings and the split that it began with."""
    for version in formats:
        if manifests := checkpoint_manifests(outputs.checkpoints, version):
            with suppress(UserError):
                with redirect_stdout(io.StringIO()) as summary:
                    job = prepare_as(version)
                if any(is_checkpoint_of(manifest, job) for manifest in manifests):
                    log(f"{summary.getvalue()}An earlier bertsmith began this job, so it keeps that version's split.")
                    return job
    return None


def prepare_job(
    resolved: Resolved, inputs: Inputs, outputs: Outputs, scratch: Path, progress_bar: bool, findings: Findings
) -> Job:
    """The rows are in memory only until this returns; from then on there is just the token store."""
    prepared = None
    resolved, checked = check_inputs(resolved, inputs, scratch, findings)
    settings = resolved.settings
    dataset, model = checked.dataset, checked.model
    with findings.collecting():
        for folder in filter(None, (outputs.model, outputs.results, outputs.checkpoints, outputs.tensorboard)):
            require_writable(folder)
    if dataset and model and not findings.errors:
        from bertsmith.hardware import choose_hardware

        with findings.collecting():
            hardware = choose_hardware(settings, machine := detect_machine(), findings)
            cluster = Cluster(count_hosts(inputs.hosts), machine.gpus, inputs.instance_type)
            check_cluster(settings, cluster, findings)
            prepared = prepare(settings, dataset, model, cluster.replicas(settings), scratch, findings)
            check_batch(settings, prepared, cluster, findings)
            candidates = prepare_candidates(settings, checked, prepared, scratch, findings)
    log_summary(checked, prepared, findings)
    assert dataset and model and prepared

    hosts = f", on each of {count_hosts(inputs.hosts)} hosts" if inputs.hosts else ""
    log(f"Training with {hardware.description}{hosts}.")
    metadata = inputs.folder / "labels_metadata.json"

    def job_of(settings: Settings, model: ModelSource, prepared: Prepared) -> Job:
        folder, pad_id = weights_folder(model.checkpoint), prepared.vocabulary.pad_id
        return Job(
            settings=settings,
            format_version=settings.format_version,
            label_set=checked.label_set,
            prepared=prepared,
            origins=dict(resolved.origins),
            warnings=[warning.with_excerpt() for warning in merged(findings.warnings)],
            notes=[note.with_excerpt() for note in merged(findings.notes)],
            data_title=dataset.splits["train"].name,
            start=StartingModel(folder, model.title, pad_id, settings.dropout, model.has_weights, prepared.pooling),
            digests=take_digests(prepared, folder),
            hosts=inputs.hosts,
            labels_metadata=metadata if metadata.is_file() and not inputs.train_file else None,
            outputs=outputs,
            device_type=hardware.device_type,
            precision=hardware.precision,
            progress_bar=progress_bar,
        )

    jobs = [job_of(settings, model, prepared), *(job_of(*each) for each in candidates)]
    run = model_run_name(jobs)
    first, *others = (job.model_copy(update={"run": run}) for job in jobs)
    return first.model_copy(update={"candidates": tuple(others)})
