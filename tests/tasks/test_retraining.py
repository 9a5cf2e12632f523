"""A retrained model keeps what the earlier one could do, and two models are compared fairly."""

import re

import pytest
from sklearn.metrics import f1_score

from support.data import (
    LABELS,
    entity_rows,
    messages,
    number_rows,
    read_csv,
    read_json,
    write_csv,
    write_folder,
    write_jsonl,
    write_lines,
    write_messages,
)
from support.running import check, run
from support.tiny import save_language_model

pytestmark = pytest.mark.slow

LEARNS = {"lr": 3e-3, "global_batch_size": 8, "dropout": 0, "epochs": 6}
ROTATED = dict(zip(LABELS, LABELS[1:] + LABELS[:1], strict=True))
TASKS = {  # rows, and how to spoil a label
    "classification": (lambda *size: [(text, label) for text, (label,) in messages(*size, longest=6)], ROTATED.get),
    "regression": (number_rows, lambda value: 2400 - value),
    "ner": (
        lambda *size: entity_rows(*size, longest=6),
        lambda spans: [[*span[:2], "DOC" if span[2] == "THING" else "THING"] for span in spans],
    ),
}


def write(path, rows):
    return write_jsonl(path, ({"text": text, "label": label} for text, label in rows))


@pytest.fixture(scope="module")
def earlier(tmp_path_factory, bert):
    root = tmp_path_factory.mktemp("earlier")

    def of(task):
        if not (folder := root / task).exists():
            write(folder / "train.jsonl", TASKS[task][0](120, 0)), write(folder / "val.jsonl", TASKS[task][0](60, 1))
            run("train", folder, out=folder, model_name=bert, task=task, **LEARNS).ok()
        return folder

    return of


@pytest.mark.parametrize("task", TASKS)
def test_a_clearly_worse_model_is_not_saved(tmp_path, out, earlier, task):
    make, spoil = TASKS[task]
    write(tmp_path / "train.jsonl", [(text, spoil(label)) for text, label in make(120, 2)])
    job = {"out": out, "model_name": earlier(task) / "model", "task": task, "val_file": earlier(task) / "val.jsonl"}
    run("train", tmp_path, **job, **LEARNS).refused("clearly worse than the one that it started from")
    assert not (out / "model").exists() and "clearly worse" in (out / "results/report.html").read_text()

    write(tmp_path / "train.jsonl", make(120, 2))
    assert re.search(r"On the same \d+ rows, .* went from", run("train", tmp_path, **job, epochs=1).ok().stdout)


def test_without_new_rows_there_is_no_score_but_the_earlier_model_still_competes(out, earlier):
    folder = earlier("classification")
    result = run("train", folder / "train.jsonl", out=out, model_name=folder / "model", epochs=1).ok()
    assert read_json(out / "results/metrics.json")["verdict"] is None
    assert "On the same 120 rows" in result.stdout


def test_a_language_model_that_ends_clearly_worse_is_not_saved(tmp_path, out):
    write_lines(tmp_path / "a/train.txt", 200), (val := write_lines(tmp_path / "a/val.txt", 40, 1))
    start = save_language_model(tmp_path / "start", "gpt2")
    job = {"task": "causal_lm", "block_size": 32, **LEARNS}
    run("train", tmp_path / "a", out=tmp_path / "a", model_name=start, **job).ok()
    (tmp_path / "other.txt").write_text("invoice parcel " * 500)
    for rows in ({"val_file": val}, {"test_file": val, "train_size": 1}):
        run("train", tmp_path / "other.txt", out=out, model_name=tmp_path / "a/model", **rows, **job).refused(
            "clearly worse"
        )


@pytest.mark.parametrize(
    ("task", "gone", "kept"), [("classification", "login", "billing\ndelivery"), ("ner", "DOC", "O\nB-THING")]
)
def test_a_label_vanishes_only_if_a_label_file_leaves_it_out(tmp_path, earlier, task, gone, kept):
    path = write(tmp_path / "rows.jsonl", [row for row in TASKS[task][0](90, 3) if gone not in str(row[1])])
    job = {"model_name": earlier(task) / "model", "task": task}
    run("check", path, **job).refused(repr(gone), "label_file")
    (tmp_path / "keep.txt").write_text(kept)
    assert check(path, label_file="keep.txt", **job)["ok"]


def test_labels_that_are_all_new_are_another_task(tmp_path, earlier):
    path = write(tmp_path / "rows.jsonl", [(text, label[:3]) for text, label in TASKS["classification"][0](30, 3)])
    assert check(path, model_name=earlier("classification") / "model")["ok"]


