"""Running a command in a child process, for the Python functions.

A command takes over signals, logging and the environment, starts replicas, and holds GPU memory until it exits. In a
child, none of that touches the caller, and neither a notebook nor a script needs a `__main__` guard.
"""

import os
import re
import signal
import site
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from tqdm import tqdm

from bertsmith import stopping
from bertsmith.errors import JobError, UserError, as_job_error, quote
from bertsmith.files import Inputs, local_outputs, scratch_folder
from bertsmith.process import PROGRESS_VARIABLE, prepare_process

REQUEST, REPLY = "request.json", "reply.json"
_UPDATE = re.compile(r"Update (\d+) of (\d+)\n")


class Request(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    command: Literal["train", "check", "evaluate"]
    inputs: Inputs
    flags: dict[str, object]
    out: Path | None = None
    model: Path | None = None
    against: Path | None = None


class Reply(BaseModel):
    status: int = 0
    message: str = ""
    result: dict[str, Any] = {}


def call(request: Request) -> dict[str, Any]:
    """Prints the child's log as it comes, and raises its failure."""
    has_bar = sys.stdout.isatty() or "ipykernel" in sys.modules
    with scratch_folder() as scratch:
        (scratch / REQUEST).write_text(request.model_dump_json(fallback=_plain), encoding="utf-8")
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, scratch],
            env=_environment(has_bar),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that an interrupt reaches it once, from us
        ) as child:
            was_interrupted = _follow(child, has_bar)
        if (scratch / REPLY).exists():
            reply = Reply.model_validate_json((scratch / REPLY).read_bytes())
        else:
            cause = " The system may have run out of memory." * (child.returncode == -signal.SIGKILL)
            reply = Reply(status=1, message=f"Error: The job's process ended with status {child.returncode}.{cause}")
    if was_interrupted:
        raise KeyboardInterrupt(reply.message)
    if reply.status == 2:
        raise UserError(reply.message.removeprefix("Error: "))
    if reply.status:
        raise JobError(reply.message, reply.status)
    return reply.result


def _environment(has_bar: bool) -> dict[str, str]:
    """The child must import this bertsmith, even if the caller found it through sys.path."""
    variables = os.environ | {"PYTHONIOENCODING": "utf-8:replace"} | ({PROGRESS_VARIABLE: "0.2"} if has_bar else {})
    if (root := str(Path(__file__).parents[2])) not in site.getsitepackages():
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [root, variables.get("PYTHONPATH")]))
    return variables


def _plain(value: Any) -> object:
    """Such as a NumPy number, or a DataFrame's columns."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else quote(value)


def _follow(child: subprocess.Popen[str], has_bar: bool) -> bool:
    """Returns whether the user interrupted. The first time the child may save, and the second it is killed."""
    assert child.stdout
    try:
        _relay(child.stdout, has_bar)
        return False
    except KeyboardInterrupt:
        child.send_signal(signal.SIGINT)
        _relay(child.stdout, has_bar)
        return True
    finally:
        if sys.exception():
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _relay(lines: Iterable[str], has_bar: bool) -> None:
    """Each bar is drawn over the one before, which works in a terminal and, with no widget, in any notebook."""
    bar, first, last, started = "", 0, sys.maxsize, 0.0
    for line in lines:
        if has_bar and (update := _UPDATE.fullmatch(line)):
            step, steps = map(int, update.groups())
            if step <= last:  # a new fit, such as the next fold
                first, started = step, time.monotonic()
            bar = tqdm.format_meter(
                step, steps, time.monotonic() - started, 80, "Training", unit="update", initial=first
            )
            last = step
            print(f"\r{bar}", end="", flush=True)
        else:
            print(f"\r{' ' * len(bar)}\r" * bool(bar) + line, end="", flush=True)
            bar = ""


def main(folder: Path) -> None:
    request = Request.model_validate_json((folder / REQUEST).read_bytes())
    stopping.listen(acknowledge=request.command == "train")
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    prepare_process()
    try:
        reply = Reply(result=_run(request))
    except (stopping.Stop, Exception) as error:
        failure = as_job_error(error) if isinstance(error, Exception) else stopping.Stopped()
        reply = Reply(status=failure.status, message=str(failure).encode(errors="replace").decode())
    with suppress(FileNotFoundError):  # the parent has gone
        (folder / REPLY).write_text(reply.model_dump_json(), encoding="utf-8")


def _stop_with_parent() -> None:
    """The pipe closes however the parent ends, as when a kernel is restarted. The job then saves and stops."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _run(request: Request) -> dict[str, Any]:
    from bertsmith.commands.check import check_job
    from bertsmith.commands.evaluate import evaluate
    from bertsmith.commands.train import train

    if request.command == "check":
        return check_job(request.inputs, request.flags, quiet=False)
    if request.model:
        evaluate(request.model, request.inputs, request.out, request.against, request.flags)
    elif request.out:
        train(request.inputs, local_outputs(request.out), request.flags)
    return {}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
