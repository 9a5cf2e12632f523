"""After a training job has ended: fetching its model and results, and saying why it did not complete."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from bertsmith.aws.clients import (
    Clients,
    failure_reason,
)
from bertsmith.aws.model import archive_of
from bertsmith.aws.s3 import S3Path, fetch
from bertsmith.errors import ExitStatus, JobError, UserError
from bertsmith.files import METRICS, REPORT, Outputs, local_outputs, scratch_folder
from bertsmith.models.layout import MANIFEST, Layout
from bertsmith.models.manifest import read_manifest
from bertsmith.outputs import folder_for_rejected, holds_finished_model, publishing_results, save_model
from bertsmith.process import log
from bertsmith.staging import link_into, staging_folder


def conclude(clients: Clients, job: Mapping[str, Any], out: Path) -> None:
    status = job["TrainingJobStatus"]
    model = archive_of(job)
    if status == "Completed":
        if not _fetch_outputs(clients, model, local_outputs(out)):
            raise JobError(f"Error: The job is complete, but there is no bertsmith model at {model}.")
        return
    # A stopped job leaves its best model so far, and a rejected one a report. The reason matters more.
    with suppress(ClientError, UserError):
        _fetch_outputs(clients, model, local_outputs(out))
    resume = f"To carry on, submit it again with --resume {job['TrainingJobName']}."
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
                earlier.conclude(is_replaced=has_results and Layout.of(outputs.model).onnx.exists())
            log(f"The {'model' if is_finished else 'unfinished model'} is in {outputs.model}, and at {model}.")
        if has_results:
            folder = outputs.results if saves else folder_for_rejected(outputs)
            with publishing_results(folder) as staging:
                link_into(staging, results.iterdir())
            log(f"The report is {folder / REPORT}.")
    return saves
