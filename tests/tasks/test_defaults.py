"""With no setting given, the model is right, and what is said of it is true."""

import random
import shutil

import numpy as np
import pytest
import transformers

from bertsmith.planning.shortlist import MULTILINGUAL_MODEL
from bertsmith.settings.schema import Settings
from support.data import CUES, FILLER, LABELS, messages, number_rows, read_csv, read_json, write_csv, write_messages
from support.running import check, predict, run, run_cold
from support.tiny import save_language_model, save_model

DEFAULT_MODEL = Settings().model_name


@pytest.mark.slow
def test_a_cue_past_the_models_limit_is_read_unless_a_length_is_given(tmp_path):
    short, rng = save_model(tmp_path / "start", max_position_embeddings=32), random.Random(0)
    rows = [(" ".join([*rng.choices(FILLER, k=40), CUES[label]]), [label]) for label in LABELS * 50]
    write_messages(tmp_path / "train.csv", rows[:120]), write_messages(tmp_path / "val.csv", rows[120:])
    job = {"model_name": short, "epochs": 8, "lr": 3e-3, "global_batch_size": 8, "dropout": 0}
    run("train", tmp_path, out=tmp_path / "whole", **job).ok()
    metrics = read_json(tmp_path / "whole/results/metrics.json")
    assert metrics["val"]["accuracy"] > 0.9 and metrics["truncated_rows"] == {"train": 0, "val": 0}

    for given in ({"max_seq_length": 32}, {"long_text": "truncate"}):
        assert check(tmp_path, model_name=short, **given)["truncated_rows"] == {"train": 120, "val": 30}
    assert check(tmp_path, model_name=short, max_seq_length=32, max_windows=2)["truncated_rows"]["train"] == 0


def test_evaluate_counts_the_rows_that_it_cut(tmp_path, trained):
    path = write_messages(tmp_path / "rows.csv", [("why " * count + "parcel", ["delivery"]) for count in (9, 30, 40)])
    assert "2 rows had more text" in run("evaluate", trained / "model", path, out=tmp_path / "scores").ok().stdout
    assert read_json(tmp_path / "scores/metrics.json")["truncated_rows"] == {"test": 2}


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_the_score_of_labels_far_from_zero_is_the_saved_models(tmp_path, out, bert, pooling):
    for split, seed in (("train", 0), ("val", 1)):
        rows = [(text, f"{1.7e9 + value / 10:.3f}") for text, value in number_rows(90, seed)]
        write_csv(tmp_path / f"{split}.csv", [("text", "label"), *rows])
    run(
        "train", tmp_path, out=out, model_name=bert, task="regression", pooling=pooling, lr=3e-3, global_batch_size=8
    ).ok()
    reported, rows = (
        read_json(out / "results/metrics.json")["val"]["rmse"],
        read_csv(out / "results/val_predictions.csv"),
    )
    path = write_csv(tmp_path / "scored.csv", [["text"], *([row["text"]] for row in rows)])
    truth = np.array([float(row["ground_truth"]) for row in rows])
    for engine in ("torch", "onnx"):
        values = np.array([each["value"] for each in predict(out / "model", path, engine=engine)])
        assert np.sqrt(np.mean((values - truth) ** 2)) == pytest.approx(reported, rel=1e-3)
    assert reported < truth.std()  # which float32, with its step of 128 there, could not reach
    plain = transformers.pipeline("text-classification", out / "model/model_out", function_to_apply="none")
    assert plain(rows[0]["text"])[0]["score"] == pytest.approx(values[0], abs=256)


def test_a_label_that_is_mostly_missed_is_the_headline(tmp_path, out, bert):
    rng = random.Random(0)
    rows = [(text, ["toxic" if rng.random() < 0.08 else "fine"]) for text, _ in messages(300)]
    result = run("train", write_messages(tmp_path / "rows.csv", rows), out=out, model_name=bert, epochs=0).ok()
    toxic = read_json(out / "results/metrics.json")["per_label"]["toxic"]
    sentence = f"The model misses {round(toxic['support'] * (1 - toxic['recall']))} of the {toxic['support']} rows of "
    assert sentence in result.stdout
    assert f'verdict bad">\n  <h2>{sentence}' in (out / "results/report.html").read_text()


