"""`--help`, `--help-all`, and the facts that the manual's reference is made from."""

import re
import shlex
from pathlib import Path

import pytest

import bertsmith
from bertsmith.cli.commands import COMMANDS
from bertsmith.cli.parsing import parse
from bertsmith.cli.reference import reference
from bertsmith.settings.schema import Settings
from support.running import run, run_cold


def listed_flags(text):
    return re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_on_two_screens_and_help_all_has_every_flag(name):
    short = run(name, "--help", env={"COLUMNS": 80}).ok().stdout
    assert len(short.splitlines()) <= 2 * 24 and max(map(len, short.splitlines())) <= 80
    assert f"example:\n  bertsmith {name} " in short and "--help-all" in short
    every = listed_flags(run(name, "--help-all").ok().stdout)
    assert every == [flag.name for flag in COMMANDS[name].flags] and len(set(every)) == len(every)
    assert set() < set(listed_flags(short)) < set(every)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_use_only_the_commands_flags(name):
    known = {flag.name for flag in COMMANDS[name].flags}
    for example in COMMANDS[name].examples:
        _, flags = parse([name, *shlex.split(example)])
        assert {"--" + key.replace("_", "-") for key in flags} <= known


def test_the_reference_has_every_variable_that_the_source_names():
    source = "".join(path.read_text() for path in Path(bertsmith.__file__).parent.rglob("*.py"))
    facts = reference()
    listed = {*facts.variables, *(name for names in facts.server_variables.values() for name in names)}
    between_our_processes = {"BERTSMITH_IN_SCRIPT", "BERTSMITH_PROGRESS_EVENTS"}
    assert set(re.findall(r"BERTSMITH_[A-Z_]+", source)) - listed == between_our_processes


def test_help_all_lists_each_setting_once_with_the_common_ones_first():
    text = run_cold("train", "--help-all").ok().stdout
    listed = [flag.replace("-", "_") for flag in re.findall(r"^  --([\w-]+) VALUE", text, re.MULTILINE)]
    assert sorted(listed) == sorted(Settings.model_fields)
    assert listed[:2] == ["text_col", "label_col"] and listed[-3:] == [
        "do_lower_case",
        "use_fast_tokenizer",
        "fp16_opt_level",
    ]
