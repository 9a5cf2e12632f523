"""SageMaker's instance types: their GPUs and disks, and the builds of torch that can use them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

DEFAULT_GPU_TYPE = "ml.g5.xlarge"
DEFAULT_CPU_TYPE = "ml.m5.2xlarge"
CHEAPEST_GPU_TYPE = "ml.g4dn.xlarge"
DEFAULT_ENDPOINT_TYPE = "ml.m5.large"
DEFAULT_TRANSFORM_TYPE = "ml.m5.xlarge"
CUDA_BUILDS = ("cu126", "cu130")  # the first asks less of the driver
BUILDS = ("cpu", *CUDA_BUILDS)
# For an endpoint and for a batch transform. On a g4dn, g5 or p4d, the default has a driver too old for either build.
AMIS = {
    "cu126": ("al2-ami-sagemaker-inference-gpu-3-1", "al2-ami-sagemaker-batch-gpu-535"),
    "cu130": ("al2023-ami-sagemaker-inference-gpu-4-1", "al2-ami-sagemaker-batch-gpu-580"),
}

_G4 = {"xlarge": 1, "2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 4, "16xlarge": 1}
_G5 = _G4 | {"24xlarge": 4, "48xlarge": 8}
_G7 = {"2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 2, "24xlarge": 4, "48xlarge": 8}

# The disks that come with an instance, in gigabytes, by size. A size that is not listed has at least LARGE_DISK_GB.
LARGE_DISK_GB = 1800
_G5_DISKS = {"xlarge": 250, "2xlarge": 450, "4xlarge": 600, "8xlarge": 900}
OWN_DISKS: Mapping[str, Mapping[str, int]] = {
    "g4dn": {"xlarge": 125, "2xlarge": 225, "4xlarge": 225, "8xlarge": 900, "12xlarge": 900, "16xlarge": 900},
    **dict.fromkeys(["g5", "g6", "g6e"], _G5_DISKS),
    "g7": {"2xlarge": 440, "4xlarge": 875, "8xlarge": 930},
    "c5d": {"large": 50, "xlarge": 100, "2xlarge": 200, "4xlarge": 400, "9xlarge": 900},
    **{name: {"large": 75, "xlarge": 150, "2xlarge": 300, "4xlarge": 600, "8xlarge": 1200} for name in ("m5d", "r5d")},
    "trn1": {"2xlarge": 474},
}


@dataclass(frozen=True)
class Family:
    gpus: Mapping[str, int]  # by size, smallest first
    builds: tuple[str, ...] = CUDA_BUILDS
    has_bf16: bool = True


FAMILIES = {
    "g4dn": Family(_G4, has_bf16=False),
    **dict.fromkeys(["g5", "g6", "g6e"], Family(_G5)),
    **dict.fromkeys(["g7", "g7e"], Family(_G7, ("cu130",))),
    "p2": Family({"xlarge": 1, "8xlarge": 8, "16xlarge": 16}, (), has_bf16=False),
    "p3": Family({"2xlarge": 1, "8xlarge": 4, "16xlarge": 8}, ("cu126",), has_bf16=False),
    "p3dn": Family({"24xlarge": 8}, ("cu126",), has_bf16=False),
    **dict.fromkeys(["p4d", "p4de"], Family({"24xlarge": 8})),
    "p5": Family({"4xlarge": 1, "48xlarge": 8}),
    **dict.fromkeys(["p5e", "p5en"], Family({"48xlarge": 8})),
    **dict.fromkeys(["p6-b200", "p6-b300"], Family({"48xlarge": 8}, ("cu130",))),
    "p6e-gb200": Family({"36xlarge": 4}, ()),  # its CPUs are Arm
}


def count_gpus(instance_type: str) -> int:
    """A GPU type that is newer than the table counts as having one."""
    name, size = _parts(instance_type)
    return FAMILIES.get(name, Family({})).gpus.get(size, int(name.startswith(("g", "p"))))


def has_bf16(instance_type: str) -> bool:
    return FAMILIES.get(_parts(instance_type)[0], Family({})).has_bf16


def own_disk_gb(instance_type: str) -> int | None:
    """None for a type that gets an EBS volume."""
    name, size = _parts(instance_type)
    has_disk = name in OWN_DISKS or (name.startswith(("g", "p", "trn", "dl")) and name not in ("p2", "p3"))
    return OWN_DISKS.get(name, {}).get(size, LARGE_DISK_GB) if has_disk else None


def is_arm(instance_type: str) -> bool:
    return bool(re.fullmatch(r"[cmr]\d+g[dn]?", _parts(instance_type)[0]))


def suitable_builds(instance_type: str) -> tuple[str, ...]:
    """The values of TORCH_BUILD that make full use of the instance, best first."""
    if not count_gpus(instance_type):
        return BUILDS
    return FAMILIES.get(_parts(instance_type)[0], Family({}, ("cu130",))).builds


def amis(instance_type: str, build: str | None) -> tuple[str | None, str | None]:
    """A build that is not known gets the newest driver that the GPU has, which runs older builds too."""
    suitable = suitable_builds(instance_type)
    if not (count_gpus(instance_type) and suitable):
        return None, None
    return AMIS[build if build and build in suitable else suitable[-1]]


def smaller_type(instance_type: str, max_gpus: int) -> str:
    """The smallest type with as many GPUs as `max_gpus` allows: of the same family if it has one, or else a g5."""
    name = _parts(instance_type)[0]
    if name not in FAMILIES or min(FAMILIES[name].gpus.values()) > max_gpus:
        name = "g5"
    sizes = {size: gpus for size, gpus in FAMILIES[name].gpus.items() if gpus <= max_gpus}
    return f"ml.{name}.{max(sizes, key=sizes.__getitem__)}"


def _parts(instance_type: str) -> tuple[str, str]:
    name, _, size = instance_type.removeprefix("ml.").partition(".")
    return name, size
