"""The CreateTrainingJob request."""

import re
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

import botocore.session

from bertsmith.aws.options import SubmitOptions
from bertsmith.faults import UserError, quote, suggestion
from bertsmith.metric_definitions import METRIC_DEFINITIONS

LEAST_VOLUME_GB, VOLUME_PER_GB = 50, 8  # the data is unpacked and tokenized there too
MOST_SECONDS = 28 * 24 * 3600
FLAGS = {
    "RoleArn": "--role, an ARN such as arn:aws:iam::123456789012:role/name,",
    "TrainingImage": "--image",
    "InstanceType": "--instance-type",
}
_BUCKET = re.compile(r"(?:s3://)?([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:/(.*))?")


@dataclass(frozen=True)
class Place:
    """A job's folder in S3."""

    bucket: str
    prefix: str
    job_name: str

    def key(self, name: str) -> str:
        return f"{self.prefix}/{self.job_name}/{name}"

    def uri(self, name: str) -> str:
        return f"s3://{self.bucket}/{self.key(name)}"


def new_place(bucket: str, title: str) -> Place:
    if not (match := _BUCKET.fullmatch(bucket)):
        raise UserError(f"--bucket is {quote(bucket)}, but must be a bucket's name, or s3://name/prefix.")
    slug = re.sub(r"[^a-z0-9]+", "-", title.lower())[:30].strip("-")
    name = "-".join(
        filter(None, ["bertsmith", slug, time.strftime("%Y%m%d-%H%M%S", time.gmtime()), secrets.token_hex(2)])
    )
    return Place(match[1], (match[2] or "").strip("/") or "bertsmith", name)


def build_request(
    options: SubmitOptions,
    place: Place,
    settings: Mapping[str, object],
    data_bytes: int,
    checkpoints: str | None = None,
) -> dict[str, Any]:
    """`checkpoints` are an earlier job's."""
    seconds = ceil(options.max_hours * 3600)
    source = {"S3DataType": "S3Prefix", "S3Uri": place.uri("input/"), "S3DataDistributionType": "FullyReplicated"}
    request = {
        "TrainingJobName": place.job_name,
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": options.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": METRIC_DEFINITIONS,
        },
        "HyperParameters": {key: str(value) for key, value in settings.items()},
        "InputDataConfig": [{"ChannelName": "training", "DataSource": {"S3DataSource": source}}],
        "OutputDataConfig": {"S3OutputPath": f"s3://{place.bucket}/{place.prefix}"},  # SageMaker adds the job's name
        "CheckpointConfig": {"S3Uri": checkpoints or place.uri("checkpoints/"), "LocalPath": "/opt/ml/checkpoints"},
        "TensorBoardOutputConfig": {
            "S3OutputPath": place.uri("tensorboard/"),
            "LocalPath": "/opt/ml/output/tensorboard",
        },
        "ResourceConfig": {
            "InstanceType": options.instance_type,
            "InstanceCount": options.instance_count,
            "VolumeSizeInGB": options.volume_gb or LEAST_VOLUME_GB + int(VOLUME_PER_GB * data_bytes / 1e9),
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds}
        | ({"MaxWaitTimeInSeconds": min(2 * seconds, MOST_SECONDS)} if options.spot else {}),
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
