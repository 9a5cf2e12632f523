"""Choosing the image, role, bucket and instance type, from the flags and the CloudFormation stack."""

import re
from collections.abc import Mapping

from botocore.exceptions import ClientError

from bertsmith.aws.clients import DENIED, Clients, code_of, explained, region_of
from bertsmith.aws.instances import BUILDS, DEFAULT_CPU_TYPE, DEFAULT_GPU_TYPE, count_gpus, suitable_builds
from bertsmith.aws.model import Model
from bertsmith.aws.options import AwsOptions, Options, SubmitOptions, flag, with_defaults
from bertsmith.errors import UserError, quote
from bertsmith.process import log

SERVING = "serving"  # the build without torch


def for_training(clients: Clients | None, options: SubmitOptions) -> SubmitOptions:
    """Returns the options with an image, a role, a bucket and an instance type."""
    options, images = _with_stack(clients, options)
    _require(options, "image", "role", "bucket")
    if build_of(str(options.image)) == SERVING:
        raise UserError("--image is the serving image, which cannot train. Give the full one.")
    if not (images := {build: uri for build, uri in (images or _named_image(options)).items() if build != SERVING}):
        return with_defaults(options, {"instance_type": DEFAULT_GPU_TYPE})
    return options.model_copy(update=_match(images, options.instance_type))


def for_inference(
    clients: Clients | None, options: Options, model: Model, earlier: Mapping[str, object], default_type: str
) -> Options:
    """What the flags leave open comes from the stack, and then from the endpoint that is updated or else the job."""
    options, images = _with_stack(clients, options)
    options = with_defaults(options, {"image": model.options.get("image")})  # which is known to open this model
    options = with_defaults(with_defaults(options, earlier or model.options), {"bucket": model.options.get("bucket")})
    _require(options, "image", "role")
    if clients:
        warn_of_region(clients, options)
    instance_type = options.instance_type or default_type
    if not getattr(options, "serverless", False):
        options = options.model_copy(update={"instance_type": instance_type})
    images = images or _named_image(options)
    needs_torch = bool(model.manifest and not model.has_onnx) or (options.env or {}).get("BERTSMITH_ENGINE") == "torch"
    if SERVING in images and not (needs_torch or count_gpus(instance_type)):
        return options.model_copy(update={"image": images[SERVING]})
    if set(images) == {SERVING}:
        cause = "this model needs torch" if needs_torch else f"so cannot use the GPU of an {instance_type}"
        raise UserError(f"The image is the serving one, which has no torch, and {cause}. Give --image or --stack.")
    images.pop(SERVING, None)
    return options.model_copy(update={"image": _match(images, instance_type)["image"]}) if images else options


def warn_of_region(clients: Clients, options: AwsOptions) -> None:
    if region_of(options.image) not in (None, clients.region):
        log(f"Warning: SageMaker needs the image to be in its own region, {clients.region}, and --image is not.")


def _require(options: AwsOptions, *keys: str) -> None:
    if missing := [flag(key) for key in keys if not getattr(options, key)]:
        other = "A dry run cannot ask a stack." if options.dry_run else "Or give --stack, as docs/sagemaker.md shows."
        raise UserError(f"This needs {', '.join(missing)}. {other}")


def _named_image(options: AwsOptions) -> dict[str, str]:
    return {build: str(options.image)} if (build := build_of(str(options.image))) else {}


def idles_gpus(options: SubmitOptions) -> bool:
    """Whether the image's tag shows that it cannot use the instance's GPUs."""
    return build_of(str(options.image)) not in (None, *suitable_builds(str(options.instance_type)))


