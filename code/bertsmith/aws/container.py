"""A training job's /opt/ml. docs/sagemaker.md describes the tree."""

import os
from pathlib import Path
from typing import Any

from bertsmith.data.formats.request import SPLIT_NAMES
from bertsmith.faults import Findings, UserError, first_line, names
from bertsmith.layout import Hosts, Inputs, Outputs, if_present

TRAINING_CHANNELS = ("training", "train")
OTHER_CHANNELS = (*SPLIT_NAMES["val"], *SPLIT_NAMES["test"], "model", "code")


def base_dir() -> Path:
    return Path(os.environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml")


def job_inputs(findings: Findings) -> Inputs:
    base = base_dir()
    if not (base / "input").is_dir():
        raise UserError(f"There is no SageMaker job in {base}. Outside one: bertsmith train DATA --out DIR")
    hosts, instance_type, declared = _read_config(base)
    for name, channel in declared.items():
        if channel.get("TrainingInputMode") == "Pipe":
            raise UserError(f"The channel {name} is in Pipe mode. Set input_mode to File or FastFile.")
        if hosts and channel.get("S3DistributionType") == "ShardedByS3Key":
            raise UserError(
                f"The channel {name} is ShardedByS3Key, so each host has only some of its files. "
                "Set its distribution to FullyReplicated; bertsmith divides the rows itself."
            )

    channels = {path.name: path for path in sorted((base / "input/data").glob("*")) if path.is_dir()}
    training = next((name for name in TRAINING_CHANNELS if name in channels), None)
    if training is None:
        found = f"Its channels are {names(channels)}." if channels else "It has no channels."
        raise UserError(f"The job has no channel named training. {found} Call fit({{'training': ...}}).")
    folder = channels.pop(training)
    if unused := [name for name in channels if name not in OTHER_CHANNELS]:
        findings.warn(f"No use is made of the channel {names(unused)}. Use training, validation, test or model.")
    return Inputs(
        folder=folder,
        hyperparameters=base / "input/config/hyperparameters.json",
        channels=channels,
        baked_models=(base / "code/pretrained_models",),
        hosts=hosts,
        instance_type=instance_type,
    )


def job_outputs() -> Outputs:
    base = base_dir()
    optional = (if_present(base / name) for name in ("checkpoints", "output/tensorboard"))
    return Outputs(model_dir(), base / "output/data", *optional)


def model_dir() -> Path:
    return base_dir() / "model"


def report_failure(message: str | None) -> None:
    """Write the file whose start becomes the job's FailureReason. None removes an earlier run's."""
    if not (base_dir() / "input").is_dir():
        return
    path = base_dir() / "output/failure"
    try:
        if message is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text(message + "\n", encoding="utf-8", errors="backslashreplace")
    except OSError:
        pass  # the log has the message too


def _read_config(base: Path) -> tuple[Hosts | None, str | None, dict[str, Any]]:
    """The hosts, their instance type and the channels. A hand-made tree may lack either file."""
    config = base / "input/config"
    has_hosts, has_channels = ((config / name).is_file() for name in ("resourceconfig.json", "inputdataconfig.json"))
    if not (has_hosts or has_channels):
        return None, None, {}
    try:
        # Only now: the import fixes the toolkit's paths, and without a job it would invent one under ~.
        from sagemaker_training import environment

        resources = environment.read_resource_config() if has_hosts else {}
        hosts, instance_type = _several_hosts(resources) if has_hosts else None, resources.get("current_instance_type")
        instance_type = instance_type if str(instance_type).startswith("ml.") else None  # not local mode's
        declared = environment.read_input_data_config() if has_channels else {}
        return hosts, instance_type, {name: dict(channel) for name, channel in declared.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"Cannot read resourceconfig.json and inputdataconfig.json ({cause}).", str(config)) from None


def _several_hosts(resources: dict[str, Any]) -> Hosts | None:
    everyone = tuple(sorted(resources["hosts"]))
    if len(everyone) < 2:
        return None
    if resources["current_host"] not in everyone:
        raise ValueError("current_host is not among the hosts")
    return Hosts(everyone, resources["current_host"], resources.get("network_interface_name"))
