"""What `check` warns of."""

import pytest

from support.data import SAMPLE, write_csv
from support.reading import read
from support.running import check, run_cold
from support.tiny import save_model


def table(folder, rows, name="train.csv"):
    return write_csv(folder / name, [("text", "label"), *rows]).parent


def labelled(folder, labels, name="train.csv"):
    return table(folder, [(f"{name} {number}", label) for number, label in enumerate(labels)], name)


def test_a_clean_file_gets_a_short_calm_answer():
    model = "google/bert_uncased_L-2_H-128_A-2"
    lines = run_cold("check", SAMPLE, model_name=model, env={"HF_HUB_OFFLINE": 0}).ok().stdout.splitlines()
    assert lines[-1] == "Ready to train."
    assert len(lines) <= 20


def test_spaces_around_a_label_are_dropped_but_not_silently(tmp_path):
    result = read(labelled(tmp_path, ["refund", "refund ", "caf\u00e9", "cafe\u0301"]))
    assert result.labels == ["café", "refund"]
    assert "in 2 rows (3, 5). They are read as one label" in result.notes


def test_a_whole_number_with_a_point(tmp_path):
    result = read(labelled(tmp_path, ["1", "1.0", "2", "other"]))
    assert result.classes() == ["1", "1", "2", "other"]
    assert "'1.0' as '1'" in result.notes
    assert read(labelled(tmp_path, ["1.0", "2.0", "1.10"])).classes() == ["1.0", "2.0", "1.10"]
    (tmp_path / "labels.csv").write_text("2\n1\n")
    assert read(labelled(tmp_path, ["1.0", "2.0"])).classes() == ["1", "2"]


@pytest.mark.parametrize(
    "content",
    [
        "joy\nanger\nfear\n",
        "label\r\njoy\r\nanger\r\nfear",
        "joy,\nanger,\nfear,\n",
        "id,name\n0,joy\n1,anger\n2,fear\n",
        "joy,anger,fear\n",
        '["joy", "anger", "fear"]',
        '{"joy": 0, "anger": 1, "fear": 2}',
    ],
)
@pytest.mark.parametrize(
    "cells", [["0", "2,1"], ["[0]", "[1, 2]"], ["joy", "anger|fear"]], ids=["ids", "lists", "names"]
)
def test_label_files_and_ids_that_index_them(tmp_path, content, cells):
    (tmp_path / "labels.csv").write_text(content, encoding="utf-16")
    result = read(labelled(tmp_path, cells))
    assert (result.labels, result.classes()) == (["joy", "anger", "fear"], ["joy", "anger+fear"])


def test_ids_that_count_from_one_need_a_label_file_that_says_so(tmp_path):
    (tmp_path / "labels.csv").write_text("joy\nanger\n")
    assert "count this file's lines from 0" in read(labelled(tmp_path, ["1", "2"])).errors
    (tmp_path / "labels.csv").write_text("1,joy\n2,anger\n")
    assert read(tmp_path).classes() == ["joy", "anger"]


def test_numbers_in_the_label_file_are_names_not_ids(tmp_path):
    (tmp_path / "labels.csv").write_text("1\n0\n")
    assert read(labelled(tmp_path, ["0", "1"])).classes() == ["0", "1"]


def test_blank_indicators(tmp_path):
    def with_rows(*rows):
        return read(write_csv(tmp_path / "t.csv", [("text", "a", "b"), *rows]), label_col=["a", "b"])

    assert with_rows(("x", "1", ""), ("y", "", "0,5"), ("z", "", "")).targets() == [{"a": 1}, {"b": 0.5}, {}]
    assert with_rows(("x", "1", "0"), ("y", "0", "1"), ("z", "1", "")).texts() == ["x", "y"]


def test_rare_labels_and_labels_missing_from_validation(tmp_path):
    labelled(tmp_path, ["a", "b"], "val.csv")
    warnings = read(labelled(tmp_path, ["a"] * 20 + ["b"] * 20 + ["c"] * 2)).warnings
    assert "1 rare label ('c' 2)" in warnings and "2 rows (42, 43)" in warnings
    assert "No validation row has 'c'" in warnings


def test_conflicting_labels(tmp_path):
    result = read(table(tmp_path, [("late", "a"), ("rude", "b"), ("rude", "b"), ("Late ", "b")]))
    (conflict,) = result.findings.warnings
    assert "conflicting labels in 2 rows (2, 5)" in conflict.message


def test_nothing_to_learn(tmp_path):
    assert "a label of its own" in read(labelled(tmp_path, range(30))).errors
    assert "same text" in read(table(tmp_path, [("x", "a"), ("x", "b")])).errors
    assert "same labels (none)" in read(labelled(tmp_path, ["[]", "[]"])).errors


@pytest.mark.slow
def test_the_share_that_is_cut_and_the_length_that_would_do(tmp_path, bert):
    table(tmp_path, [("late " * words, "ab"[words % 2]) for words in range(1, 101)])
    report = check(tmp_path, model_name=bert, max_seq_length=82, train_size=1)
    assert "20.0% of the rows; a length of 101 would fit 99%" in str(report["warnings"])
    assert report["plan"]["tokens"] == sum(min(words + 2, 82) for words in range(1, 101))


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_model_for_another_language(tmp_path, family):
    data = table(tmp_path / "data", [("荷物が届きません", "a"), ("請求が違います", "b")])
    assert "model for the language" in str(check(data, model_name=save_model(tmp_path / "model", family))["warnings"])


def test_texts_that_lost_their_letters(tmp_path):
    rows = [("??? ?????", "a"), ("what??", "b"), ("?? 5 ????", "b")]
    assert "question marks in 2 rows (2, 4)" in read(table(tmp_path, rows)).errors
    assert "question marks in 2 rows (2, 4)" in read(table(tmp_path, [*rows, ("late", "a")])).warnings
    assert "question marks" not in read(table(tmp_path, rows[:2])).warnings


@pytest.mark.parametrize("text", ["café", "don\u2019t", "£5", "посылка", "荷物", "przesyłka", "😀"])
def test_mojibake(tmp_path, text):
    garbled = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in text.encode())
    assert "row 3: The text looks like UTF-8" in read(table(tmp_path, [(text, "a"), (garbled, "b")])).warnings


def test_honest_accents_and_a_class_called_na_are_calm(tmp_path):
    texts = ["«\xa0un café\xa0»", "“IRMÃ” e SÃO", "Âge", "»groß«", "na\xefve…”"]
    result = read(table(tmp_path, [(f"{text} {n}", ("NA", "EU")[n % 2]) for text in texts for n in range(10)]))
    assert (result.labels, result.warnings) == (["EU", "NA"], "")
