"""The command line: commands, flags and exit statuses."""

import argparse
import io
import json
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from itertools import pairwise, takewhile
from pathlib import Path

from pydantic import BaseModel

from bertsmith import __version__, stopping
from bertsmith.aws import container
from bertsmith.aws.options import DeployOptions, InstanceOptions, SubmitOptions, TransformOptions, flag, read_env
from bertsmith.errors import JobError, UserError, as_job_error
from bertsmith.files import local_outputs
from bertsmith.process import log_error, prepare_process
from bertsmith.serving.options import ServerOptions
from bertsmith.settings.reference import describe, groups
from bertsmith.settings.schema import EVALUATE_KEYS, READING_KEYS, Settings
from bertsmith.settings.values import SWITCH_WORDS, read_any_names

DATA_HELP = "a training file, or a folder with train.csv; without it, the SageMaker job in /opt/ml"
MODEL_HELP = "the model/ folder that training wrote, or its model.tar.gz"
AWS_MODEL_HELP = "the model/ folder that training wrote, a training job's name, or a model.tar.gz here or in S3"
OWN_FLAGS = ("--help", "--json", "--out", "--against")
LIST_KEYS = ("text_col", "label_col", "numeric_cols", "categorical_cols", "model_candidates")
COMMA_KEYS, OBJECT_KEYS = ("keep", "subnets", "security_groups"), ("env", "tags")
AFTER_A_STOP = {
    "predict": "The predictions are not complete.",
    "evaluate": "No results are written.",
    "serve": "The server has shut down.",
    "submit": "No job was started.",
    "deploy": "No endpoint was created or changed.",
    "transform": "No job was started.",
}
BARE_FLAGS = (
    *("--spot", "--dry-run", "--explain", "--serverless", "--delete"),
    *("--network-isolation", "--encrypt-traffic"),
)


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
    for each in (train, check):
        each.add_argument("data", metavar="DATA", nargs="?", type=Path, help=DATA_HELP)
    _list_settings(train)
    _list_settings(check, InstanceOptions)

    predict = command("predict", "MODEL FILE", "one prediction for each row of a file")
    predict.add_argument("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    predict.add_argument("file", metavar="FILE", help="in any form that training reads, or plain text; - for stdin")
    predict.add_argument("--out", metavar="FILE", type=Path, help="default: standard output")
    predict.add_argument("--explain", metavar="true", help="add the words that drove each answer")
    predict.add_argument("--engine", metavar="auto|torch|onnx|int8", help="default: ONNX on a CPU, torch on a GPU")
    _list_prediction_flags(predict)

    evaluate = command("evaluate", "MODEL FILE", "score a model on labelled rows, or compare two")
    evaluate.add_argument("model", metavar="MODEL", type=Path, help=MODEL_HELP)
    evaluate.add_argument("file", metavar="FILE", type=Path, help="labelled rows, in any form that training reads")
    evaluate.add_argument("--out", metavar="DIR", type=Path, help="where the metrics, predictions and report go")
    evaluate.add_argument("--against", metavar="MODEL", type=Path, help="another model, to compare on the same rows")
    evaluate.add_argument("--min-score", metavar="X", help="exit with status 2 if the score is lower")
    reading = [key for key in EVALUATE_KEYS if key != "min_score"]
    _list_flags(evaluate, "reading the file", Settings, reading, "These default to those of the model's training.")

    serve = command("serve", "[MODEL]", "answer over HTTP, as a SageMaker endpoint")
    serve.add_argument("model", metavar="MODEL", nargs="?", type=Path, help=f"{MODEL_HELP}; default: /opt/ml/model")
    _list_flags(serve, "server", ServerOptions, ServerOptions.model_fields)

    submit = command("submit", "DATA", "check the job, run it on SageMaker, and fetch the model")
    submit.add_argument("data", metavar="DATA", nargs="?", help="a training file or a data folder, here or in S3")
    submit.add_argument("--out", metavar="DIR", type=Path, help="where model/ and results/ go; default: out/JOB")
    _list_settings(submit, SubmitOptions)

    deploy = command("deploy", "(MODEL | --delete) --name NAME", "create, update or delete a SageMaker endpoint")
    deploy.add_argument("model", metavar="MODEL", nargs="?", help=AWS_MODEL_HELP)
    _list_flags(deploy, "SageMaker", DeployOptions, DeployOptions.model_fields)

    transform = command("transform", "MODEL DATA --out PLACE", "predict a file with a SageMaker batch transform")
    transform.add_argument("model", metavar="MODEL", help=AWS_MODEL_HELP)
    transform.add_argument("data", metavar="DATA", help="a file or a folder that predict reads, here or in S3")
    transform.add_argument("--out", metavar="PLACE", help="a file or a folder, here or in S3")
    _list_flags(transform, "SageMaker", TransformOptions, TransformOptions.model_fields)
    _list_prediction_flags(transform)
    return parser


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, object]]:
    """Returns the settings' flags apart. Unknown ones are among them, to be judged like any other key."""
    parser, words = build_parser(), _attach_values(arguments[1:])
    flag_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in dict.fromkeys(word.partition("=")[0] for word in takewhile("--".__ne__, words)):
        if re.match("--[^-]", name) and name not in OWN_FLAGS:
            flag_parser.add_argument(name, action="append")
    try:
        given, rest = flag_parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        parser.error(f"{error.argument_name} needs a value, as in --multi-label true")
    try:
        flags = {key: _one_value(key, values) for key, values in vars(given).items()}
        if "env" in flags:  # before argparse can quote the pieces of a secret that the shell took apart
            read_env(flags["env"])
    except UserError as error:
        parser.error(error.fault.message)
    options, stray = parser.parse_known_args([*arguments[:1], *rest])
    if stray:
        shown = " ".join("{...}" if "{" in word else word for word in stray)  # it may be meant for --env
        parser.error(f"unrecognized arguments: {shown}. A flag takes one value, so a list has commas and no spaces.")
    if options.command == "train" and options.data and not options.out:
        parser.error("train DATA needs --out DIR")
    return options, flags


