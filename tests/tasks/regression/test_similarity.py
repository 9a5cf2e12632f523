"""Regression on pairs whose texts are encoded apart."""

import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from bertsmith import Predictor
from bertsmith.planning.shortlist import ENCODERS
from support.data import read_csv, read_json
from support.planting import plant, signal_in_update
from support.reference import update_error, weights_of
from support.running import check, run
from support.tiny import WORDS, save_model, save_sentence_encoder

MANUAL = Path(__file__).parents[3] / "docs/tasks.md"
SHOWN_PAIR = pd.DataFrame({"text": ["Where is my card?"], "other": ["My card has not come"]})
PAIRS = {"task": "regression", "text_pair_col": "other"}
APART = PAIRS | {"pair_encoding": "apart"}


def similar_pairs(count, seed=0, length=6):
    """The label is the number of words that the second text keeps of the first."""
    rng = np.random.default_rng(seed)
    words = [word for word in WORDS if word.isalpha()]
    rows = []
    for kept in rng.integers(length + 1, size=count):
        first, others = np.split(rng.choice(words, 2 * length), 2)
        rows.append((" ".join(first), " ".join([*first[:kept], *others[kept:]]), float(kept)))
    return pd.DataFrame(rows, columns=["text", "other", "label"])


def written(frame, path):
    frame.to_csv(path, index=False)
    return path


def plain_cosines(encoder, tokenizer, frame):
    def embed(text):
        return encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)

    first, second = (torch.stack([embed(text) for text in frame[column]]) for column in ("text", "other"))
    return torch.cosine_similarity(first, second)


def value_by(page, folder):
    """What the page's example gives, run in that folder."""
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S) if "cosine" in code)
    names = {}
    with chdir(folder):
        exec(example, names)
    return names["value"]


def values(model, frame, **options):
    return Predictor(model, **options).predict(frame)["value"].tolist()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("similarity")
    out = root / "out/similarity"
    (root / "data").mkdir()
    for seed, (split, count) in enumerate({"train": 120, "val": 40, "test": 40}.items()):
        written(similar_pairs(count, seed), root / f"data/{split}.csv")
    start = save_sentence_encoder(root / "start")
    run("train", root / "data", out=out, model_name=start, test_file="test.csv", epochs=2, lr=1e-3, **APART).ok()
    return out


def test_the_start_is_the_least_squares_line_on_the_cosine(job):
    root = job.parents[1]
    encoder, tokenizer = AutoModel.from_pretrained(root / "start"), AutoTokenizer.from_pretrained(root / "start")
    train, val = (pd.read_csv(root / f"data/{split}.csv") for split in ("train", "val"))
    with torch.no_grad():
        line = np.polyfit(plain_cosines(encoder, tokenizer, train).double(), train["label"], 1)
        errors = np.polyval(line, plain_cosines(encoder, tokenizer, val).numpy()) - val["label"]
    metrics = read_json(job / "results/metrics.json")
    assert metrics["start"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert metrics["test"]["rmse"] < metrics["verdict"]["baselines"]["mean"]["rmse"]


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_each_engine_gives_the_jobs_values_in_either_order(job, engine):
    frame = similar_pairs(40, seed=2)
    expected = [float(row["predicted"]) for row in read_csv(job / "results/test_result.csv")]
    swapped = frame.rename(columns={"text": "other", "other": "text"})
    assert values(job, pd.concat([frame, swapped]), engine=engine) == pytest.approx(2 * expected, abs=1e-3)


def test_the_manual_and_the_card_show_how_plain_transformers_gives_the_value(job):
    (expected,) = values(job, SHOWN_PAIR)
    assert value_by(MANUAL, job.parents[1]) == pytest.approx(expected, abs=1e-3)
    assert value_by(job / "model/model_out/README.md", job / "model") == pytest.approx(expected, abs=1e-3)


def test_the_checkpoint_does_not_pass_for_a_model_of_joined_pairs(job, tmp_path):
    alone = shutil.copytree(job / "model/model_out", tmp_path / "alone")
    _, loading = AutoModelForSequenceClassification.from_pretrained(alone, output_loading_info=True)
    assert "classifier.weight" in loading["missing_keys"]
    run("predict", alone, job.parents[1] / "data/test.csv").refused("no classification head")


@pytest.mark.parametrize(
    ("family", "settings", "phrase"),
    [
        ("bert", {"task": "classification"}, "has no use for pair_encoding"),
        ("bert", {"text_pair_col": ""}, "there is no second text"),
        ("bert", {"head_init": "random"}, "but head_init is random"),
        ("gpt2", {}, "cannot be used as a sentence encoder"),
    ],
)
def test_check_refuses_what_cannot_be_encoded_apart(tmp_path, family, settings, phrase):
    path = written(similar_pairs(30), tmp_path / "pairs.csv")
    report = check(path, model_name=save_model(tmp_path / "start", family), **APART | settings)
    assert any(phrase in each["message"] for each in report["errors"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "expected"),
    [
        (lambda frame: frame["label"], "apart"),
        (lambda frame: frame["text"].str.split().str.len(), "together"),
        (lambda frame: np.random.default_rng(1).normal(size=len(frame)), "together"),
    ],
    ids=["similarity", "length of the first text", "nothing that a probe can see"],
)
def test_with_no_model_named_validation_chooses_the_encoding(tmp_path, out, label, expected):
    frame = pd.concat([similar_pairs(50, seed=length, length=length) for length in (3, 6, 9)], ignore_index=True)
    path = written(frame.assign(label=label), tmp_path / "pairs.csv")
    for name in ENCODERS:
        save_sentence_encoder(tmp_path / "baked" / name.replace("/", ":"))
    run("train", path, out=out, env={"BERTSMITH_BAKED_MODELS": tmp_path / "baked"}, epochs=1, folds=0, **PAIRS).ok()
    candidates = read_json(out / "results/metrics.json")["candidates"]
    assert [each["pair_encoding"] for each in candidates] == ["apart", "together"] * len(ENCODERS)
    assert [each["pair_encoding"] for each in candidates if each["chosen"]] == [expected]
    settings = read_json(out / "model/model_config.json")
    recipe = {"apart": ["probe", "mean", 0], "together": ["random", "first", None]}[expected]
    assert [settings[key] for key in ("pair_encoding", "head_init", "pooling", "dropout")] == [expected, *recipe]


@pytest.mark.slow
@pytest.mark.parametrize("arrangement", [{"grad_accumulation_steps": 3}, {"processes": 2}, {"fast_path": False}])
def test_the_update_is_that_of_plain_pytorch(tmp_path, out, arrangement):
    start, frame = save_model(tmp_path / "start"), similar_pairs(11)
    sgd = {"optimizer_type": "sgd", "lr": 0.1, "lr_schedule": "none", "max_steps": 1, "dropout": 0, "train_size": 1}
    run("train", written(frame, tmp_path / "pairs.csv"), out=out, model_name=start, **APART, **sgd, **arrangement).ok()

    encoder = AutoModel.from_pretrained(start)
    cosines = plain_cosines(encoder, AutoTokenizer.from_pretrained(start), frame)
    targets = torch.tensor((frame["label"] - frame["label"].mean()) / frame["label"].std(ddof=0))
    line = torch.tensor(np.polyfit(cosines.detach().double(), targets, 1), requires_grad=True)
    (line[0] * cosines + line[1] - targets).square().mean().backward()
    torch.nn.utils.clip_grad_norm_([*encoder.parameters(), line], 1.0)
    torch.optim.SGD(encoder.parameters(), lr=0.1).step()
    assert update_error(weights_of(start), encoder.state_dict(), weights_of(out / "model/model_out")) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [("distilbert", {"pooling": "first"}), ("roberta", {"lora_rank": 2}), ("modernbert", {}), ("mpnet", {})],
)
def test_other_encoders_are_saved_as_they_were_scored(tmp_path, out, family, settings):
    path = written(similar_pairs(40), tmp_path / "pairs.csv")
    test_file = written(SHOWN_PAIR.assign(label=1), tmp_path / "shown.csv")
    job = {"model_name": save_model(tmp_path / "start", family), "train_size": 1, "epochs": 1, "lr": 1e-3}
    run("train", path, out=out, test_file=test_file, **APART, **job, **settings).ok()
    expected = pytest.approx(float(read_csv(out / "results/test_result.csv")[0]["predicted"]), abs=1e-3)
    assert value_by(out / "model/model_out/README.md", out / "model") == expected
    assert values(out, SHOWN_PAIR, engine="onnx")[0] == expected
    assert values(out, SHOWN_PAIR, engine="torch")[0] == expected


