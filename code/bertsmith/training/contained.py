"""Running an optional step in a child process, so that a crash, a hang or a lack of memory in it spares the job."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import torch

from bertsmith import stopping, variables
from bertsmith.errors import first_line
from bertsmith.process import log

QUIET_SECONDS, TICK_SECONDS = 60, 0.1

Result = TypeVar("Result")


def run_contained(title: str, step: Callable[[], Result]) -> Result:
    """Raises RuntimeError with the cause if the step fails, and Stop after a signal. The step must use no GPU."""
    if sys.platform != "linux":  # elsewhere the system's libraries do not survive a fork
        with stopping.interrupting():
            return step()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the child has none of its parent's threads
    forks = multiprocessing.get_context("fork")  # a new interpreter would spend seconds on imports
    answers, sender = forks.Pipe(duplex=False)
    child = forks.Process(target=_work, args=(step, sender))
    child.start()
    sender.close()
    try:
        _wait(title, answers)
        answer = answers.recv()
    except EOFError:
        child.join()
        raise _cause_of_death(child.exitcode or 0) from None
    finally:
        child.kill()
        child.join()
        answers.close()
    if isinstance(answer, RuntimeError):
        raise answer
    return answer


def _wait(title: str, answers: Connection) -> None:
    limit = variables.EXPORT_SECONDS.read()
    started = last_logged = time.monotonic()
    while not answers.poll(TICK_SECONDS):
        now = time.monotonic()
        if stopping.requested():
            raise stopping.Stop
        if now - started > limit:
            raise RuntimeError(f"it took over {limit:g} seconds, which {variables.EXPORT_SECONDS.name} can raise")
        if now - last_logged > QUIET_SECONDS:
            log(f"{title}: still running after {now - started:.0f} seconds.")
            last_logged = now


def _cause_of_death(exit_code: int) -> BaseException:
    if -exit_code in stopping.SIGNALS:
        stopping.request(-exit_code)
        return stopping.Stop()
    if exit_code == -signal.SIGKILL:
        return RuntimeError("its process was killed, probably for lack of memory")
    return RuntimeError(f"its process crashed with status {exit_code}")


def _work(step: Callable[[], object], sender: Connection) -> None:
    gc.freeze()  # to collect a GPU tensor of the parent's would abort the child
    torch.set_num_threads(1)  # OpenMP would wait for its parent's threads
    for number in stopping.SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):  # if memory runs out, the kernel kills this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        sender.send(step())
    except Exception as error:  # the exporter raises all kinds for a model that it does not know
        sender.send(RuntimeError(first_line(error)))


def _exit_with_parent() -> None:
    """The child shares the lock on the output folder, which a rerun needs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
