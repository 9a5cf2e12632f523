"""A column of numbers is written one way, or the job stops at the cell that is not."""

import random

import pytest

from bertsmith.tasks.regression.values import VALUE
from support.data import write_csv
from support.reading import read
from support.running import run

AMOUNTS = range(1000, 6480, 137)
DOLLARS = [f"${amount:,}" for amount in AMOUNTS]
EUROS = [f"{amount:,} €".replace(",", ".") for amount in AMOUNTS]
FRACTIONS = [f"0.{n}" for n in range(10, 50)]
ROLES = {"label": {"task": "regression", "label_col": "price"}, "input": {"numeric_cols": "price"}}


def write_prices(path, cells):
    rows = ([f"item {'a' * n}", cell, "ab"[n % 2]] for n, cell in enumerate(cells))
    return write_csv(path, [["text", "price", "label"], *rows])


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (DOLLARS, "$12,50"),
        (DOLLARS[1:10], "$12,5"),
        (DOLLARS, "€1,200"),
        (DOLLARS, "12%"),
        ([f"{amount:,}.50" for amount in AMOUNTS], "12,50"),
        ([f"{n},50" for n in range(40)], "1,250"),
        ([f"{1 + n / 40:.3f}" for n in range(40)], "12,50"),
        ([*EUROS, "1.200.000 €"], "12.50 €"),
        (EUROS, "12.50 €"),
        (FRACTIONS, "20%"),
        ([f"{n}%" for n in range(40)], "0.20"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_the_odd_cell_is_named_in_whichever_file_it_is(tmp_path, role, usual, odd):
    errors = read(write_prices(tmp_path / "train.csv", [*usual, odd]), **ROLES[role]).errors
    assert f"train.csv, row {len(usual) + 2}: The column 'price' has {odd!r}" in errors and "in 1 row" in errors
    write_prices(tmp_path / "train.csv", usual)
    assert not read(tmp_path, **ROLES[role]).errors
    write_prices(tmp_path / "val.csv", [odd])
    assert f"val.csv, row 2: The column 'price' has {odd!r}" in read(tmp_path, **ROLES[role]).errors


@pytest.mark.parametrize("marks", [",.", ".,", " ,"])
@pytest.mark.parametrize("form", ["{:,.2f}", "{:,.3f}", "{:,}", "{}", "${:,.2f}", "{:.1f}%"])
@pytest.mark.parametrize("most", [5, 5000])
def test_numbers_that_a_program_wrote_raise_no_question(tmp_path, marks, form, most):
    rng = random.Random(0)
    values = [round(rng.uniform(0, most), 3) for _ in range(200)]
    cells = [form.format(value).translate(str.maketrans(",.", marks)) for value in values]
    reading = read(write_prices(tmp_path / "train.csv", cells), **ROLES["label"])
    assert not reading.errors
    assert reading.dataset.splits["train"].lists[VALUE].flatten().to_pylist() == pytest.approx(values, abs=0.06)


def test_points_that_may_separate_thousands_are_not_read_as_decimal(tmp_path):
    assert "'950 €'" in read(write_prices(tmp_path / "train.csv", [*EUROS, "950 €"]), **ROLES["label"]).errors


def test_an_input_is_not_read_one_way_in_training_and_another_in_validation(tmp_path):
    write_prices(tmp_path / "train.csv", ["1,125", "2,375"])
    write_prices(tmp_path / "val.csv", ["1,5", "2,25", "3,75"])
    assert "The column 'price'" in read(tmp_path, **ROLES["input"]).errors


def test_evaluate_names_the_odd_cell(tmp_path, out, bert):
    path = write_prices(tmp_path / "rows.csv", DOLLARS)
    run("train", path, out=out, model_name=bert, epochs=0, folds=0, **ROLES["label"]).ok()
    run("evaluate", out, write_prices(tmp_path / "new.csv", [*DOLLARS, "$12,50"])).refused("row 42", "'$12,50'")
