import pytest

from bertsmith.data.label_files import write_label_file
from support.data import messages, read_csv, write_csv
from support.forms import json_lines, save
from support.reading import read
from support.running import run


@pytest.fixture
def folder(tmp_path):
    def write(cells, columns=("label",), listed=None, val=None):
        for name, rows in {"train.csv": cells, "val.csv": val}.items():
            if rows:
                body = [[f"{name} text {n}", *([row] if isinstance(row, str) else row)] for n, row in enumerate(rows)]
                write_csv(tmp_path / name, [["text", *columns], *body])
        if listed:
            (tmp_path / "labels.csv").write_text("\n".join(listed))
        return tmp_path

    return write


def test_labels_are_text(folder):
    cells = ["007", "7", "True", "a, b", "[SPAM]"]
    reading = read(folder(cells))
    assert reading.classes() == cells
    assert "Single-label" in reading.notes


def test_a_list_of_one_column_is_that_column(folder):
    reading = read(folder(["1", "0"]), label_col='["label"]', multi_label="False")
    assert (reading.labels, reading.classes()) == (["0", "1"], ["1", "0"])


def test_the_label_file_fixes_the_set_and_order(folder):
    reading = read(folder(["a", "b"], listed=["c", "b", "a"]))
    assert (reading.labels, reading.classes()) == (["c", "b", "a"], ["a", "b"])
    assert "No training row has 'c'" in reading.warnings


def test_numbers_sort_as_numbers(folder):
    assert read(folder(["10", "9", "x"])).labels == ["9", "10", "x"]


@pytest.mark.parametrize("both", ['["a", "b"]', "['a', 'b']", "['a' 'b']", "[a, b]", "a|b", "a, b", "b;a", "(a, b)"])
def test_sets_in_one_column(folder, both):
    assert read(folder([both, "a", "b"]), multi_label=True).classes() == ["a+b", "a", "b"]


def test_a_given_separator(folder):
    assert read(folder(["a,x b", "b"]), label_separator=" ").classes() == ["a,x+b", "b"]


def test_a_listed_label_is_never_split(folder):
    assert read(folder(["a, b", "c|d"], listed=["a, b", "c", "d"]), multi_label=True).classes() == ["a, b", "c+d"]


def test_bracketed_lists_mean_multi_label_and_the_log_says_why(folder):
    reading = read(folder(['["a", "b"]', "[]", '["b"]']))
    assert reading.classes() == ["a+b", "", "b"]
    assert "Multi-label, because the column 'label' holds bracketed lists" in reading.notes


def test_a_list_is_never_one_class(folder):
    reading = read(folder(['["a"]', '["a", "b"]', '["b"]']), multi_label=False)
    assert "train.csv, row 3" in reading.errors and "multi_label" in reading.errors


@pytest.mark.parametrize("multi_label", [None, True, False])
@pytest.mark.parametrize("second", ["[1, 0, 1]", "[1, 1]"])
def test_a_vector_without_names_is_refused_with_the_accepted_forms(folder, multi_label, second):
    reading = read(folder(["[1, 0, 1]", second]), multi_label=multi_label)
    assert "train.csv, row 2" in reading.errors and '["a", "b"]' in reading.errors


def test_a_vector_follows_the_label_file(folder):
    assert read(folder(["[1, 0, 1]", "[0, 1, 0]"], listed=["c", "a", "b"])).classes() == ["c+b", "a"]


def test_multi_label_with_one_label_a_row_is_a_warning(folder):
    reading = read(folder(["0", "1"], listed=["0", "1"]), multi_label=True)
    assert reading.labels == ["0", "1"]
    assert "No row has more than one label" in reading.warnings


@pytest.mark.parametrize("listed", [None, ["toxic"]])
def test_a_column_whose_name_is_the_only_label(folder, listed):
    reading = read(folder(["1", "0"], ["toxic"], listed), label_col="toxic", multi_label=True)
    assert (reading.labels, reading.classes()) == (["toxic"], ["toxic", ""])


def test_one_column_of_fractions_is_a_soft_indicator(folder):
    grades = folder(["0", "0.25", "0.75", "1"], ["rude"])
    assert read(grades, label_col="rude").labels == ["0", "1", "0.25", "0.75"]
    assert read(grades, label_col="rude", multi_label=True).targets() == [
        {},
        {"rude": 0.25},
        {"rude": 0.75},
        {"rude": 1},
    ]
    assert read(folder([str(votes / 16) for votes in range(17)], ["rude"]), label_col="rude").labels == ["rude"]


