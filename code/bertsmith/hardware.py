"""Detecting this host's GPUs and memory, and choosing the device and precision to train with."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from bertsmith.errors import Findings, UserError, plural
from bertsmith.job import Precision
from bertsmith.settings.schema import Settings

# For cgroup v2 and v1: the limit, the counters, and the one that leaves out the page cache, which can be reclaimed.
CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


@dataclass(frozen=True)
class Machine:
    gpus: int
    gpu_name: str = ""
    has_bf16: bool = False
    unusable_gpu: str | None = None  # why a GPU that is present cannot be used


def detect_machine() -> Machine:
    import torch  # takes seconds, which `check` spends only where there is a GPU

    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if hidden or not has_gpu_device():
            return Machine(gpus=0)
        if torch.version.cuda:
            return Machine(0, unusable_gpu=f"the driver does not suit CUDA {torch.version.cuda}; try TORCH_BUILD=cu126")
        return Machine(0, unusable_gpu="this torch is built for CPUs only; build the image with TORCH_BUILD=cu126")
    name = torch.cuda.get_device_name()
    if build := better_build(torch.cuda.get_device_capability(), torch.cuda.get_arch_list()):
        raise UserError(
            f"This torch, built for CUDA {torch.version.cuda}, has no kernels for the {name}. "
            f"Use another build: `make image TORCH_BUILD={build}`."
        )
    # With emulation counted, a T4 or V100 would claim bf16 and run it slowly.
    return Machine(torch.cuda.device_count(), name, torch.cuda.is_bf16_supported(including_emulation=False))


def has_gpu_device() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def better_build(capability: tuple[int, int], architectures: list[str]) -> str | None:
    """None if torch has kernels for the GPU: sm_80 serves all of 8.x, and compute_90 anything later."""
    gpu = capability[0] * 10 + capability[1]
    built = [(match[1], int(match[2])) for name in architectures if (match := re.match(r"(sm|compute)_(\d+)", name))]
    if not built or any(level <= gpu and (kind == "compute" or level // 10 == gpu // 10) for kind, level in built):
        return None
    return "cu126" if gpu < min(level for _, level in built) else "cu130"


@dataclass(frozen=True)
class Hardware:
    device_type: Literal["cpu", "cuda"]
    replicas: int
    precision: Precision
    description: str


def choose_hardware(settings: Settings, machine: Machine) -> Hardware:
    replicas = settings.processes or machine.gpus or 1
    precision = _choose_precision(settings, machine)
    if machine.gpus:
        return Hardware("cuda", replicas, precision, f"{replicas} x {machine.gpu_name}, {precision}")
    return Hardware("cpu", replicas, precision, f"{plural(replicas, 'replica')} on the CPU, {precision}")


def check_hardware(settings: Settings, machine: Machine, findings: Findings) -> None:
    if machine.unusable_gpu:
        findings.warn(f"A GPU IS PRESENT BUT UNUSED: {machine.unusable_gpu}. Training runs on the CPU.")
    if not machine.gpus and settings.fp16 and settings.precision == "auto":
        findings.note("fp16 applies to GPUs; this CPU trains in fp32.")
    if machine.gpus and settings.precision == "bf16" and not machine.has_bf16:
        findings.error(f"precision is bf16, which the {machine.gpu_name} lacks. Use auto or fp16.")


def _choose_precision(settings: Settings, machine: Machine) -> Precision:
    if settings.precision != "auto":
        return settings.precision
    if not machine.gpus or settings.fp16 is False:
        return "fp32"
    return "bf16" if machine.has_bf16 and not settings.fp16 else "fp16"


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes. Inside a container, the kernel's own figure is that of the whole host."""
    free = psutil.virtual_memory().available
    for limit, statistics, used in CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # the other version's files, or a limit of "max"
            counters = dict(map(str.split, (cgroup / statistics).read_text().splitlines()))
            free = min(free, int((cgroup / limit).read_text()) - int(counters[used]))
    return free
