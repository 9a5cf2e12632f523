"""Hardware never changes the maths: each layout must match one plain PyTorch process."""

import re

import pytest
import torch

from support.data import LABELS, messages, read_csv, read_json, write_messages
from support.reference import plain_training, update_error, weights_of
from support.running import run
from support.tiny import FAMILIES, save_model

RATE = 0.5
both_tasks = pytest.mark.parametrize("multi_label", [False, True], ids=["single", "multi"])


def assert_matches_plain_pytorch(tmp_path, count, batch, multi_label=False, family="bert", spread=0.2, **layout):
    """`spread` sizes the random weights. At 0.2 gradients are clipped; at 0.02 a wrong scale would show."""
    rows = messages(count, multi_label=multi_label, longest=100)
    write_messages(tmp_path / "train.csv", rows, multi_label)
    write_messages(tmp_path / "val.csv", messages(7, 1, multi_label), multi_label)
    pad = {"pad_token_id": 0} if family == "gpt2" else {}
    start = save_model(tmp_path / "start", family, LABELS, initializer_range=spread, **pad)
    if "train_batch_size" not in layout:
        layout["global_batch_size"] = batch
    config = {"optimizer_type": "sgd", "lr": RATE, "lr_schedule": "none", "epochs": 1, "dropout": 0, "logging_steps": 1}
    config["long_text"] = "truncate"  # as the plain loop does
    result = run("train", tmp_path, out=tmp_path / "out", model_name=start, **config, **layout).ok()

    expected, losses = plain_training(start, rows, batch, RATE, multi_label, balanced="class_weights" in layout)
    assert ("padding-free forward pass agrees" in result.stdout) == (family in FAMILIES and "fast_path" not in layout)
    assert update_error(weights_of(start), expected, weights_of(tmp_path / "out/model/model_out")) < 1e-4
    logged = re.findall(r"^step=\d+; lr=\S+ train_loss=(\S+);", result.stdout, re.MULTILINE)
    assert list(map(float, logged)) == pytest.approx(losses, rel=2e-5)
    assert result.stderr == ""


@both_tasks
@pytest.mark.parametrize("spread", [0.02, 0.2], ids=["unclipped", "clipped"])
@pytest.mark.parametrize("accumulation", [1, 3, 4, 8])
def test_any_accumulation(tmp_path, multi_label, spread, accumulation):
    assert_matches_plain_pytorch(tmp_path, 11, 8, multi_label, spread=spread, grad_accumulation_steps=accumulation)


@both_tasks
@pytest.mark.parametrize(("replicas", "accumulation"), [(2, 2), pytest.param(3, 1, marks=pytest.mark.long)])
@pytest.mark.slow
def test_replicas_with_a_last_batch_of_one_row(tmp_path, multi_label, replicas, accumulation):
    layout = {"processes": replicas, "grad_accumulation_steps": accumulation}
    layout |= {"class_weights": "balanced"} if replicas == 2 else {"gradient_checkpointing": True}
    assert_matches_plain_pytorch(tmp_path, 11, 5, multi_label, spread=0.02, **layout)


@pytest.mark.slow
@pytest.mark.long
def test_seven_rows_on_two_replicas_train_and_validate_as_on_one(tmp_path):
    assert_matches_plain_pytorch(tmp_path / "two", 7, 8, processes=2, train_batch_size=2, grad_accumulation_steps=2)
    assert_matches_plain_pytorch(tmp_path / "one", 7, 8)
    one, two = (tmp_path / name / "out/results" for name in ("one", "two"))
    assert read_json(two / "metrics.json")["val"] == pytest.approx(read_json(one / "metrics.json")["val"], rel=1e-4)
    assert [row["row"] for row in read_csv(two / "val_predictions.csv")] == list("2345678")


@pytest.mark.parametrize("family", [*FAMILIES, "electra", "xlnet"])
def test_each_family(tmp_path, family):
    assert_matches_plain_pytorch(tmp_path, 7, 4, family=family, spread=0.1, grad_accumulation_steps=2)


@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_the_stock_pass(tmp_path, gradient_checkpointing):
    assert_matches_plain_pytorch(tmp_path, 7, 4, fast_path=False, gradient_checkpointing=gradient_checkpointing)


@pytest.mark.slow
def test_replicas_of_a_model_with_idle_parameters(tmp_path):
    assert_matches_plain_pytorch(tmp_path, 7, 3, family="xlnet", spread=0.1, processes=2)


@pytest.mark.slow
def test_fp16_overflows_no_sooner_on_more_replicas(tmp_path):
    rows, start = messages(2), save_model(tmp_path / "start", labels=LABELS, initializer_range=0.02)
    path = write_messages(tmp_path / "rows.csv", rows)
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    config = {"optimizer_type": "sgd", "lr": RATE, "lr_schedule": "none", "epochs": 1, "dropout": 0}
    layout = {"precision": "fp16", "processes": 3, "global_batch_size": 1}
    run("train", path, out=tmp_path / "out", model_name=start, label_file="labels.txt", **config, **layout).ok()
    expected, _ = plain_training(start, rows, 1, RATE, False)
    assert update_error(weights_of(start), expected, weights_of(tmp_path / "out/model/model_out")) < 0.01


def test_adamw_matches_torch(tmp_path):
    rows, start = messages(9), save_model(tmp_path / "start", labels=LABELS)
    path = write_messages(tmp_path / "rows.csv", rows)
    config = {"lr": 1e-3, "lr_schedule": "none", "epochs": 1, "dropout": 0, "global_batch_size": 4, "train_size": 1}
    run("train", path, out=tmp_path / "out", model_name=start, grad_accumulation_steps=2, **config).ok()
    expected, _ = plain_training(start, rows, 4, 1e-3, False, torch.optim.AdamW)
    # A key's bias cancels in the softmax. Its gradient is rounding noise, which Adam scales up to a full step.
    before = {name: tensor for name, tensor in weights_of(start).items() if "key.bias" not in name}
    after = weights_of(tmp_path / "out/model/model_out")
    assert update_error(before, expected, {name: after[name] for name in before}) < 1e-3


def test_a_seed_fixes_the_run_with_dropout_on(data, bert, tmp_path):
    def weights(name, seed):
        run("train", data, out=tmp_path / name, model_name=bert, epochs=1, global_batch_size=8, random_state=seed).ok()
        return (tmp_path / name / "model/model_out/model.safetensors").read_bytes()

    assert weights("a", 1) == weights("b", 1) != weights("c", 2)