def test_only_the_training_file_decides_the_kind_of_job(folder):
    assert "val.csv, row 3" in read(folder(["a", "b"], val=["a", '["a", "b"]'])).errors
    assert read(folder(["a", "b", "[1]"], val=["a"])).dataset.label_sets[""].multi_label is False


def test_one_short_vector_is_the_only_row_named(folder):
    assert "in 1 row (4)" in read(folder(["[1, 0, 1]", "[0, 1, 0]", "[1, 1]"], listed=["c", "a", "b"])).errors


@pytest.mark.parametrize("cells", [["1 0 1", "0 1 0"], ["1,0,1", "0,1,0"]])
def test_a_vector_without_brackets_is_never_a_name(folder, cells):
    assert "label file" in read(folder(cells), multi_label=True).errors


def test_indicator_columns(folder):
    reading = read(folder([["1", "no"], ["TRUE", "0.25"], ["0.0", "Yes"]], ["a", "b"]), label_col=["a", "b"])
    assert reading.targets() == [{"a": 1}, {"a": 1, "b": 0.25}, {"b": 1}]
    assert "Multi-label, because label_col names 2 columns" in reading.notes


def test_each_column_trains_the_label_of_its_own_name(folder):
    reading = read(folder([["1", "0"], ["0", "1"]], ["a", "b"], listed=["b", "a"]), label_col=["a", "b"])
    assert (reading.labels, reading.classes()) == (["b", "a"], ["a", "b"])


def test_columns_and_label_file_must_agree(folder):
    reading = read(folder([["1", "0"], ["0", "1"]], ["a", "spam"], listed=["a", "spams"]), label_col=["a", "spam"])
    assert "Did you mean 'spams'?" in reading.errors


def test_a_value_that_is_no_indicator(folder):
    reading = read(folder([["1", "0"], ["0", "1"], ["2", "0"]], ["a", "b"]), label_col=["a", "b"])
    assert "train.csv, row 4" in reading.errors and "'2'" in reading.errors


def test_one_hot_columns_are_classes(folder):
    rows = [["1", "0"], ["0", "1"]]
    assert read(folder(rows, ["a", "b"]), label_col=["a", "b"], multi_label=False).classes() == ["a", "b"]
    reading = read(
        folder([*rows, ["1", "1"], ["0", "0"], ["0.5", "0.5"]], "ab"), label_col=["a", "b"], multi_label=False
    )
    assert "3 rows (4, 5, 6)" in reading.errors


@pytest.mark.parametrize("listed", [None, ["spam", "ham"]])
def test_one_class_is_refused(folder, listed):
    reading = read(folder(["spam", "spam"], listed=listed, val=["ham"]))
    assert "train.csv" in reading.errors and "'spam'" in reading.errors


def test_a_label_outside_the_label_file(folder):
    reading = read(folder(["refund", "delivery"], listed=["refund", "delivery"], val=["refund", "refnud"]))
    assert "val.csv, row 3" in reading.errors and "Did you mean 'refund'?" in reading.errors


def test_a_validation_label_that_training_lacks(folder):
    reading = read(folder(["a", "b"], val=["a", "c"]))
    assert (reading.labels, reading.classes("val")) == (["a", "b"], ["a", "c"])
    assert "val.csv, row 3" in reading.warnings and "count as errors" in reading.warnings


def test_empty_cells_are_left_out_and_listed(tmp_path):
    path = write_csv(tmp_path / "t.csv", [["text", "label"], ["x", "a"], [" ", "c"], ["y", ""], ["z", "b"]])
    reading = read(path)
    assert (reading.texts(), reading.labels) == (["x", "z"], ["a", "b"])
    assert [warning.row for warning in reading.findings.warnings[:2]] == [3, 4]


def test_text_columns_are_joined(tmp_path):
    path = write_csv(tmp_path / "t.csv", [["title", "body", "label"], ["a", "b", "x"], ["", "c", "y"]])
    assert read(path, text_col=["title", "body"]).texts() == ["a\nb", "c"]


def test_a_written_label_file_reads_back(tmp_path):
    labels = ("a, b", '"quoted"', 'say "hi"', "007", "é")
    write_label_file(tmp_path / "labels.csv", labels)
    write_csv(tmp_path / "train.csv", [("text", "label"), ("x", "007"), ("y", "é")])
    assert read(tmp_path).labels == list(labels)


def test_label_studio_choices_are_a_list(folder):
    assert read(folder(['{"choices": ["a", "b"]}', "a", '{"choices":["b"]}'])).classes() == ["a+b", "a", "b"]


