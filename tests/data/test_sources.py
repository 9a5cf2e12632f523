"""Which files make up each split."""

import cProfile
import json
import pstats
from pathlib import Path

import pytest

from support.data import messages, read_csv, read_json, write_job, write_messages
from support.forms import FORMS, delimited, save
from support.reading import read
from support.running import run


def part(number):
    return [["text", "label"], [f"late {number}", "a"], [f"rude {number}", "b"]]


BOTH = ["late 0", "rude 0", "late 1", "rude 1"]


@pytest.mark.parametrize(
    ("names", "data", "settings"),
    [
        (["train/a.csv", "train/deep/b.csv"], ".", {}),
        (["part-0.csv", "part-1.csv"], ".", {}),
        (["train-00000-of-00002.csv", "train-00001-of-00002.csv"], ".", {}),
        (["april.csv", "may.csv"], ".", {"train_file": "*.csv"}),
        (["april.csv", "may.csv"], "*.csv", {}),
        (["months/april.csv", "months/may.csv"], ".", {"train_file": "months"}),
    ],
)
def test_parts(tmp_path, names, data, settings):
    for number, name in enumerate(names):
        path = save(tmp_path / name, delimited(part(number)))
    for junk in ("_SUCCESS", ".DS_Store", "~$lock.csv", f"{path.name}.sagemaker-uploaded"):
        save(path.with_name(junk), b"\0\1")
    assert read(tmp_path / data, **settings).texts() == BOTH


def test_parts_may_differ_in_form_and_a_fault_names_its_part(tmp_path):
    save(tmp_path / "train/a.parquet", FORMS["table.parquet"](part(0)))
    save(tmp_path / "train/b.csv", delimited([row[::-1] for row in [*part(1), ["", "a"]]], delimiter=";"))
    save(tmp_path / "train/c.csv", b"")
    result = read(tmp_path)
    assert result.texts() == BOTH
    assert [(fault.file, fault.row) for fault in result.findings.warnings] == [("train/b.csv", 4)]
    save(tmp_path / "train/d.csv", "txt,label\nx,a\n")
    assert "train/d.csv: No column 'text'. Did you mean 'txt'?" in read(tmp_path).errors


def test_default_names_in_any_format(tmp_path):
    save(tmp_path / "train.jsonl", FORMS["lines.jsonl"](part(0)))
    save(tmp_path / "validation.xlsx", FORMS["book.xlsx"](part(1)))
    assert read(tmp_path).texts() + read(tmp_path).texts("val") == BOTH
    save(tmp_path / "train.tsv", delimited(part(2), delimiter="\t"))
    assert "Set train_file" in read(tmp_path).errors


def test_a_glob_leaves_out_the_other_files_of_the_job(tmp_path):
    save(tmp_path / "april.csv", delimited(part(0)))
    save(tmp_path / "val.csv", delimited(part(1)))
    save(tmp_path / "labels.csv", "b\na\n")
    result = read(tmp_path, train_file="*.csv")
    assert result.texts() + result.texts("val") == BOTH
    assert "val" not in read(tmp_path, train_file="val.csv").dataset.splits


def test_a_name_that_looks_like_a_glob_or_a_section(tmp_path):
    assert read(save(tmp_path / "tickets [old] #2.csv", delimited(part(0)))).texts() == BOTH[:2]


def test_a_missing_file_gets_the_nearest_name(tmp_path):
    save(tmp_path / "trian.csv", delimited(part(0)))
    save(tmp_path / "notes.csv", delimited(part(1)))
    assert "Did you mean 'trian.csv'?" in read(tmp_path).errors