def test_what_a_model_promised_is_inherited(tmp_path, bert):
    def promises(name):
        manifest = read_json(tmp_path / name / "model/bertsmith.json")
        rule = manifest["decisions"]["abstention"]
        return manifest["multi_label"], rule and rule["target_precision"], manifest["decisions"]["min_label_precision"]

    first = write_folder(tmp_path / "first", 60, 40, multi_label=True)
    run("train", first, out=first, model_name=bert, epochs=0, target_precision=0.7, min_label_precision=0.6).ok()
    job = {"model_name": first / "model", "epochs": 2, "lr": 1e-3}
    one_each = write_messages(tmp_path / "one_each.csv", messages(60, 7))
    run("train", one_each, out=tmp_path / "same", **job).ok()
    run("train", one_each, out=tmp_path / "off", target_precision=0, multi_label=False, **job).ok()
    other = write_messages(tmp_path / "other.csv", [(text, [label[:3]]) for text, (label,) in messages(60, 7)])
    run("train", other, out=tmp_path / "other", **job).ok()
    assert promises("same") == promises("first") == (True, 0.7, 0.6)
    assert promises("off") == promises("other") == (False, None, None)


def test_a_renamed_label_cannot_turn_a_loss_into_a_gain(tmp_path, earlier, bert):
    def renamed(rows):
        return [(text, "access" if label == "login" else label) for text, label in rows]

    make, old = TASKS["classification"][0], earlier("classification") / "model"
    muddled = [
        (text, label if label == "access" or row % 7 < 4 else LABELS[label == "billing"])
        for row, (text, label) in enumerate(renamed(make(120, 0)))
    ]
    run("train", write(tmp_path / "rows.jsonl", muddled), out=tmp_path, model_name=bert, folds=0, **LEARNS).ok()
    new_rows = write_csv(
        tmp_path / "new.csv",
        [("text", "label"), *((f"{text} help today", label) for text, label in renamed(make(90, 9)))],
    )
    result = run("evaluate", tmp_path / "model", new_rows, against=old, out=tmp_path / "both").ok()
    assert f"this model lacks 'login', and {old} lacks 'access'" in result.stdout

    run("evaluate", old, new_rows, out=tmp_path / "old").ok()
    scores = []
    for name in ("both", "old"):
        rows = [row for row in read_csv(tmp_path / name / "predictions.csv") if row["ground_truth"] != "access"]
        truth, answers = ([row[key] for row in rows] for key in ("ground_truth", "predicted"))
        scores.append(f1_score(truth, answers, labels=LABELS[:2], average="macro"))
    against = read_json(tmp_path / "both/metrics.json")["against"]
    assert against["difference"] == pytest.approx(scores[0] - scores[1], abs=0.02) and against["difference"] < 0
    assert (against["own_lacks"], against["other_lacks"]) == (["login"], ["access"])


def test_entity_models_are_compared_on_the_types_that_both_know(tmp_path, earlier, bert):
    def renamed(rows):
        return [(text, [[*span[:2], span[2].replace("DOC", "FILE")] for span in spans]) for text, spans in rows]

    make = TASKS["ner"][0]
    run(
        "train",
        write(tmp_path / "rows.jsonl", renamed(make(120, 0))),
        out=tmp_path,
        model_name=bert,
        task="ner",
        folds=0,
        **LEARNS,
    ).ok()
    new_rows = write(tmp_path / "new.jsonl", renamed(make(60, 9)))
    run("evaluate", tmp_path / "model", new_rows, against=earlier("ner") / "model", out=tmp_path / "both").ok()
    metrics = read_json(tmp_path / "both/metrics.json")
    assert (metrics["against"]["own_lacks"], metrics["against"]["other_lacks"]) == (["DOC"], ["FILE"])
    assert abs(metrics["against"]["difference"]) < 0.15 < metrics["per_label"]["FILE"]["f1"]


def test_labels_keep_the_earlier_models_spelling(tmp_path, earlier):
    path = write(tmp_path / "rows.jsonl", [(text, label.title()) for text, label in TASKS["classification"][0](30, 3)])
    assert check(path, model_name=earlier("classification") / "model")["labels"] == LABELS


def test_too_few_new_rows_keep_the_earlier_thresholds(tmp_path, out, bert):
    first = write_folder(tmp_path / "first", 60, 40, multi_label=True)
    run("train", first, out=first, model_name=bert, epochs=0).ok()
    run("train", first / "train.csv", out=out, model_name=first / "model", epochs=0).ok()
    before, after = (read_json(each / "model/bertsmith.json")["decisions"] for each in (first, out))
    assert before["thresholds"] and after == before


def test_a_loss_on_the_test_rows_counts_though_validation_shows_a_gain(tmp_path, out, earlier):
    (make, spoil), folder = TASKS["classification"], earlier("classification")
    path = write(tmp_path / "rows.jsonl", [(text, spoil(label)) for text, label in make(150, 2)])
    job = {"model_name": folder / "model", "test_file": folder / "val.jsonl", "train_size": 0.7}
    run("train", path, out=out, **job, **LEARNS).refused("clearly worse")
