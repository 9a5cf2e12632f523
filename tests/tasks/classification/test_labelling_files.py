"""Reading the files of the labelling loop: unlabelled texts, weak labels, corrections and a map of labels."""

import csv
import json
import random

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from bertsmith.files import escape_formula, unescape_formula
from bertsmith.files import write_csv as write_ours
from bertsmith.settings.schema import Settings
from bertsmith.tasks.regression.values import VALUE
from bertsmith.tasks.supervised import side_rows
from support.data import LABELS, write_csv, write_jsonl, write_records
from support.reading import read

ROWS = [(f"{word} number {'x' * (1 + at)}", LABELS[at % 3]) for at, word in enumerate(["a", "=b", "@c", "d\ne"] * 6)]
TEXTS = [text for text, _ in ROWS]
NEW = [f"new text {'y' * length}" for length in range(1, 19)]


@pytest.fixture
def folder(tmp_path):
    write_csv(tmp_path / "rows.csv", [("text", "label"), *ROWS])
    write_csv(tmp_path / "pool.csv", [("id", "text"), *enumerate(NEW)])
    (tmp_path / "names.txt").write_text("\n".join(LABELS))
    return tmp_path


def pool_of(reading):
    assert not reading.errors
    return reading.dataset.extra_rows["unlabelled"].texts.to_pylist()


# No labels


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", "id,text\n1,one\n2,two\n", {}),
        ("a.csv", "ticket,text\n1,one\n2,two\n", {"id_col": "ticket"}),
        ("a.csv", "text,label,day\none,,mon\ntwo, ,tue\n", {}),
        ("a.csv", "text,day\none,mon\ntwo,tue\n", {"unlabelled_file": "a.csv"}),
        ("a.csv", "text,label\none,billing\ntwo,login\n", {"unlabelled_file": "./a.csv"}),
        ("a.jsonl", '{"text": "one"}\n{"text": "two", "label": null}\n', {}),
        ("a.txt", "one\n\ntwo\n", {}),
    ],
)
def test_texts_alone_are_trained_on_by_the_labels_names(folder, name, content, settings):
    (folder / name).write_text(content)
    reading = read(folder / name, label_file="names.txt", **settings)
    assert reading.texts() == pool_of(reading) == ["one", "two"] and reading.labels == LABELS
    assert not reading.dataset.splits["train"].labelled.any()


@pytest.mark.parametrize(
    ("content", "names", "settings", "phrase"),
    [
        ("text,category\none,billing\n", LABELS, {}, "name this file as unlabelled_file"),
        ("text,category_id\none,1\n", LABELS, {}, "No column 'label'"),
        ("text\none\n", None, {}, "there is no label file"),
        ("text\none\n", ["0", "1"], {}, "Describe those labels in label_descriptions"),
        ("text\none\n", ["billing", "C12"], {}, "the names 'C12' do not say"),
        ("text\none\n", ["billing"], {}, "lists only one"),
        ("text\none\n", LABELS, {"epochs": 2}, "epochs needs some"),
        ("text,label\none,\n", LABELS, {"multi_label": True}, "multi_label needs some"),
    ],
)
def test_a_job_without_labels_says_what_it_lacks(folder, content, names, settings, phrase):
    (folder / "a.csv").write_text(content)
    (folder / "names.txt").write_text("\n".join(names or ()))
    assert phrase in read(folder / "a.csv", label_file=names and "names.txt", **settings).errors


def test_a_misspelt_label_column_is_not_taken_for_a_file_without_labels(folder):
    (folder / "a.csv").write_text("text,labl\none,billing\n")
    errors = read(folder / "a.csv").errors
    assert "Did you mean 'labl'?" in errors and "unlabelled_file" not in errors


def test_lines_that_may_end_in_a_label_are_not_taken_for_bare_texts(folder):
    (folder / "a.txt").write_text("my invoice,billing\nmy parcel,delivery\n")
    assert "No column" in read(folder / "a.txt", label_file="names.txt").errors


def test_no_persons_label_is_lost_to_unlabelled_file(folder):
    write_csv(folder / "part.csv", [("text", "label"), *ROWS, *((text, "") for text in NEW)])
    for data, pool in (("part.csv", "part.csv"), ("rows.csv", "[rp]o*.csv")):
        reading = read(folder / data, unlabelled_file=pool)
        assert reading.texts() == TEXTS and pool_of(reading) == NEW


