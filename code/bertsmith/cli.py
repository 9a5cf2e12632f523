"""Commands and flags."""

import argparse
import io
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel

from bertsmith import __version__, stopping
from bertsmith.aws import container, script
from bertsmith.aws.options import InstanceOptions, SubmitOptions
from bertsmith.faults import JobError, as_job_error
from bertsmith.layout import local_outputs
from bertsmith.log import complain
from bertsmith.serving.options import Options
from bertsmith.settings.reference import describe
from bertsmith.settings.schema import READING_KEYS, Settings
from bertsmith.settings.values import SWITCH_WORDS
from bertsmith.startup import prepare_process

DATA_HELP = "a training file, or a folder with train.csv; without it, the SageMaker job in /opt/ml"
MODEL_HELP = "the model/ folder that training wrote, or its model.tar.gz"
OWN_FLAGS = ("--help", "--json", "--out")
AFTER_A_STOP = {
    "predict": "The predictions are not complete.",
    "serve": "The server has shut down.",
    "submit": "No job was started.",
}
BARE_FLAGS = ("--spot", "--dry-run")


def build_parser() -> argparse.ArgumentParser:
    description = "Train and serve text classifiers and language models."
    parser = argparse.ArgumentParser(prog="bertsmith", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"bertsmith {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(name: str, operands: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, usage=f"%(prog)s {operands} [options]", allow_abbrev=False)

    train = command("train", "[DATA]", "check the job, then train")
    train.add_argument("--out", metavar="DIR", type=Path, help="where model/, results/ and checkpoints/ go")
    check = command("check", "[DATA]", "only check the job; loads no weights")
    check.add_argument("--json", action="store_true", help="report as JSON")
    _list_flags(check, InstanceOptions, InstanceOptions.model_fields, title="SageMaker")
    for each in (train, check):
        each.add_argument("data", metavar="DATA", nargs="?", type=Path, help=DATA_HELP)
        _list_flags(each, Settings, Settings.model_fields)

    predict = command("predict", "MODEL FILE", "one prediction for each row of a file")
    predict.add_argument("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    predict.add_argument("file", metavar="FILE", help="in any form that training reads, or plain text; - for stdin")
    predict.add_argument("--out", metavar="FILE", type=Path, help="default: standard output")
    predict.add_argument("--format", metavar="csv|jsonl", help="default: by the name of --out, or csv")
    predict.add_argument("--max-new-tokens", metavar="N", help="for a causal language model; default: 50")
    _list_flags(predict, Settings, READING_KEYS, "The columns default to those that the model was trained on.")

    serve = command("serve", "[MODEL]", "answer over HTTP, as a SageMaker endpoint")
    serve.add_argument("model", metavar="MODEL", nargs="?", type=Path, help=f"{MODEL_HELP}; default: /opt/ml/model")
    _list_flags(serve, Options, Options.model_fields)

    submit = command("submit", "DATA", "check the job, run it on SageMaker, and fetch the model")
    submit.add_argument(
        "data", metavar="DATA", nargs="?", type=Path, help="a training file, or a folder with train.csv"
    )
    submit.add_argument("--out", metavar="DIR", type=Path, help="where model/ and results/ go; default: out/JOB")
    _list_flags(submit, SubmitOptions, SubmitOptions.model_fields, title="SageMaker")
    _list_flags(submit, Settings, Settings.model_fields)
    return parser


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, object]]:
    """Returns the settings' flags apart. Unknown ones are among them, to be judged like any other key."""
    parser = build_parser()
    flags: dict[str, object] = {}
    rest, words = list(arguments[:1]), list(arguments[1:])
    while words:
        word = words.pop(0)
        name, equals, value = word.partition("=")
        if not name.startswith("--") or name in OWN_FLAGS:
            rest.append(word)
        elif name in BARE_FLAGS and not equals and not (words and words[0].lower() in SWITCH_WORDS):
            flags[name[2:].replace("-", "_")] = "true"
        elif equals or (words and not words[0].startswith("--")):
            flags[name[2:].replace("-", "_")] = value if equals else words.pop(0)
        else:
            parser.error(f"{name} needs a value, as in --multi-label true")
    options = parser.parse_args(rest)
    if options.command == "train" and options.data and not options.out:
        parser.error("train DATA needs --out DIR")
    return options, flags


def main(arguments: Sequence[str] | None = None) -> int:
    stopping.listen(answers=False)
    options, flags = parse(sys.argv[1:] if arguments is None else arguments)
    stopping.listen(answers=options.command == "train")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label must not crash an ASCII terminal
    is_job = options.command == "train" and options.data is None
    try:
        if is_job:
            container.report_failure(None)
            if script.is_asked_for():
                return script.run_script()
        return _run(options, flags)
    except stopping.Stop:
        failure: JobError = stopping.Stopped(AFTER_A_STOP.get(options.command))
    except Exception as error:
        if isinstance(error, BrokenPipeError) and options.command == "predict":  # as after `| head`
            return 128 + signal.SIGPIPE
        failure = as_job_error(error)
    complain(str(failure))
    if is_job:
        container.report_failure(str(failure))
    return failure.status


def _run(options: argparse.Namespace, flags: dict[str, object]) -> int:
    prepare_process()
    from bertsmith.commands import checking, training, using

    match options.command:
        case "check":
            return checking.check(options.data, flags, options.json)
        case "predict":
            return using.predict(options.model, options.file, options.out, flags)
        case "serve":
            return using.serve(options.model, flags)
        case "submit":
            from bertsmith.commands.submitting import submit

            return submit(options.data, options.out, flags)
    return training.train(options.data, local_outputs(options.out) if options.out else container.job_outputs(), flags)


def _list_flags(
    command: argparse.ArgumentParser,
    schema: type[BaseModel],
    keys: Iterable[str],
    remark: str = "",
    title: str = "settings",
) -> None:
    """Only for --help: `parse` takes these flags out before argparse sees them."""
    group = command.add_argument_group(title, remark or None)
    for key in keys:
        explanation = describe(schema.model_fields[key]).replace("%", "%%").replace("`", "")
        explanation = re.sub(r"\[(.*?)\]\((.*?)\)", r"\1 (docs/\2)", explanation)
        group.add_argument("--" + key.replace("_", "-"), metavar="VALUE", default=argparse.SUPPRESS, help=explanation)
