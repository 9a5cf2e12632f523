"""What every supervised task must do: train, resume, evaluate, predict, serve and export.

The promises of the loop are also held against language models, and against each kind of input.
"""

import json
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

from bertsmith import Predictor
from bertsmith.distributed import Replica
from bertsmith.errors import Findings
from bertsmith.files import Outputs, local_inputs
from bertsmith.planning.given import resolve_settings
from bertsmith.planning.planner import Planner
from bertsmith.tasks import TASKS
from bertsmith.tasks.supervised.spec import SupervisedSpec
from bertsmith.training.fit import fit
from support import planting
from support.cases import CASES, prepare_case
from support.data import (
    TARGETS,
    read_csv,
    read_json,
    tickets,
    write_csv,
    write_entities,
    write_folder,
    write_lines,
    write_numbers,
    write_records,
    write_rich,
)
from support.planting import plant
from support.reference import update_error, weights_of
from support.running import run
from support.serving import serving
from support.tiny import save_language_model, save_model, save_tagger

SUPERVISED = [name for name, spec in TASKS.items() if isinstance(spec, SupervisedSpec)]
TEXTS = ["my invoice", "why is the late parcel not here " * 120, "password"]


@pytest.fixture(params=SUPERVISED)
def task(request):
    return request.param


@pytest.fixture
def job(task, job_of):
    return job_of(task)


