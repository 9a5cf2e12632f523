import botocore.session
import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES

from bertsmith.aws.instances import count_gpus
from bertsmith.errors import Findings
from bertsmith.hardware import Machine, better_build, check_hardware, choose_hardware
from bertsmith.settings.schema import Settings
from support.data import write_csv, write_job
from support.running import check, run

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
    check_hardware(Settings(**settings), machine, findings)
    hardware = choose_hardware(Settings(**settings), machine)
    assert (hardware.device_type, hardware.replicas, hardware.precision) == expected
    assert not findings.errors


def test_asking_for_a_precision_that_the_gpu_lacks():
    findings = Findings()
    check_hardware(Settings(precision="bf16"), T4, findings)
    assert "T4 lacks" in findings.errors[0].message


def test_an_unusable_gpu_is_a_loud_warning():
    findings = Findings()
    check_hardware(Settings(), Machine(0, unusable_gpu="no driver"), findings)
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


def test_every_instance_type_has_as_many_gpus_as_ec2_says():
    types = botocore.session.Session().get_service_model("sagemaker").shape_for("TrainingInstanceType").enum
    described = {name: INSTANCE_TYPES[name[3:]] for name in types if name[3:] in INSTANCE_TYPES}
    expected = {
        name: each["GpuInfo"]["Gpus"][0]["Count"] if "GpuInfo" in each else 0 for name, each in described.items()
    }
    assert len(expected) > 100 and {name: count_gpus(name) for name in expected} == expected


def write_rows_of_500_tokens(path, count):
    return write_csv(path, [("text", "label"), *((f"{row} " + "my " * 497, "ab"[row % 2]) for row in range(count))])


@pytest.mark.parametrize(
    ("flags", "kind", "advice"),
    [
        ({"instance_type": "ml.g5.12xlarge"}, None, None),
        ({"instance_type": "ml.m5.xlarge", "global_batch_size": 2}, None, None),
        ({"instance_type": "ml.g5.48xlarge", "epochs": 0}, None, None),
        ({"instance_type": "ml.g5.48xlarge"}, "warnings", "waste less, use one ml.g5.12xlarge."),
        ({"instance_type": "ml.p4d.24xlarge", "global_batch_size": 8}, "warnings", "use one ml.g5.xlarge."),
        ({"instance_type": "ml.g6.xlarge", "instance_count": 8}, "warnings", "use 4 instances."),
        (
            {"instance_type": "ml.g6.12xlarge", "global_batch_size": 8},
            "warnings",
            "global_batch_size to 32, or",
        ),
        (
            {"instance_type": "ml.g6.12xlarge", "train_batch_size": 2},
            "warnings",
            "to 8, or use one ml.g6.xlarge with global_batch_size 8",
        ),
        ({"instance_type": "ml.g5.xlarge", "global_batch_size": 2, "precision": "bf16"}, "notes", "size to 8."),
        (
            {"instance_type": "ml.g5.xlarge", "global_batch_size": 2},
            "notes",
            "to 8, or use a cheaper instance",
        ),
        ({"instance_type": "ml.g5.12xlarge", "processes": 1}, "warnings", "3 of the 4 GPUs will sit idle"),
        ({"instance_type": "ml.g5.12xlarge", "processes": 5}, "errors", "each host has 4 GPUs"),
    ],
)
def test_check_says_when_gpus_would_sit_idle(tmp_path, bert, flags, kind, advice):
    report = check(write_rows_of_500_tokens(tmp_path / "rows.csv", 640), model_name=bert, train_size=1, **flags)
    kinds = ("errors", "warnings", "notes")
    said = [(each, fault["message"]) for each in kinds for fault in report[each] if "GPU" in fault["message"]]
    assert [(each, advice in message) for each, message in said] == ([(kind, True)] if kind else [])
    batch_size = flags.get("global_batch_size", 8 if "train_batch_size" in flags else 32)
    assert report["plan"] is None if kind == "errors" else report["plan"]["global_batch_size"] == batch_size


def test_check_takes_the_instance_type_from_the_job_and_refuses_an_unknown_one(tmp_path, bert):
    resources = {"hosts": ["algo-1"], "current_host": "algo-1", "current_instance_type": "ml.g5.48xlarge"}
    write_rows_of_500_tokens(write_job(tmp_path, {"model_name": str(bert)}, resourceconfig=resources) / "train.csv", 40)
    assert "too small to keep 8 GPUs busy" in run("check", env={"SAGEMAKER_BASE_DIR": tmp_path}).ok().stdout
    run("check", tmp_path, instance_type="ml.g5.xlarg").refused("Did you mean 'ml.g5.xlarge'")


def test_check_refuses_bf16_on_an_instance_that_lacks_it(data, bert):
    run("check", data, model_name=bert, precision="bf16", instance_type="ml.g4dn.xlarge").refused("precision is bf16")
