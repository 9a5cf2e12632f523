"""What a job leaves behind: the model, the results and the log."""

import os
import pty
import re
import subprocess

import pytest
import transformers
from scipy.special import expit, logit

from support.data import LABELS, messages, public_data, read_csv, read_json, write_csv, write_folder, write_messages
from support.running import COMMAND, flags, run
from support.tiny import FAMILIES, save_model

LEARNS = {"lr": 3e-3, "global_batch_size": 8, "dropout": 0}


def assert_a_plain_pipeline_agrees(out, labels):
    pipeline = transformers.pipeline("text-classification", out / "model/model_out", top_k=None, truncation=True)
    decisions = read_json(out / "model/bertsmith.json")["decisions"]
    for row in read_csv(out / "results/val_predictions.csv")[:20]:
        scores = {item["label"]: item["score"] for item in pipeline([row["text"]])[0]}
        if decisions["offsets"]:
            shifted = logit([scores[label] for label in labels]) / decisions["temperature"] + decisions["offsets"]
            scores = dict(zip(labels, expit(shifted), strict=True))
        elif decisions["temperature"] != 1:
            powers = {label: score ** (1 / decisions["temperature"]) for label, score in scores.items()}
            scores = {label: power / sum(powers.values()) for label, power in powers.items()}
        assert scores == pytest.approx({label: float(row[f"score_{label}"]) for label in labels}, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_and_loads_in_a_plain_pipeline(tmp_path, out, family):
    rows = [(label, label) for label in ("parcel", "invoice")]
    data = write_csv(tmp_path / "train.csv", [("text", "label"), *rows * 16]).parent
    write_csv(data / "val.csv", [("text", "label"), *((f"{text} " * n, label) for text, label in rows for n in (2, 9))])
    model = save_model(tmp_path / "start", family)
    run("train", data, out=out, model_name=model, epochs=8, max_seq_length=9, **LEARNS).ok()
    assert read_json(out / "results/metrics.json")["history"][-1]["train_loss"] < 0.1
    assert_a_plain_pipeline_agrees(out, ["invoice", "parcel"])


def test_the_toxic_comments_train_as_multi_label(out, bert):
    data = public_data("fast-bert-samples/multi_label_toxic_comments")
    labels = (data / "labels.csv").read_text().split()
    files = {"train_file": "train_sample.csv", "val_file": "val_sample.csv", "text_col": "comment_text"}
    run("train", data, out=out, model_name=bert, label_col=labels[::-1], epochs=1, max_seq_length=32, **files).ok()
    metrics = read_json(out / "results/metrics.json")
    assert (metrics["labels"], metrics["multi_label"]) == (labels, True)
    assert metrics["rows"] == {"train": 1000, "val": 1000}
    assert set(metrics["val"]) == {"loss", "f1_macro", "f1_micro", "accuracy_thresh", "roc_auc", "fbeta"} | {
        "f1_macro_untuned",
        "f1_micro_untuned",
        "calibration_error",
    }
    assert_a_plain_pipeline_agrees(out, labels)


def test_a_lone_indicator_loads_in_a_plain_pipeline(tmp_path, out, bert):
    rows = [(text, int("billing" in labels)) for text, labels in messages(40)]
    path = write_csv(tmp_path / "rows.csv", [("text", "billing"), *rows])
    run("train", path, out=out, model_name=bert, label_col="billing", multi_label=True, epochs=1, folds=0).ok()
    assert_a_plain_pipeline_agrees(out, ["billing"])


def test_the_files_of_a_job(data, out, bert):
    (data / "labels_metadata.json").write_text('{"billing": {"team": 1}}')
    write_messages(data / "test.csv", messages(4, 2))
    run("train", data, out=out, model_name=bert, epochs=2, test_file="test.csv", do_lower_case="True").ok()
    model, results = out / "model", out / "results"
    assert {path.name for path in model.iterdir()} == {
        *("model_out", "labels.csv", "model_config.json", "bertsmith.json", "labels_metadata.json"),
        *("trained_rows.npy", "onnx"),
    }
    assert {path.name for path in results.iterdir()} == {
        "metrics.json",
        "report.html",
        "val_predictions.csv",
        "suspect_labels.csv",
        "test_result.csv",
    }
    assert len({path.stat().st_mode for path in model.rglob("*") if path.is_file()}) == 1
    assert (model / "labels.csv").read_text().split() == LABELS
    config, manifest = read_json(model / "model_config.json"), read_json(model / "bertsmith.json")
    assert (config["multi_label"], config["do_lower_case"], config["model_type"]) == (False, True, "bert")
    assert (manifest["format_version"], manifest["labels"], manifest["multi_label"]) == (3, LABELS, False)
    metrics = read_json(results / "metrics.json")
    assert (metrics["steps"], metrics["rows"]) == (2, {"train": 30, "val": 9, "test": 4})
    tested = read_csv(results / "test_result.csv")
    assert list(tested[0]) == ["text", "ground_truth", *(f"{c}_{n}" for n in "123" for c in ("label", "confidence"))]
    assert metrics["test"]["accuracy"] == sum(row["label_1"] == row["ground_truth"] for row in tested) / 4

    # Again, from that model and into the same place: nothing of the first run is left in the way.
    (model / "notes.txt").write_text("mine")
    run("train", data, out=out, model_name=model, epochs=1).ok()
    assert list(out.rglob("test_result.csv")) == [out / "earlier/1/results/test_result.csv"]
    assert (model / "notes.txt").read_text() == "mine"


def test_a_test_file_needs_no_labels_and_its_texts_stay_text(data, out, bert):
    write_csv(data / "new.csv", [["text"], ["=1+1"], ["@home"], ["-5"], ['a "b",\nc']])
    run("train", data, out=out, model_name=bert, epochs=1, test_file="new.csv").ok()
    tested = read_csv(out / "results/test_result.csv")
    assert [row["text"] for row in tested] == ["'=1+1", "'@home", "-5", 'a "b",\nc']
    assert {row["ground_truth"] for row in tested} == {""}


def test_one_file_is_enough(tmp_path, out, bert):
    rows = [(n, f"{text} {n}", labels[0]) for n, (text, labels) in enumerate(messages(60))]
    path = write_csv(tmp_path / "rows.csv", [("key", "text", "label"), *rows])
    (tmp_path / "labels.csv").write_text("of\nanother\njob")
    run("train", path, out=out, model_name=bert, epochs=1, id_col="key").ok()
    assert read_json(out / "results/metrics.json")["rows"] == {"train": 60, "val": 60}
    assert all(int(row["id"]) + 2 == int(row["row"]) for row in read_csv(out / "results/val_predictions.csv"))


def test_the_best_epoch_is_saved_and_patience_stops_the_run(tmp_path, out, bert):
    data = write_folder(tmp_path / "data", train=60)
    # Labelled against the training rows, so that validation only gets worse.
    write_messages(
        data / "val.csv", [(text, [LABELS[LABELS.index(labels[0]) - 1]]) for text, labels in messages(30, 1)]
    )
    settings = LEARNS | {"epochs": 20, "early_stopping_patience": 6, "head_init": "random"}
    result = run("train", data, out=out, model_name=bert, **settings).ok()
    metrics = read_json(out / "results/metrics.json")
    top = max(metrics["history"], key=lambda entry: (entry["val"]["f1_macro"], -entry["val"]["loss"]))
    best = metrics["history"][metrics["best_epoch"] - 1]
    assert best["epoch"] < len(metrics["history"]) == top["epoch"] + 6 < 20
    assert best["val"]["f1_macro"] > metrics["history"][-1]["val"]["f1_macro"]
    assert metrics["val"].items() >= best["val"].items()
    assert metrics["steps"] == metrics["history"][-1]["step"]
    for name in ("loss", "accuracy", "f1_macro", "f1_micro"):
        assert result.values(f"val_{name}")[-1] == pytest.approx(best["val"][name], rel=1e-5)
    assert_a_plain_pipeline_agrees(out, LABELS)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(data, tmp_path, bert, precision):
    def losses(precision):
        config = LEARNS | {"optimizer_type": "sgd", "lr": 0.05, "epochs": 2, "precision": precision}
        return run("train", data, out=tmp_path / precision, model_name=bert, **config).ok().values("val_loss")

    half, full = losses(precision), losses("fp32")
    assert half != full
    assert half == pytest.approx(full, rel=0.05)


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines(data, out, bert):
    controller, terminal = pty.openpty()
    command = [*COMMAND, "train", data, *flags(out=out, model_name=bert, epochs=1)]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = subprocess.run(["cat"], stdin=controller, capture_output=True).stdout.decode()
    os.close(controller)
    assert process.returncode == 0
    assert re.search(r"\rTraining: +\d+%\|", shown)
    assert re.search(r"\r +\repoch=1;.* val_accuracy=", shown)  # the bar makes way for each line

    result = run("train", data, out=out, model_name=bert, epochs=1).ok()
    assert result.stderr == ""
    assert not re.search("[\x1b\x1e\r]|%\\|", result.stdout)
