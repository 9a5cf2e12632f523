"""A command's `--help`, which fits on a screen or two, and its `--help-all`."""

import re
import shutil
import textwrap
from collections.abc import Iterable

from bertsmith.aws.options import flag
from bertsmith.cli.commands import Command, Flag

MAX_WIDTH = 120
INDENT = 27  # at which the meanings start
SHORT_DEFAULT = 100  # characters; a longer one is a rule, which --help leaves out


def short_help(command: Command) -> str:
    by_name = {each.name: each for each in command.flags}
    common = [*command.own_flags, *(by_name[flag(key)] for key in command.common)]
    entries = [_entry(_spelling(each), _gist(each.meaning)) for each in common]
    closing = f"For all {len(by_name)} flags, in full: bertsmith {command.name} --help-all"
    return "\n\n".join([*_opening(command), _section("common flags", entries), closing])


def full_help(command: Command) -> str:
    sections = _opening(command)
    if command.own_flags:
        sections.append(_section("flags", _entries(command.own_flags)))
    for group in command.groups:
        remarks = [f"  {group.remark}"] if group.remark else []
        sections.append(_section(group.title, [*remarks, *_entries(group.flags)]))
    return "\n\n".join(sections)


def _opening(command: Command) -> list[str]:
    return [
        f"usage: bertsmith {command.name} {command.usage} [flags]",
        command.summary,
        _section("example", (f"  bertsmith {command.name} {example}" for example in command.examples)),
        _section("operands", (_entry(operand.name, operand.meaning) for operand in command.operands)),
    ]


def _section(title: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{title}:", *lines])


def _entries(flags: Iterable[Flag]) -> list[str]:
    return [_entry(_spelling(each), each.meaning) for each in flags]


def _spelling(each: Flag) -> str:
    return f"{each.name} {each.value}" if each.value else each.name


def _entry(name: str, meaning: str) -> str:
    width = min(shutil.get_terminal_size().columns - 1, MAX_WIDTH)
    lines = textwrap.wrap(_plain(meaning), max(width - INDENT, 20), break_on_hyphens=False, break_long_words=False)
    text = textwrap.indent("\n".join(lines), " " * INDENT)
    start = f"  {name}  "
    return start + text[len(start) :] if len(start) <= INDENT else f"  {name}\n{text}"


def _gist(meaning: str) -> str:
    """The first sentence, with the choices and the default if they are quickly said."""
    first, *others = re.split(r"(?<=\.) (?=[A-Z`])", re.sub(r"\[(.*?)\]\(.*?\)", r"\1", meaning))
    choices = [each for each in others if each.startswith("One of ")]
    defaults = [each for each in others if each.startswith("Default: ") and len(each) <= SHORT_DEFAULT]
    return " ".join([first, *choices, *defaults]).removesuffix(" Default: `false`.")


def _plain(markdown: str) -> str:
    return re.sub(r"\[(.*?)\]\((.*?)\)", r"\1 (docs/\2)", markdown.replace("`", ""))
