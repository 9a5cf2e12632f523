"""`make test-gpu`. These download nothing."""

import pytest
import torch

from bertsmith.machine import has_gpu_device
from support import planting
from support.data import LABELS, messages, read_json, write_folder, write_messages
from support.planting import plant
from support.reference import plain_training, update_error, weights_of
from support.running import run
from support.tiny import FAMILIES, save_model

# Where there is a GPU that torch cannot use, these fail.
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (torch.cuda.is_available() or has_gpu_device()), reason="no GPU")]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.02), ("auto", 0.1)])
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_update_matches_plain_pytorch_on_a_cpu(tmp_path, out, multi_label, precision, tolerance, replicas):
    if replicas > torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    rows = messages(11, multi_label=multi_label)
    path, start = write_messages(tmp_path / "rows.csv", rows, multi_label), tmp_path / "start"
    save_model(start, labels=LABELS, initializer_range=0.02)
    recipe = {"optimizer_type": "sgd", "lr": 0.5, "lr_schedule": "none", "epochs": 1, "dropout": 0, "train_size": 1}
    layout = {"processes": replicas, "global_batch_size": 5, "grad_accumulation_steps": 2, "precision": precision}
    result = run("train", path, out=out, model_name=start, **recipe, **layout).ok()
    assert torch.cuda.get_device_name() in result.stdout
    expected, _ = plain_training(start, rows, 5, 0.5, multi_label)
    assert update_error(weights_of(start), expected, weights_of(out / "model/model_out")) < tolerance


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_on_every_gpu_in_the_default_precision(tmp_path, out, family, optimizer):
    data, model = write_folder(tmp_path / "data", train=96), save_model(tmp_path / "start", family)
    result = run("train", data, out=out, model_name=model, optimizer_type=optimizer, lr=5e-3, epochs=20, dropout=0).ok()
    assert "The padding-free forward pass agrees" in result.stdout
    history = read_json(out / "results/metrics.json")["history"]
    assert history[-1]["train_loss"] < 0.9 * history[0]["train_loss"]
    native_bf16 = torch.cuda.get_device_capability() >= (8, 0)
    assert read_json(out / "model/model_config.json")["precision"] == ("bf16" if native_bf16 else "fp16")


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_compiled_pass_is_used(data, tmp_path, out, family):
    result = run("train", data, out=out, model_name=save_model(tmp_path / "start", family), compile=True).ok()
    assert "The compiled forward pass agrees" in result.stdout


def forbid_waiting_in_updates():
    from bertsmith.training.step import Stepper

    update = Stepper.update

    def planted(self, step, *arguments):
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            return update(self, step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    Stepper.update = planted


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "sgd"])
def test_no_update_waits_for_the_device(data, out, bert, optimizer):
    settings = {"optimizer_type": optimizer, "precision": "fp16", "processes": 1}
    run("train", data, out=out, model_name=bert, before=forbid_waiting_in_updates, **settings).ok()


def test_running_out_of_memory_and_stopping_change_nothing(data, tmp_path):
    start = save_model(tmp_path / "start", labels=LABELS)
    recipe = {"model_name": start, "optimizer_type": "sgd", "dropout": 0, "precision": "fp32", "processes": 1}
    run("train", data, out=tmp_path / "a", **recipe).ok()
    assert run("train", data, out=tmp_path / "b", **recipe, **plant(planting.signal_in_update, 3)).status == 143
    assert (
        "Out of memory"
        in run("train", data, out=tmp_path / "b", **recipe, **plant(planting.little_memory, 50, 1)).ok().stdout
    )
    assert update_error(weights_of(start), *(weights_of(tmp_path / name / "model/model_out") for name in "ab")) < 1e-3
