"""The command line: it runs a command, and turns how that ends into a message and an exit status."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from bertsmith import stopping
from bertsmith.aws import container, script_mode
from bertsmith.cli.commands import COMMANDS
from bertsmith.cli.parsing import parse
from bertsmith.errors import ExitStatus, JobError, UserError, as_job_error
from bertsmith.files import local_outputs
from bertsmith.process import log_error, prepare_process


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
            if script_mode.is_asked_for():
                return script_mode.run_script()
        return _run(options, flags)
    except stopping.Stop:
        failure: JobError = stopping.Stopped(COMMANDS[options.command].after_a_stop)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and options.command == "predict":
            return ExitStatus.PIPE_CLOSED
        failure = as_job_error(error)
    log_error(str(failure))
    if is_job:
        container.report_failure(str(failure))
    container.report_exit_message(str(failure))
    return failure.status


def _run(options: argparse.Namespace, flags: dict[str, object]) -> int:
    """Each command is imported only now, since some take seconds and the serving image has only two."""
    prepare_process()
    if COMMANDS[options.command].needs_full_image and not find_spec("transformers"):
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

            return evaluate(options.model, options.file, options.out, options.against, flags, options.fail_if_worse)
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
