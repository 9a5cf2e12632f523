"""The model that `deploy` or `transform` is given, as a folder, a job or an archive, and its place in SageMaker."""

import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bertsmith.aws.clients import Clients, connect, create, explained, if_found
from bertsmith.aws.images import Image
from bertsmith.aws.options import AwsOptions
from bertsmith.aws.requests import Request, checked, is_new_name, network, network_options, optional, tag_list
from bertsmith.aws.s3 import S3Path, download, home, is_s3, upload
from bertsmith.errors import UserError, quote
from bertsmith.files import scratch_folder
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel

ARCHIVE = "model.tar.gz"
RESPONSE_MB = 6  # SageMaker's limit
SERVERLESS_RESPONSE_MB = 4
_JOB_NAME = re.compile(r"[a-zA-Z0-9](-*[a-zA-Z0-9]){0,62}")


@dataclass(frozen=True)
class Model:
    saved: SavedModel | None  # a dry run cannot look into S3
    files: Mapping[str, Path] = field(default_factory=dict)  # of one to upload, by their names in an archive
    archive: S3Path | None = None  # of one that is in S3 already
    options: Mapping[str, object] = field(default_factory=dict)  # those of the job that trained it

    def place(self, options: AwsOptions, name: str) -> S3Path:
        """Where the SageMaker model of that name finds it."""
        return self.archive or home(options.bucket) / name / ARCHIVE


@dataclass(frozen=True)
class CheckedModel(Model):
    saved: SavedModel


@contextmanager
def open_to_host(place: str, options: AwsOptions) -> Iterator[tuple[Clients, CheckedModel]]:
    """A model on this machine is checked before signing in."""
    if _is_local(place):
        with _open_local(Path(place)) as model:
            yield connect(options), model
    else:
        clients = connect(options)
        with _open_remote(clients, place) as model:
            yield clients, model


@contextmanager
def open_without_aws(place: str, options: AwsOptions) -> Iterator[Model]:
    """For a dry run."""
    if _is_local(place):
        with _open_local(Path(place)) as model:
            yield model
    elif is_s3(place):
        yield Model(None, archive=_archive_at(place))
    else:
        yield Model(None, archive=home(options.bucket or "the-jobs-bucket") / place / "output" / ARCHIVE)


def require_finished(manifest: Manifest, place: Path | S3Path) -> None:
    if not manifest.finished:
        raise UserError(
            "This model is unfinished: its training was stopped. To finish it, run the same `train` again, "
            "or `submit` with --resume and the job's name.",
            str(place),
        )


def _is_local(place: str) -> bool:
    return Path(place).exists() or not (is_s3(place) or _JOB_NAME.fullmatch(place))


@contextmanager
def _open_local(path: Path) -> Iterator[CheckedModel]:
    with SavedModel.open(path) as saved:
        require_finished(saved.manifest, path)
        yield CheckedModel(saved, saved.files())


@contextmanager
def _open_remote(clients: Clients, place: str) -> Iterator[CheckedModel]:
    """Downloads and checks it, since SageMaker would take minutes to find it damaged."""
    job = None if is_s3(place) else _finished_job(clients, place)
    archive = archive_of(job) if job else _archive_at(place)
    with scratch_folder() as scratch, ExitStack() as stack:
        with explained(f"download {archive}"):
            if not download(clients.s3, archive, scratch / ARCHIVE):
                raise UserError("No such archive in S3. Check MODEL.", str(archive))
        try:
            model = stack.enter_context(_open_local(scratch / ARCHIVE))
        except UserError as error:
            inside = Path(error.fault.file or ARCHIVE).name
            where = str(archive) if inside == ARCHIVE else f"{archive}, {inside}"
            raise UserError(error.fault.message, where) from None
        if is_new_name(archive.parent.name):  # an endpoint's upload, which goes when that is updated
            yield replace(model, options={"bucket": str(archive.parent.parent)})
        else:
            yield CheckedModel(model.saved, archive=archive, options=_options_of(job) if job else {})


def _archive_at(place: str) -> S3Path:
    if not place.endswith((".tar.gz", ".tgz")):
        raise UserError(f"SageMaker needs a model in S3 to be a .tar.gz. Give the path of its {ARCHIVE}.", place)
    return S3Path.parse(place)


def archive_of(job: Mapping[str, Any]) -> S3Path:
    """`job` is a training job's description, or the request that starts it."""
    if stated := job.get("ModelArtifacts", {}).get("S3ModelArtifacts"):
        return S3Path.parse(stated)
    return S3Path.parse(job["OutputDataConfig"]["S3OutputPath"]) / job["TrainingJobName"] / "output" / ARCHIVE


def hosting_environment(is_serverless: bool = False) -> dict[str, str]:
    return {"BERTSMITH_MAX_RESPONSE_MB": str(SERVERLESS_RESPONSE_MB if is_serverless else RESPONSE_MB)}


def model_request(
    options: AwsOptions, name: str, model: Model, environment: Mapping[str, str], tags: Mapping[str, str]
) -> Request:
    container = {"Image": Image.parse(options.image).uri, "ModelDataUrl": str(model.place(options, name))}
    request = {
        "ModelName": name,
        "ExecutionRoleArn": options.role,
        "PrimaryContainer": container | optional(Environment={**environment, **(options.env or {})}),
        **network(options),
        **optional(Tags=tag_list({**(options.tags or {}), **tags})),
    }
    return checked("CreateModel", request)


def create_model(clients: Clients, options: AwsOptions, model: Model, request: Request) -> None:
    if model.files:
        folder = model.place(options, request["ModelName"]).parent
        with scratch_folder() as scratch, explained(f"upload the model to {folder / ''}"):
            # Weights hardly compress, so the quickest level will do.
            with tarfile.open(scratch / ARCHIVE, "w:gz", compresslevel=1, dereference=True) as tar:
                for name, path in model.files.items():
                    tar.add(path, name)
            upload(clients.s3, {ARCHIVE: scratch / ARCHIVE}, folder, options.kms_key)
    with explained("create the model in SageMaker"):
        create(clients.sagemaker.create_model, request)


def _finished_job(clients: Clients, name: str) -> Mapping[str, Any]:
    with explained(f"find {quote(name)}, which is no folder here, among the training jobs"):
        job = if_found(clients.sagemaker.describe_training_job, TrainingJobName=name)
    if not job:
        raise UserError(f"{quote(name)} is neither a folder here nor a training job in {clients.region}. Check MODEL.")
    if job["TrainingJobStatus"] not in ("Completed", "Stopped"):
        raise UserError(f"The job {name} is {job['TrainingJobStatus']}, so it has no model. Give one that completed.")
    return job


def _options_of(job: Mapping[str, Any]) -> dict[str, object]:
    return network_options(job) | {
        "image": job.get("AlgorithmSpecification", {}).get("TrainingImage"),
        "role": job.get("RoleArn"),
        "bucket": job["OutputDataConfig"]["S3OutputPath"],
        "kms_key": job["OutputDataConfig"].get("KmsKeyId"),
    }
