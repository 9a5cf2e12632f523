"""The request that starts a training job."""

from collections.abc import Mapping
from math import ceil

from bertsmith.aws.bundle import Bundle
from bertsmith.aws.clients import (
    MAX_SECONDS,
)
from bertsmith.aws.instances import LARGE_DISK_GB, own_disk_gb
from bertsmith.aws.options import SubmitOptions
from bertsmith.aws.requests import (
    Request,
    checked,
    network,
    optional,
    tag_list,
    volume_key,
)
from bertsmith.aws.s3 import S3Path
from bertsmith.errors import UserError
from bertsmith.process import log

MIN_VOLUME_GB = 50
VOLUME_PER_GB = 8  # the data is unpacked and tokenized there too


def build_request(
    options: SubmitOptions, folder: S3Path, bundle: Bundle, settings: Mapping[str, object], checkpoints: str | None
) -> Request:
    """`folder` has the job's name. `checkpoints` are an earlier job's."""
    channels = {name: listing.uri for name, listing in bundle.in_place.items()}
    if bundle.files:
        channels[bundle.channel] = folder / "input/"
    if "alias/" in (volume_key(options) or ""):
        raise UserError("SageMaker takes no alias as the key of a training job's volume. Give --kms-key the key's ARN.")
    request = {
        "TrainingJobName": folder.name,
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": options.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": bundle.metric_definitions,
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
        "StoppingCondition": _time_limits(options),
        "EnableManagedSpotTraining": options.spot,
        **network(options),
        **optional(
            Tags=tag_list(options.tags),
            Environment=options.env,
            EnableInterContainerTrafficEncryption=_encrypts_traffic(options),
        ),
    }
    return checked("CreateTrainingJob", request)


def _channel(name: str, uri: S3Path) -> Request:
    source = {"S3DataType": "S3Prefix", "S3Uri": str(uri), "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _time_limits(options: SubmitOptions) -> Request:
    seconds = ceil(options.max_hours * 3600)
    limits = {"MaxRuntimeInSeconds": seconds}
    if options.spot:
        limits["MaxWaitTimeInSeconds"] = min(2 * seconds, MAX_SECONDS)
    return limits


def _encrypts_traffic(options: SubmitOptions) -> bool:
    if options.encrypt_traffic is not None:
        return options.encrypt_traffic
    return bool(options.subnets or options.kms_key or options.network_isolation)


def _volume_gb(options: SubmitOptions, data_bytes: int) -> int:
    """An instance with its own disk gives a job all of it, but SageMaker refuses a request for more."""
    wanted = options.volume_gb or MIN_VOLUME_GB + int(VOLUME_PER_GB * data_bytes / 1e9)
    disk = own_disk_gb(str(options.instance_type))
    if disk is None:
        return wanted
    if disk < LARGE_DISK_GB and data_bytes / 1e9 > disk:
        raise UserError(
            f"The data is larger than the {disk} GB disk of an {options.instance_type}. Choose a larger type."
        )
    if disk < min(wanted, LARGE_DISK_GB):
        log(f"Warning: An {options.instance_type} has a fixed disk of {disk} GB, and this job may need {wanted:,}.")
    return min(wanted, disk)