@pytest.mark.parametrize("cell", ['{"a": 1, "b": 0}', "{'a': True}", '[{"taxonomy": "a"}]'])
def test_any_other_object_is_no_label(folder, cell):
    errors = read(folder(["a", "b", cell])).errors
    assert "row 4" in errors and "JSON object" in errors


@pytest.mark.parametrize("cells", [["[0, 10]", "(10, 20]", "(20, inf)"], ["[-0.5, 1.5)", "[1.5, 3]", "other"]])
def test_intervals_are_class_names(folder, cells):
    reading = read(folder(cells))
    assert reading.classes() == cells and "Single-label" in reading.notes
    assert "multi_label" not in reading.warnings
    assert read(folder(["[0, 10]", "[10, 20]"])).labels == ["0", "10", "20"]


@pytest.mark.parametrize(
    "listed",
    [
        ["id,description", "0,neg", "1,pos"],
        [",0", "0,neg", "1,pos"],
        ["\t0", "0\tneg", "1\tpos"],
        ["Mood", "neg", "pos"],
        ['{"model_type": "bert", "id2label": {"1": "pos", "0": "neg"}}'],
    ],
)
@pytest.mark.parametrize("cells", [["0", "1"], ["neg", "pos"]])
def test_what_surrounds_the_names_in_a_label_file(folder, listed, cells):
    reading = read(folder(cells, ["mood"], listed), label_col="mood")
    assert reading.labels == reading.classes() == ["neg", "pos"]


def test_a_negative_id_is_no_header(folder):
    assert read(folder(["-1", "1"], listed=["-1,neg", "0,flat", "1,pos"])).classes() == ["neg", "pos"]


@pytest.mark.parametrize("ids", ["012", "02", "12"])
def test_ids_that_a_header_would_shift_stop_the_job(folder, ids):
    errors = read(folder(ids, listed=["team", "red", "green", "blue"])).errors
    assert "labels.csv, row 1: The first line may be a header" in errors and "(0,team)" in errors
    assert read(folder(ids, listed=["red", "green", "blue"])).classes()[-1] == "blue"
    assert read(folder(ids, listed=["0,team", "1,red", "2,green", "3,blue"])).classes()[-1] == "green"


@pytest.mark.parametrize("listed", [['{"names": ["a", "b"]}'], ['[{"name": "a"}]'], ['{"id": 0}', '{"id": 1}']])
def test_a_json_label_file_of_another_shape_is_refused(folder, listed):
    errors = read(folder(["0", "1"], listed=listed)).errors
    assert "labels.csv" in errors and "id2label" in errors


def test_a_label_file_headed_by_the_position_of_the_label_column(tmp_path):
    (tmp_path / "train.csv").write_text("late,ham\nrude,spam\n")
    (tmp_path / "labels.csv").write_text("1\nham\nspam\n")
    assert read(tmp_path, text_col="0", label_col="1").labels == ["ham", "spam"]


NEVER_CLASSES = ["nan", "NaN", "#N/A", "\\N", "<NA>", "NULL", "NaT", "#REF!"]
MAYBE_CLASSES = ["NA", "None", "none", "N/A", "?", ".", "-1", "-100"]


@pytest.mark.parametrize("missing", NEVER_CLASSES)
@pytest.mark.parametrize("cells", [["a", "b"], ["a", "b", "a|b"]])
def test_what_only_a_tool_would_write_is_unlabelled(folder, missing, cells):
    reading = read(folder([missing, *cells]))
    assert reading.labels == ["a", "b"] and len(reading.texts()) == len(cells)
    assert "train.csv, row 2" in reading.warnings and len(reading.dataset.extra_rows["unlabelled"]) == 1


@pytest.mark.parametrize("missing", MAYBE_CLASSES)
def test_what_may_be_a_class_or_a_gap_stops_the_job(folder, missing):
    errors = read(folder(["a", "b", missing])).errors
    assert "train.csv, row 4" in errors and "label_file" in errors


def test_na_among_regions_is_a_class_even_beside_gaps(folder):
    assert read(folder(["EU", "NA", "nan", "APAC"])).classes() == ["EU", "NA", "APAC"]


def test_a_class_may_be_called_missing(folder):
    assert read(folder(["late", "missing"])).classes() == ["late", "missing"]


@pytest.mark.parametrize("missing", NEVER_CLASSES + MAYBE_CLASSES)
def test_the_training_rows_or_the_label_file_settle_a_placeholder(folder, missing):
    reading = read(folder(["a", "b"], val=["a", missing, "b"]))
    assert reading.classes("val") == ["a", "b"] and "val.csv, row 3" in reading.warnings
    reading = read(folder(["a", "b", missing], listed=["a", "b"]))
    assert reading.classes() == ["a", "b"] and "count as unlabelled" in reading.warnings
    reading = read(folder(["a", "b", missing], listed=["a", "b", missing]))
    assert reading.classes() == ["a", "b", missing] and "missing value" not in reading.warnings


