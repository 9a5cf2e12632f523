"""Running a training job on SageMaker: build the request, upload the data, start it, follow it and fetch its model."""

import json
import re
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from math import ceil
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from bertsmith import METRIC_DEFINITIONS, stopping
from bertsmith.aws.bundle import Bundle
from bertsmith.aws.clients import (
    ENDINGS,
    MAX_SECONDS,
    POLL_SECONDS,
    Clients,
    create,
    explained,
    failure_reason,
    hide,
    patiently,
    printable,
)
from bertsmith.aws.destination import with_digest
from bertsmith.aws.instances import LARGE_DISK_GB, own_disk_gb
from bertsmith.aws.logs import TrainingLog
from bertsmith.aws.model import archive_of
from bertsmith.aws.options import SubmitOptions
from bertsmith.aws.registry import find_group, register, registry_requests
from bertsmith.aws.requests import (
    Request,
    checked,
    network,
    new_name,
    optional,
    print_requests,
    tag_list,
    volume_key,
)
from bertsmith.aws.s3 import S3Path, fetch, home, upload
from bertsmith.errors import ExitStatus, JobError, UserError, quote
from bertsmith.files import METRICS, REPORT, Outputs, local_outputs, require_writable, scratch_folder
from bertsmith.models.layout import MANIFEST, ONNX_FOLDER
from bertsmith.models.manifest import read_manifest
from bertsmith.outputs import folder_for_rejected, holds_finished_model, publishing_results, save_model
from bertsmith.process import log
from bertsmith.staging import link_into, staging_folder

MIN_VOLUME_GB, VOLUME_PER_GB = 50, 8  # the data is unpacked and tokenized there too


def build_request(
    options: SubmitOptions, folder: S3Path, bundle: Bundle, settings: Mapping[str, object], checkpoints: str | None
) -> Request:
    """`folder` has the job's name. `checkpoints` are an earlier job's."""
    seconds = ceil(options.max_hours * 3600)
    channels = {name: listing.uri for name, listing in bundle.in_place.items()}
    channels |= {bundle.channel: folder / "input/"} if bundle.files else {}
    if "alias/" in (volume_key(options) or ""):
        raise UserError("SageMaker takes no alias as the key of a training job's volume. Give --kms-key the key's ARN.")
    is_guarded = bool(options.subnets or options.kms_key or options.network_isolation)
    request = {
        "TrainingJobName": folder.name,
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": options.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": METRIC_DEFINITIONS,
        },
        "HyperParameters": {key: str(value) for key, value in {**settings, **bundle.settings}.items()},
        "InputDataConfig": [_channel(name, uri) for name, uri in channels.items()],
        # SageMaker adds the job's name to this path.
        "OutputDataConfig": {"S3OutputPath": str(folder.parent)} | optional(KmsKeyId=options.kms_key),
        "CheckpointConfig": {"S3Uri": checkpoints or str(folder / "checkpoints/"), "LocalPath": "/opt/ml/checkpoints"},
        "TensorBoardOutputConfig": {
            "S3OutputPath": str(folder / "tensorboard/"),
            "LocalPath": "/opt/ml/output/tensorboard",
        },
        "ResourceConfig": {
            "InstanceType": options.instance_type,
            "InstanceCount": options.instance_count,
            "VolumeSizeInGB": _volume_gb(options, bundle.size),
            **optional(VolumeKmsKeyId=volume_key(options)),
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds}
        | ({"MaxWaitTimeInSeconds": min(2 * seconds, MAX_SECONDS)} if options.spot else {}),
        "EnableManagedSpotTraining": options.spot,
        **network(options),
        **optional(
            Tags=tag_list(options.tags),
            Environment=options.env,
            EnableInterContainerTrafficEncryption=(
                is_guarded if options.encrypt_traffic is None else options.encrypt_traffic
            ),
        ),
    }
    return checked("CreateTrainingJob", request)


