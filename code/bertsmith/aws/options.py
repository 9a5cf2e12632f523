"""The options of `submit`, beside the job's own settings."""

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, Field

from bertsmith.errors import UserError, nearest, quote
from bertsmith.settings.resolve import KEYS, OTHER_NAMES, validated
from bertsmith.settings.schema import Integer, Number, Switch, Text


class InstanceOptions(BaseModel):
    """Those that `check` takes."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    instance_type: Text | None = None
    """Check the job as it would run on this SageMaker instance type. Default: this machine."""
    instance_count: Integer = Field(1, ge=1)
    """The number of such instances."""


class SubmitOptions(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    image: Text | None = None
    """The image's URI in ECR."""
    role: Text | None = None
    """The ARN of the role that the job runs as."""
    bucket: Text | None = None
    """Where the job's data and outputs go: a name, or `s3://name/prefix`."""
    stack: Text | None = None
    """A stack of container/pipeline.yaml, whose outputs supply the image, the role and the bucket."""
    profile: Text | None = None
    """The AWS profile. Default: AWS_PROFILE."""
    region: Text | None = None
    """The AWS region. Default: AWS_REGION, that of the profile, or that of the image."""
    instance_type: Text | None = None
    """What to train on. Default: ml.g5.xlarge, or ml.m5.2xlarge if the image is built for CPUs."""
    instance_count: Integer = Field(1, ge=1)
    """The number of instances to train on."""
    volume_gb: Integer | None = Field(None, ge=1)
    """Each instance's disk, in gigabytes. Default: 50, and more for large data."""
    max_hours: Number = Field(24, gt=0, le=28 * 24)
    """The time limit, in hours. A spot job may wait as long again for capacity."""
    spot: Switch = False
    """Use spot instances. Takes no value."""
    dry_run: Switch = False
    """Print the request, and contact nothing. Takes no value."""
    resume: Text | None = None
    """The name of an earlier job, to resume from its checkpoints."""
    follow: Text | None = None
    """In place of DATA: a job to follow and fetch."""


def split_flags(flags: Mapping[str, object]) -> tuple[SubmitOptions, dict[str, object]]:
    """The options, and the settings. To pass over an unknown flag would start, and bill, the wrong job."""
    own = SubmitOptions.model_fields
    rest = {key: value for key, value in flags.items() if key not in own}
    for key in rest:
        if key not in KEYS:
            meant = OTHER_NAMES.get(key) or nearest(key, [*own, *KEYS])
            hint = f"Did you mean {_flag(meant)}?" if meant else "See bertsmith submit --help."
            raise UserError(f"submit has no option {quote(_flag(key))}. {hint}")
    return validated(SubmitOptions, {key: flags[key] for key in own if key in flags}), rest


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
