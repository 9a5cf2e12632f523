"""Starting this host's replicas: a lone one in this process, or any others under torchrun."""

import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from bertsmith import stopping
from bertsmith.faults import JobError
from bertsmith.replica import Replica
from bertsmith.training.job import Job
from bertsmith.training.launching import mailbox
from bertsmith.training.launching.hosts import Crew
from bertsmith.training.launching.timing import SILENCE_SECONDS, TICK_SECONDS
from bertsmith.training.recipe import recipe_of

INQUIRY_SECONDS = 8  # for another host to say why its replicas have gone


def launch(job: Job, scratch: Path, crew: Crew | None) -> None:
    if job.prepared.plan.replicas == 1:
        from bertsmith.training.run import run  # seconds of imports, which a mere launcher can skip

        return run(job, Replica(torch.device(job.device_type)))
    if crew:
        with stopping.interrupting():
            crew.meet(_shared_plan(job))
    # On one host all goes over loopback, which works where the host's own name does not resolve.
    interface = crew.interface() if crew else next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    with _supervising(scratch, job.local_replicas, crew) as verdicts:
        exit_codes = _torchrun(job, scratch)
    if exit_codes:
        raise _with_cause(mailbox.cause_of_failure(scratch, exit_codes, next(iter(verdicts), None)), crew)


def _shared_plan(job: Job) -> dict[str, object]:
    """The recipe, and all else that decides when replicas wait for one another."""
    pacing = job.settings.model_dump(include={"logging_steps", "checkpoint_steps", "fast_path", "compile"})
    plan = job.prepared.plan
    layout = {"replicas": plan.replicas, "hardware": f"{job.device_type}, {job.precision}"}
    return recipe_of(job) | dict(job.digests) | pacing | layout


def _torchrun(job: Job, scratch: Path) -> dict[int, int]:
    """It runs inside this process, so that PID 1 watches the workers. Returns the failed ones' exit codes.

    Each host's torchrun minds only its own workers, which then join the others. Its rendezvous across hosts could
    be neither interrupted by a signal nor told why a host has left.
    """
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    (scratch / mailbox.JOB).write_text(job.model_dump_json(), encoding="utf-8")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // job.local_replicas)))
    os.environ["PYTHONSAFEPATH"] = "1"  # or `-m` would import a user's random.py from the working directory
    arguments = [
        *("--nnodes=1", f"--nproc-per-node={job.local_replicas}", "--max-restarts=0", f"--log-dir={scratch}/torchrun"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--rdzv-id={uuid.uuid4()}", "--local-addr=127.0.0.1"),
        "--signals-to-handle=SIGQUIT",  # on SIGTERM it would give the workers only 30 seconds to save
        *("--module", "bertsmith.training.launching.worker", str(scratch), str(os.getpid())),
    ]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except SignalException as stop:
        stopping.request(stop.sigval)
        raise stopping.Stop from None
    except ChildFailedError as error:
        return {job.first_rank + rank: failure.exitcode for rank, failure in error.failures.items()}
    return {}


@contextmanager
def _supervising(scratch: Path, workers: int, crew: Crew | None) -> Iterator[list[JobError]]:
    """Passes a stop on to the workers, and kills them once the job is lost. The list then holds the reason."""
    done, pulses, verdicts = threading.Event(), mailbox.Pulses(scratch), list[JobError]()

    def supervise() -> None:
        while not done.wait(TICK_SECONDS):
            if (frozen := pulses.silent_for(SILENCE_SECONDS)) is not None:
                verdicts.append(JobError(f"Error: Replica {frozen} has not responded for {SILENCE_SECONDS:g} seconds."))
            elif crew and (trouble := crew.trouble()):
                verdicts.append(trouble)
            if verdicts:
                _signal_workers(signal.SIGKILL)
            elif stopping.requested() and len(pulses) == workers:  # one with a pulse is listening
                _signal_workers(stopping.requested())

    thread = threading.Thread(target=supervise, daemon=True)
    thread.start()
    try:
        yield verdicts
    finally:
        done.set()
        thread.join()


def _signal_workers(number: int) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.send_signal(number)


def _with_cause(failure: JobError, crew: Crew | None) -> JobError:
    """Replicas that have only lost a peer cannot say why. Another host may."""
    deadline = time.monotonic() + INQUIRY_SECONDS
    while crew and mailbox.is_lost_peer(str(failure)) and time.monotonic() < deadline:
        if trouble := crew.trouble(silence=INQUIRY_SECONDS / 2):
            return trouble
        time.sleep(TICK_SECONDS)
    return failure
