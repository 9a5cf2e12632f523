"""Running a job on SageMaker: build the request, upload the data, start it, follow its log and fetch its model."""

import re
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import botocore.session
from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.exceptions import BotoCoreError, ClientError
from rich import progress as bars
from rich.filesize import decimal

from bertsmith import METRIC_DEFINITIONS, stopping
from bertsmith.aws.bundle import Bundle
from bertsmith.aws.clients import DENIED, Clients, code_of, connect, explained, is_transient, region_of
from bertsmith.aws.options import SubmitOptions
from bertsmith.errors import JobError, UserError, plural, quote, suggestion
from bertsmith.files import METRICS, OPTIONAL_FILES, publishing, require_writable, scratch_folder
from bertsmith.models.folders import unpack
from bertsmith.models.manifest import MANIFEST, holds_finished_model
from bertsmith.process import log, log_json, log_metrics

MIN_VOLUME_GB, VOLUME_PER_GB = 50, 8  # the data is unpacked and tokenized there too
MAX_SECONDS = 28 * 24 * 3600
FLAGS = {
    "RoleArn": "--role, an ARN such as arn:aws:iam::123456789012:role/name,",
    "TrainingImage": "--image",
    "InstanceType": "--instance-type",
}
_BUCKET = re.compile(r"(?:s3://)?([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*))?")


LOG_GROUP = "/aws/sagemaker/TrainingJobs"
ENDINGS = ("Completed", "Failed", "Stopped")
POLL_SECONDS = 5.0
MAX_FAILURES = 60  # in a row; a laptop may be off the network for a while
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class S3Folder:
    """A job's folder in S3."""

    bucket: str
    prefix: str
    job_name: str

    def key(self, name: str) -> str:
        return f"{self.prefix}/{self.job_name}/{name}"

    def uri(self, name: str) -> str:
        return f"s3://{self.bucket}/{self.key(name)}"


def new_s3_folder(bucket: str, title: str) -> S3Folder:
    if not (match := _BUCKET.fullmatch(bucket)):
        raise UserError(f"--bucket is {quote(bucket)}, but must be a bucket's name, or s3://name/prefix.")
    slug = re.sub(r"[^a-z0-9]+", "-", title.lower())[:30].strip("-")
    name = "-".join(
        filter(None, ["bertsmith", slug, time.strftime("%Y%m%d-%H%M%S", time.gmtime()), secrets.token_hex(2)])
    )
    return S3Folder(match[1], (match[2] or "").strip("/") or "bertsmith", name)


def build_request(
    options: SubmitOptions,
    s3_folder: S3Folder,
    settings: Mapping[str, object],
    data_bytes: int,
    checkpoints: str | None = None,
) -> dict[str, Any]:
    """`checkpoints` are an earlier job's."""
    seconds = ceil(options.max_hours * 3600)
    source = {"S3DataType": "S3Prefix", "S3Uri": s3_folder.uri("input/"), "S3DataDistributionType": "FullyReplicated"}
    request = {
        "TrainingJobName": s3_folder.job_name,
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": options.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": METRIC_DEFINITIONS,
        },
        "HyperParameters": {key: str(value) for key, value in settings.items()},
        "InputDataConfig": [{"ChannelName": "training", "DataSource": {"S3DataSource": source}}],
        "OutputDataConfig": {
            "S3OutputPath": f"s3://{s3_folder.bucket}/{s3_folder.prefix}"
        },  # SageMaker adds the job's name
        "CheckpointConfig": {"S3Uri": checkpoints or s3_folder.uri("checkpoints/"), "LocalPath": "/opt/ml/checkpoints"},
        "TensorBoardOutputConfig": {
            "S3OutputPath": s3_folder.uri("tensorboard/"),
            "LocalPath": "/opt/ml/output/tensorboard",
        },
        "ResourceConfig": {
            "InstanceType": options.instance_type,
            "InstanceCount": options.instance_count,
            "VolumeSizeInGB": options.volume_gb or MIN_VOLUME_GB + int(VOLUME_PER_GB * data_bytes / 1e9),
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds}
        | ({"MaxWaitTimeInSeconds": min(2 * seconds, MAX_SECONDS)} if options.spot else {}),
        "EnableManagedSpotTraining": options.spot,
    }
    shape = botocore.session.Session().get_service_model("sagemaker").operation_model("CreateTrainingJob").input_shape
    if fault := next(_faults(request, shape, ""), None):
        raise UserError(fault)
    return request