@pytest.mark.parametrize("scale", [["-1", "1"], ["-2", "-1", "0", "1", "2"]])
def test_minus_one_on_a_scale_is_a_class(folder, scale):
    reading = read(folder(scale))
    assert reading.classes() == scale and not reading.warnings


def test_a_test_file_of_minus_ones_is_unlabelled(folder):
    reading = read(folder(["0", "1"], val=["-1", "-1"]), test_file="val.csv", val_file="train.csv")
    assert not reading.errors and not reading.dataset.splits["test"].labelled.any()
    assert "Did you mean" not in reading.warnings


def test_missing_values_in_indicator_columns_are_empty_cells(folder):
    reading = read(folder([["1", "0"], ["NA", "1"], ["-1", "-1"], ["1", "1"]], ("a", "b")), label_col=["a", "b"])
    assert reading.classes() == ["a", "a+b"] and "2 rows (3, 4)" in reading.warnings


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([round(1 + n / 10, 1) for n in range(41)] * 2, "regression"),
        ([n / 37 for n in range(37)], None),
        ([1000 + 10 * n for n in range(30)] * 10, None),
        ([f"{n},5" for n in range(30)], "regression"),
        ([n * n + 18 for n in range(30)] * 2, "regression"),
        ([["O", "B-PER"], ["B-LOC", "I-LOC", "O"]], "ner"),
        (["O O B-PER", "B-LOC O"], "ner"),
        ([[3, 0, 7, 0], [5, 0, 0]], "ner"),
        ([[0, 4, "PER"], [2, 5, "LOC"]], "ner"),
        ([[[0, 4, "PER"], [6, 9, "LOC"]], [], [[2, 5, "LOC"]]], "ner"),
        ([[{"start": 0, "end": 4, "label": "PER"}]] * 2, "ner"),
        (list(range(77)) * 2, None),
        ([1.0, 2.0, 3.0, 4.0, 5.0], None),
        ([["credit card", "debit card"], ["loan"]], None),
        ([[0, 4, 7], [2]], None),
    ],
)
def test_the_wrong_task_is_noticed(tmp_path, labels, task):
    path = save(tmp_path / "a.jsonl", json_lines({"text": f"text {n}", "label": each} for n, each in enumerate(labels)))
    errors = read(path).errors
    assert f"set task to {task}" in errors if task else not errors


def test_a_label_file_says_that_decimals_are_classes(folder):
    grades = [f"{n / 10:.1f}" for n in range(10, 51)]
    assert "label_file" in read(folder(grades * 2), multi_label=False).errors
    assert read(folder(grades * 2, listed=grades)).labels == grades


@pytest.mark.parametrize("steps", [5, 10, 40])
def test_fractions_are_a_soft_target(folder, steps):
    reading = read(folder([str(n / steps) for n in range(steps + 1)], ["rude"]), label_col="rude")
    assert reading.targets()[1] == {"rude": pytest.approx(1 / steps)} and "regression" in reading.notes


def test_a_missing_label_column_beside_tags_names_the_task(tmp_path):
    path = save(tmp_path / "a.jsonl", json_lines([{"tokens": ["a"], "ner_tags": [0]}] * 2))
    assert "the task is ner" in read(path).errors


def test_a_binary_prodigy_export(tmp_path):
    answers = ["accept", "reject", "accept", "ignore"]
    records = ({"text": f"text {n}", "label": "SPAM", "answer": each} for n, each in enumerate(answers))
    path = save(tmp_path / "a.jsonl", json_lines(records))
    assert "Set label_col to answer" in read(path).warnings and "keep only" not in read(path).warnings
    reading = read(path, label_col="answer")
    assert reading.classes() == answers and "row 4: The answer is ignore" in reading.warnings


def test_every_label_with_too_few_rows_is_counted_as_rare(folder):
    cells = [f"label {label}" for label in range(32) for _ in range(1 if label < 2 else 8)]
    assert "32 rare labels" in read(folder(cells)).warnings


def test_na_in_one_of_rs_logical_columns_stops_the_job(folder):
    assert "for a missing value" in read(folder(["TRUE", "FALSE", "NA"])).errors


