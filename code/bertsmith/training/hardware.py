"""Choosing the device, the number of replicas and the precision."""

from dataclasses import dataclass
from typing import Literal

from bertsmith.faults import Findings, counted
from bertsmith.machine import Machine
from bertsmith.settings.schema import Settings
from bertsmith.training.job import Precision


@dataclass(frozen=True)
class Hardware:
    device_type: Literal["cpu", "cuda"]
    replicas: int
    precision: Precision
    description: str


def choose_hardware(settings: Settings, machine: Machine, findings: Findings) -> Hardware:
    replicas = settings.processes or machine.gpus or 1
    precision = _choose_precision(settings, machine)
    if machine.unusable_gpu:
        findings.warn(f"A GPU IS PRESENT BUT UNUSED: {machine.unusable_gpu}. Training runs on the CPU.")
    if not machine.gpus:
        if settings.fp16 and settings.precision == "auto":
            findings.note("fp16 applies to GPUs; this CPU trains in fp32.")
        return Hardware("cpu", replicas, precision, f"{counted(replicas, 'replica')} on the CPU, {precision}")
    if precision == "bf16" and not machine.has_bf16:
        findings.error(f"precision is bf16, which the {machine.gpu_name} lacks. Use auto or fp16.")
    return Hardware("cuda", replicas, precision, f"{replicas} x {machine.gpu_name}, {precision}")


def _choose_precision(settings: Settings, machine: Machine) -> Precision:
    if settings.precision != "auto":
        return settings.precision
    if not machine.gpus or settings.fp16 is False:
        return "fp32"
    return "bf16" if machine.has_bf16 and not settings.fp16 else "fp16"