def require_known_type(instance_type: str) -> None:
    shape = botocore.session.Session().get_service_model("sagemaker").shape_for("TrainingInstanceType")
    if fault := next(_faults(instance_type, shape, "InstanceType"), None):
        raise UserError(fault)


def _faults(value: Any, shape: Any, name: str) -> Iterator[str]:
    """botocore leaves maximums, patterns and enums to the service, which would find them only after the upload."""
    limits, what = shape.metadata, FLAGS.get(name, name)
    if isinstance(value, str | list | dict) and len(value) > limits.get("max", len(value)):
        advice = "A setting may stand in config/training_config.json instead."
        yield f"{what} is longer than SageMaker's limit of {limits['max']:,}. {advice}"
    if shape.type_name == "structure":
        for key, member in value.items():
            yield from _faults(member, shape.members[key], key)
    elif shape.type_name == "map":
        for key, member in value.items():
            yield from _faults(member, shape.value, key)
    elif shape.type_name == "list":
        for member in value:
            yield from _faults(member, shape.member, name)
    elif value not in limits.get("enum", [value]):
        hint = suggestion(value, limits["enum"])
        yield f"{what} is {quote(value)}, which this boto3 does not know.{hint} If it is new, upgrade boto3."
    elif isinstance(value, str) and not re.fullmatch(limits.get("pattern", ".*"), value):
        yield f"{what} cannot be {quote(value)}. Correct it."


def submit_job(
    options: SubmitOptions, bundle: Bundle, flags: Mapping[str, object], title: str, out: Path | None
) -> None:
    clients = None if options.dry_run else connect(options)
    s3_folder = new_s3_folder(str(options.bucket), title)
    checkpoints = options.resume and (
        _checkpoints_of(clients, options.resume)
        if clients
        else f"s3://{s3_folder.bucket}/{s3_folder.prefix}/{options.resume}/checkpoints/"
    )
    request = build_request(options, s3_folder, {**flags, **bundle.settings}, bundle.size, checkpoints)
    if clients is None:
        log_json(request)
        return
    if region_of(options.image) != clients.region:
        log(f"Warning: SageMaker needs an image in ECR in the job's region, {clients.region}, and --image is not.")
    require_writable(out or Path("out"))
    log(f"The job will run {options.image} on {options.instance_count} x {options.instance_type}.")
    with explained(f"upload to {s3_folder.uri('input/')}", "No job was started."):
        upload(clients.s3, bundle, s3_folder)
    with _leaving(clients, s3_folder.job_name, out, "may have started"):
        _start(clients, request, s3_folder)
    follow_and_fetch(clients, s3_folder.job_name, out)


def follow_and_fetch(clients: Clients, name: str, out: Path | None) -> None:
    with _leaving(clients, name, out, "is left running") as again:
        with explained(f"follow the job {name}", f"If it exists, it is not affected. {again}"):
            job = follow(clients, name)
        with explained(f"fetch what the job {name} made", again):
            _conclude(clients, job, out or Path("out", name))


