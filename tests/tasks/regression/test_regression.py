"""The task regression, from the labels' cells to the endpoint."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import mean_absolute_error, root_mean_squared_error
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import bertsmith
from bertsmith import Predictor
from bertsmith.tasks.regression.scorer import RMSE, interval_margin
from bertsmith.tasks.regression.values import VALUE
from support import reading
from support.data import number_rows, read_csv, read_json, write_csv, write_jsonl, write_numbers, write_rich
from support.reference import update_error, weights_of
from support.running import check, predict, run
from support.tiny import save_model


def read(path, **settings):
    found = reading.read(path, task="regression", **settings)
    return found.dataset and found.dataset.splits["train"].lists[VALUE].flatten().to_pylist(), found.findings


def with_labels(path, labels):
    return write_csv(path, [("text", "label"), *((f"text {'a' * at}", label) for at, label in enumerate(labels))])


@pytest.fixture(scope="module")
def job(job_of):
    return job_of("regression")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.5", "-2", "3e2"], [1.5, -2, 300]),
        (["1,5", "2,125", "1.234,5"], [1.5, 2.125, 1234.5]),
        (["$1,200", "1,200.50", "\u221212"], [1200, 1200.5, -12]),
        (["1", "", "NA", "2", "3"], [1, 2, 3]),
    ],
)
def test_labels_are_read_as_people_write_them(tmp_path, cells, values):
    found, findings = read(with_labels(tmp_path / "rows.csv", cells))
    assert found == values and not findings.errors


def test_a_number_in_json_keeps_its_decimal_point_beside_decimal_commas(tmp_path):
    rows = [{"text": "a", "label": 1.125}, {"text": "b", "label": "2,5"}, {"text": "c", "label": "1.000,5"}]
    assert read(write_jsonl(tmp_path / "rows.jsonl", rows))[0] == [1.125, 2.5, 1000.5]


@pytest.mark.parametrize(
    ("cells", "kind", "phrase"),
    [
        (["1", "2", "high", "inf", "1e40"], "errors", "not a number in 3 rows (4, 5, 6)"),
        (["3", "3.0"], "errors", "Every row has the label 3"),
        (["1,250", "2,375", "7"], "warnings", "'1,250' is read as 1250"),
        (["950 €", "1.200 €", "2.500 €"], "errors", "has '950 €', which is not written as"),
        (["1.200 €", "2.500 €"], "warnings", "is read as 1.2, and not as 1200"),
        ([*range(40), 99999], "warnings", "such as 99999, in 1 row (42)"),
        ([0, 1, 1], "warnings", "only two different labels"),
    ],
)
def test_faults_in_the_labels_are_named(tmp_path, cells, kind, phrase):
    assert phrase in str(getattr(read(with_labels(tmp_path / "rows.csv", cells))[1], kind)[0])


def test_check_says_which_settings_do_not_apply(tmp_path, bert):
    path = write_numbers(tmp_path / "rows.csv", 8)
    report = check(path, task="regression", model_name=bert, label_smoothing=0.1, class_weights="balanced")
    assert "no use for label_smoothing, class_weights" in report["warnings"][0]["message"]
    assert any("interval needs at least 9" in each["message"] for each in report["warnings"])


def test_metrics_are_those_of_scipy_and_scikit_learn(job):
    rows, metrics = read_csv(job / "results/test_result.csv"), read_json(job / "results/metrics.json")
    truth, predicted = (np.array([float(row[key]) for row in rows]) for key in ("ground_truth", "predicted"))
    expected = {"mae": mean_absolute_error(truth, predicted), "rmse": root_mean_squared_error(truth, predicted)}
    expected |= {"pearson": pearsonr(truth, predicted)[0], "spearman": spearmanr(truth, predicted)[0]}
    assert {key: metrics["test"][key] for key in expected} == pytest.approx(expected, rel=1e-4)
    mean = np.mean([value for _, value in number_rows(150)])
    baselines = metrics["verdict"]["baselines"]
    assert baselines["mean"]["rmse"] == pytest.approx(np.sqrt(np.mean((truth - mean) ** 2)))
    assert max(expected["rmse"], baselines["tfidf"]["rmse"]) < baselines["mean"]["rmse"] / 1.5
    assert (job / "results/report.html").read_text().count('opacity=".4"') == 60


def test_predictions_and_plain_transformers_answer_in_the_labels_units(job):
    texts = [text for text, _ in number_rows(60, 2)]
    expected = [float(row["predicted"]) for row in read_csv(job / "results/test_result.csv")]
    answers = Predictor(job).predict(texts)
    assert [each["value"] for each in answers] == pytest.approx(expected, abs=0.01)
    margin, first = read_json(job / "results/metrics.json")["interval_margin"], answers[0]["value"]
    assert answers[0] == {
        "value": first,
        "interval": pytest.approx([first - margin, first + margin]),
        "truncated": False,
    }
    inputs = AutoTokenizer.from_pretrained(folder := job / "model/model_out")(texts, padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits
    assert logits[:, 0].tolist() == pytest.approx(expected, abs=0.1)


def test_the_interval_covers_nine_tenths_of_new_errors():
    rng = np.random.default_rng(0)
    for rows in (9, 19, 199):
        errors = rng.standard_t(3, (4000, rows + 1))
        assert np.mean([abs(each[0]) <= interval_margin(each[1:]) for each in errors]) == pytest.approx(0.9, abs=0.015)
    assert interval_margin(np.ones(8)) is None


def test_the_interval_of_the_score_holds_the_true_one():
    samples = np.random.default_rng(0).normal(0, 2, (60, 50))
    intervals = [RMSE.interval(np.stack([each**2, np.ones(50)], axis=1)) for each in samples]
    assert np.mean([low <= 2 <= high for low, high in intervals]) >= 0.9 and np.ptp(intervals, axis=1).mean() < 1


def test_an_empty_text_gets_no_value_and_a_frame_gets_columns(job, tmp_path):
    path = write_csv(tmp_path / "new.csv", [("text",), ("my invoice",), (" ",), ("why",)])
    _, empty, _ = predict(job, path)
    assert empty == {"value": None, "interval": None, "truncated": False}
    frame = Predictor(job).predict(pd.DataFrame({"text": ["my invoice"]}))
    assert list(frame) == ["text", "value", "interval_low", "interval_high", "truncated"]
    run("predict", job, path, explain=True).refused("for classifiers")


@pytest.mark.slow
def test_retraining_starts_from_the_saved_values_and_evaluate_compares_the_two(job, tmp_path):
    data, other = job / "data", tmp_path / "other"
    run("train", data, out=other, task="regression", model_name=job / "model", max_steps=1).ok()
    earlier = read_json(job / "results/metrics.json")
    assert read_json(other / "results/metrics.json")["start"]["rmse"] == pytest.approx(earlier["val"]["rmse"], rel=1e-3)
    run("train", data, out=other, task="regression", model_name=job / "start", epochs=0).ok()
    result = run("evaluate", job, data / "test.csv", against=other, out=tmp_path / "scores", min_score=0.999)
    metrics = read_json(tmp_path / "scores/metrics.json")
    assert metrics["test"]["rmse"] == pytest.approx(earlier["test"]["rmse"], rel=1e-4)
    assert metrics["against"]["interval"][0] > 0 and "It is better than" in result.stdout
    assert result.status == 2 and "Spearman correlation is" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("family", ["distilbert", "gpt2"])
def test_folds_with_pairs_windows_and_columns(tmp_path, family):
    rows = read_csv(write_rich(tmp_path / "rich.csv", 60))
    frame = pd.DataFrame(rows).assign(price=lambda table: -400 + 300.0 * pd.factorize(table["team"])[0])
    settings = {"label_col": "price", "categorical_cols": ["team"], "text_pair_col": "reply", "folds": 2, "epochs": 1}
    settings |= {
        "long_text": "windows",
        "max_seq_length": 16,
        "model_name": str(save_model(tmp_path / "start", family)),
    }
    bertsmith.train(frame, out=tmp_path / "out", task="regression", head_init="probe", **settings)
    metrics = read_json(tmp_path / "out/results/metrics.json")
    assert metrics["folds"] == 2 and metrics["val"]["rmse"] < metrics["verdict"]["baselines"]["mean"]["rmse"] / 2
    by_onnx, by_torch = (Predictor(tmp_path / "out", engine=each).predict(frame)["value"] for each in ("onnx", "torch"))
    assert by_onnx.tolist() == pytest.approx(by_torch.tolist(), abs=0.1)
    assert (by_onnx - frame["price"]).abs().mean() < frame["price"].std() / 2


def test_the_update_is_that_of_plain_pytorch_on_standardised_targets(tmp_path, out):
    start, rows = save_model(tmp_path / "start", labels=["LABEL_0"]), number_rows(11, longest=30)
    values = torch.tensor([value for _, value in rows]) / 200 - 5
    path = write_csv(tmp_path / "rows.csv", [("text", "label"), *zip(dict(rows), values.tolist(), strict=True)])
    sgd = {"optimizer_type": "sgd", "lr": 0.1, "lr_schedule": "none", "max_steps": 1, "dropout": 0, "train_size": 1}
    job = {"task": "regression", "model_name": start, "head_init": "random", "grad_accumulation_steps": 3}
    run("train", path, out=out, **job, **sgd).ok()

    model, mean, std = (
        AutoModelForSequenceClassification.from_pretrained(start),
        values.mean(),
        values.std(correction=0),
    )
    head, inputs = (
        model.classifier,
        AutoTokenizer.from_pretrained(start)(list(dict(rows)), padding=True, return_tensors="pt"),
    )
    head.weight.data, head.bias.data = head.weight.data / std, (head.bias.data - mean) / std
    model(**inputs, labels=(values - mean) / std).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    head.weight.data, head.bias.data = head.weight.data * std, head.bias.data * std + mean
    assert update_error(weights_of(start), model.state_dict(), weights_of(out / "model/model_out")) < 1e-4


def test_a_head_that_was_trained_in_other_units_is_fitted_anew(job, tmp_path, out):
    path = write_numbers(tmp_path / "rows.csv", 100, seed=8, scale=0.001)
    result = run("train", path, out=out, task="regression", model_name=job / "model", epochs=0).ok()
    assert "Fitted the head" in result.stdout and read_json(out / "results/metrics.json")["val"]["rmse"] < 0.2


@pytest.mark.slow
def test_replicas_fit_the_same_head(tmp_path, bert):
    job, path = {"task": "regression", "model_name": bert, "epochs": 0}, write_numbers(tmp_path / "rows.csv", 101)
    for processes in (1, 2):
        run("train", path, out=tmp_path / str(processes), processes=processes, **job).ok()
    one, two = ([each["value"] for each in predict(tmp_path / name / "model", path)] for name in "12")
    assert two == pytest.approx(one, rel=1e-4) and np.std(one) > 10