def close_to(expected):
    """As pytest.approx, but at any depth."""
    if isinstance(expected, dict):
        return {key: close_to(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return list(map(close_to, expected))
    return pytest.approx(expected, rel=1e-4, abs=1e-4) if isinstance(expected, float) else expected


def parsed(cell):
    with suppress(ValueError):
        return json.loads(cell)
    return cell


def of_the_verdict(metrics):
    """The scores of the target that the verdict is on."""
    return metrics["targets"][metrics["verdict"]["target"]] if "targets" in metrics else metrics


def assert_same_files(one, other):
    for path in one.glob("[mr]*/**/*.*"):
        assert path.read_bytes() == (other / path.relative_to(one)).read_bytes(), path


def test_training_gives_a_verdict_a_report_a_card_and_predictions(job):
    metrics = read_json(job / "results/metrics.json")
    verdict = metrics["verdict"]
    assert metrics["lacks"] == {} and metrics["val"]["loss"] > 0
    assert (verdict["split"], verdict["rows"]) == ("test", metrics["rows"]["test"] - metrics["repeated_rows"]["test"])
    low, high = verdict["interval"]
    assert low <= verdict["model"][verdict["metric"]] == of_the_verdict(metrics)["test"][verdict["metric"]] <= high
    assert set(verdict["unbeaten"]) <= set(verdict["within_noise"]) <= set(verdict["baselines"])
    for page in ("results/report.html", "model/model_out/README.md"):
        assert f"on {verdict['rows']} test rows" in (job / page).read_text()
    for split, name in (("val", "val_predictions.csv"), ("test", "test_result.csv")):
        assert len(read_csv(job / "results" / name)) == metrics["rows"][split]


def test_evaluate_gives_the_jobs_score_and_finds_a_model_equal_to_itself(task, job, out):
    run("evaluate", job, job / "data" / CASES[task].settings["test_file"], against=job, out=out).ok()
    trained, later = read_json(job / "results/metrics.json"), read_json(out / "metrics.json")
    assert len(read_csv(out / "predictions.csv")) == trained["rows"]["test"]
    trained, later = of_the_verdict(trained), of_the_verdict(later)
    key, against = trained["verdict"]["metric"], later["against"]
    assert later["test"] == close_to({name: trained["test"][name] for name in later["test"]}) and key in later["test"]
    assert later["verdict"]["interval"] == close_to(trained["verdict"]["interval"])
    assert against["score"][key] == against["own_score"][key]
    assert [against[name] for name in ("difference", "interval", "changed", "fixed", "broken")] == [0, [0, 0], 0, 0, 0]


def test_the_export_is_the_default_and_predicts_as_torch_does(job):
    exported, by_torch = Predictor(job, device="cpu"), Predictor(job, engine="torch")
    answers = exported.predict(TEXTS)
    assert exported.engine == "onnx" and answers == close_to(by_torch.predict(TEXTS))
    assert answers == close_to([exported.predict(text) for text in TEXTS]) and not answers[1]["truncated"]


def test_the_endpoint_and_a_file_get_the_same_answers(task, job, tmp_path):
    path, columns = write_csv(tmp_path / "new.csv", [["text"], *([text] for text in TEXTS)]), CASES[task].columns
    run("predict", job, path, out=tmp_path / "answers.csv").ok()
    in_file = [[parsed(row[name]) for name in columns] for row in read_csv(tmp_path / "answers.csv")]
    with serving(job) as endpoint:
        assert endpoint.post({"inputs": TEXTS}).json() == close_to(Predictor(job).predict(TEXTS))
        header, *rows = endpoint.post("\n".join(["text", *TEXTS]), "text/csv").rows()
    assert [[parsed(row[header.index(name)]) for name in columns] for row in rows] == close_to(in_file)


def test_a_job_can_be_fitted_twice_and_summarized_twice_and_exports_nothing(task, tmp_path, out):
    settings, inputs = prepare_case(task, tmp_path) | {"epochs": 1}, local_inputs(tmp_path / "data")
    outputs = Outputs(out / "model", out / "results", checkpoints=None, tensorboard=None)
    planner = Planner(resolve_settings(inputs, settings, Findings()), inputs, outputs, tmp_path, Findings())
    job = planner.job(planner.plan())
    first, second = (fit(job, Replica(torch.device("cpu"))) for _ in range(2))
    assert first.finished and first.state.steps and first.network is not second.network
    models = [
        each.task.finish(each.network, each.task.evaluate_final(each.network, each.val), each.state)
        for each in (first, second)
    ]
    assert models[0].summarize() == models[0].summarize()
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0)
    assert not out.exists()


@pytest.mark.slow
def test_a_stopped_job_resumes_through_its_folds(task, tmp_path):
    settings = prepare_case(task, tmp_path) | {"epochs": 2, "global_batch_size": 8, "dropout": 0.1, "folds": 2}
    next(tmp_path.glob("data/val.*")).unlink()
    run("train", tmp_path / "data", out=tmp_path / "a", **settings).ok()
    stopped = run("train", tmp_path / "data", out=tmp_path / "b", **settings, **plant(planting.signal_in_update, 9))
    assert stopped.status == 143
    assert "Resuming at update" in run("train", tmp_path / "data", out=tmp_path / "b", **settings).ok().stdout
    assert_same_files(tmp_path / "a", tmp_path / "b")


KINDS = {
    "masked": {"task": "masked_lm", "line_by_line": True},
    "causal": {"task": "causal_lm", "block_size": 48},
    "head_tail": {"long_text": "head_tail", "max_seq_length": 10},
    "windows": {"long_text": "windows", "max_seq_length": 10, "multi_label": True},
    "pairs": {"text_pair_col": "reply", "max_seq_length": 20},
    "columns": {"numeric_cols": "amount", "categorical_cols": "team", "max_seq_length": 20},
    "regression": {"task": "regression", "head_init": "random"},
    "targets": {"targets": TARGETS},
    "entities": {"task": "ner", "max_seq_length": 10},
    "adapters": {"task": "ner", "lora_rank": 2},
}


@pytest.fixture(params=KINDS)
def train(request, tmp_path, bert):
    kind, data, model = request.param, tmp_path / "data", bert
    if kind == "regression":
        # The saved head is in the labels' units. With large labels, its update would hide that of the encoder.
        write_numbers(data / "train.csv", 23, scale=0.005), write_numbers(data / "val.csv", 7, 1, scale=0.005)
        model = save_model(tmp_path / "start", labels=["LABEL_0"])
    elif KINDS[kind].get("task") == "ner":
        write_entities(data / "train.jsonl", 23), write_entities(data / "val.jsonl", 7, 1)
        model = save_tagger(tmp_path / "start")
    elif kind == "targets":
        for split, count in (("train", 35), ("val", 14)):
            rows = [row | {"price": row["price"] and row["price"] / 1000} for row in tickets(count, count, 1 / 3)]
            write_records(data / f"{split}.csv", rows)
    elif "task" in KINDS[kind]:
        write_lines(data / "train.txt", 23), write_lines(data / "val.txt", 7, 1)
        model = save_language_model(tmp_path / "start", "roberta" if kind == "masked" else "gpt2")
    elif kind == "windows":
        write_folder(data, 23, 7, multi_label=True)
    else:
        write_rich(data / "train.csv", 23), write_rich(data / "val.csv", 7, 1)

    def train(name, **options):
        settings = {"model_name": model, "global_batch_size": 7, "epochs": 2} | KINDS[kind] | options
        return run("train", data, out=tmp_path / name, **settings)

    return train


def all_weights(out):
    columns = out / "model/columns.safetensors"
    return weights_of(out / "model/model_out") | (load_file(columns) if columns.exists() else {})


@pytest.mark.slow
def test_a_stopped_job_resumes_bit_for_bit(train, tmp_path):
    train("a", lr=1e-3).ok()
    assert train("b", lr=1e-3, **plant(planting.signal_in_update, 6)).status == 143
    assert "Resuming at update 5" in train("b", lr=1e-3).ok().stdout
    assert_same_files(tmp_path / "a", tmp_path / "b")


USUAL_KINDS = ("masked", "targets", "entities")


@pytest.mark.slow
@pytest.mark.parametrize(
    "train",
    [pytest.param(kind, marks=() if kind in USUAL_KINDS else pytest.mark.long) for kind in KINDS],
    indirect=True,
)
def test_replicas_and_accumulation_give_the_same_update(train, tmp_path):
    config = {"optimizer_type": "sgd", "lr": 0.1, "dropout": 0}
    train("start", epochs=0, **config).ok()
    train("one", **config).ok()
    train("two", processes=2, grad_accumulation_steps=2, **config).ok()
    assert update_error(*(all_weights(tmp_path / name) for name in ("start", "one", "two"))) < 1e-4
    one, two = (read_json(tmp_path / name / "results/metrics.json")["val"] for name in ("one", "two"))
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-5)


