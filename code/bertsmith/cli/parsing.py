"""Reading the command line. argparse reads the operands, and nearly every flag is passed on as text."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, takewhile

from bertsmith import __version__
from bertsmith.aws.options import flag, read_env
from bertsmith.cli.commands import COMMANDS, Command
from bertsmith.cli.help import full_help, short_help
from bertsmith.errors import UserError
from bertsmith.process import log
from bertsmith.settings.by_target import BY_TARGET_KEYS
from bertsmith.settings.values import SWITCH_WORDS, read_any_names

OWN_FLAGS = {"--help", "--help-all", *(each.name for command in COMMANDS.values() for each in command.own_flags)}
SWITCHES = {each.name for command in COMMANDS.values() for each in command.flags if each.value is None} - OWN_FLAGS

# What a repeated flag means. For any other the last wins, so that a script's own flags can be overridden.
LIST_KEYS = ("text_col", "label_col", "numeric_cols", "categorical_cols", "model_candidates", "targets")
COMMA_KEYS = ("keep", "subnets", "security_groups")
OBJECT_KEYS = ("env", "tags", "target_recall", "label_map")


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, object]]:
    """The command with its operands and own flags, and apart from them all other flags, unknown ones too."""
    parser = _build_parser()
    try:
        flags, rest = _take_flags(_attach_values(arguments[1:]))
    except UserError as error:
        parser.error(error.fault.message)
    options, stray = parser.parse_known_args([*arguments[:1], *rest])
    if stray:
        shown = " ".join("{...}" if "{" in word else word for word in stray)  # it may be meant for --env
        parser.error(f"unrecognized arguments: {shown}. A flag takes one value, so a list has commas and no spaces.")
    if options.command == "train" and options.data and not options.out:
        parser.error("train DATA needs --out DIR")
    return options, flags


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bertsmith",
        description="Train and serve text classifiers and language models.",
        epilog="For an example and the common flags: bertsmith COMMAND --help. For every flag: --help-all.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"bertsmith {__version__}")
    parser.add_argument("--help-all", action=_Show, const=_all_help, help="show every flag of every command")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in COMMANDS.values():
        usage = f"%(prog)s {command.usage} [flags]"
        own = subparsers.add_parser(command.name, help=command.summary, usage=usage, allow_abbrev=False, add_help=False)
        _add_arguments(own, command)
    return parser


def _add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    parser.add_argument("-h", "--help", action=_Show, const=partial(short_help, command))
    parser.add_argument("--help-all", action=_Show, const=partial(full_help, command))
    for operand in command.operands:
        nargs = "?" if operand.is_optional else None
        parser.add_argument(operand.name.lower(), metavar=operand.name, nargs=nargs, type=operand.type)
    for each in command.own_flags:
        if each.value is None:
            parser.add_argument(each.name, action="store_true")
        else:
            parser.add_argument(each.name, metavar=each.value, type=each.type)


def _all_help() -> str:
    return "\n\n\n".join(map(full_help, COMMANDS.values()))


class _Show(argparse.Action):
    """Prints a text and exits, as argparse's own --help does."""

    def __init__(self, option_strings: list[str], dest: str, const: Callable[[], str], help: str | None = None) -> None:
        super().__init__(option_strings, dest, nargs=0, const=const, default=argparse.SUPPRESS, help=help)

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        log(self.const())
        parser.exit()


def _attach_values(arguments: Sequence[str]) -> list[str]:
    """argparse would take a value such as -1e-3 for a flag, and the DATA after a bare --spot for its value."""
    words = list(arguments)
    for index, (word, following) in reversed(list(enumerate(pairwise([*arguments, ""])))):
        if word in SWITCHES and following.lower() not in SWITCH_WORDS:
            words[index] += "=true"
        elif re.fullmatch("--[^=]+", word) and word not in OWN_FLAGS and re.match("-[^-]", following):
            words[index : index + 2] = [f"{word}={following}"]
    return words


def _take_flags(words: list[str]) -> tuple[dict[str, object], list[str]]:
    """All but the commands' own, by key, and the words that are left."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    before_the_dashes = takewhile(lambda word: word != "--", words)
    for name in dict.fromkeys(word.partition("=")[0] for word in before_the_dashes):
        if re.match("--[^-]", name) and name not in OWN_FLAGS:
            parser.add_argument(name, action="append")
    try:
        given, rest = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UserError(f"{error.argument_name} needs a value, as in --multi-label true") from None
    flags = {key: _one_value(key, values) for key, values in vars(given).items()}
    if "env" in flags:  # before argparse can quote the pieces of a secret that the shell took apart
        read_env(flags["env"])
    return flags, rest


def _one_value(key: str, values: list[object]) -> object:
    values = ["--" if value == [] else value for value in values]  # argparse drops a --
    if len(values) == 1:
        return values[0]
    if key in OBJECT_KEYS or (key in (*BY_TARGET_KEYS, "targets") and any("{" in str(each) for each in values)):
        raise UserError(f"{flag(key)} is given twice. Put all its names in one JSON object.")
    if key in COMMA_KEYS:
        return ",".join(map(str, values))
    if key in LIST_KEYS:
        try:
            names = [name for value in values for name in read_any_names(value)]
        except ValueError as error:
            raise UserError(f"{flag(key)} {error}.") from None
        return json.dumps(list(dict.fromkeys(names)))
    return values[-1]
