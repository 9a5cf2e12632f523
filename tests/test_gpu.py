"""`make test-gpu`. These download nothing."""

import pytest
import torch

from bertsmith.training.hardware import has_gpu_device
from support.data import LABELS, messages, read_json, write_folder, write_messages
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
    run("train", data, out=out, model_name=model, optimizer_type=optimizer, lr=5e-3, epochs=20, dropout=0).ok()
    history = read_json(out / "results/metrics.json")["history"]
    assert history[-1]["train_loss"] < 0.9 * history[0]["train_loss"]
    native_bf16 = torch.cuda.get_device_capability() >= (8, 0)
    assert read_json(out / "model/model_config.json")["precision"] == ("bf16" if native_bf16 else "fp16")
