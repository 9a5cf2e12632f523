"""Adding a finished job's model to the Model Registry."""

import hashlib
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from bertsmith.aws.clients import Clients, create, if_found
from bertsmith.aws.images import pinned
from bertsmith.aws.model import archive_of, hosting_environment, require_finished
from bertsmith.aws.requests import Request, checked, optional, tag_list
from bertsmith.aws.s3 import upload
from bertsmith.charted import log_name
from bertsmith.files import METRICS, local_outputs, read_json_object, scratch_folder, write_json
from bertsmith.models.manifest import read_manifest
from bertsmith.process import log

STATISTICS = "model_quality.json"
MAX_PROPERTIES, MAX_KEY_LENGTH = 50, 128  # of a version
CONTENT_TYPES = ["application/json", "application/jsonlines", "text/csv"]


def registry_requests(
    group: str, job: Mapping[str, Any], tags: Mapping[str, str] | None, scores: Mapping[str, float]
) -> dict[str, Request]:
    """`job` is the request that started it, or its description. A version cannot have tags, but shares its group's."""
    name = job["TrainingJobName"]
    archive = archive_of(job)
    key = job["OutputDataConfig"].get("KmsKeyId")
    container = {
        "Image": job["AlgorithmSpecification"]["TrainingImage"],
        "ModelDataUrl": str(archive),
        "Environment": hosting_environment(),
    }
    statistics = {"ContentType": "application/json", "S3Uri": str(archive.parent / STATISTICS)}
    properties = ((each, f"{value:.6g}") for each, value in scores.items() if len(each) <= MAX_KEY_LENGTH)
    version = {
        "ModelPackageGroupName": group,
        "ModelApprovalStatus": "PendingManualApproval",
        "InferenceSpecification": {
            "Containers": [container],
            "SupportedContentTypes": CONTENT_TYPES,
            "SupportedResponseMIMETypes": CONTENT_TYPES,
        },
        "ModelMetrics": {"ModelQuality": {"Statistics": statistics}},
        "CustomerMetadataProperties": {"training_job": name} | dict(islice(properties, MAX_PROPERTIES - 1)),
        "ClientToken": hashlib.sha256(f"{group}/{name}".encode()).hexdigest()[:36],  # so that --follow adds no second
    }
    requests = {
        "CreateModelPackageGroup": {"ModelPackageGroupName": group} | optional(Tags=tag_list(tags)),
        "CreateModelPackage": version | optional(SecurityConfig=optional(KmsKeyId=key)),
    }
    return {operation: checked(operation, request) for operation, request in requests.items()}


def find_group(clients: Clients, group: str) -> Mapping[str, Any] | None:
    return if_found(clients.sagemaker.describe_model_package_group, ModelPackageGroupName=group)


def register(
    clients: Clients, group: str, job: Mapping[str, Any], tags: Mapping[str, str] | None, results: Path
) -> None:
    """`results` is the job's own, with its model fetched beside it."""
    require_finished(read_manifest(local_outputs(results.parent).model), archive_of(job))
    # A job that `submit` did not start may name a tag.
    image = pinned(clients, job["AlgorithmSpecification"]["TrainingImage"])
    job = {**job, "AlgorithmSpecification": {"TrainingImage": image.uri}}
    metrics = read_json_object(results / METRICS)
    scores = {
        f"{split}_{log_name(name)}": value
        for split in ("val", "test")
        for name, value in (metrics.get(split) or {}).items()
        if isinstance(value, int | float)
    }
    requests = registry_requests(group, job, tags, scores)
    with scratch_folder() as scratch:
        write_json(scratch / STATISTICS, {"metrics": {name: {"value": value} for name, value in scores.items()}})
        upload(
            clients.s3,
            {STATISTICS: scratch / STATISTICS},
            archive_of(job).parent,
            job["OutputDataConfig"].get("KmsKeyId"),
        )
    if not find_group(clients, group):
        create(clients.sagemaker.create_model_package_group, requests["CreateModelPackageGroup"])
    version = clients.sagemaker.create_model_package(**requests["CreateModelPackage"])
    log(f"Registered {version['ModelPackageArn']}, pending approval.")
