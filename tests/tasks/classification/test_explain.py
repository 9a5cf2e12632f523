"""Explanations: the words behind an answer."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith import Predictor
from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import Example
from bertsmith.models.manifest import Manifest
from bertsmith.tasks.supervised.explain import explain
from support.data import CUES, FILLER, messages, read_csv, write_messages
from support.running import predict, run
from support.serving import serving
from support.tiny import make_tokenizer

TOKENIZER = make_tokenizer("bert")
PARCEL = TOKENIZER.convert_tokens_to_ids("parcel")


def explained(text, pair="", **config):
    """By a model that counts the word parcel. Also returns the number of rows that it was run on."""
    manifest, passes = Manifest(**{"max_seq_length": 512} | config), []

    def evidence_in(features):
        passes.extend(features.lists["token_ids"])
        return np.array([ids.count(PARCEL) - 0.5 for ids in features.lists["token_ids"]])

    return explain(manifest, Featurizer(TOKENIZER, manifest), evidence_in, Example(text, pair)), len(passes)


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_planted_cue_comes_first(tmp_path, out, bert, multi_label):
    rng, rows = random.Random(0), messages(210, multi_label=multi_label)
    # Without rows that have no cue, a model may learn one class as the absence of the others' cues.
    rows += [(" ".join(rng.choices(FILLER, k=rng.choice([2, 5, 30]))), ["other"]) for _ in range(70)]
    data = write_messages(tmp_path / "train.csv", rows, multi_label)
    run("train", data, out=out, model_name=bert, lr=3e-3, global_batch_size=8, epochs=6, folds=0).ok()
    rows = [row for row in messages(100, 7, multi_label) if row[1]]
    answers = predict(out / "model", write_messages(tmp_path / "new.csv", rows), explain=True)
    firsts = [answer["explanation"][0] for answer in answers]
    assert np.mean([span["text"] in map(CUES.get, row[1]) for span, row in zip(firsts, rows, strict=True)]) >= 0.9
    for (text, _), answer in zip(rows, answers, strict=True):
        assert all(text[span["start"] : span["end"]] == span["text"] for span in answer["explanation"])
        weights = [span["weight"] for span in answer["explanation"]]
        assert weights == sorted(weights, reverse=True)


def test_a_cue_in_the_last_window_is_served_and_explained(tmp_path, out, bert):
    rng, rows = random.Random(0), messages(210)
    rows += [(" ".join(rng.choices(FILLER, k=rng.choice([2, 5, 30]))), ["other"]) for _ in range(70)]
    data = write_messages(tmp_path / "train.csv", rows)
    windows = {"long_text": "windows", "max_seq_length": 16, "max_windows": 16}
    run("train", data, out=out, model_name=bert, lr=3e-3, global_batch_size=8, epochs=6, folds=0, **windows).ok()
    text = " ".join([*rng.choices(FILLER, k=30), "parcel"])
    too_long = "why " * 200 + "parcel"
    (answer,) = predict(out / "model", write_messages(tmp_path / "new.csv", [(text, ["a"])]), explain=True)
    assert answer["labels"] == ["delivery"] and answer["explanation"][0]["end"] == len(text)
    with pytest.warns(UserWarning, match="1 of 1 rows .* higher max_windows"):
        assert "parcel" not in str(Predictor(out).predict(too_long, explain=True)["explanation"])
    with serving(out / "model") as endpoint:
        whole, cut = endpoint.post([text, too_long * 5000]).json()
        assert whole["scores"] == pytest.approx(answer["scores"], abs=1e-5)
        assert (whole["truncated"], cut["truncated"]) == (False, True)
        assert endpoint.request("GET", "/execution-parameters").json()["BatchStrategy"] == "MULTI_RECORD"


def test_a_weight_is_the_fall_in_log_odds(trained):
    predictor = Predictor(trained / "model")
    whole, without = predictor.predict(["why is my parcel late", "why is my late"], explain=True)
    odds = [np.log((score := each["scores"]["delivery"]) / (1 - score)) for each in (whole, without)]
    weight = pytest.approx(odds[0] - odds[1], abs=1e-3)
    assert {"text": "parcel", "start": 10, "end": 16, "weight": weight} in whole["explanation"]
    assert predictor.predict("", explain=True)["explanation"] == []


def test_a_csv_file_holds_them_as_json(tmp_path, trained):
    file = write_messages(tmp_path / "new.csv", messages(3))
    run("predict", trained / "model", "--explain", file, out=tmp_path / "out.csv").ok()
    cells = [json.loads(row["explanation"]) for row in read_csv(tmp_path / "out.csv")]
    assert cells == [answer["explanation"] for answer in predict(trained / "model", file, explain=True)]


@given(st.text(max_size=30), st.text(max_size=30))
def test_offsets_count_code_points_whatever_surrounds_the_word(before, after):
    text = f"{before} Parcel {after}"
    first = explained(text)[0][0]
    assert text[first["start"] : first["end"]] == first["text"] == "Parcel"


def test_repeats_of_a_word_go_together():
    assert explained("parcel, why PARCEL")[0] == [{"text": "parcel", "start": 0, "end": 6, "weight": 2}]


@pytest.mark.parametrize(
    ("words", "config"), [(60, {}), (500, {}), (5000, {"long_text": "windows", "max_windows": 16})]
)
def test_the_cost_of_a_long_text_is_bounded(words, config):
    text = [f"w{number}" for number in range(words)]
    text[random.Random(words).randrange(words)] = "parcel"
    spans, passes = explained(" ".join(text), **config)
    assert [span["text"] for span in spans] == ["parcel"] and passes < 110


def test_only_what_the_model_reads_is_explained():
    text = " ".join([*FILLER[:8], "parcel", *FILLER * 50, "the parcel"])
    assert explained(text, max_seq_length=10)[0] == []
    assert explained(text, max_seq_length=11)[0][0]["start"] == text.index("parcel")
    assert explained(text, max_seq_length=10, long_text="head_tail")[0][0]["end"] == len(text)


def test_a_span_of_a_pair_names_its_text():
    spans, _ = explained("why", "my parcel", text_pair_col="reply")
    assert spans == [{"text": "parcel", "start": 3, "end": 9, "column": "text_pair", "weight": 1}]


def test_a_script_without_spaces_is_explained_by_its_characters():
    assert explained("包裹parcel还没到")[0] == [{"text": "parcel", "start": 2, "end": 8, "weight": 1}]