def _match(images: dict[str, str], instance_type: str | None) -> dict[str, str]:
    """`images` has a URI for each build that there is, and the one that was pushed last comes first."""
    if instance_type is None and set(images) == {"cpu"}:
        log(
            f"The only current image is built for CPUs, so the job runs on an {DEFAULT_CPU_TYPE}. "
            "To train on a GPU, first run `make push TORCH_BUILD=cu126`."
        )
        instance_type = DEFAULT_CPU_TYPE
    instance_type = instance_type or DEFAULT_GPU_TYPE
    suitable = suitable_builds(instance_type)
    last = next(iter(images))
    preferred = (last,) if last in suitable and count_gpus(instance_type) else ()
    build = next(build for build in (*preferred, *suitable, *BUILDS) if build in images)
    if build != last and build in suitable:
        log(f"The last push was for {last}. This uses the {build} build, which may hold older code.")
    if build not in suitable:
        gpus = "GPU" if count_gpus(instance_type) == 1 else "GPUs"
        push = f"run `make push TORCH_BUILD={suitable[0]}`, or " if suitable else ""
        log(
            f"Warning: The image is built for {'CPUs' if build == 'cpu' else build}, and cannot use the {gpus} of an "
            f"{instance_type}, which you would still pay for. Press Ctrl-C, then {push}choose another --instance-type."
        )
    return {"image": images[build], "instance_type": instance_type}


def _with_stack(clients: Clients | None, options: Options) -> tuple[Options, dict[str, str]]:
    """And the stack's images by build, unless the user names an image."""
    if not (clients and options.stack):
        return options, {}
    with explained(f"read the stack {quote(options.stack)}"):
        (found,) = clients.cloudformation.describe_stacks(StackName=options.stack)["Stacks"]
    outputs = {each["OutputKey"]: each["OutputValue"] for each in found.get("Outputs", ())}
    if not all(getattr(options, key) or outputs.get(key.title()) for key in ("image", "role", "bucket")):
        raise UserError(
            f"The stack {quote(options.stack)} lacks the outputs of container/pipeline.yaml. Is it complete?"
        )
    values: dict[str, object] = {key: outputs.get(key.title()) for key in ("image", "role", "bucket")}
    for key, output in (("subnets", "Subnets"), ("security_groups", "SecurityGroups")):
        values[key] = tuple(filter(None, outputs.get(output, "").split(",")))
    images = {} if options.image else _pushed_images(clients, outputs["Image"])
    return with_defaults(options, values | {"kms_key": outputs.get("KmsKey")}), images


def _pushed_images(clients: Clients, latest: str) -> dict[str, str]:
    """The newest image of each build in the repository of `latest`."""
    repository, images = latest.rpartition(":")[0], {}
    with explained("list the stack's images"):
        try:
            pages = clients.ecr.get_paginator("describe_images").paginate(repositoryName=repository.partition("/")[2])
            tag_sets = list(pages.search("imageDetails[].imageTags"))
        except ClientError as error:
            if code_of(error) not in (*DENIED, "RepositoryNotFoundException"):
                raise
            tag_sets = []
    tag_sets.sort(key=lambda tags: "latest" not in tags)
    if tag_sets and "latest" in tag_sets[0] and not any(map(build_of, tag_sets[0])):
        tag_sets = []  # pushed by hand, and newer than all that we know
    for tags in tag_sets:
        for build in filter(None, map(build_of, tags)):
            if f"latest-{build}" in tags:
                images[build] = f"{repository}:latest-{build}"
            elif "latest" in tags:  # pushed before each build had a moving tag
                images.setdefault(build, latest)
    if not images:
        log(
            f"Warning: Cannot tell whether {latest} exists and can use a GPU. Push it with `make push`. "
            "If you have, deploy container/pipeline.yaml again, so that its SubmitPolicy may list the images."
        )
    return images


def build_of(tag: str) -> str | None:
    """From a tag that `make push` gave, alone or at the end of a URI."""
    if re.search(rf"(?:^|:)(?:latest|[0-9a-f]{{7,}}(?:-dirty)?)-{SERVING}$", tag):
        return SERVING
    match = re.search(rf"(?:^|:)(?:latest|[\w-]+-torch[\d.]+)-({'|'.join(BUILDS)})$", tag)
    return match[1] if match else None