def test_an_empty_cell_of_a_batch_is_not_an_empty_set_of_labels(folder):
    cells = ["a|b", "a", "b", "[]", ""] * 3
    lines = [("x.csv", 2, text, "a", cell) for text, cell in zip(NEW, cells, strict=False)]
    write_csv(folder / "batch.csv", [("file", "row", "text", "predicted", "label"), *lines])
    for separator in ("|", None):
        reading = read(folder / "batch.csv", multi_label=True, label_separator=separator, group_col="user")
        assert reading.classes() == ["a+b", "a", "b", ""] * 3 and len(pool_of(reading)) == 3


def test_a_part_that_has_lost_its_labels_is_an_error(folder):
    write_csv(folder / "rows2.csv", [("text",), *((text,) for text in NEW)])
    assert "rows2.csv: No column 'label'" in read(folder / "rows*.csv").errors


def test_a_label_file_may_describe_its_ids(folder):
    write_csv(folder / "about.csv", [("label", "description"), ("A1", "money"), ("B2", "parcels")])
    reading = read(folder / "pool.csv", label_file="about.csv")
    assert reading.labels == ["A1", "B2"]
    assert reading.dataset.extra_rows["label_texts"].texts.to_pylist() == ["money", "parcels"]


def test_the_pool_is_a_bounded_sample_without_repeats_or_labelled_texts(folder, monkeypatch):
    write_csv(folder / "pool.csv", [("text",), *((text,) for text in [*NEW, NEW[0], TEXTS[0].upper()])])
    assert pool_of(read(folder / "rows.csv", unlabelled_file="pool.csv")) == NEW
    monkeypatch.setattr(side_rows, "MAX_POOL", 5)
    reading = read(folder / "rows.csv", unlabelled_file="pool.csv")
    assert len(pool_of(reading)) <= 5 and "Of the 20 rows that no person has labelled, a random 5" in reading.notes


def test_a_glob_or_a_folder_does_not_take_a_side_for_labelled_rows(folder):
    write_csv(folder / "weak.csv", [("text", "label"), *((text, "login") for text in NEW)])
    (folder / "names.txt").unlink()
    for data in (folder, folder / "*.csv"):
        train = read(data, unlabelled_file="pool.csv", weak_file=str(folder / "weak.csv")).dataset.splits["train"]
        assert train.keep(train.by_people).texts.to_pylist() == TEXTS


@pytest.mark.parametrize("suffix", ["csv", "semicolons.csv", "xlsx"])
def test_a_filled_in_file_is_read_by_the_jobs_own_column_names(folder, suffix):
    lines = [{"file": "pool.csv", "row": at, "id": f"k{at}", "text": text} for at, text in enumerate(TEXTS)]
    write_ours(
        folder / "to_label.csv", (line | {"predicted": "login", "confidence": 0.5, "label": ""} for line in lines)
    )
    frame = pd.read_csv(folder / "to_label.csv").assign(label=[label for _, label in ROWS[:-1]] + [None])
    path = folder / f"filled.{suffix}"
    if suffix == "xlsx":
        frame.to_excel(path, index=False)
    else:
        frame.to_csv(path, index=False, sep=";" if "semi" in suffix else ",", encoding="utf-8-sig", decimal=",")
    reading = read(path, text_col=["title", "body"], label_col="intent", id_col="key")
    assert reading.texts() == TEXTS[:-1] and reading.classes() == [label for _, label in ROWS[:-1]]
    train = reading.dataset.splits["train"]
    assert train.chosen.all() and train.ids[1].as_py() == "k1" and pool_of(reading) == TEXTS[-1:]


@given(st.text("='+-@ \t1a.", max_size=5).filter(lambda text: not text.startswith("'")))
def test_an_escaped_formula_is_read_back_as_it_was(text):
    assert unescape_formula(escape_formula(text)) == text


# Weak labels

SCORES = {"billing": 0.6, "login": 0.2}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"label": "Billing"}, {"billing": 1}),
        ({"label": SCORES}, {"billing": 0.75, "login": 0.25}),
        (SCORES, {"billing": 0.75, "login": 0.25}),
        ({"p_billing": 0.6, "score_login": 0.2, "reason": "It says so."}, {"billing": 0.75, "login": 0.25}),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_teacher_gives_labels_or_probabilities(folder, cells, expected, suffix):
    records = [{"text": text} | cells for text in NEW]
    if suffix == "csv":
        pd.DataFrame(records).to_csv(folder / "weak.csv", index=False)
    else:
        write_jsonl(folder / "weak.jsonl", records)
    reading = read(folder / "rows.csv", weak_file=f"weak.{suffix}")
    assert reading.labels == LABELS and not reading.dataset.label_sets[""].multi_label
    assert reading.targets()[len(ROWS) :] == [pytest.approx(expected)] * len(NEW)


