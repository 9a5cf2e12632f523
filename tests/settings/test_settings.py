import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.cli.parsing import parse
from bertsmith.errors import Findings
from bertsmith.planning.defaults import default_lr
from bertsmith.settings.literals import parse_list
from bertsmith.settings.resolve import merge
from bertsmith.settings.schema import Settings
from bertsmith.tasks import TASKS
from support.data import messages, write_folder, write_job, write_messages
from support.running import run, run_cold


def resolve(**values):
    findings = Findings()
    settings = merge({"hyperparameters": values}, findings).settings
    return settings, [str(error) for error in findings.errors], [str(warning) for warning in findings.warnings]


@pytest.mark.parametrize("value", ["False", "false", False, "0", 0, "no", '"False"', '"\\"false\\""', " FALSE "])
def test_a_switch_is_off_in_every_encoding(value):
    settings, errors, _ = resolve(multi_label=value)
    assert settings.multi_label is False
    assert not errors


@pytest.mark.parametrize("value", ["True", "true", True, "1", "yes", '"True"'])
def test_a_switch_is_on_in_every_encoding(value):
    assert resolve(multi_label=value)[0].multi_label is True


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("multi_label", "maybe", "true or false"),
        ("epochs", "2.5", "whole number"),
        ("epochs", True, "whole number"),
        ("lr", "nan", "finite"),
        ("lr", "-1", "greater than 0"),
        ("lr", "1/3", "number"),
        ("lr_schedule", '"cosine"', "warmup_cosine"),
        ("label_col", "['a', 'b", "list"),
        ("label_col", "[]", "at least one"),
        ("model_name", ["a"], "single value"),
    ],
)
def test_a_bad_value_is_named_with_its_key_and_origin(key, value, reason):
    (error,) = resolve(**{key: value})[1]
    assert key in error and "hyperparameters" in error and reason in error


def test_json_quoting_is_removed_before_validation():
    assert resolve(lr_schedule='"warmup_cosine"')[0].lr_schedule == "warmup_cosine"
    assert "is 'cosine' " in resolve(lr_schedule='"cosine"')[1][0]


@pytest.mark.parametrize(
    "value", ["['urgent', 'spam']", '["urgent", "spam"]', ["urgent", "spam"], json.dumps('["urgent", "spam"]')]
)
def test_columns_are_read_in_every_encoding(value):
    assert resolve(label_col=value)[0].label_col == ("urgent", "spam")


def test_a_value_is_never_evaluated(tmp_path):
    code = f"[open({str(tmp_path / 'ran')!r}, 'w')]"
    resolve(label_col=code, epochs=code, multi_label=code)
    assert not (tmp_path / "ran").exists()


def test_values_keep_their_declared_type():
    settings, errors, _ = resolve(run_text="1.10", epochs='"32"', max_steps="3.0", lr="5e-05", label_col="0")
    assert not errors
    assert (settings.run_text, settings.epochs, settings.max_steps, settings.lr) == ("1.10", 32, 3, 5e-5)
    assert settings.label_col == ("0",)


@pytest.mark.parametrize("nothing", [None, "None", "null", ""])
def test_none_means_the_default_except_for_the_schedule(nothing):
    settings, errors, _ = resolve(finetuned_model=nothing, random_state=nothing, lr_schedule=nothing)
    assert not errors
    assert (settings.finetuned_model, settings.random_state, settings.lr_schedule) == (None, 42, "none")


def test_unknown_keys():
    platform = {"sagemaker_program": '"train.py"', "_tuning_objective_metric": "val_loss"}
    _, errors, warnings = resolve(epoch="3", learning_rate="1", team="search", **platform)
    assert [error.split()[-1] for error in errors] == ["epochs?", "lr?"]
    assert len(warnings) == 1 and "'team'" in warnings[0]


@pytest.mark.parametrize("origin", ["flag", "argument"])
@pytest.mark.parametrize(("key", "advice"), [("lora", "lora_rank?"), ("team", "Remove"), ("eval_batch_size", "Remove")])
def test_an_unknown_flag_or_argument_is_an_error(origin, key, advice):
    merge({origin: {key: "8"}}, findings := Findings())
    assert [advice in error.message for error in findings.errors] == [True] and not findings.warnings