@contextmanager
def _leaving(clients: Clients, name: str, out: Path | None, state: str) -> Iterator[str]:
    """Yields how to come back to the job, and says that too after a Ctrl-C."""
    account = ["--region", clients.region, *(["--profile", clients.profile] if clients.profile else [])]
    words = ["--follow", name, *account, *(["--out", str(out)] if out else [])]
    again = f"To follow it and fetch its model:\n  bertsmith submit {shlex.join(words)}"
    stop = ["aws", "sagemaker", "stop-training-job", "--training-job-name", name, *account]
    try:
        yield again
    except stopping.Stop:
        raise stopping.Stopped(f"The job {name} {state}. {again}\nTo stop it:\n  {shlex.join(stop)}") from None


def _start(clients: Clients, request: Mapping[str, Any], s3_folder: S3Folder) -> None:
    with explained("start the job", f"The data stays in {s3_folder.uri('input/')} until you delete it."):
        try:
            clients.sagemaker.create_training_job(**request)
        except ClientError as error:
            if code_of(error) != "ResourceInUse":  # the name is new, so an attempt whose reply was lost got through
                raise
    log(f"Started {s3_folder.job_name}. Ctrl-C leaves it running.")


def _conclude(clients: Clients, job: Mapping[str, Any], out: Path) -> None:
    name, status = job["TrainingJobName"], job["TrainingJobStatus"]
    usual = f"{job['OutputDataConfig']['S3OutputPath'].rstrip('/')}/{name}/output/model.tar.gz"
    model = job.get("ModelArtifacts", {}).get("S3ModelArtifacts") or usual
    if status == "Completed":
        if not _fetch_outputs(clients, model, out, "model"):
            raise JobError(f"Error: The job is complete, but there is no bertsmith model at {model}.")
        return
    # A stopped job leaves its best model so far, and one below min_score a report. The reason matters more.
    if not holds_finished_model(out / "model"):
        with suppress(ClientError, UserError):
            _fetch_outputs(clients, model, out, "unfinished model")
    if status == "Stopped":
        cause = job.get("SecondaryStatus", status)
        raise JobError(f"Error: The job stopped ({cause}). To carry on, submit it again with --resume {name}.")
    raise JobError(f"Error: The job failed: {printable(job.get('FailureReason') or 'SageMaker gives no reason.')}")


def _fetch_outputs(clients: Clients, model: str, out: Path, title: str) -> bool:
    """Returns whether there was a model."""
    if has_model := fetch(clients.s3, model, out / "model", MANIFEST):
        log(f"The {title} is in {out / 'model'}, and at {model}.")
    if fetch(clients.s3, f"{model.rpartition('/')[0]}/output.tar.gz", out / "results", METRICS):
        log(f"The report is {out / 'results/report.html'}.")
    return has_model


def _checkpoints_of(clients: Clients, name: str) -> str:
    with explained(f"find the job {quote(name)}"):
        job = clients.sagemaker.describe_training_job(TrainingJobName=name)
    if job["TrainingJobStatus"] in ("InProgress", "Stopping") or not job.get("CheckpointConfig"):
        raise UserError(f"The job {quote(name)} is still running, or kept no checkpoints. Leave --resume out.")
    return job["CheckpointConfig"]["S3Uri"]


def follow(clients: Clients, name: str) -> dict[str, Any]:
    """Returns the job's last description."""
    job_log, status, failures, has_run = _Log(clients.logs, name), "", 0, False
    while True:
        try:
            job = clients.sagemaker.describe_training_job(TrainingJobName=name)
            if (now := _status(job)) != status:
                log(status := now)
            has_ended = job["TrainingJobStatus"] in ENDINGS
            if has_ended and has_run:
                time.sleep(POLL_SECONDS)  # its last lines reach CloudWatch late
            job_log.show_new()
            if has_ended:
                return job
            failures, has_run = 0, True
        except (BotoCoreError, ClientError) as error:
            if not is_transient(error) or (failures := failures + 1) > MAX_FAILURES:
                raise
            if failures == 1:
                log("Warning: AWS is throttling or out of reach. The job is not affected; still trying.")
        time.sleep(POLL_SECONDS)