def test_the_log_claims_to_beat_a_baseline_only_where_the_report_does(tmp_path, out, bert):
    rows = [(text, ["billing" if "invoice" in text else "other"]) for text, _ in messages(60)]
    write_messages(
        tmp_path / "train.csv",
        [("why " * 9 + "?" * (row % 5 + 1) * len(labels[0]), labels) for row, (_, labels) in enumerate(rows)] + rows,
    )
    write_messages(tmp_path / "val.csv", [("invoice invoice", ["billing"]), ("parcel parcel", ["other"])])
    log = run("train", tmp_path, out=out, model_name=bert, epochs=0).ok().stdout
    assert "That beats" not in log + (out / "model/model_out/README.md").read_text()
    assert "verdict good" not in (out / "results/report.html").read_text()


def test_a_repeated_flag_adds_to_a_list(tmp_path, out, bert):
    path = write_csv(
        tmp_path / "rows.csv", [("A", "B", "label"), *(("why", text, label) for text, (label,) in messages(30))]
    )
    run("train", path, "--text-col", "B", "--text-col=A", "--epochs", 1, out=out, model_name=bert, epochs=0).ok()
    config = read_json(out / "model/model_config.json")
    assert (config["text_col"], config["epochs"]) == (["B", "A"], 0)
    run("deploy", "--env", '{"A": "1"}', "--env", '{"B": "2"}').refused("given twice")


def test_an_input_or_a_promise_is_never_ignored(tmp_path, bert):
    path = write_csv(tmp_path / "rows.csv", [("text", "label"), *number_rows(30)])
    run("check", path, model_name=bert, task="regression", target_precision=0.9).refused("no use for target_precision")


@pytest.fixture
def baked(tmp_path, bert):
    def bake(*models):
        for name in models:
            shutil.copytree(bert, tmp_path / "baked" / name.replace("/", ":"))
        return {"BERTSMITH_BAKED_MODELS": tmp_path / "baked", "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path}

    return bake


def write_russian(path):
    words = "посылка счёт пароль сегодня снова почему помогите пожалуйста доставка оплата вход ошибка задержка деньги"
    words += " курьер заказ письмо магазин возврат приложение вчера никто отвечает поддержка прошу проверить"
    rng = random.Random(0)
    return write_messages(path, [(" ".join(rng.choices(words.split(), k=9)), [label]) for label in LABELS * 20])


def test_texts_that_the_only_model_at_hand_cannot_read_stop_the_job_unless_it_is_named(tmp_path, baked):
    path, env = write_russian(tmp_path / "rows.csv"), baked(DEFAULT_MODEL)
    run_cold("check", path, env=env).refused("does not know", "model_name")  # with no cache of the hub
    run("check", path, env=env, model_name=DEFAULT_MODEL).ok()


def test_the_saved_settings_name_the_model_that_was_used(tmp_path, out, baked):
    path = write_russian(tmp_path / "rows.csv")
    path.write_text(path.read_text() + "".join(f"{CUES[label]} why,{label}\n" for label in LABELS))
    run("train", path, out=out, epochs=0, folds=0, env=baked(DEFAULT_MODEL, MULTILINGUAL_MODEL)).ok()
    assert read_json(out / "model/model_config.json")["model_name"] == MULTILINGUAL_MODEL


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_later_candidate_that_cannot_run_the_job_is_refused(tmp_path, data, out, bert, command):
    short, decoder = (
        save_model(tmp_path / "short", max_position_embeddings=16),
        save_language_model(tmp_path / "gpt", "gpt2"),
    )
    own = {"out": out} if command == "train" else {}
    run(command, data, model_candidates=[str(bert), str(short)], max_seq_length=32, **own).refused("at most 16 tokens")
    run(command, data, model_candidates=[str(bert), str(decoder)], pooling="mean", **own).refused("cannot be saved")


def test_a_corpus_that_the_default_model_cannot_read_stops_the_job(tmp_path, baked):
    path, env = write_russian(tmp_path / "rows.csv"), baked("distilbert/distilbert-base-uncased")
    run("check", path, env=env, task="masked_lm").refused("does not know", "model_name")