def _one_value(key: str, values: list[object]) -> object:
    """A repeated flag adds to a list. Otherwise the last wins, so that a script's own flags can be overridden."""
    values = ["--" if value == [] else value for value in values]  # argparse drops a --
    if len(values) > 1 and key in OBJECT_KEYS:
        raise UserError(f"{flag(key)} is given twice. Put all its names in one JSON object.")
    if len(values) > 1 and key in COMMA_KEYS:
        return ",".join(map(str, values))
    if len(values) > 1 and key in LIST_KEYS:
        try:
            return json.dumps(list(dict.fromkeys(name for value in values for name in read_any_names(value))))
        except ValueError as error:
            raise UserError(f"{flag(key)} {error}.") from None
    return values[-1]


def _attach_values(arguments: Sequence[str]) -> list[str]:
    """argparse would take a value such as -1e-3 for a flag, and the DATA after a bare --spot for its value."""
    words = list(arguments)
    for index, (word, following) in reversed(list(enumerate(pairwise([*arguments, ""])))):
        if word in BARE_FLAGS and following.lower() not in SWITCH_WORDS:
            words[index] += "=true"
        elif re.fullmatch("--[^=]+", word) and word not in OWN_FLAGS and re.match("-[^-]", following):
            words[index : index + 2] = [f"{word}={following}"]
    return words


def main(arguments: Sequence[str] | None = None) -> int:
    stopping.listen(acknowledge=False)
    options, flags = parse(sys.argv[1:] if arguments is None else arguments)
    stopping.listen(acknowledge=options.command == "train")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label must not crash an ASCII terminal
    is_job = options.command == "train" and options.data is None
    try:
        if is_job:
            container.report_failure(None)
            container.download_to_volume()
            if container.is_script_mode():
                return container.run_script()
        return _run(options, flags)
    except stopping.Stop:
        failure: JobError = stopping.Stopped(AFTER_A_STOP.get(options.command))
    except Exception as error:
        if isinstance(error, BrokenPipeError) and options.command == "predict":  # as after `| head`
            return 128 + signal.SIGPIPE
        failure = as_job_error(error)
    log_error(str(failure))
    if is_job:
        container.report_failure(str(failure))
    container.report_exit_message(str(failure))
    return failure.status


def _run(options: argparse.Namespace, flags: dict[str, object]) -> int:
    prepare_process()
    if options.command not in ("predict", "serve") and not find_spec("transformers"):
        raise UserError(f"{options.command} needs the full image. The serving image can only predict and serve.")
    match options.command:
        case "check":
            from bertsmith.commands.check import check

            return check(options.data, flags, options.json)
        case "predict":
            from bertsmith.commands.predict import predict

            return predict(options.model, options.file, options.out, flags)
        case "evaluate":
            from bertsmith.commands.evaluate import evaluate

            return evaluate(options.model, options.file, options.out, options.against, flags)
        case "serve":
            from bertsmith.commands.predict import serve

            return serve(options.model, flags)
        case "submit":
            from bertsmith.commands.submit import submit

            return submit(options.data, options.out, flags)
        case "deploy":
            from bertsmith.commands.deploy import deploy

            return deploy(options.model, flags)
        case "transform":
            from bertsmith.commands.transform import transform

            return transform(options.model, options.data, options.out, flags)
    from bertsmith.commands.train import train

    return train(options.data, local_outputs(options.out) if options.out else container.job_outputs(), flags)


def _list_settings(command: argparse.ArgumentParser, sagemaker: type[BaseModel] | None = None) -> None:
    for index, (title, keys) in enumerate(groups().items()):
        _list_flags(command, title, Settings, keys)
        if sagemaker and index == 0:
            _list_flags(command, "SageMaker", sagemaker, sagemaker.model_fields)


def _list_prediction_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--format", metavar="csv|jsonl", help="default: by the name of --out, or csv")
    command.add_argument("--keep", metavar="COLS", help="columns to copy into the predictions, as in id,customer")
    command.add_argument("--top-k", metavar="N", help="how many labels to list; default: 3 in CSV, all in JSON")
    command.add_argument("--max-new-tokens", metavar="N", help="for a causal language model; default: 50")
    remark = "The columns default to those that the model was trained on."
    _list_flags(command, "reading the file", Settings, READING_KEYS, remark)


def _list_flags(
    command: argparse.ArgumentParser, title: str, schema: type[BaseModel], keys: Iterable[str], remark: str = ""
) -> None:
    """Only for --help: `parse` takes these flags out before argparse sees them."""
    group = command.add_argument_group(title, remark or None)
    for key in keys:
        field = schema.model_fields[key]
        explanation = describe(field).replace("%", "%%").replace("`", "")
        explanation = re.sub(r"\[(.*?)\]\((.*?)\)", r"\1 (docs/\2)", explanation)
        if (name := flag(field.alias or key)) in BARE_FLAGS:
            group.add_argument(name, action="store_true", default=argparse.SUPPRESS, help=explanation)
        else:
            group.add_argument(name, metavar="VALUE", default=argparse.SUPPRESS, help=explanation)
