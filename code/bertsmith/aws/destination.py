"""Choosing a job's image, role, bucket and instance type, from the flags and the CloudFormation stack."""

import re

from botocore.exceptions import ClientError

from bertsmith.aws.clients import DENIED, Clients, code_of, connect, explained
from bertsmith.aws.instances import BUILDS, DEFAULT_CPU_TYPE, DEFAULT_GPU_TYPE, count_gpus, suitable_builds
from bertsmith.aws.options import SubmitOptions
from bertsmith.errors import UserError, quote
from bertsmith.process import log

STACK_OUTPUTS = {"image": "Image", "role": "Role", "bucket": "Bucket"}


def choose_destination(options: SubmitOptions) -> SubmitOptions:
    """Returns the options with an image, a role, a bucket and an instance type."""
    missing = [key for key in STACK_OUTPUTS if not getattr(options, key)]
    if missing and (options.dry_run or not options.stack):
        other = "A dry run cannot ask a stack." if options.dry_run else "Or give --stack, as docs/sagemaker.md shows."
        raise UserError(f"submit needs {', '.join(f'--{key}' for key in missing)}. {other}")
    images = {}
    if options.stack and not options.dry_run:
        options = _with_stack(clients := connect(options), options, options.stack)
        images = _pushed_images(clients, str(options.image)) if "image" in missing else {}
    if not images and (build := _build_of(str(options.image))):
        images = {build: str(options.image)}
    if not images:
        return options.model_copy(update={"instance_type": options.instance_type or DEFAULT_GPU_TYPE})
    return options.model_copy(update=_match(images, options.instance_type))


def idles_gpus(options: SubmitOptions) -> bool:
    """Whether the image's tag shows that it cannot use the instance's GPUs."""
    return _build_of(str(options.image)) not in (None, *suitable_builds(str(options.instance_type)))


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
        log(f"The last push was for {last}. This job runs the {build} build, which may hold older code.")
    if build not in suitable:
        gpus = "GPU" if count_gpus(instance_type) == 1 else "GPUs"
        push = f"run `make push TORCH_BUILD={suitable[0]}`, or " if suitable else ""
        log(
            f"Warning: The image is built for {'CPUs' if build == 'cpu' else build}, and cannot use the {gpus} of an "
            f"{instance_type}, which you would still pay for. Press Ctrl-C, then {push}choose another --instance-type."
        )
    return {"image": images[build], "instance_type": instance_type}


def _with_stack(clients: Clients, options: SubmitOptions, stack: str) -> SubmitOptions:
    with explained(f"read the stack {quote(stack)}"):
        (found,) = clients.cloudformation.describe_stacks(StackName=stack)["Stacks"]
    outputs = {each["OutputKey"]: each["OutputValue"] for each in found.get("Outputs", ())}
    values = {key: getattr(options, key) or outputs.get(output) for key, output in STACK_OUTPUTS.items()}
    if not all(values.values()):
        raise UserError(f"The stack {quote(stack)} lacks the outputs of container/pipeline.yaml. Is it complete?")
    return options.model_copy(update=values)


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
    if tag_sets and "latest" in tag_sets[0] and not any(map(_build_of, tag_sets[0])):
        tag_sets = []  # pushed by hand, and newer than all that we know
    for tags in tag_sets:
        for build in filter(None, map(_build_of, tags)):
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


def _build_of(tag: str) -> str | None:
    """From a tag that `make push` gave, alone or at the end of a URI."""
    match = re.search(rf"(?:^|:)(?:latest|[\w-]+-torch[\d.]+)-({'|'.join(BUILDS)})$", tag)
    return match[1] if match else None
