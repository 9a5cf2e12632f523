"""Whole jobs under a SageMaker tree, and how they fail."""

import json
import sys

import pytest

from support.data import (
    MULTI_LABEL_SAMPLE,
    SAMPLE,
    read_json,
    write_csv,
    write_folder,
    write_imdb_job,
    write_job,
)
from support.running import COMMAND, check, run, run_cold
from support.tiny import save_model


@pytest.mark.slow
def test_the_job_that_started_this_project_on_four_replicas(tmp_path):
    write_imdb_job(tmp_path, processes="4")
    save_model(tmp_path / "code/pretrained_models/roberta-base", "roberta", num_hidden_layers=1, num_attention_heads=1)

    result = run("train", env={"SAGEMAKER_BASE_DIR": tmp_path}).ok()
    assert "24 updates over 6 epochs on 4 replicas, in batches of 32 rows" in result.stdout
    assert "Warning: The 500 warm-up steps exceed the 24 updates" in result.stdout
    assert len(result.values("val_accuracy")) == 1 + 6 + 1
    assert result.stderr == ""
    metrics = read_json(tmp_path / "output/data/metrics.json")
    assert (metrics["labels"], metrics["multi_label"], metrics["steps"]) == (["0", "1"], False, 24)
    assert (tmp_path / "model/bertsmith.json").is_file()


@pytest.mark.parametrize(("sample", "multi_label"), [(SAMPLE, False), (MULTI_LABEL_SAMPLE, True)])
def test_the_bundled_samples_pass_their_checks(sample, multi_label, bert):
    report = check(sample, model_name=bert)
    assert (report["ok"], report["multi_label"]) == (True, multi_label)
    assert sum(report["rows"].values()) == (160 if multi_label else 300)


def test_all_faults_come_at_once_without_importing_torch(tmp_path, bert):
    settings = {"multi_label": "maybe", "epoch": "3", "max_seq_length": "513", "model_name": str(bert)}
    channel = write_job(tmp_path, settings, resourceconfig={"current_host": "algo-1", "hosts": ["algo-1"]})
    write_csv(channel / "train.csv", [("text", "label"), ("a", "spam"), ("b", "ham"), ("c", "spma")])
    write_csv(channel / "val.csv", [("txt", "label"), ("a", "spam")])
    (channel / "labels.csv").write_text("spam\nham\n")

    traced = [sys.executable, "-X", "importtime", "-m", "bertsmith"]
    result = run_cold("train", command=traced, env={"SAGEMAKER_BASE_DIR": tmp_path}).refused()
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "sagemaker_training" in imported
    assert not imported & {"torch", "transformers", "sklearn"}
    reason = (tmp_path / "output/failure").read_text()[:1024]
    for phrase in ("multi_label is 'maybe'", "epochs?", "train.csv, row 4", "val.csv: No column 'text'", "513"):
        assert phrase in reason
    assert not (tmp_path / "model").exists()


def test_check_reads_no_weights_and_reports_json(tmp_path, data):
    model = save_model(tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"not weights")
    report = json.loads(run_cold("check", data, "--json", model_name=model).ok().stdout)
    assert report["rows"] == {"train": 30, "val": 9}
    assert report["label_counts"]["train"] == {"billing": 10, "delivery": 10, "login": 10}
    assert report["errors"] == []


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"inputdataconfig": {"training": {"TrainingInputMode": "Pipe"}}}, "File or FastFile"),
        (
            {
                "resourceconfig": {"current_host": "algo-1", "hosts": ["algo-1", "algo-2"]},
                "inputdataconfig": {"training": {"TrainingInputMode": "File", "S3DistributionType": "ShardedByS3Key"}},
            },
            "FullyReplicated",
        ),
        ({"resourceconfig": {}}, "resourceconfig.json"),
    ],
)
def test_a_job_that_cannot_run_says_why(tmp_path, config, phrase):
    write_folder(write_job(tmp_path, {}, **config))
    run("train", env={"SAGEMAKER_BASE_DIR": tmp_path}).refused(phrase)
    assert phrase in (tmp_path / "output/failure").read_text()


def test_outside_a_job_it_shows_the_local_command(tmp_path):
    run("train", env={"SAGEMAKER_BASE_DIR": tmp_path}).refused("bertsmith train DATA --out DIR")
    assert not list(tmp_path.iterdir())


def test_an_unwritable_output_is_refused_before_training(data, bert):
    result = run("train", data, out=data / "train.csv/out", model_name=bert).refused("Cannot write here")
    assert "Training with" not in result.stdout


def test_a_diverging_run_fails_and_a_good_rerun_clears_the_failure(tmp_path, bert):
    write_folder(write_job(tmp_path, {"model_name": str(bert), "optimizer_type": "sgd"}))
    env = {"SAGEMAKER_BASE_DIR": tmp_path}
    run("train", env=env, lr=1e30).refused("diverged", "Lower lr")
    assert not (tmp_path / "model").exists()
    run("train", env=env).ok()
    assert not (tmp_path / "output/failure").exists()


@pytest.mark.slow
def test_a_workers_error_reaches_the_failure_file(tmp_path):
    # Token types that the model has no row for fail only inside the forward pass.
    model = save_model(tmp_path / "broken", type_vocab_size=0)
    write_folder(write_job(tmp_path, {"model_name": str(model), "processes": "2"}))
    assert run("train", env={"SAGEMAKER_BASE_DIR": tmp_path}).status == 1
    reason = (tmp_path / "output/failure").read_text()
    assert "index" in reason.splitlines()[0].lower()
    assert "ChildFailedError" not in reason


def test_checkpoints_go_to_the_path_that_the_job_names(tmp_path, bert):
    settings, elsewhere = {"model_name": str(bert), "epochs": "1", "folds": "0"}, tmp_path / "elsewhere"
    for name, path in (("inside", "/opt/ml/saved"), ("outside", str(elsewhere))):
        write_folder(write_job(tmp_path / name, settings, checkpointconfig={"LocalPath": path}))
        assert "saves no checkpoints" not in run("train", env={"SAGEMAKER_BASE_DIR": tmp_path / name}).ok().stdout
    assert list((tmp_path / "inside/saved").glob("step-*")) and list(elsewhere.glob("step-*"))
    write_folder(write_job(tmp_path / "none", settings))
    assert "saves no checkpoints" in run("train", env={"SAGEMAKER_BASE_DIR": tmp_path / "none"}).ok().stdout


@pytest.mark.slow
def test_a_job_downloads_to_its_volume_and_not_to_its_home(tmp_path):
    write_folder(write_job(tmp_path, {"model_name": "google/bert_uncased_L-2_H-128_A-2", "epochs": "0", "folds": "0"}))
    (home := tmp_path / "home").mkdir(), (volume := tmp_path / "volume").mkdir()
    unset = ["env", "-u", "HF_HOME", "-u", "HF_HUB_CACHE", "-u", "XDG_CACHE_HOME", *COMMAND]
    env = {"SAGEMAKER_BASE_DIR": tmp_path, "HOME": home, "TMPDIR": volume, "HF_HUB_OFFLINE": 0}
    run_cold("train", command=unset, env=env).ok()
    assert list(volume.rglob("config.json")) and not (home / ".cache/huggingface").exists()