def test_a_weak_label_gives_way_to_a_persons_in_any_split(folder):
    write_csv(folder / "val.csv", [("text", "label"), (NEW[0], "billing")])
    weak = [(text, "login") for text in (TEXTS[0].upper(), f"{TEXTS[1]}!", *NEW)]
    write_csv(folder / "weak.csv", [("text", "label"), *weak])
    reading = read(folder / "rows.csv", weak_file="weak.csv", val_file="val.csv")
    assert reading.texts() == [*TEXTS, *NEW[1:]] and reading.classes()[0] == "billing"
    splits = reading.dataset.splits
    assert splits["train"].weak.tolist() == [False] * len(TEXTS) + [True] * (len(NEW) - 1)
    assert splits["val"].lists["teacher"].to_pylist() == [[2]] == splits["train"].lists["teacher"][:1].to_pylist()


def test_what_a_teacher_makes_up_is_left_out_and_not_logged(folder):
    cells = ["refund"] * 6 + ["login"] * 5 + ["N/A"] * 5 + ["I think that this is about a private matter", ""]
    write_csv(folder / "weak.csv", [("text", "label"), *zip(NEW, cells, strict=True)])
    reading = read(folder / "rows.csv", weak_file="weak.csv")
    assert reading.labels == [*LABELS, "refund"] and reading.classes()[len(ROWS) :] == cells[:11]
    assert "in 6 rows" in reading.warnings and "private" not in reading.logged
    assert "not in the label file" in read(folder / "rows.csv", weak_file="weak.csv", label_file="names.txt").errors


@pytest.mark.parametrize(
    ("cells", "learned"),
    [
        (["0.0", "1.0"], 18),
        (["0", "1", "ABSTAIN"], 12),
        (["0", "1", "Sorry, I can't tell."], 12),
        (["yes", "no"], None),
        (["1", "0.2", "0.9"], None),
    ],
)
def test_a_teachers_other_words_do_not_become_classes(folder, cells, learned):
    write_csv(folder / "rows.csv", [("text", "label"), *((text, at % 2) for at, text in enumerate(TEXTS))])
    write_csv(folder / "weak.csv", [("text", "label"), *zip(NEW, cells * 9, strict=False)])
    reading = read(folder / "rows.csv", weak_file="weak.csv")
    if learned:
        assert reading.labels == ["0", "1"] and reading.dataset.splits["train"].weak.sum() == learned
    else:
        assert "Its labels are not those that people gave" in reading.errors


def test_a_row_whose_likeliest_label_is_left_out_teaches_nothing(folder):
    cells = [(0.9, "", 0.1, 0.9), (0.02, 0.01, 0.97, 0.97), ("", 1, "", 1)] * 6
    rows = ((text, *own) for text, own in zip(NEW, cells, strict=True))
    write_csv(folder / "weak.csv", [("text", "billing", "login", "other", "confidence"), *rows])
    reading = read(folder / "rows.csv", weak_file="weak.csv", label_file="names.txt")
    assert reading.targets()[len(ROWS) :] == [{"billing": 1}, {"login": 1}] * 6
    assert read(folder / "weak.csv", weak_file="weak.csv").labels == ["billing", "login", "other"]


def test_a_weak_row_gives_way_to_a_group_that_people_labelled(folder):
    write_csv(folder / "rows.csv", [("text", "label", "user"), *((*row, at) for at, row in enumerate(ROWS))])
    write_csv(
        folder / "weak.csv", [("text", "label", "user"), *((text, "login", 20 + at) for at, text in enumerate(NEW))]
    )
    assert read(folder / "rows.csv", weak_file="weak.csv", group_col="user").texts() == TEXTS + NEW[4:]


