"""Running a training job on SageMaker: upload the data, start the job, and follow it to its end."""

import json
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from bertsmith import stopping
from bertsmith.aws.bundle import Bundle
from bertsmith.aws.clients import (
    ENDINGS,
    POLL_SECONDS,
    Clients,
    create,
    explained,
    hide,
    patiently,
    printable,
)
from bertsmith.aws.destination import with_digest
from bertsmith.aws.job_outcome import conclude
from bertsmith.aws.logs import TrainingLog
from bertsmith.aws.options import SubmitOptions
from bertsmith.aws.registry import find_group, register, registry_requests
from bertsmith.aws.requests import (
    new_name,
    print_requests,
)
from bertsmith.aws.s3 import home, upload
from bertsmith.aws.training_request import build_request
from bertsmith.errors import UserError, quote
from bertsmith.files import require_writable
from bertsmith.process import log


def print_job(options: SubmitOptions, bundle: Bundle, flags: Mapping[str, object], title: str) -> None:
    root = home(options.bucket)
    checkpoints = options.resume and str(root / options.resume / "checkpoints/")
    with redirect_stdout(sys.stderr):
        request = build_request(options, root / new_name(title), bundle, flags, checkpoints)
    if options.group:
        print_requests({"CreateTrainingJob": request, **registry_requests(options.group, request, options.tags, {})})
    else:
        print_requests(request)


def submit_job(
    clients: Clients, options: SubmitOptions, bundle: Bundle, flags: Mapping[str, object], title: str, out: Path | None
) -> None:
    folder = home(options.bucket) / new_name(title)
    checkpoints = _checkpoints_of(clients, options.resume) if options.resume else None
    request = build_request(options, folder, bundle, flags, checkpoints)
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
            out = out or Path("out", name)
            conclude(clients, job, out)
        if options.group:
            with explained(f"register the model of {name}", again):
                register(clients, options.group, job, options.tags, out / "results")


@contextmanager
def _leaving(clients: Clients, options: SubmitOptions, name: str, out: Path | None, state: str) -> Iterator[str]:
    """Yields how to come back to the job, and says that too after a Ctrl-C."""
    words = ["--follow", name, *clients.flags]
    if out:
        words += ["--out", str(out)]
    if options.group:
        words += ["--register", options.group]
    if options.group and options.tags:
        words += ["--tags", json.dumps(options.tags)]
    again = f"To follow it and fetch its model:\n  bertsmith submit {shlex.join(words)}"
    stop = ["aws", "sagemaker", "stop-training-job", "--training-job-name", name, *clients.flags]
    try:
        yield again
    except stopping.Stop:
        raise stopping.Stopped(f"The job {name} {state}. {again}\nTo stop it:\n  {shlex.join(stop)}") from None


def _checkpoints_of(clients: Clients, name: str) -> str:
    with explained(f"find the job {quote(name)}"):
        job = clients.sagemaker.describe_training_job(TrainingJobName=name)
    if job["TrainingJobStatus"] in ("InProgress", "Stopping") or not job.get("CheckpointConfig"):
        raise UserError(f"The job {quote(name)} is still running, or kept no checkpoints. Leave --resume out.")
    return job["CheckpointConfig"]["S3Uri"]


def follow(clients: Clients, name: str) -> dict[str, Any]:
    """Returns the job's last description. A waiter would not do, since the log is shown meanwhile."""
    job_log = TrainingLog(clients.logs, name)
    status = ""
    has_run = False
    while True:
        job = patiently(lambda: clients.sagemaker.describe_training_job(TrainingJobName=name))
        hide(job.get("Environment", {}).values())  # with --follow, --env is not given
        if _status(job) != status:
            status = _status(job)
            log(status)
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