@pytest.mark.parametrize("separator", ["|", ";", ",", ", ", " | "])
def test_joined_labels_that_also_occur_alone_are_multi_label(folder, separator):
    cells = ["billing", "bug", separator.join(["Billing", "bug"]), separator.join(["bug", "login"]), "billing"]
    reading = read(folder(cells, val=[separator.join(["login", "billing"])]))
    assert reading.classes() == ["billing", "bug", "billing+bug", "bug+login", "billing"]
    assert reading.classes("val") == ["billing+login"] and reading.dataset.label_sets[""].multi_label


def test_an_empty_cell_among_joined_labels_has_two_readings(folder):
    cells = ["a", "b", "a|b"]
    assert "row 5: The labels are joined, and the cell is empty" in read(folder([*cells, ""])).errors
    assert read(folder([*cells, ""]), multi_label=True).classes() == ["a", "b", "a+b", ""]
    assert read(folder([*cells, "unlabelled"])).classes() == ["a", "b", "a+b"]


def test_a_name_whose_pieces_never_occur_alone_is_one_label(folder):
    cells = ["Toys, Games", "Books", "Home, Garden"]
    reading = read(folder(cells))
    assert reading.classes() == cells and not reading.dataset.label_sets[""].multi_label
    assert read(folder([*cells, "Books|Toys, Games"])).classes()[-1] == "Books+Toys, Games"


@pytest.mark.parametrize(
    "cells", [["Toys, Games", "Games", "Home, Garden"], ["a", "a|b"], ["1", "2", "2,5", "5"]], ids=str
)
def test_labels_that_may_be_joined_stop_until_multi_label_decides(folder, cells):
    assert "set multi_label to true" in read(folder(cells)).errors
    assert read(folder(cells), multi_label=False).classes() == cells
    assert any("+" in each for each in read(folder(cells), multi_label=True).classes())
    assert read(folder(cells, listed=cells)).classes() == cells


def test_spellings_of_a_label_are_one_in_every_split(folder):
    reading = read(folder(["Billing", "billing", "bug", "billing"], val=["BILLING", "BILLING", "BILLING", "Bug"]))
    assert reading.classes() == ["billing", "billing", "bug", "billing"]
    assert reading.classes("val") == ["billing"] * 3 + ["bug"] and "'Billing' as 'billing'" in reading.notes
    assert read(folder(["a", "A|a", "b", "a|b"], val=["a"])).targets()[1] == {"a": 1}


def test_the_label_file_chooses_the_spelling_or_keeps_both(folder):
    cells = ["Billing", "billing", "bug"]
    assert read(folder(cells, listed=["BILLING", "Bug"])).classes() == ["BILLING", "BILLING", "Bug"]
    assert read(folder(cells, listed=cells)).classes() == cells
    assert "'BILLING', which labels.csv lacks" in read(folder([*cells, "BILLING"], listed=cells)).errors
    assert read(folder(["toys, games", "a, b"], listed=["Toys, Games", "A, B"])).classes() == ["Toys, Games", "A, B"]


@pytest.mark.parametrize("pair", [("a b", "a_b"), ("ab", "a  b"), ("ab", "ab."), ("CardFee", "card-fee"), ("ß", "SS")])
def test_labels_that_are_alike(folder, pair):
    assert len(read(folder([*pair, "other"])).labels) == 2


@pytest.mark.parametrize(
    "pair", [("1", "-1"), ("A", "A-"), ("C-", "C--"), ("score_1", "score_-1"), ("1 2", "12"), ("C", "C#")]
)
def test_labels_that_only_look_alike(folder, pair):
    assert read(folder(pair)).classes() == list(pair)


@pytest.mark.parametrize("listed", [None, ["Late", "late", "wrong"]])
def test_evaluate_reads_labels_as_the_model_spells_them(folder, tmp_path, out, bert, listed):
    rows = [[text, ["late", "Late", "late", "wrong"][n % 4]] for n, (text, _) in enumerate(messages(24))]
    write_csv(tmp_path / "train.csv", [["text", "label"], *rows])
    run("train", folder(None, listed=listed), out=out, model_name=bert, epochs=0, folds=0).ok()
    cells = [("late", "accept"), ("Late", "accept"), ("WRONG", "accept"), ("late", "reject"), ("nan", "accept")]
    records = ({"text": "why " * n, "label": cell, "answer": answer} for n, (cell, answer) in enumerate(cells, 1))
    run("evaluate", out, save(tmp_path / "new.jsonl", json_lines(records)), out=tmp_path / "scored").ok()
    truth = [row["ground_truth"] for row in read_csv(tmp_path / "scored/predictions.csv")]
    assert list(filter(None, truth)) == ["late", "Late" if listed else "late", "wrong"]
