"""No score is taken on a row that the model was trained on."""

import random
import shutil
import zlib

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.metrics import f1_score

from bertsmith.data.rows import Rows
from bertsmith.data.table import TEXT, RowLocations
from bertsmith.models.trained_rows import TrainedRows
from support.data import (
    FILLER,
    LABELS,
    entity_rows,
    messages,
    number_rows,
    read_csv,
    read_json,
    write_csv,
    write_jsonl,
    write_messages,
)
from support.forms import save
from support.running import check, run
from support.tiny import save_language_model

MAKERS = {
    "classification": lambda count, seed: [(text, label) for text, (label,) in messages(count, seed)],
    "regression": number_rows,
    "ner": entity_rows,
}


def different_rows(task, count):
    return list({text: (text, label) for text, label in MAKERS[task](4 * count, 0)}.values())[:count]


def write(path, rows):
    return write_jsonl(path, ({"text": text, "label": label} for text, label in rows))


@pytest.mark.slow
@pytest.mark.parametrize("task", MAKERS)
def test_repeats_change_no_score_and_no_fit(tmp_path, bert, task):
    rows = different_rows(task, 140)
    train, val, test = rows[:60], rows[60:100], rows[100:]
    repeats = [*train[:5], *((text.upper(), label) for text, label in train[5:10])]
    repeats += [(f"{text} @someone 12!", label) for text, label in train[10:15]]
    for name, extra in (("clean", []), ("leaky", repeats)):
        for split, own in (("train", train), ("val", val + extra), ("test", test + extra)):
            write(tmp_path / name / f"{split}.jsonl", own)
        run(
            "train",
            tmp_path / name,
            out=tmp_path / name,
            model_name=bert,
            task=task,
            test_file="test.jsonl",
            epochs=2,
            lr=3e-3,
        ).ok()
    clean, leaky = (read_json(tmp_path / name / "results/metrics.json") for name in ("clean", "leaky"))
    assert leaky["repeated_rows"] == {"val": 15, "test": 15}
    assert leaky["val"] == clean["val"] and leaky["test"] == pytest.approx(clean["test"], abs=1e-5)
    assert leaky["verdict"]["rows"] == 40
    for key in ("decisions", "interval_margin", "checksums"):
        assert (
            read_json(tmp_path / "leaky/model/bertsmith.json")[key]
            == read_json(tmp_path / "clean/model/bertsmith.json")[key]
        )
    tested = read_csv(tmp_path / "leaky/results/test_result.csv")
    assert len(tested) == 55 and all(row["ground_truth"] for row in tested)  # every row is still predicted

    model, scores = tmp_path / "leaky/model", tmp_path / "scores"
    run("evaluate", model, tmp_path / "leaky/test.jsonl", out=scores).ok()
    evaluated = read_json(scores / "metrics.json")
    assert evaluated["trained_on_rows"] == 15
    assert evaluated["verdict"]["model"] == pytest.approx(
        {key: leaky["verdict"]["model"][key] for key in evaluated["verdict"]["model"]}, abs=1e-4
    )

    assert "gives no score" in run("evaluate", model, tmp_path / "leaky/train.jsonl", out=scores).ok().stdout
    assert read_json(scores / "metrics.json")["verdict"] is None
    run("evaluate", model, tmp_path / "leaky/train.jsonl", min_score=0).refused("no score")


def test_the_score_is_that_of_the_new_rows(tmp_path, trained):
    new = [(f"{text} {' '.join(FILLER)}", [random.Random(text).choice(LABELS)]) for text, _ in messages(30, 5)]
    path = write_messages(tmp_path / "rows.csv", new + messages(30))
    run("evaluate", trained / "model", path, out=tmp_path / "scores").ok()
    rows = read_csv(tmp_path / "scores/predictions.csv")[:30]
    expected = f1_score([row["ground_truth"] for row in rows], [row["predicted"] for row in rows], average="macro")
    assert read_json(tmp_path / "scores/metrics.json")["test"]["f1_macro"] == pytest.approx(expected)


def test_a_validation_file_that_is_the_training_file_gives_no_score_and_fails_a_gate(data, out, bert):
    shutil.copyfile(data / "train.csv", data / "val.csv")
    run("train", data, out=out, model_name=bert, epochs=1, min_score=0.1).refused("min_score")
    run("train", data, out=out, model_name=bert, epochs=1).ok()
    metrics = read_json(out / "results/metrics.json")
    assert (metrics["verdict"], metrics["val"], metrics["repeated_rows"]) == (None, {}, {"val": 30})