def test_the_config_file_is_read_beside_the_data_too(tmp_path, bert):
    write_messages(tmp_path / "tickets.csv", messages(30))
    config = json.dumps({"epochs": 7, "model_name": str(bert), "team": "search"})
    (tmp_path / "training_config.json").write_text(config)
    assert "epochs = 7 (training_config.json)" in run("check", tmp_path).ok().stdout
    run("check", tmp_path, lora=8).refused("Unknown setting 'lora' (flag)", "lora_rank")
    (tmp_path / "config").mkdir()
    (tmp_path / "config/training_config.json").write_text(config)
    run("check", tmp_path).ok()
    (tmp_path / "config/training_config.json").write_text('{"epochs": 2}')
    run("check", tmp_path).refused("Differs from config/training_config.json")


def test_later_sources_win_and_the_log_opens_with_each_origin(tmp_path, bert):
    channel = write_folder(write_job(tmp_path, {"epochs": "2", "lr": "0.02"}))
    (channel / "config").mkdir()
    config = {"epochs": 1, "lr": 0.01, "warmup_steps": 1, "model_name": str(bert)}
    (channel / "config/training_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    log = run("check", "--lr=0.03", env={"SAGEMAKER_BASE_DIR": tmp_path}).ok().stdout
    assert log.startswith("Settings:")
    for line in ("warmup_steps = 1 (training_config.json)", "epochs = 2 (hyperparameters)", "lr = 0.03 (flag)"):
        assert line in log


def test_a_broken_config_file_is_the_only_fault_reported(data):
    (data / "config").mkdir()
    (data / "config/training_config.json").write_text('{"epochs": 3,}')
    result = run("check", data).refused("training_config.json", "line 1")
    assert result.stderr.count("Error") == 1


@given(st.lists(st.text()), st.sampled_from([repr, json.dumps, lambda items: json.dumps(items, ensure_ascii=False)]))
def test_a_list_reads_back_however_it_was_written(items, write):
    assert parse_list(write(items)) == items


@given(st.text(alphabet="[](){}'\"\\, aux10\n"))
def test_no_text_crashes_the_list_parser(text):
    items = parse_list(text)
    assert items is None or all(isinstance(item, str) for item in items)


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("['a' 'b']", ["a", "b"]),
        ("[1. 0. 1.]", ["1.", "0.", "1."]),
        ("[007, 1.10]", ["007", "1.10"]),
        ("[card arrival, what's up]", ["card arrival", "what's up"]),
        ("('a',)", ["a"]),
        ("(other)", None),
        ("[a] or [b]", None),
    ],
)
def test_lists_as_numpy_and_people_write_them(text, items):
    assert parse_list(text) == items


@pytest.mark.parametrize(
    ("width", "rows", "lr"), [(384, 500, 1.5e-4), (384, 9000, 7.5e-5), (768, 10**6, 2e-5), (1024, 5000, 2e-5)]
)
def test_the_default_rate_follows_the_model_and_the_rows(width, rows, lr):
    assert default_lr(Settings(), TASKS["classification"], width, rows) == lr


@pytest.mark.parametrize(
    ("words", "data", "flags"),
    [
        (["--lr", "-1e-3", "x.csv", "--run_text=a b"], "x.csv", {"lr": "-1e-3", "run_text": "a b"}),
        (["--unknown", "a b", "x.csv", "--epochs", "1", "--epochs=2"], "x.csv", {"unknown": "a b", "epochs": "2"}),
        (["--spot", "x.csv", "--dry-run"], "x.csv", {"spot": "true", "dry_run": "true"}),
        (
            ["--spot", "False", "--delimiter", "-", "--val-file", ""],
            None,
            {"spot": "False", "delimiter": "-", "val_file": ""},
        ),
    ],
)
def test_flags_in_any_order_and_with_any_value(words, data, flags):
    options, given = parse(["submit", *words])
    assert (options.data and str(options.data), given) == (data, flags)


def test_two_dashes_as_a_value_and_before_the_data():
    assert parse(["check", "--label-separator=--"])[1] == {"label_separator": "--"}
    options, flags = parse(["check", "--", "--odd.csv"])
    assert (str(options.data), flags) == ("--odd.csv", {})


def test_a_flag_without_its_value_is_named(data):
    run_cold("check", data, "--multi-label", "--epochs", "1").refused("--multi-label needs a value")


def test_a_task_must_be_in_the_registry(data):
    run("check", data, task="nre").refused(
        "task is 'nre' (flag), but must be 'classification', 'regression', 'ner', "
        "'multi_target', 'masked_lm' or 'causal_lm'."
    )
