"""Nothing that the model has trained on is scored without a warning."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.data.holdout import choose_holdout
from bertsmith.errors import Findings
from bertsmith.settings.schema import Settings
from support.data import FILLER, read_csv, write_csv
from support.reading import read
from support.running import check, run, run_cold

VARIATIONS = [
    "@user{n} {text} https://t.co/x{n}Ab",
    "{text} order #{n}",
    "{text} bit.ly/{word} u/{word} \uff20{word}",
    "{text}  www.shop{n}.com/a?b=c",
    "@名前_{n}: {text}!!",
    "{text} \u2014 ann{n}@mail.org",
    "{text} \u0663{n}",
]


def distinct_texts(count):
    rng = random.Random(0)
    return list(dict.fromkeys(" ".join(rng.sample(FILLER, 5)) for _ in range(2 * count)))[:count]


def split(tmp_path, rows, header=("text", "label"), **settings):
    reading, findings = read(write_csv(tmp_path / "train.csv", [header, *rows]), **settings), Findings()
    train = reading.dataset.splits["train"]
    held = choose_holdout(train, np.zeros(len(train), bool), Settings(**settings), findings).scored
    sides = ([row for row, is_held in zip(rows, held, strict=True) if is_held == side] for side in (False, True))
    return *sides, " ".join(map(str, findings.warnings))


@pytest.mark.parametrize("variation", VARIATIONS)
def test_near_repeats_stay_on_one_side(tmp_path, variation):
    rows = [
        (
            variation.format(n=8 * source + copy, word="abcdefgh"[copy] * 3, text=text.upper() if copy % 2 else text),
            "ab"[source % 2],
            source,
        )
        for source, text in enumerate(distinct_texts(30))
        for copy in range(8)
    ]
    train, val, warnings = split(tmp_path, rows, ("text", "label", "source"))
    assert len(val) == 24 and not warnings and {row[2] for row in train}.isdisjoint(row[2] for row in val)


def test_texts_without_a_word_are_not_repeats_of_each_other(tmp_path):
    _, val, warnings = split(tmp_path, [(f"https://a.org/{n}", "ab"[n % 2]) for n in range(100)])
    assert len(val) == 10 and not warnings


def test_texts_that_are_all_near_repeats_are_split_with_a_warning(tmp_path):
    _, val, warnings = split(tmp_path, [(f"{n % 5} stars, order {n}", "ab"[n % 5 > 2]) for n in range(100)])
    assert len(val) == 10 and "a few templates" in warnings


@pytest.mark.slow
def test_the_split_is_the_same_in_every_process(tmp_path, bert):
    path = write_csv(tmp_path / "a.csv", [("text", "label"), *((text, text[0]) for text in distinct_texts(60))])
    plans = [run_cold("check", path, model_name=bert, env={"PYTHONHASHSEED": seed}).ok().stdout for seed in (1, 2)]
    assert plans[0] == plans[1]


def test_near_repeats_and_groups_that_cross_files_are_left_out(tmp_path, bert):
    header = ("text", "label", "user")
    write_csv(tmp_path / "train.csv", [header, ("@a late 1", "a", "ann"), ("rude", "b", "bo"), ("slow", "b", "")])
    rows = [("@b Late 22", "a", "cy"), ("RUDE", "b", ""), ("late http://a.b", "a", "di"), ("new", "a", " bo")]
    write_csv(tmp_path / "val.csv", [header, *rows])
    report = check(tmp_path, model_name=bert, group_col="user")
    assert report["repeated_rows"] == {"val": 4} and "4 rows (2, 3, 4, 5)" in str(report["warnings"])
    assert "No column 'usr'. Did you mean 'user'?" in read(tmp_path, group_col="usr").errors


@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from("abc")), min_size=4, max_size=60), st.integers(0, 9))
@pytest.mark.slow
def test_a_group_stays_on_one_side_and_no_label_is_used_up(tmp_path_factory, cells, seed):
    rows = [(text, label, f"user {user}") for text, (user, label) in zip(distinct_texts(60), cells, strict=False)]
    options = {"group_col": "user", "random_state": seed}
    train, val, _ = split(tmp_path_factory.mktemp("groups"), rows, ("text", "label", "user"), **options)
    assert {row[2] for row in train}.isdisjoint(row[2] for row in val)
    assert {row[1] for row in train} == {row[1] for row in rows}


def test_a_text_that_every_group_has_does_not_prevent_holding_out(tmp_path):
    rows = [(text if n % 5 else "thanks", "ab"[n % 2], n // 5) for n, text in enumerate(distinct_texts(100))]
    train, val, warnings = split(tmp_path, rows, ("text", "label", "user"), group_col="user")
    assert len(val) == 8 and not warnings and "thanks" not in [row[0] for row in val]
    assert {row[2] for row in train if row[0] != "thanks"}.isdisjoint(row[2] for row in val)


def test_a_job_holds_out_one_of_three_groups(tmp_path, out, bert):
    rows = [(text, "ab"[n % 2], n % 3) for n, text in enumerate(distinct_texts(30))]
    path = write_csv(tmp_path / "a.csv", [("text", "label", "user"), *rows])
    run("train", path, out=out, model_name=bert, epochs=0, group_col="user", id_col="user", folds=0).ok()
    held = [row["id"] for row in read_csv(out / "results/val_predictions.csv")]
    assert len(held) == 10 and len(set(held)) == 1


def test_labels_that_are_not_measured_are_named(tmp_path, bert):
    texts = distinct_texts(120)
    rows = [*((text, "big") for text in texts[:100]), *((text, "repeated") for text in texts[100:103] * 30)]
    rows += [(text, f"small {n}") for n, text in enumerate(texts[103:111])]
    report = check(write_csv(tmp_path / "a.csv", [("text", "label"), *rows]), model_name=bert, folds=0)
    (message,) = [each["message"] for each in report["warnings"] if "does not measure" in each["message"]]
    assert "'big'" not in message and all(f"'{label}'" in message for _, label in rows[100:])


def test_a_link_or_handle_in_chinese_does_not_swallow_the_text(tmp_path):
    for name, start in (("train.csv", 0), ("val.csv", 100)):
        rows = [(f"看https://t.co/abc{chr(0x4E00 + start + n)}@ann很好", "ab"[n % 2]) for n in range(20)]
        write_csv(tmp_path / name, [("text", "label"), *rows])
    assert not read(tmp_path).warnings


def test_a_share_that_is_far_off_is_warned_of(tmp_path):
    rows = [(text, "ab"[n % 2], n // 100) for n, text in enumerate(distinct_texts(200))]
    *_, warnings = split(tmp_path, rows, ("text", "label", "user"), group_col="user")
    assert "100 of the 200 rows" in warnings and "'user'" in warnings
    rows = [(f"{'set alarm' if n % 2 else 'pay'} {n}", "ab"[n % 2]) for n in range(400)]
    assert "1 of the 410 rows" in split(tmp_path, rows + [(text, "a") for text in distinct_texts(10)])[2]


@pytest.mark.parametrize("seed", range(5))
def test_a_stratified_tenth_is_held_out_and_no_label_is_used_up(tmp_path, seed):
    labels = ["a"] * 200 + ["b"] * 50 + [f"lone {n}" for n in range(20)]
    _, held, _ = split(tmp_path, [(f"text {n}", label) for n, label in enumerate(labels)], random_state=seed)
    assert Counter(label for _, label in held) == {"a": 20, "b": 5}


def test_repeated_texts_stay_on_one_side(tmp_path):
    rows = [(form.format(n), "ab"[n % 2]) for n in range(100) for form in ("text {}", "Text  {}", "text {}")]
    _, held, _ = split(tmp_path, rows, random_state=0)
    assert list(Counter(text.split()[1] for text, _ in held).values()) == [3] * 10