def test_a_weak_file_may_be_all_that_there_is(folder):
    write_csv(
        folder / "only/weak.csv",
        [("text", "label"), *((text, '["a", "b"]' if at % 2 else '["a"]') for at, text in enumerate(NEW))],
    )
    for data in (folder / "only", folder / "only/weak.csv"):
        dataset = read(data, weak_file="weak.csv").dataset
        assert dataset.splits["train"].weak.all() and dataset.label_sets[""].multi_label


def test_a_weak_file_needs_labels(folder):
    assert "No column 'label'" in read(folder / "rows.csv", weak_file="pool.csv").errors
    write_records(folder / "weak.csv", [{"text": text, "answer_given": "login", "why": "so"} for text in NEW])
    assert "or a column of probabilities for each label" in read(folder / "rows.csv", weak_file="weak.csv").errors


# Corrections


def write_suspects(folder, lines, file="rows.csv"):
    """Each line has a row's index, its text and its label."""
    records = [{"file": file, "row": at + 2, "id": "", "text": text, "label": label} for at, text, label in lines]
    write_ours(folder / "fixes.csv", (record | {"predicted": "", "probability": 0.1} for record in records))


@pytest.mark.parametrize("seed", range(5))
def test_a_correction_finds_its_row_in_a_file_that_was_sorted_and_added_to(folder, seed):
    rng = random.Random(seed)
    fixes = {at: rng.choice([*LABELS, ""]) for at in rng.sample(range(len(ROWS)), 8)}
    write_suspects(folder, [(at, TEXTS[at].replace("\n", "\r\n"), label) for at, label in fixes.items()])
    rows = rng.sample([*ROWS, *((text, "login") for text in NEW)], len(ROWS) + len(NEW))
    before = write_csv(folder / "rows.csv", [("text", "label"), *rows]).read_bytes()
    reading = read(folder / "rows.csv", corrections_file="fixes.csv")
    expected = dict(rows) | {TEXTS[at]: label for at, label in fixes.items()}
    assert dict(zip(reading.texts(), reading.classes(), strict=True)) == {k: v for k, v in expected.items() if v}
    assert (folder / "rows.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("header", "cells", "settings", "fix", "expected"),
    [
        (["y"], lambda at: [at % 3], {"label_col": "y", "label_file": "names.txt"}, "Login", "login"),
        (["y"], lambda at: [at % 3], {"label_col": "y"}, "2.0", "2"),
        (["label"], lambda at: [["a|b", "a", "b"][at % 3]], {}, '["b"]', "b"),
        (["label"], lambda at: [["a|b", "a", "b"][at % 3]], {}, "[]", ""),
        (["a", "b"], lambda at: [at % 2, at % 3 % 2], {"label_col": ["a", "b"]}, "a|b", "a+b"),
    ],
)
def test_a_correction_names_its_label_however_the_data_writes_it(folder, header, cells, settings, fix, expected):
    write_csv(folder / "rows.csv", [("text", *header), *((text, *cells(at)) for at, text in enumerate(TEXTS))])
    write_suspects(folder, [(0, TEXTS[0], fix)])
    plain, reading = (read(folder / "rows.csv", **settings, **more) for more in ({}, {"corrections_file": "fixes.csv"}))
    assert reading.classes() == [expected, *plain.classes()[1:]] and "changes the label of 1 row" in reading.notes


def test_numbers_and_several_targets_are_corrected(folder):
    write_csv(
        folder / "rows.csv", [("text", "team", "cost"), *((*row, f"1.25{at % 9},5") for at, row in enumerate(ROWS))]
    )
    lines = [(TEXTS[0], "cost", "7.5"), (TEXTS[0], "team", "login"), (TEXTS[1], "cost", "1251.5")]
    write_csv(folder / "fixes.csv", [("text", "target", "label"), *lines])
    targets = {"team": "classification", "cost": "regression"}
    job = {"task": "multi_target", "targets": targets, "label_col": list(targets), "corrections_file": "fixes.csv"}
    train = read(folder / "rows.csv", **job).dataset.splits["train"]
    assert train.of_target("cost").lists[VALUE][:3].to_pylist() == [[7.5], [1251.5], [1252.5]]
    assert train.of_target("team").targets.argmax(axis=1)[:3].tolist() == [2, 1, 2]


