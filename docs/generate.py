"""`make docs`: writes the tables of reference.md, and the types of the Python functions' arguments."""

import json
import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from bertsmith.cli.reference import reference
from bertsmith.settings.by_target import BY_TARGET_KEYS
from bertsmith.settings.reference import describe, groups
from bertsmith.settings.schema import EVALUATE_KEYS, SIDE_KEYS, Settings

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
TYPED_MODULE = ROOT / "code/bertsmith/settings/typed.py"
FACTS = reference()
AWS_COMMANDS = ("submit", "deploy", "transform")

TYPED_INTRODUCTION = '''\
"""The settings as keyword arguments, for type checkers. Generated from schema.py by `make docs`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

Text = str | os.PathLike[str]
Columns = str | int | Sequence[str | int]


class Frame(Protocol):
    """A pandas or Polars DataFrame, an Arrow table, or anything else with Arrow's stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...
'''


def table(heading, meanings):
    rows = (f"| `{name}` | {meaning} |" for name, meaning in meanings.items())
    return "\n".join([f"| {heading} | Meaning |", "| --- | --- |", *rows])


def commands():
    on_aws = [command for command in FACTS.commands if command.name in AWS_COMMANDS]
    aws_flags = [flag for flag in on_aws[0].flags if all(flag in command.flags for command in on_aws)]
    for command in FACTS.commands:
        yield from command_section(command, aws_flags if command in on_aws else [])
    yield "### Flags for AWS"
    yield table("Flag", {flag.name: flag.meaning for flag in aws_flags})


def command_section(command, aws_flags):
    """Settings and the flags for AWS have tables of their own."""
    settings = {flag for group in FACTS.commands[0].groups if group.are_settings for flag in group.flags}
    own_settings = [flag for flag in command.flags if flag in settings]
    sentences = [f"`bertsmith {command.name} {command.usage}`", command.summary]
    if len(own_settings) == len(settings):
        sentences.append("It takes every [setting](#settings).")
    elif own_settings:
        names = ", ".join(f"`{flag.name}`" for flag in own_settings)
        sentences.append(f"It takes the [settings](#settings) {names}.")
    if aws_flags:
        sentences.append("The [flags for AWS](#flags-for-aws) apply too.")

    meanings = {operand.name: operand.meaning for operand in command.operands}
    for flag in command.flags:
        if flag not in settings and flag not in aws_flags:
            variables = FACTS.server_variables[flag.name] if command.name == "serve" else []
            meanings["`, `".join([flag.name, *variables])] = flag.meaning
    return [f"### {command.name}", sentences[0], " ".join(sentences[1:]), table("Argument", meanings)]


def setting_sections():
    for title, keys in groups().items():
        yield f"### {title.capitalize()}"
        yield table("Setting", {key: describe(Settings.model_fields[key]) for key in keys})


def page():
    """The page as it stands, with fresh text between each `<!-- name -->` and its `<!-- end -->`."""
    parts = {
        "commands": commands(),
        "settings": setting_sections(),
        "variables": [table("Variable", FACTS.variables)],
        "files": [
            table("In `model/`", FACTS.model_files),
            table("In `results/`", FACTS.result_files),
            table("From `evaluate`", FACTS.evaluation_files),
        ],
        "statuses": [table("Status", FACTS.exit_statuses)],
    }

    def fill(match):
        return "\n\n".join([f"<!-- {match[1]} -->", *parts[match[1]], "<!-- end -->"])

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, PAGE.read_text(encoding="utf-8"), flags=re.DOTALL)


def typed_module():
    others = [key for key in Settings.model_fields if key not in EVALUATE_KEYS]
    evaluate = typed_dict("EvaluateSettings", "TypedDict", EVALUATE_KEYS)
    return TYPED_INTRODUCTION + evaluate + typed_dict("TrainSettings", "EvaluateSettings", others)


def typed_dict(name, base, keys):
    lines = (f"    {key}: {setting_type(key)} | None\n" for key in keys)
    return f"\n\nclass {name}({base}, total=False):\n{''.join(lines)}"


def setting_type(key):
    if key == "targets":
        return "Columns | Mapping[str, str]"
    if key in SIDE_KEYS:
        return "Text | Frame"
    own = "Mapping[str, str]" if key == "label_map" else argument_type(Settings.model_fields[key].annotation)
    return f"{own} | Mapping[str, {own}]" if key in BY_TARGET_KEYS else own


def argument_type(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        return argument_type(next(each for each in arguments if each is not NoneType))
    if origin is Literal:
        return f"Literal{json.dumps(arguments)}"
    if origin is tuple:
        return "Columns"
    if origin is dict:
        return f"dict[str, {argument_type(arguments[1])}] | Literal[0]"
    return "Text" if annotation is str else annotation.__name__


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    TYPED_MODULE.write_text(typed_module(), encoding="utf-8")
