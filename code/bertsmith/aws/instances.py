"""SageMaker's instance types: their GPUs, and the builds of torch that can use them."""

from collections.abc import Mapping
from dataclasses import dataclass

DEFAULT_GPU_TYPE, DEFAULT_CPU_TYPE, CHEAPEST_GPU_TYPE = "ml.g5.xlarge", "ml.m5.2xlarge", "ml.g4dn.xlarge"
CUDA_BUILDS = ("cu126", "cu130")  # the first asks less of the driver
BUILDS = ("cpu", *CUDA_BUILDS)


_G4 = {"xlarge": 1, "2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 4, "16xlarge": 1}
_G5 = _G4 | {"24xlarge": 4, "48xlarge": 8}
_G7 = {"2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 2, "24xlarge": 4, "48xlarge": 8}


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


def suitable_builds(instance_type: str) -> tuple[str, ...]:
    """The values of TORCH_BUILD that make full use of the instance, best first."""
    if not count_gpus(instance_type):
        return BUILDS
    return FAMILIES.get(_parts(instance_type)[0], Family({}, ("cu130",))).builds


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
