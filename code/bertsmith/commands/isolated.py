"""Running a command in a child process, for the Python functions.

A command takes over signals, logging and the environment, starts replicas, and holds GPU memory until it exits. In a
child, none of that touches the caller, and neither a notebook nor a script needs a `__main__` guard.
"""

import os
import signal
import site
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from bertsmith import stopping
from bertsmith.errors import ExitStatus, JobError, UserError, as_job_error, quote
from bertsmith.files import Inputs, local_outputs, scratch_folder
from bertsmith.meter import EVENTS_VARIABLE, Reading
from bertsmith.process import Console, prepare_process

REQUEST = "request.json"
REPLY = "reply.json"


class Request(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    command: Literal["train", "check", "evaluate"]
    inputs: Inputs
    flags: dict[str, object]
    out: Path | None = None
    model: Path | None = None
    against: Path | None = None
    fail_if_worse: bool = False


class Reply(BaseModel):
    status: int = 0
    message: str = ""
    result: dict[str, Any] = {}


def call(request: Request) -> dict[str, Any]:
    """Prints the child's log as it comes, and raises its failure."""
    with scratch_folder() as scratch:
        (scratch / REQUEST).write_text(request.model_dump_json(fallback=_plain), encoding="utf-8")
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, scratch],
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that an interrupt reaches it once, from us
        ) as child:
            was_interrupted = _follow(child)
        reply = _read_reply(scratch / REPLY, child.returncode)
    if was_interrupted:
        raise KeyboardInterrupt(reply.message)
    if reply.status == ExitStatus.USER_ERROR:
        raise UserError(reply.message.removeprefix("Error: "))
    if reply.status:
        raise JobError(reply.message, reply.status)
    return reply.result


def _read_reply(path: Path, returncode: int) -> Reply:
    if path.exists():
        return Reply.model_validate_json(path.read_bytes())
    message = f"Error: The job's process ended with status {returncode}."
    if returncode == -signal.SIGKILL:
        message += " The system may have run out of memory."
    return Reply(status=ExitStatus.FAILURE, message=message)


def _environment() -> dict[str, str]:
    """The child must import this bertsmith, even if the caller found it through sys.path."""
    variables = os.environ | {"PYTHONIOENCODING": "utf-8:replace"}
    if sys.stdout.isatty() or "ipykernel" in sys.modules:
        variables[EVENTS_VARIABLE] = "1"
    root = str(Path(__file__).parents[2])
    if root not in site.getsitepackages():
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [root, variables.get("PYTHONPATH")]))
    return variables


def _plain(value: Any) -> object:
    """Such as a NumPy number, or a DataFrame's columns."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else quote(value)


def _follow(child: subprocess.Popen[str]) -> bool:
    """Returns whether the user interrupted. The first time the child may save, and the second it is killed."""
    assert child.stdout
    console = Console()
    try:
        _relay(child.stdout, console)
        return False
    except KeyboardInterrupt:
        child.send_signal(signal.SIGINT)
        _relay(child.stdout, console)
        return True
    finally:
        console.draw("")
        if sys.exception():
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _relay(lines: Iterable[str], console: Console) -> None:
    for line in lines:
        if reading := Reading.from_event(line):
            console.draw(reading.bar())
        else:
            console.write(line.removesuffix("\n"), sys.stdout)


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
        evaluate(request.model, request.inputs, request.out, request.against, request.flags, request.fail_if_worse)
    elif request.out:
        train(request.inputs, local_outputs(request.out), request.flags)
    return {}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
