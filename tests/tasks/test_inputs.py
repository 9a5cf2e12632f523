"""Long documents, pairs and table columns, from training through to the endpoint."""

import json
import random

import numpy as np
import pytest
import transformers

from bertsmith import Predictor, UserError
from bertsmith.data.holdout import choose_holdout
from bertsmith.errors import Findings
from bertsmith.settings.schema import Settings
from support.data import FILLER, read_csv, read_json, val_scores, write_csv, write_messages, write_rich
from support.reading import read
from support.running import check, predict, run
from support.serving import serving

LEARNS = {"lr": 3e-3, "global_batch_size": 8, "dropout": 0}
RICH = {"text_pair_col": "reply", "numeric_cols": "amount", "categorical_cols": ["team"]}


def agree(predictions, out):
    return [each["scores"] for each in predictions] == [pytest.approx(row, abs=1e-4) for row in val_scores(out)]


@pytest.mark.parametrize(("policy", "multi_label"), [("windows", False), ("windows", True), ("head_tail", False)])
def test_a_cue_in_the_last_of_three_windows_decides(tmp_path, out, bert, policy, multi_label):
    def rows(count, rng):
        cues = [["parcel", "invoice"][row % 2] for row in range(count)]
        return [(" ".join([*rng.choices(FILLER, k=rng.choice([3, 19])), cue]), [cue]) for cue in cues]

    data = write_messages(tmp_path / "train.csv", rows(80, random.Random(0)), multi_label).parent
    write_messages(data / "val.csv", val := rows(20, random.Random(1)), multi_label)
    run(
        "train", data, out=out, model_name=bert, max_seq_length=10, long_text=policy, max_windows=3, epochs=8, **LEARNS
    ).ok()
    *predictions, too_long = Predictor(out).predict([*(text for text, _ in val), "why " * 21])
    assert [each["labels"] for each in predictions] == [labels for _, labels in val] and agree(predictions, out)
    assert too_long["truncated"] and any(each["truncated"] for each in predictions) == (policy == "head_tail")
    assert f"long texts by {policy}" in (out / "model/model_out/README.md").read_text()


def test_a_cut_after_the_last_window_is_reported(data, bert):
    warnings = check(data, model_name=bert, max_seq_length=8, long_text="windows", max_windows=2)["warnings"]
    assert "cut after 2 windows" in str(warnings)


def test_pairs_are_those_that_a_plain_pipeline_reads(tmp_path, out, bert):
    write_rich(tmp_path / "train.csv", 60), write_rich(tmp_path / "val.csv", 12, 1)
    run("train", tmp_path, out=out, model_name=bert, text_pair_col="reply", max_seq_length=12, epochs=1).ok()
    pipeline = transformers.pipeline("text-classification", out / "model/model_out", top_k=None, truncation=True)
    pairs = [{"text": row["text"], "text_pair": row["reply"]} for row in read_csv(tmp_path / "val.csv")]
    assert agree([{"scores": {each["label"]: each["score"] for each in row}} for row in pipeline(pairs)], out)
    predictor = Predictor(out)
    assert agree(predictor.predict(pairs), out) and agree(predict(out, tmp_path / "val.csv"), out)
    assert agree(predict(out, write_csv(tmp_path / "new.csv", [pairs[0], *(pair.values() for pair in pairs)])), out)
    with pytest.raises(UserError, match="reads pairs"):
        predictor.predict("one text")


