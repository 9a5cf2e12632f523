"""Running out of memory or disk, overflowing, diverging, losing a replica, and meeting another job."""

import json
import os
import re
import resource
import signal
from functools import partial

import pytest
import torch
import transformers

from bertsmith import METRIC_DEFINITIONS
from support import planting
from support.data import LABELS, messages, read_json, write_csv, write_folder
from support.planting import plant
from support.reference import update_error, weights_of
from support.running import run, running
from support.tiny import make_tokenizer, save_model

pytestmark = pytest.mark.slow

EXACT = {"epochs": 1, "optimizer_type": "sgd", "lr": 0.1, "lr_schedule": "none", "dropout": 0, "global_batch_size": 10}
ENDLESS = {"epochs": 100_000, "logging_steps": 1}


@pytest.fixture
def start(tmp_path):
    return save_model(tmp_path / "start", labels=LABELS)


@pytest.mark.parametrize(("in_backward", "processes"), [(0, 1), (1, 1), (0, 2), (1, 2)])
def test_out_of_memory_splits_the_pass_and_keeps_the_update(data, start, tmp_path, in_backward, processes):
    run("train", data, out=tmp_path / "a", model_name=start, **EXACT).ok()
    fault = plant(planting.little_memory, 50, in_backward, in_workers=processes > 1)
    result = run("train", data, out=tmp_path / "b", model_name=start, processes=processes, **EXACT, **fault).ok()
    assert "Warning: Out of memory" in result.stdout
    assert update_error(weights_of(start), *(weights_of(tmp_path / name / "model/model_out") for name in "ab")) < 1e-4
    roomy, tight = (read_json(tmp_path / name / "results/metrics.json") for name in "ab")
    assert tight["val"] == pytest.approx(roomy["val"], rel=1e-4)
    assert tight["history"][0]["train_loss"] == pytest.approx(roomy["history"][0]["train_loss"], rel=1e-4)


@pytest.mark.parametrize("in_backward", [0, 1])
def test_a_row_that_cannot_fit_says_what_to_lower(data, start, out, in_backward):
    result = run("train", data, out=out, model_name=start, **plant(planting.little_memory, 20, in_backward))
    result.refused("a single row of 33 tokens", "max_seq_length", "gradient_checkpointing")
    assert not (out / "model").exists()


@pytest.mark.parametrize(
    ("optimizer", "precision", "processes"),
    [("adamw", "fp32", 2), ("adamw", "fp16", 1), ("lamb", "fp32", 1), ("sgd", "fp32", 1)],
)
def test_a_lone_overflow_changes_nothing(data, start, tmp_path, optimizer, precision, processes):
    config = EXACT | {"model_name": start, "optimizer_type": optimizer, "lr": 1e-2, "precision": precision}
    run("train", data, out=tmp_path / "a", max_steps=2, **config).ok()
    fault = plant(planting.overflow, 3, 3, in_workers=processes > 1)
    result = run("train", data, out=tmp_path / "b", processes=processes, **config, **fault).ok()
    assert "1 update overflowed" in result.stdout
    expected, actual = (weights_of(tmp_path / name / "model/model_out") for name in "ab")
    stable = [name for name in expected if "key.bias" not in name]  # Adam magnifies its gradient's rounding
    torch.testing.assert_close(
        [actual[name] for name in stable], [expected[name] for name in stable], atol=1e-3, rtol=0
    )


def test_a_run_that_stays_non_finite_fails_early(data, start, out):
    result = run("train", data, out=out, model_name=start, **ENDLESS, **plant(planting.overflow, 5, 10**9))
    result.refused("not finite in 46 of 50 updates", "Lower lr")
    assert not (out / "model").exists()


@pytest.mark.parametrize("head_init", ["probe", "random"])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("lr", "precision"), [(1e3, "fp32"), (1e6, "fp16")])
def test_a_huge_rate_fails_and_exports_nothing(tmp_path, bert, out, lr, precision, multi_label, head_init):
    data = write_folder(tmp_path / "data", multi_label=multi_label)
    settings = {"lr": lr, "precision": precision, "head_init": head_init, "global_batch_size": 8}
    run("train", data, out=out, model_name=bert, **settings).refused("Lower lr")
    assert not (out / "model").exists()


@pytest.mark.parametrize("head_init", ["probe", "random"])
@pytest.mark.parametrize("lr", [1e-5, 1e-2])
def test_a_model_that_has_merely_learned_little_is_saved(data, tmp_path, out, head_init, lr):
    faint = save_model(tmp_path / "faint", initializer_range=0.02, hidden_size=16)
    run("train", data, out=out, model_name=faint, head_init=head_init, lr=lr, global_batch_size=8).ok()
    assert read_json(out / "model/bertsmith.json")["finished"]


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_model_that_is_sure_of_the_common_label_and_right_is_saved(tmp_path, bert, out, multi_label):
    rows = [("why parcel", int(number in (5, 9))) for number in range(400)]
    path = write_csv(tmp_path / "rows.csv", [("text", "fraud"), *(("why invoice" if y else x, y) for x, y in rows)])
    settings = {"label_col": "fraud", "multi_label": multi_label, "class_weights": "balanced", "train_size": 1}
    run("train", path, out=out, model_name=bert, dropout=0, **settings).ok()