@pytest.mark.slow
def test_folds_with_windows_columns_and_labels_far_from_zero(tmp_path, out):
    frame = similar_pairs(60, length=12).assign(shop=["north", "south"] * 30)
    frame["label"] += 1e9 + 20 * (frame["shop"] == "north")
    frame.loc[::3, "other"] = "card"  # so that the two texts have different numbers of windows
    path = written(frame, tmp_path / "pairs.csv")
    job = {"categorical_cols": ["shop"], "max_seq_length": 8, "long_text": "windows", "folds": 2, "epochs": 1}
    run("train", path, out=out, test_file=path, model_name=save_model(tmp_path / "start"), **APART, **job).ok()
    metrics = read_json(out / "results/metrics.json")
    assert metrics["folds"] == 2 and metrics["val"]["rmse"] < metrics["verdict"]["baselines"]["mean"]["rmse"] / 2
    expected = [float(row["predicted"]) for row in read_csv(out / "results/test_result.csv")]
    for engine in ("onnx", "torch"):
        assert values(out, frame, engine=engine) == pytest.approx(expected, abs=1e-2)


@pytest.mark.slow
def test_a_stopped_job_resumes_to_the_same_model(job, tmp_path, out):
    root = job.parents[1]
    settings = {"model_name": root / "start", "test_file": "test.csv", "epochs": 2, "lr": 1e-3, **APART}
    assert run("train", root / "data", out=out, **settings, **plant(signal_in_update, 3)).status
    assert "Resum" in run("train", root / "data", out=out, **settings).ok().stdout
    frame = similar_pairs(10, seed=5)
    assert values(out, frame) == values(job, frame)


@pytest.mark.slow
def test_retraining_starts_from_the_saved_values_and_evaluate_compares_the_two(job, tmp_path):
    data, earlier = job.parents[1] / "data", read_json(job / "results/metrics.json")
    again, joined = tmp_path / "again", tmp_path / "joined"
    result = run("train", data, out=again, task="regression", model_name=job / "model", max_steps=1).ok()
    assert "The starting model's head is kept." in result.stdout
    assert read_json(again / "results/metrics.json")["start"]["rmse"] == pytest.approx(earlier["val"]["rmse"], rel=1e-3)

    together = {"task": "regression", "pair_encoding": "together", "max_steps": 1}
    run("train", data, out=joined, model_name=job / "model", **together).ok()
    assert read_json(joined / "model/bertsmith.json")["cosine_head"] is None
    result = run("evaluate", job, data / "test.csv", against=joined, out=tmp_path / "scores").ok()
    scores = read_json(tmp_path / "scores/metrics.json")
    assert scores["test"]["rmse"] == pytest.approx(earlier["test"]["rmse"], rel=1e-4)
    assert "It is better than" in result.stdout
