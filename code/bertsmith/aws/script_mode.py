"""Script mode: a SageMaker job that runs the user's own `entry_point` in our image."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from bertsmith import stopping
from bertsmith.aws.container import INSIDE, base_dir, report_failure
from bertsmith.errors import JobError, UserError, first_line, quote
from bertsmith.files import read_json_object

TAIL_BYTES = 900  # SageMaker shows the first 1,024 characters of the failure file
FORWARDED = (*stopping.SIGNALS, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def is_asked_for() -> bool:
    if os.environ.get(INSIDE):
        return False
    with suppress(UserError):  # training reports what is wrong with the file
        if read_json_object(base_dir() / "input/config/hyperparameters.json").get("sagemaker_program"):
            return True
    return bool(os.environ.get("SAGEMAKER_PROGRAM")) and (base_dir() / "input").is_dir()


def run_script() -> int:
    """Run a user's own `entry_point`, and return its exit status.

    The toolkit prepares it but does not start it, because its runner forwards no signals.
    """
    with stopping.interrupting():
        environment, script = _prepare()
    interpreter = {".py": [sys.executable], ".sh": ["bash"]}.get(script.suffix, [])
    folder = base_dir() / "code"
    variables = os.environ | environment.to_env_vars() | {INSIDE: "1"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    status, last_words = _supervise([*interpreter, str(script), *environment.to_cmd_args()], folder, variables)
    if status and not (base_dir() / "output/failure").exists():
        report_failure(f"Error: {script.name} exited with status {status}.\n{last_words}".rstrip())
    return status


def _prepare() -> tuple[Any, Path]:
    from sagemaker_training import entry_point, environment, files

    try:
        job = environment.Environment()
        files.download_and_extract(job.module_dir, environment.code_dir)
        script = Path(environment.code_dir, job.user_entry_point)
        if not script.is_file():
            raise UserError(f"The entry point {quote(job.user_entry_point)} is not in its source_dir. Correct it.")
        entry_point.install(job.user_entry_point, environment.code_dir)
        if len(job.hosts) > 1:
            entry_point._wait_hostname_resolution()
    except JobError:
        raise
    except Exception as error:  # the toolkit passes on those of S3, tarfile and pip
        raise JobError(f"Error: Cannot prepare the entry point: {type(error).__name__}: {first_line(error)}.") from None
    return job, script


def _supervise(command: list[str], folder: Path, variables: dict[str, str]) -> tuple[int, str]:
    """Its status and the end of its standard error. Signals go to all that it starts, since a shell passes on none."""
    script = subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, stderr=subprocess.PIPE)
    tail = bytearray()
    relay = threading.Thread(target=_relay, args=(script.stderr, tail), daemon=True)
    relay.start()

    def forward(number: int, _frame: object = None) -> None:
        if number in stopping.SIGNALS:
            stopping.request(number)
        with suppress(ProcessLookupError):
            os.killpg(script.pid, number)

    for number in FORWARDED:
        signal.signal(number, forward)
    if stopping.requested():
        forward(stopping.requested())
    status = script.wait()
    # A shell dies at once, while what it started may still be saving. As PID 1, those orphans are ours to wait for.
    while stopping.requested():
        try:
            os.waitpid(-script.pid, os.WNOHANG)
        except ChildProcessError:
            break
        time.sleep(0.1)
    relay.join(1)  # something that it left running may hold the pipe open
    return status if status >= 0 else 128 - status, tail.decode(errors="replace")


def _relay(pipe: IO[bytes], tail: bytearray) -> None:
    while chunk := os.read(pipe.fileno(), 2**12):
        tail[:] = (tail + chunk)[-TAIL_BYTES:]
        with suppress(OSError):
            os.write(2, chunk)