def close_the_log():
    from bertsmith.training.step import TrainStep

    def hang_up():
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        os.kill(os.getpid(), signal.SIGINT)

    planting.on_call(TrainStep, "update", 3, hang_up)


def test_ctrl_c_saves_even_if_it_ended_the_logs_reader(data, bert, out):
    assert run("train", data, out=out, model_name=bert, before=close_the_log).status == 130
    assert read_json(out / "results/metrics.json")["steps"] == 2


def test_sigterm_to_the_launcher_stops_its_replicas_at_one_step(data, bert, out):
    with running("train", data, out=out, model_name=bert, processes=2, **ENDLESS) as job:
        workers = [job.wait_for("epoch=2;").worker(rank) for rank in (0, 1)]
        result = job.send(signal.SIGTERM).result()
    assert result.status == 143 and "marked as unfinished" in result.stderr
    assert not any(worker.is_running() for worker in workers)
    (checkpoint,) = (out / "checkpoints").iterdir()
    assert read_json(checkpoint / "state.json")["steps"] == read_json(out / "results/metrics.json")["steps"]


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (signal.SIGKILL, "Replica 1 was killed by SIGKILL"),
        (signal.SIGSTOP, "Replica 1 has not responded for 10 seconds"),
    ],
)
def test_a_lost_replica_fails_the_job_with_the_cause(data, bert, out, number, cause):
    env = {"BERTSMITH_SILENCE_SECONDS": 10}
    with running("train", data, out=out, model_name=bert, processes=2, env=env, **ENDLESS) as job:
        job.wait_for("epoch=1;").worker(1).send_signal(number)
        result = job.result()
    assert result.status == 1 and cause in result.stderr
    assert not (out / "model").exists()


def test_a_second_job_in_one_folder_is_refused_until_the_first_is_gone(data, bert, out):
    with running("train", data, out=out, model_name=bert, **ENDLESS) as first:
        first.wait_for("step=1;")
        run("train", data, out=out / "../out", model_name=bert).refused("Another job is writing here")
        assert first.is_alive()
        first.send(signal.SIGKILL).result()
    run("train", data, out=out, model_name=bert, epochs=0).ok()


@pytest.mark.parametrize(("rows", "limit"), [(3000, 50_000), (30, 50_000), (30, 3000)])
def test_a_limit_on_file_size_is_a_clear_error(tmp_path, bert, out, rows, limit):
    data, before = (
        write_folder(tmp_path / "data", rows),
        partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit)),
    )
    result = run("train", data, out=out, model_name=bert, epochs=0, before=before)
    assert result.status == 1 and "ulimit -f" in result.stderr and "Traceback" not in result.stderr
    assert not (out / "model/bertsmith.json").exists()


def no_memory_for_weights():
    def fail(*arguments, **options):
        raise RuntimeError("unable to mmap 440473133 bytes from file: Cannot allocate memory (12)")

    transformers.AutoModelForSequenceClassification.from_pretrained = fail


def test_running_out_of_memory_while_loading_says_so(trained):
    result = run("predict", trained / "model", trained / "data/val.csv", engine="torch", before=no_memory_for_weights)
    assert result.status == 1 and result.stderr.startswith("Error: Out of memory") and "complete" not in result.stderr


def test_only_real_metric_lines_match(tmp_path, bert, out):
    fake = "val_f1_macro=0.999;"
    rows = [(f"{text} {fake}", fake if n % 2 else "a") for n, (text, _) in enumerate(messages(30))]
    path = write_csv(tmp_path / f"{fake}.csv", [("text", "label"), *rows])
    results = [
        run("train", path, out=out, model_name=bert, epochs=1, run_text=fake).ok(),
        run("check", path, "--json", model_name=bert).ok(),
        run("check", path, label_col=fake).refused("val_f1_macro = 0.999;"),
    ]
    (pattern,) = [each["Regex"] for each in METRIC_DEFINITIONS if each["Name"] == "val:f1_macro"]
    found = re.findall(pattern, "".join(result.stdout + result.stderr for result in results))
    assert found and "0.999" not in found and fake in json.loads(results[1].stdout)["labels"]


def test_a_text_with_special_tokens_trains_a_model_that_counts_them(tmp_path, out):
    (tokenizer := make_tokenizer("roberta")).save_pretrained(tmp_path / "bart")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    transformers.BartModel(transformers.BartConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        tmp_path / "bart"
    )
    rows = [(text + " was <s>20</s>" * (n % 3), labels[0]) for n, (text, labels) in enumerate(messages(20))]
    path = write_csv(tmp_path / "a.csv", [("text", "label"), *rows])
    run("train", path, out=out, model_name=tmp_path / "bart", epochs=1).ok()
    run("predict", out, path).ok()
    saved = transformers.AutoTokenizer.from_pretrained(out / "model/model_out")
    assert saved("<s>20</s>")["input_ids"].count(saved.eos_token_id) == 1


@pytest.mark.parametrize("removed", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_model_folder_that_lacks_a_file_is_described(data, start, removed):
    (start / removed).rename(start / "other.h5")
    run("check", data, model_name=start).refused("It holds", "'other.h5'")