@pytest.mark.slow
def test_a_row_of_1487_tokens_beside_columns_is_cut_and_the_job_resumes_exactly(tmp_path, bert):
    rows = write_rich(tmp_path / "rows.csv", 15)
    rows.write_text(rows.read_text() + f"{'late ' * 1485},why,3,d,delivery\n")
    job = {"model_name": bert, "numeric_cols": "amount", "categorical_cols": "team", "train_size": 1}
    job |= {"global_batch_size": 8, "epochs": 2, "max_seq_length": 512}
    assert "cut to 512 tokens" in run("train", rows, out=tmp_path / "a", **job).ok().stdout
    assert run("train", rows, out=tmp_path / "b", **job, **plant(planting.signal_in_update, 2)).status == 143
    assert "Resuming at update 1" in run("train", rows, out=tmp_path / "b", **job).ok().stdout
    unbroken, resumed = (all_weights(tmp_path / name) for name in "ab")
    assert all(unbroken[name].equal(resumed[name]) for name in unbroken)


@pytest.mark.slow
def test_a_masked_model_that_runs_out_of_memory_splits_its_passes(tmp_path):
    start, text = save_language_model(tmp_path / "start", "bert"), write_lines(tmp_path / "train.txt", 32)
    job = {"model_name": start, "mlm": True, "line_by_line": True, "optimizer_type": "sgd", "dropout": 0, "lr": 0.1}
    run("train", text, out=tmp_path / "a", **job).ok()
    tight = run("train", text, out=tmp_path / "b", **job, **plant(planting.little_memory, 80, False, "LanguageModel"))
    assert "Out of memory" in tight.ok().stdout
    assert update_error(weights_of(start), *(all_weights(tmp_path / name) for name in "ab")) < 1e-4
