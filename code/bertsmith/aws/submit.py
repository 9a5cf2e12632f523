"""`bertsmith submit`, once the checks have passed: upload, start, follow, fetch."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from bertsmith import stopping
from bertsmith.aws import transfer
from bertsmith.aws.bundle import Bundle
from bertsmith.aws.clients import Clients, code_of, connect, explained, region_of
from bertsmith.aws.following import follow, printable
from bertsmith.aws.job_request import Place, build_request, new_place
from bertsmith.aws.options import SubmitOptions
from bertsmith.faults import JobError, UserError, quote
from bertsmith.files import require_writable
from bertsmith.layout import METRICS
from bertsmith.log import say
from bertsmith.models.manifest import MANIFEST, holds_finished_model


def submit(options: SubmitOptions, bundle: Bundle, flags: Mapping[str, object], title: str, out: Path | None) -> None:
    clients = None if options.dry_run else connect(options)
    place = new_place(str(options.bucket), title)
    checkpoints = options.resume and (
        _checkpoints_of(clients, options.resume)
        if clients
        else f"s3://{place.bucket}/{place.prefix}/{options.resume}/checkpoints/"
    )
    request = build_request(options, place, {**flags, **bundle.settings}, bundle.size, checkpoints)
    if clients is None:
        say(json.dumps(request, indent=2))
        return
    if region_of(options.image) != clients.region:
        say(f"Warning: SageMaker needs an image in ECR in the job's region, {clients.region}, and --image is not.")
    require_writable(out or Path("out"))
    say(f"The job will run {options.image} on {options.instance_count} x {options.instance_type}.")
    with explained(f"upload to {place.uri('input/')}", "No job was started."):
        transfer.upload(clients.s3, bundle, place)
    with _leaving(clients, place.job_name, out, "may have started"):
        _start(clients, request, place)
    see_through(clients, place.job_name, out)


def see_through(clients: Clients, name: str, out: Path | None) -> None:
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


def _start(clients: Clients, request: Mapping[str, Any], place: Place) -> None:
    with explained("start the job", f"The data stays in {place.uri('input/')} until you delete it."):
        try:
            clients.sagemaker.create_training_job(**request)
        except ClientError as error:
            if code_of(error) != "ResourceInUse":  # the name is new, so an attempt whose reply was lost got through
                raise
    say(f"Started {place.job_name}. Ctrl-C leaves it running.")


def _conclude(clients: Clients, job: Mapping[str, Any], out: Path) -> None:
    name, status = job["TrainingJobName"], job["TrainingJobStatus"]
    usual = f"{job['OutputDataConfig']['S3OutputPath'].rstrip('/')}/{name}/output/model.tar.gz"
    model = job.get("ModelArtifacts", {}).get("S3ModelArtifacts") or usual
    if status == "Completed":
        if not _fetch_outputs(clients, model, out, "model"):
            raise JobError(f"Error: The job is complete, but there is no model of bertsmith's at {model}.")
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
    if has_model := transfer.fetch(clients.s3, model, out / "model", MANIFEST):
        say(f"The {title} is in {out / 'model'}, and at {model}.")
    if transfer.fetch(clients.s3, f"{model.rpartition('/')[0]}/output.tar.gz", out / "results", METRICS):
        say(f"The report is {out / 'results/report.html'}.")
    return has_model


def _checkpoints_of(clients: Clients, name: str) -> str:
    with explained(f"find the job {quote(name)}"):
        job = clients.sagemaker.describe_training_job(TrainingJobName=name)
    if job["TrainingJobStatus"] in ("InProgress", "Stopping") or not job.get("CheckpointConfig"):
        raise UserError(f"The job {quote(name)} is still running, or kept no checkpoints. Leave --resume out.")
    return job["CheckpointConfig"]["S3Uri"]
