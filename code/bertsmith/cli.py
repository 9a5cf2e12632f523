"""Commands and flags."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from bertsmith import __version__, stopping
from bertsmith.aws import container
from bertsmith.faults import JobError, as_job_error
from bertsmith.layout import local_outputs
from bertsmith.log import complain, silence_libraries
from bertsmith.settings.reference import describe
from bertsmith.settings.schema import Settings

DATA_HELP = "a training file, or a folder with train.csv; without it, the SageMaker job in /opt/ml"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bertsmith", description="Train a text classifier.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"bertsmith {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    summaries = {"train": "check the job, then train", "check": "only check the job; loads no weights"}
    for name, summary in summaries.items():
        command = subparsers.add_parser(name, help=summary, usage="%(prog)s [DATA] [options]", allow_abbrev=False)
        command.add_argument("data", metavar="DATA", nargs="?", type=Path, help=DATA_HELP)
        if name == "train":
            command.add_argument("--out", metavar="DIR", type=Path, help="where model/, results/ and checkpoints/ go")
        else:
            command.add_argument("--json", action="store_true", help="report as JSON")
        group = command.add_argument_group("settings")
        for key, field in Settings.model_fields.items():
            explanation = describe(field).replace("%", "%%").replace("`", "")
            group.add_argument(_flag(key), metavar="VALUE", default=argparse.SUPPRESS, help=explanation)
    return parser


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, object]]:
    """Returns the settings' flags apart. Unknown ones are among them, to be judged like any other key."""
    parser = build_parser()
    flags: dict[str, object] = {}
    rest, words = list(arguments[:1]), list(arguments[1:])
    while words:
        word = words.pop(0)
        name, equals, value = word.partition("=")
        if not name.startswith("--") or name in ("--help", "--json", "--out"):
            rest.append(word)
        elif equals or (words and not words[0].startswith("--")):
            flags[name[2:].replace("-", "_")] = value if equals else words.pop(0)
        else:
            parser.error(f"{name} needs a value, as in --multi-label true")
    options = parser.parse_args(rest)
    if options.command == "train" and options.data and not options.out:
        parser.error("train DATA needs --out DIR")
    return options, flags


def main(arguments: Sequence[str] | None = None) -> int:
    stopping.listen(answers=True)
    options, flags = parse(sys.argv[1:] if arguments is None else arguments)
    silence_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label must not crash an ASCII terminal
    is_job = options.command == "train" and options.data is None
    try:
        from bertsmith import commands  # only now that the libraries it imports have been silenced

        if options.command == "check":
            return commands.check(options.data, flags, options.json)
        if is_job:
            container.report_failure(None)
        return commands.train(
            options.data, local_outputs(options.out) if options.out else container.job_outputs(), flags
        )
    except stopping.Stop:
        failure: JobError = stopping.Stopped()
    except Exception as error:
        failure = as_job_error(error)
    complain(str(failure))
    if is_job:
        container.report_failure(str(failure))
    return failure.status


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