def test_where_the_numbers_are_the_data_only_exact_repeats_are_left_out(tmp_path, bert):
    rows = [(f"order {n} is {FILLER[n % 3]}", LABELS[n % 3]) for n in range(80)]
    write(tmp_path / "train.jsonl", rows[:60]), write(tmp_path / "val.jsonl", rows[55:])
    assert check(tmp_path, model_name=bert)["repeated_rows"] == {"val": 5}


def test_a_group_that_is_trained_on_is_not_scored(tmp_path, bert):
    rows = [
        (text, label, f"customer{row // 4}") for row, (text, label) in enumerate(different_rows("classification", 60))
    ]
    for split, own in (("train", rows[:42]), ("val", rows[42:])):
        write_csv(tmp_path / f"{split}.csv", [("text", "label", "who"), *own])
    assert check(tmp_path, model_name=bert, group_col="who")["repeated_rows"] == {"val": 2}


def test_a_pair_is_one_example_in_either_order(tmp_path, out, bert):
    texts = different_rows("classification", 60)
    pairs = [(first, second, label) for (first, label), (second, _) in zip(texts[::2], texts[1::2], strict=True)]
    swapped = [(second, first, label) for first, second, label in pairs]
    path = write_csv(tmp_path / "rows.csv", [("text", "other", "label"), *pairs, *swapped])
    run("train", path, out=out, model_name=bert, text_pair_col="other", epochs=0, train_size=0.7).ok()
    held = {int(row["row"]) - 2 for row in read_csv(out / "results/val_predictions.csv")}
    assert held and held == {(row + 30) % 60 for row in held}

    write_csv(tmp_path / "job/train.csv", [("text", "other", "label"), *pairs[:20]])
    write_csv(tmp_path / "job/val.csv", [("text", "other", "label"), *swapped[15:]])
    assert check(tmp_path / "job", model_name=bert, text_pair_col="other")["repeated_rows"] == {"val": 5}


def rows_of(texts):
    count, nothing = len(texts), sparse.csr_array((len(texts), 0))
    locations = RowLocations.of("rows", range(count))
    return Rows("rows", pa.chunked_array([texts], TEXT), None, nothing, np.ones(count, bool), locations, None, {})


@pytest.mark.slow
def test_a_large_record_raises_no_false_alarm():
    words = np.random.default_rng(0).integers(97, 123, (400_000, 12), np.uint8).view("S12").ravel().astype(str).tolist()
    trained, new = words[:250_000], words[250_000:]
    assert {zlib.crc32(each.encode()) for each in trained} & {zlib.crc32(each.encode()) for each in new}
    record = TrainedRows().including(rows_of(trained), np.ones(len(trained), bool))
    assert np.flatnonzero(record.holds(rows_of([*new, trained[7]]))).tolist() == [len(new)]


@pytest.mark.slow
@pytest.mark.parametrize("task", MAKERS)
def test_a_job_that_learns_nothing_records_nothing(tmp_path, bert, task):
    rows = different_rows(task, 160)
    first, second = write(tmp_path / "first.jsonl", rows[:120]), write(tmp_path / "second.jsonl", rows[120:])
    run("train", first, out=tmp_path / "a", model_name=bert, task=task, folds=0, epochs=4, lr=3e-3).ok()
    run("train", second, out=tmp_path / "b", model_name=tmp_path / "a/model", task=task, folds=0, epochs=0).ok()
    assert np.array_equal(*(np.load(tmp_path / name / "model/trained_rows.npy") for name in "ab"))


@pytest.mark.slow
@pytest.mark.parametrize("line_by_line", [True, False])
def test_a_language_model_is_not_scored_on_lines_that_it_trains_on(tmp_path, line_by_line):
    lines = [f"{text} {' '.join(FILLER)}" for text, _ in different_rows("classification", 40)]
    job = {
        "model_name": save_language_model(tmp_path / "start", "gpt2"),
        "task": "causal_lm",
        "line_by_line": line_by_line,
    }
    scores = {}
    for name, val in {"clean": lines[30:], "leaky": lines[25:], "copy": lines[:30]}.items():
        save(tmp_path / name / "train.txt", "\n".join(lines[:30])), save(tmp_path / name / "val.txt", "\n".join(val))
        run("train", tmp_path / name, out=tmp_path / name, epochs=0, **job).ok()
        metrics = read_json(tmp_path / name / "results/metrics.json")
        scores[name] = metrics["val"], metrics["repeated_rows"]["val"]
    assert scores["leaky"] == (scores["clean"][0], 5) and scores["copy"] == ({}, 30)