def test_rows_with_the_same_text_are_told_apart_by_their_ids_or_not_at_all(folder):
    rows = [("k0", "same", "billing"), ("k1", "same", "billing"), *((f"r{at}", *row) for at, row in enumerate(ROWS))]
    write_csv(folder / "rows.csv", [("key", "text", "label"), *rows])
    write_csv(folder / "fixes.csv", [("id", "text", "label"), ("k1", "same", "login")])
    job = {"corrections_file": "fixes.csv"}
    assert read(folder / "rows.csv", id_col="key", **job).classes()[:2] == ["billing", "login"]
    assert read(folder / "rows.csv", **job).classes()[:2] == ["login", "login"]
    write_csv(folder / "gone.csv", [("id", "text", "label"), ("k9", "same", "login")])
    assert "under this id" in read(folder / "rows.csv", id_col="key", corrections_file="gone.csv").errors
    assert "not clear which is meant" in read(folder / "rows.csv", categorical_cols="key", **job).errors


@pytest.mark.parametrize(
    ("text", "label", "phrase"),
    [
        ("a private text", "login", "fixes.csv, row 3: No row of the job has the text"),
        (TEXTS[1], "logn", "Did you mean 'login'?"),
        (TEXTS[1], '["login", "billing"]', "exactly one label"),
    ],
)
def test_a_correction_that_cannot_be_applied_stops_the_job(folder, text, label, phrase):
    write_suspects(folder, [(0, TEXTS[0], "login"), (1, text, label)])
    reading = read(folder / "rows.csv", corrections_file="fixes.csv")
    assert phrase in reading.errors and "private" not in reading.logged


def test_only_edited_lines_count_and_a_later_round_wins(folder):
    header = ("text", "label", "original_label")
    write_csv(folder / "fixes1.csv", [header, (TEXTS[0], "login", "login"), (TEXTS[1], "login", "delivery")])
    write_csv(folder / "fixes2.csv", [header, (TEXTS[1], "billing", "login"), (TEXTS[2], "login", "login")])
    assert read(folder / "rows.csv", corrections_file="fixes1.csv").classes()[:3] == ["billing", "login", "login"]
    assert read(folder / "rows.csv", corrections_file="fixes?.csv").classes()[:3] == ["billing", "billing", "login"]


def test_a_file_in_which_nothing_is_corrected_is_pointed_out(folder):
    write_suspects(folder, [(0, *ROWS[0])])
    assert "changes no label" in read(folder / "rows.csv", corrections_file="fixes.csv").warnings
    assert "Needs the columns text and label" in read(folder / "rows.csv", corrections_file="pool.csv").errors


# Renaming

MERGE = {"billing": "account", "login": "account"}


@pytest.mark.parametrize("listed", [None, LABELS, ["account", "delivery"]])
def test_labels_are_renamed_and_merged_whichever_the_label_file_lists(folder, listed):
    (folder / "names.txt").write_text("\n".join(listed or ()))
    reading = read(folder / "rows.csv", label_map=MERGE, label_file=listed and "names.txt")
    assert reading.labels == ["account", "delivery"] and reading.classes()[:3] == ["account", "delivery", "account"]


def test_the_map_reaches_every_form_of_label_and_every_file(folder):
    with (folder / "flags.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("text", *LABELS), *((text, at % 2, at % 3 % 2, 1) for at, text in enumerate(TEXTS))]
        )
    flags = read(folder / "flags.csv", label_col=LABELS, label_map=MERGE)
    assert flags.targets()[:2] == [{"account": 1}, {"account": 1, "delivery": 1}]

    write_records(folder / "weak.csv", [{"text": text, "label": json.dumps(SCORES)} for text in NEW])
    write_suspects(folder, [(1, TEXTS[1], "login")])
    reading = read(folder / "rows.csv", label_map=MERGE, weak_file="weak.csv", corrections_file="fixes.csv")
    assert reading.classes()[1] == "account" and reading.targets()[-1] == pytest.approx({"account": 1})


def test_a_map_that_cannot_be_meant_is_refused(folder):
    assert "Did you mean 'billing'?" in read(folder / "rows.csv", label_map={"biling": "money"}).errors
    assert "Did you mean 'billing'?" in read(folder / "rows.csv", label_map={"biling": "login"}).warnings
    assert "Did you mean 'billing'?" in read(folder / "rows.csv", label_map={"Billing": "login"}).errors
    assert not read(folder / "rows.csv", label_map={"gone": "login"}).warnings
    for label_map in ({"a": "b", "b": "c"}, {"a": ""}, {"a": ["b"]}, "a"):
        with pytest.raises(ValidationError):
            Settings(label_map=label_map)
