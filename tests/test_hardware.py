import pytest

from bertsmith.faults import Findings
from bertsmith.machine import Machine, better_build
from bertsmith.settings.schema import Settings
from bertsmith.training.hardware import choose_hardware

CPU, T4, A100 = Machine(0), Machine(4, "T4"), Machine(8, "A100", has_bf16=True)


@pytest.mark.parametrize(
    ("machine", "settings", "expected"),
    [
        (CPU, {}, ("cpu", 1, "fp32")),
        (CPU, {"fp16": True, "processes": 3}, ("cpu", 3, "fp32")),
        (T4, {}, ("cuda", 4, "fp16")),
        (A100, {}, ("cuda", 8, "bf16")),
        (A100, {"fp16": "False", "processes": 2}, ("cuda", 2, "fp32")),
        (A100, {"fp16": "True"}, ("cuda", 8, "fp16")),
        (A100, {"fp16": "False", "precision": "bf16"}, ("cuda", 8, "bf16")),
    ],
)
def test_device_replicas_and_precision(machine, settings, expected):
    findings = Findings()
    hardware = choose_hardware(Settings(**settings), machine, findings)
    assert (hardware.device_type, hardware.replicas, hardware.precision) == expected
    assert not findings.errors


def test_asking_for_more_than_the_gpus_have():
    findings = Findings()
    choose_hardware(Settings(processes=5, precision="bf16"), T4, findings)
    assert "4 GPUs" in findings.errors[0].message and "T4 lacks" in findings.errors[1].message


def test_an_unusable_gpu_is_a_loud_warning():
    findings = Findings()
    choose_hardware(Settings(), Machine(0, unusable_gpu="no driver"), findings)
    assert "GPU IS PRESENT BUT UNUSED" in findings.warnings[0].message


@pytest.mark.parametrize(
    ("capability", "architectures", "build"),
    [
        ((7, 0), ["sm_75", "sm_80", "sm_120", "compute_120"], "cu126"),
        ((10, 0), ["sm_50", "sm_70", "sm_80", "sm_90"], "cu130"),
        ((8, 9), ["sm_50", "sm_70", "sm_80", "sm_90"], None),
        ((13, 0), ["sm_75", "compute_120"], None),
    ],
)
def test_a_build_without_kernels_for_the_gpu_names_the_right_one(capability, architectures, build):
    assert better_build(capability, architectures) == build
