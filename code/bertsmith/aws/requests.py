"""What the requests to SageMaker share, checking them against botocore's model of it, and printing a dry run."""

import re
import secrets
import time
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import regex
from botocore.loaders import create_loader
from botocore.model import ServiceModel

from bertsmith.aws.clients import HIDDEN
from bertsmith.aws.instances import is_arm, own_disk_gb
from bertsmith.aws.options import AwsOptions, flag
from bertsmith.aws.s3 import home
from bertsmith.errors import UserError, quote, suggestion
from bertsmith.process import log_json

Request = dict[str, Any]

PREFIX = "bertsmith-"  # of every name that we make up. The stack's policy allows no others
SHAPES = {
    "role": "RoleArn",
    "image": "ContainerImage",
    "subnets": "Subnets",
    "security_groups": "VpcSecurityGroupIds",
    "kms_key": "KmsKeyId",
}
TITLES = {
    "role": "--role, an ARN such as arn:aws:iam::123456789012:role/name,",
    "group": "--register, of letters, digits and hyphens,",
    "name": "--name, of letters, digits and hyphens,",
}


def name_prefix(title: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", title.lower())[:30].strip("-")
    return PREFIX + (slug and f"{slug}-")


def new_name(title: str) -> str:
    return f"{name_prefix(title)}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


def is_new_name(name: str) -> bool:
    return bool(re.fullmatch(rf"{PREFIX}.*\d{{8}}-\d{{6}}-[0-9a-f]{{4}}", name))


def optional(**members: object) -> Request:
    """Those that have a value."""
    return {key: value for key, value in members.items() if value}


def tag_list(tags: Mapping[str, str] | None) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in (tags or {}).items()]


def network(options: AwsOptions) -> Request:
    if bool(options.subnets) != bool(options.security_groups):
        raise UserError("--subnets and --security-groups go together. Give both, or neither.")
    vpc = optional(Subnets=list(options.subnets or ()), SecurityGroupIds=list(options.security_groups or ()))
    return optional(VpcConfig=vpc, EnableNetworkIsolation=options.network_isolation)


def network_options(description: Mapping[str, Any]) -> dict[str, object]:
    """The reverse of `network`."""
    vpc = description.get("VpcConfig") or {}
    return {
        "subnets": tuple(vpc.get("Subnets", ())),
        "security_groups": tuple(vpc.get("SecurityGroupIds", ())),
        "network_isolation": description.get("EnableNetworkIsolation"),
    }


def volume_key(options: AwsOptions) -> str | None:
    """SageMaker refuses a key for an instance with its own disk, which its hardware encrypts."""
    return None if own_disk_gb(str(options.instance_type)) else options.kms_key


def require_valid(options: AwsOptions, **shapes: str) -> None:
    """Checks the flags before any call is made. `shapes` names the service's type for each further one."""
    for key, shape in (SHAPES | shapes).items():
        if value := getattr(options, key):
            require_shape(value, shape, TITLES.get(key, flag(key)))
    if options.bucket:
        home(options.bucket)
    require_shape(tag_list(options.tags), "TagList", "--tags")
    _require_own_rules(options)


def _require_own_rules(options: AwsOptions) -> None:
    """Those that the service's model does not state."""
    for key, start in (("subnets", "subnet-"), ("security_groups", "sg-")):
        if odd := [each for each in getattr(options, key) or () if not each.startswith(start)]:
            raise UserError(f"{flag(key)} has {quote(odd[0])}, but must be ids that start with {start}.")
    if reserved := [key for key in options.tags or () if key.lower().startswith(("aws:", "bertsmith:"))]:
        raise UserError(f"--tags has {quote(reserved[0])}, whose prefix is reserved. Rename it.")
    if is_arm(options.instance_type or ""):
        raise UserError(f"An {options.instance_type} has Arm CPUs, and the image is for x86. Choose another type.")
    if not options.stack:  # which may supply the other half
        network(options)


def require_shape(value: object, shape: str, title: str) -> None:
    if fault := next(_faults(value, _service().shape_for(shape), title), None):
        raise UserError(fault)


def checked(operation: str, request: Request) -> Request:
    require_shape(request, _service().operation_model(operation).input_shape.name, "")
    return request


def print_requests(requests: object) -> None:
    log_json(_without_secrets(requests))


@cache
def _service() -> Any:
    """Without a session, which would need the user's profile."""
    return ServiceModel(create_loader().load_service_model("sagemaker", "service-2"))


def _faults(value: Any, shape: Any, title: str) -> Iterator[str]:
    """botocore leaves maximums, patterns and enums to the service, which would find them only after the upload."""
    limits = shape.metadata
    if isinstance(value, str | list | tuple | dict) and len(value) > limits.get("max", len(value)):
        yield _too_long(value, shape, title)
    if shape.type_name == "structure":
        for key, member in value.items():
            yield from _faults(member, shape.members[key], title if title.startswith("--") else key)
    elif shape.type_name == "map":
        for key, member in value.items():
            yield from _faults(key, shape.key, f"A name in {title}")
            yield from _faults(member, shape.value, f"The value of {quote(key)} in {title}")
    elif shape.type_name == "list":
        for member in value:
            yield from _faults(member, shape.member, title)
    elif value not in limits.get("enum", [value]):
        hint = suggestion(value, limits["enum"])
        yield f"{title} is {quote(value)}, which this boto3 does not know.{hint} If it is new, upgrade boto3."
    elif isinstance(value, str) and not _matches(value, limits):
        yield f"{title} cannot be {quote(value)}. It must match {limits.get('pattern', '.+')}."


def _too_long(value: object, shape: Any, title: str) -> str:
    unit = "characters" if isinstance(value, str) else "entries"
    fault = f"{title} is longer than SageMaker's limit of {shape.metadata['max']:,} {unit}."
    if "HyperParameter" in shape.name:
        return f"{fault} A setting may stand in config/training_config.json instead."
    return fault


def _matches(value: str, limits: Mapping[str, Any]) -> bool:
    return len(value) >= limits.get("min", 0) and bool(regex.fullmatch(limits.get("pattern", "(?s).*"), value))


def _without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: dict.fromkeys(member, HIDDEN) if key == "Environment" else _without_secrets(member)
        for key, member in value.items()
    }