def _channel(name: str, uri: S3Path) -> Request:
    source = {"S3DataType": "S3Prefix", "S3Uri": str(uri), "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _volume_gb(options: SubmitOptions, data_bytes: int) -> int:
    """An instance with its own disk gives a job all of it, but SageMaker refuses a request for more."""
    wanted = options.volume_gb or MIN_VOLUME_GB + int(VOLUME_PER_GB * data_bytes / 1e9)
    if (disk := own_disk_gb(str(options.instance_type))) is None:
        return wanted
    if disk < LARGE_DISK_GB and data_bytes / 1e9 > disk:
        raise UserError(
            f"The data is larger than the {disk} GB disk of an {options.instance_type}. Choose a larger type."
        )
    if disk < min(wanted, LARGE_DISK_GB):
        log(f"Warning: An {options.instance_type} has a fixed disk of {disk} GB, and this job may need {wanted:,}.")
    return min(wanted, disk)


def print_job(options: SubmitOptions, bundle: Bundle, flags: Mapping[str, object], title: str) -> None:
    root = home(options.bucket)
    checkpoints = options.resume and str(root / options.resume / "checkpoints/")
    with redirect_stdout(sys.stderr):
        request = build_request(options, root / new_name(title), bundle, flags, checkpoints)
    later = options.group and registry_requests(options.group, request, options.tags, {})
    print_requests({"CreateTrainingJob": request, **later} if later else request)


def submit_job(
    clients: Clients, options: SubmitOptions, bundle: Bundle, flags: Mapping[str, object], title: str, out: Path | None
) -> None:
    folder = home(options.bucket) / new_name(title)
    request = build_request(options, folder, bundle, flags, options.resume and _checkpoints_of(clients, options.resume))
    require_writable(out or Path("out"))
    if options.group:  # so that a missing permission shows now, and not after the training
        with explained(f"look for the group {quote(options.group)}", "No job was started."):
            find_group(clients, options.group)
    options = with_digest(clients, options)
    request["AlgorithmSpecification"]["TrainingImage"] = options.image
    log(f"The job will run {options.image} on {options.instance_count} x {options.instance_type}.")
    if bundle.files:
        with explained(f"upload to {folder / 'input/'}", "No job was started."):
            upload(clients.s3, bundle.files, folder / "input", options.kms_key)
    leftover = f"The data stays in {folder / 'input/'} until you delete it." if bundle.files else ""
    with _leaving(clients, options, folder.name, out, "may have started"), explained("start the job", leftover):
        create(clients.sagemaker.create_training_job, request)
        log(f"Started {folder.name}. Ctrl-C leaves it running.")
    follow_and_fetch(clients, options, folder.name, out)


def follow_and_fetch(clients: Clients, options: SubmitOptions, name: str, out: Path | None) -> None:
    with _leaving(clients, options, name, out, "is left running") as again:
        with explained(f"follow the job {name}", f"If it exists, it is not affected. {again}"):
            job = follow(clients, name)
        with explained(f"fetch what the job {name} made", again):
            _conclude(clients, job, out := out or Path("out", name))
        if options.group:
            with explained(f"register the model of {name}", again):
                register(clients, options.group, job, options.tags, out / "results")


@contextmanager
def _leaving(clients: Clients, options: SubmitOptions, name: str, out: Path | None, state: str) -> Iterator[str]:
    """Yields how to come back to the job, and says that too after a Ctrl-C."""
    words = ["--follow", name, *clients.flags, *(["--out", str(out)] if out else [])]
    if options.group:
        words += ["--register", options.group, *(["--tags", json.dumps(options.tags)] if options.tags else [])]
    again = f"To follow it and fetch its model:\n  bertsmith submit {shlex.join(words)}"
    stop = ["aws", "sagemaker", "stop-training-job", "--training-job-name", name, *clients.flags]
    try:
        yield again
    except stopping.Stop:
        raise stopping.Stopped(f"The job {name} {state}. {again}\nTo stop it:\n  {shlex.join(stop)}") from None


def _conclude(clients: Clients, job: Mapping[str, Any], out: Path) -> None:
    name, status, model = job["TrainingJobName"], job["TrainingJobStatus"], archive_of(job)
    if status == "Completed":
        if not _fetch_outputs(clients, model, local_outputs(out)):
            raise JobError(f"Error: The job is complete, but there is no bertsmith model at {model}.")
        return
    # A stopped job leaves its best model so far, and a rejected one a report. The reason matters more.
    with suppress(ClientError, UserError):
        _fetch_outputs(clients, model, local_outputs(out))
    resume = f"To carry on, submit it again with --resume {name}."
    if status == "Stopped":
        raise JobError(f"Error: The job stopped ({job.get('SecondaryStatus', status)}). {resume}")
    reason = failure_reason(job)
    if _exit_status(reason) == ExitStatus.TERMINATED:  # as when a spot instance is taken back
        raise JobError(f"Error: The job failed: {reason}\n{resume}")
    raise JobError(f"Error: The job failed: {reason}")


def _exit_status(reason: str) -> int | None:
    """The container's. SageMaker has no field for it, and adds it to the end of the reason."""
    stated = re.search(r"exit code: (\d+)\W*$", reason, re.IGNORECASE)
    return int(stated[1]) if stated else None


def _fetch_outputs(clients: Clients, model: S3Path, outputs: Outputs) -> bool:
    """Returns whether a model was saved. An unfinished one never replaces a finished one."""
    with scratch_folder() as results, scratch_folder() as fetched:
        has_results = fetch(clients.s3, model.parent / "output.tar.gz", results, METRICS)
        has_model = fetch(clients.s3, model, fetched, MANIFEST)
        is_finished = has_model and read_manifest(fetched).finished
        saves = is_finished or (has_model and not holds_finished_model(outputs.model))
        if saves:
            with staging_folder(outputs.model) as staged:
                link_into(staged, fetched.iterdir())
                earlier = save_model(staged, outputs)
            if earlier:
                earlier.conclude(is_replaced=has_results and (outputs.model / ONNX_FOLDER).exists())
            log(f"The {'model' if is_finished else 'unfinished model'} is in {outputs.model}, and at {model}.")
        if has_results:
            folder = outputs.results if saves else folder_for_rejected(outputs)
            with publishing_results(folder) as staging:
                link_into(staging, results.iterdir())
            log(f"The report is {folder / REPORT}.")
    return saves


def _checkpoints_of(clients: Clients, name: str) -> str:
    with explained(f"find the job {quote(name)}"):
        job = clients.sagemaker.describe_training_job(TrainingJobName=name)
    if job["TrainingJobStatus"] in ("InProgress", "Stopping") or not job.get("CheckpointConfig"):
        raise UserError(f"The job {quote(name)} is still running, or kept no checkpoints. Leave --resume out.")
    return job["CheckpointConfig"]["S3Uri"]


def follow(clients: Clients, name: str) -> dict[str, Any]:
    """Returns the job's last description. A waiter would not do, since the log is shown meanwhile."""
    job_log, status, has_run = TrainingLog(clients.logs, name), "", False
    while True:
        job = patiently(lambda: clients.sagemaker.describe_training_job(TrainingJobName=name))
        hide(job.get("Environment", {}).values())  # with --follow, --env is not given
        if (now := _status(job)) != status:
            log(status := now)
        has_ended = job["TrainingJobStatus"] in ENDINGS
        if has_ended and has_run:
            time.sleep(POLL_SECONDS)  # its last lines reach CloudWatch late
        patiently(job_log.show_new)
        if has_ended:
            return job
        has_run = True
        time.sleep(POLL_SECONDS)


def _status(job: dict[str, Any]) -> str:
    message = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage", "")
    return printable(f"[{job.get('SecondaryStatus') or job['TrainingJobStatus']}] {message}").strip()