def printable(text: str) -> str:
    """A log may quote the data, which must not drive the terminal."""
    return _CONTROLS.sub("", text)


def _status(job: dict[str, Any]) -> str:
    message = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage", "")
    return printable(f"[{job.get('SecondaryStatus') or job['TrainingJobStatus']}] {message}").strip()


class _Log:
    """There is a stream for each host, and a new one after each spot restart."""

    def __init__(self, logs: Any, name: str) -> None:
        self._logs, self._name, self._is_denied = logs, name, False
        self._positions: dict[str, dict[str, str]] = {}

    def show_new(self) -> None:
        if self._is_denied:
            return
        paginator = self._logs.get_paginator("describe_log_streams")
        try:
            pages = paginator.paginate(logGroupName=LOG_GROUP, logStreamNamePrefix=f"{self._name}/")
            streams = [stream["logStreamName"] for page in pages for stream in page["logStreams"]]
            for stream in streams:
                self._show(stream, f"{stream.partition('/')[2].rpartition('-')[0]}: " if len(streams) > 1 else "")
        except ClientError as error:
            if code_of(error) in DENIED:
                self._is_denied = True
                log("Warning: Access to the job's log is denied, so only its status is shown.")
            elif code_of(error) != "ResourceNotFoundException":  # the group comes with an account's first job
                raise

    def _show(self, stream: str, host: str) -> None:
        """A page may be empty with more to follow; only a token that repeats marks the end."""
        while True:
            position = self._positions.get(stream, {})
            page = self._logs.get_log_events(
                logGroupName=LOG_GROUP, logStreamName=stream, startFromHead=True, **position
            )
            for event in page["events"]:
                log_metrics(host + printable(event["message"]).rstrip("\n"))
            self._positions[stream] = {"nextToken": page["nextForwardToken"]}
            if self._positions[stream] == position:
                return


def upload(s3: Any, bundle: Bundle, s3_folder: S3Folder) -> None:
    log(f"Uploading {plural(len(bundle.files), 'file')}, {decimal(bundle.size)}, to {s3_folder.uri('input/')}")
    with _showing(bundle.size) as advance, create_transfer_manager(s3, TransferConfig()) as manager:
        watchers = [ProgressCallbackInvoker(advance)]
        transfers = [
            manager.upload(str(path), s3_folder.bucket, s3_folder.key(f"input/{name}"), subscribers=watchers)
            for name, path in bundle.files.items()
        ]
        for transfer in transfers:
            transfer.result()


def fetch(s3: Any, uri: str, folder: Path, marker: str) -> bool:
    """Unpack the archive at `uri` into `folder`. Where there is none that holds `marker`, `folder` stays as it is."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    try:
        size = s3.head_object(Bucket=bucket, Key=key)["ContentLength"]
    except ClientError as error:
        if code_of(error) != "404":
            raise
        return False
    with scratch_folder() as scratch:
        with _showing(size) as advance:
            s3.download_file(bucket, key, str(scratch / "archive.tar.gz"), Callback=advance)
        unpack(scratch / "archive.tar.gz", scratch / "unpacked")
        if not (scratch / "unpacked" / marker).is_file():
            return False
        with publishing(folder, marker, OPTIONAL_FILES) as staging:
            for entry in (scratch / "unpacked").iterdir():
                shutil.move(entry, staging)
    return True


@contextmanager
def _showing(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; in a log, a line for each tenth of a large transfer."""
    columns = (bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn())
    with bars.Progress(*columns, transient=True, disable=not sys.stdout.isatty()) as bar:
        task, tenths = bar.add_task("", total=total), {0}

        def advance(size: int) -> None:
            bar.advance(task, size)
            if bar.disable and total > 2**23 and (tenth := int(10 * bar.tasks[0].completed / total)) not in tenths:
                tenths.add(tenth)
                log(f"  {10 * tenth}% of {decimal(total)}")

        yield advance