@pytest.mark.parametrize("head_init", ["probe", "random"])
def test_columns_alone_can_decide_even_where_the_text_is_empty(tmp_path, out, bert, head_init):
    def rows(count, rng):
        amounts = [round(rng.uniform(0, 9), 1) for _ in range(count)]
        return [("text", "amount", "label")] + [
            (rng.choice(["", *FILLER]), str(amount).replace(".", ","), "middle" if 3 < amount < 6 else "edge")
            for amount in amounts
        ]

    write_csv(tmp_path / "train.csv", rows(300, random.Random(0)))
    write_csv(tmp_path / "val.csv", [*rows(59, random.Random(1)), ("", "1e9", "edge")])
    run("train", tmp_path, out=out, model_name=bert, numeric_cols="amount", head_init=head_init, epochs=1).ok()
    metrics = read_json(out / "results/metrics.json")
    assert metrics["rows"]["val"] + metrics["repeated_rows"]["val"] == 60 and metrics["val"]["accuracy"] > 0.9
    assert max(read_json(out / "model/bertsmith.json")["columns"][0]["knots"]) <= 9  # the training rows' only
    assert "the columns amount" in (out / "model/model_out/README.md").read_text()


def test_columns_travel_to_predict_and_the_endpoint(tmp_path, out, bert):
    write_rich(tmp_path / "train.csv", 60), (val := write_rich(tmp_path / "val.csv", 12, 1))
    run("train", tmp_path, out=out, model_name=bert, epochs=1, long_text="windows", max_seq_length=16, **RICH).ok()
    assert agree(predict(out, val), out)
    typed = [
        row | {"amount": float(row["amount"].replace(",", ".")) if row["amount"] else None} for row in read_csv(val)
    ]
    with serving(out) as endpoint:
        assert agree(endpoint.post({"inputs": typed}).json(), out)
        assert agree(endpoint.post(val.read_text(), "text/csv", accept="application/jsonlines").lines(), out)
        row = {"text": "why", "reply": "help"}
        unseen, other, missing = endpoint.post([row | {"team": "new"}, row | {"team": 7}, row]).json()
        assert unseen["scores"] == pytest.approx(other["scores"]) != missing["scores"]
        endpoint.post([row | {"amount": "lots"}]).refused(400, "'amount' must be a number")
    run("predict", out, write_csv(tmp_path / "new.csv", [("text", "reply", "team"), "abc"])).refused("'amount'")
    bad = write_csv(tmp_path / "new.csv", [("text", "reply", "team", "amount"), "abc1", "abcd"])
    run("predict", out, bad).refused("row 3", "must be a number")


def test_faults_in_columns_are_found_by_the_checks(tmp_path, bert):
    path = write_rich(tmp_path / "train.csv", 30)
    assert check(path, model_name=bert, **RICH)["ok"]
    run("check", path, model_name=bert, numeric_cols="team").refused("row 3", "not a number", "categorical_cols")
    run("check", path, model_name=bert, categorical_cols="label").refused("would see the answer")
    run("check", path, model_name=bert, text_pair_col="repl").refused("Did you mean 'reply'", "text_pair_col")


def test_a_typed_number_is_never_read_by_the_columns_thousands_mark(tmp_path, out, bert):
    rows = [("why", price, label) for price, label in (("1,5", "low"), ("2,5", "low"), ("1.125", "high"))] * 9
    path = write_csv(tmp_path / "train.csv", [("text", "price", "label"), *rows])
    run("train", path, out=out, model_name=bert, numeric_cols="price", epochs=0, train_size=1).ok()
    records = [{"text": "why", "price": 1.125}, {"text": "why", "price": "1.125"}]
    (tmp_path / "new.json").write_text(json.dumps(records))
    for predictions in (predict(out, tmp_path / "new.json"), Predictor(out).predict(records)):
        assert [each["labels"] for each in predictions] == [["low"], ["high"]]
    assert "read the column 'price', and this job does not" in run("check", write_rich(path, 9), model_name=out).stdout


def test_a_column_does_not_split_a_repeated_text_between_the_sides(tmp_path):
    rows = [(f"text {row % 40}", row, "ab"[row % 2]) for row in range(320)]
    train = read(write_csv(tmp_path / "a.csv", [("text", "n", "label"), *rows]), numeric_cols="n").dataset.splits[
        "train"
    ]
    held = choose_holdout(train, np.zeros(len(train), bool), Settings(), Findings()).scored
    assert held.any() and not {*train.keep(held).texts.to_pylist()} & {*train.keep(~held).texts.to_pylist()}
