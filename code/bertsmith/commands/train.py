"""`bertsmith train`."""

import io
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from bertsmith import stopping
from bertsmith.commands.check import count_hosts, find_inputs, log_summary, settings_lines
from bertsmith.commands.gpu_use import Cluster, check_batch, check_cluster
from bertsmith.commands.prepare import Flags, check_inputs, prepare, resolve_settings
from bertsmith.data.store import Store
from bertsmith.errors import Findings, UserError, merged
from bertsmith.files import Hosts, Inputs, Outputs, locked, require_writable, scratch_folder
from bertsmith.hardware import detect_machine
from bertsmith.job import FOLDS, Job
from bertsmith.models.manifest import holds_finished_model
from bertsmith.models.source import StartingModel, weights_folder
from bertsmith.process import log
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import SINCE_FORMAT_2, Settings
from bertsmith.training.fingerprint import (
    DIGESTS,
    checkpoint_manifests,
    fingerprint_against,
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
            resolved = resolve_settings(inputs, flags, findings)
            log("\n".join(settings_lines(resolved)))

            def prepare_with(settings: Settings) -> Job:
                folder = Path(tempfile.mkdtemp(dir=scratch))
                return prepare_job(
                    replace(resolved, settings=settings), inputs, outputs, folder, progress_bar, deepcopy(findings)
                )

            def prepare_as(version: int) -> Job:
                return _with_candidates(prepare_with(resolved.settings.for_format(version)), prepare_with)

            may_be_older = resolved.origins.keys().isdisjoint(SINCE_FORMAT_2)
            job = (may_be_older and _version_1_job(prepare_as, outputs)) or prepare_as(Settings.format_version)
            if host_group and (oldest := host_group.oldest_format(job.format_version)) < job.format_version:
                job = prepare_as(oldest)
            if data is None and writes and not outputs.checkpoints:
                log(NO_CHECKPOINTS)
            run = model_run_name(job)
            candidates = tuple(each.model_copy(update={"run": run}) for each in job.candidates)
            job = job.model_copy(update={"run": run, "candidates": candidates})
            if writes and holds_finished_model(outputs.model, unless_run=run):
                log(
                    f"Warning: {outputs.model} holds the finished model of a different run, which this job will "
                    "replace when it finishes. To keep that model, stop now and choose another output folder."
                )
            pa.default_memory_pool().release_unused()

            from bertsmith.training.launch import launch

        launch(job, scratch, host_group)
    return 0


def _host_group(hosts: Hosts | None) -> "AbstractContextManager[HostGroup | None]":
    if hosts is None:
        return nullcontext()
    from bertsmith.training.launch import join_hosts

    return join_hosts(hosts)


def _version_1_job(prepare_as: Callable[[int], Job], outputs: Outputs) -> Job | None:
    """A job that has a checkpoint of the first format goes on with the rows and tokens that it began with."""
    if manifests := checkpoint_manifests(outputs.checkpoints, 1):
        with suppress(UserError):
            with redirect_stdout(io.StringIO()) as summary:
                job = prepare_as(1)
            if any(fingerprint_against(manifest, job) == manifest["recipe"] for manifest in manifests):
                log(
                    f"{summary.getvalue()}An earlier bertsmith began this job, so the data is read as that version did."
                )
                return job
    return None


def _with_candidates(job: Job, prepare_with: Callable[[Settings], Job]) -> Job:
    """Each has its own tokens, and its own warnings about them."""
    candidates = []
    for name in job.settings.model_candidates[1:]:
        with redirect_stdout(io.StringIO()):
            candidates.append(prepare_with(job.settings.model_copy(update={"model_name": name})))
        if _split_of(candidates[-1]) != _split_of(job):
            raise UserError(
                "One of model_candidates was trained on some of these rows, so the models would be scored on "
                "different rows. Set val_file, or leave that model out."
            )
        for warning in candidates[-1].warnings:
            if warning not in job.warnings:
                log(f"Warning: With {name}: {warning}")
    return job.model_copy(update={"candidates": tuple(candidates)})


def _split_of(job: Job) -> object:
    if job.prepared.folds:
        return job.digests[DIGESTS[FOLDS]]
    return [(record["file"], record["row"]) for record in Store(job.prepared.stores["val"]).records()]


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
    log_summary(checked, prepared, findings)
    assert dataset and model and prepared

    hosts = f", on each of {count_hosts(inputs.hosts)} hosts" if inputs.hosts else ""
    log(f"Training with {hardware.description}{hosts}.")
    model_folder = weights_folder(model.checkpoint)
    metadata = inputs.folder / "labels_metadata.json"
    return Job(
        settings=settings,
        format_version=settings.format_version,
        label_set=checked.label_set,
        prepared=prepared,
        origins=dict(resolved.origins),
        warnings=[str(warning) for warning in merged(findings.warnings)],
        data_title=dataset.splits["train"].name,
        start=StartingModel(
            model_folder, model.title, prepared.vocabulary.pad_id, settings.dropout, model.has_weights, prepared.pooling
        ),
        digests=take_digests(prepared, model_folder),
        hosts=inputs.hosts,
        labels_metadata=metadata if metadata.is_file() and not inputs.train_file else None,
        outputs=outputs,
        device_type=hardware.device_type,
        precision=hardware.precision,
        progress_bar=progress_bar,
    )