def test_separate_channels_are_read_and_never_written(tmp_path, bert):
    modes = {name: {"TrainingInputMode": "FastFile"} for name in ("training", "validation", "test", "other")}
    channels = write_job(tmp_path, {"model_name": str(bert), "epochs": "1"}, inputdataconfig=modes).parent
    rows = [["text", "label"], *([text, labels[0]] for text, labels in messages(30))]
    save(channels / "training/train.csv.gz", FORMS["packed.csv.gz"](rows))
    write_messages(channels / "validation/a.csv", messages(4, 1))
    write_messages(channels / "validation/b.csv", messages(5, 2))
    save(channels / "test/new.jsonl", json.dumps({"text": "why"}))
    write_messages(channels / "other/a.csv", messages(4, 3))

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in channels.rglob("*")}

    before, scratch = snapshot(), tmp_path / "scratch"
    scratch.mkdir()
    result = run("train", env={"SAGEMAKER_BASE_DIR": tmp_path, "TMPDIR": scratch}).ok()
    assert read_json(tmp_path / "output/data/metrics.json")["rows"] == {"train": 30, "val": 9, "test": 1}
    assert read_csv(tmp_path / "output/data/val_predictions.csv")[-1]["file"] == "validation/b.csv"
    assert "channel 'other'" in result.stdout
    assert snapshot() == before
    assert not list(scratch.glob("bertsmith*"))


def test_a_second_run_in_the_same_folder_sees_a_new_label(tmp_path, out, bert):
    for labels in (["late", "wrong"], ["late", "today", "wrong"]):
        path = save(
            tmp_path / "train.csv", delimited([["text", "label"], *([f"why {label}", label] for label in labels)])
        )
        run("train", path, out=out, model_name=bert, epochs=1).ok()
        assert read_json(out / "model/bertsmith.json")["labels"] == list(labels)
        assert read_json(out / "results/metrics.json")["rows"]["train"] == len(labels)


@pytest.mark.parametrize("name", ["license_renewal.csv", "readme_feedback.txt", "license.csv", "license/a.csv"])
def test_only_real_readme_and_license_files_are_skipped(tmp_path, name):
    save(tmp_path / "train/billing.csv", delimited(part(0)))
    save(tmp_path / "train" / name, delimited(part(1)))
    for paper in ("README", "readme.txt", "README.md", "LICENSE.txt", "LICENSE-MIT"):
        save(tmp_path / "train" / paper, "Some words.")
    assert read(tmp_path).texts() == BOTH


def test_unused_data_files_are_named(tmp_path):
    for number, name in enumerate(["train.csv", "train2.csv", "val.csv", "val_sample.csv", "test.csv"]):
        save(tmp_path / name, delimited(part(number)))
    save(tmp_path / "names.txt", "a\nb\n")
    result = read(tmp_path, label_file="names.txt")
    assert "more training data: 'train2.csv'. Set train_file" in result.errors
    assert "Not used: 'test.csv', 'val_sample.csv'." in result.notes
    assert read(tmp_path, train_file="train.csv").texts() == BOTH[:2]
    assert "Not used" not in read(tmp_path / "train.csv").notes
    assert read(tmp_path, train_file="train*").texts() == BOTH


def test_the_training_file_in_another_format_is_no_further_part(tmp_path):
    save(tmp_path / "train.csv", delimited(part(0)))
    save(tmp_path / "train.xlsx", FORMS["book.xlsx"](part(0)))
    result = read(tmp_path)
    assert result.texts() == BOTH[:2] and "Not used: 'train.xlsx'" in result.notes


def test_a_label_in_the_names_of_partition_folders(tmp_path):
    for text, label in {"late": "a%2Fb", "rude": "c", "odd": "__HIVE_DEFAULT_PARTITION__"}.items():
        save(tmp_path / f"train/label={label}/0.parquet", FORMS["table.parquet"]([["text"], [text]]))
    result = read(tmp_path)
    assert (result.texts(), result.classes()) == (["late", "rude"], ["a/b", "c"])


def test_the_working_directory_never_stands_in_without_a_word(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "train.csv", delimited(part(0)))
    save(tmp_path / "march/notes.csv", delimited(part(1)))
    assert "No such file in march" in read(Path("march/train.csv")).errors
    assert "the one in the working directory is used" in read(Path("march"), train_file="train.csv").warnings
    assert "working directory" not in read(Path("march"), train_file="./train.csv").warnings
    assert "working directory" not in read(Path(), train_file="train.csv").warnings
    assert "working directory" not in read(Path("march"), train_file="notes.csv").warnings


def test_the_work_grows_in_line_with_the_number_of_files(tmp_path):
    def calls(count):
        for number in range(count):
            save(tmp_path / f"{count}/train/{number}.csv", delimited(part(number)))
        (profile := cProfile.Profile()).runcall(read, tmp_path / str(count))
        return pstats.Stats(profile).total_calls

    assert calls(800) < 8.5 * calls(100)
