"""Launching this host's replicas, watching over them, and keeping in touch with other hosts.

A single replica runs in the launcher's own process. Any more run under torchrun.
"""

import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from pydantic import BaseModel
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from bertsmith import stopping
from bertsmith.data.saved_plan import SavedPlan
from bertsmith.distributed import Replica
from bertsmith.errors import JobError, UserError, as_job_error, first_line, listing
from bertsmith.files import Hosts
from bertsmith.job import Job
from bertsmith.process import log
from bertsmith.training import worker
from bertsmith.training.fingerprint import differences, fingerprint_of, run_name
from bertsmith.training.worker import JOIN_SECONDS, PORT, SILENCE_SECONDS, TICK_SECONDS

LEAVE_SECONDS = 15
INQUIRY_SECONDS = 8  # for another host to say why its replicas have gone


class HostStatus(BaseModel):
    heartbeat: int = 0
    has_planned: bool = False
    plan: SavedPlan | None = None  # its checkpoint's, where that is not today's
    config: dict[str, Any] | None = None  # once it is ready to train
    status: int | None = None  # once it is leaving
    message: str = ""
    knows_of_failure: bool = False


class HostGroup:
    """The first host serves a key-value store, where each launcher posts its status and reads the others'.

    So each learns of a failure, a stop or a lost host even while no replica is running.
    """

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self._own = HostStatus()
        self._others = [name for name in hosts.names if name != hosts.current]
        self._statuses: dict[str, HostStatus] = {}
        self._heard_at: dict[str, float] = {}
        self._broken: JobError | None = None
        self._started = time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._exchange_status, daemon=True)
        self._thread.start()

    def share_plan(self, own: SavedPlan | None) -> SavedPlan | None:
        """One host alone may hold the checkpoint whose plan all must follow. `own` is None for today's plan."""
        self._own.plan = own
        self._own.has_planned = True
        log(f"Waiting for {listing(self._others)}.")
        statuses = {**self._wait_until(lambda status: status.has_planned), self.hosts.current: self._own}
        return next((statuses[name].plan for name in self.hosts.names if statuses[name].plan), None)

    def meet(self, config: Mapping[str, Any]) -> None:
        """Wait until every host is ready, and check that they would all train the same thing."""
        self._own.config = dict(config)
        for name, status in self._wait_until(lambda status: status.config is not None).items():
            if differing := differences(config, status.config or {}):
                raise UserError(
                    f"The hosts {name} and {self.hosts.current} differ in {listing(differing, 8)}. "
                    "Give every host the same settings and all of the data (FullyReplicated)."
                )
        self._own.plan = None  # all have read it, and it would be sent with every heartbeat

    def failure(self, silence: float = SILENCE_SECONDS) -> JobError | None:
        """Another host's failure or stop, or that it is lost."""
        entries = dict(self._statuses)  # a copy, since the other thread adds to it
        now = time.monotonic()
        for name, entry in entries.items():
            if entry.status and not entry.knows_of_failure:
                return JobError(f"{entry.message}\n(Reported by the host {name}.)", entry.status)
        if any(entry.status == 0 for entry in entries.values()):
            return None  # the model is saved
        if self._broken:
            return self._broken
        if silent := [name for name in self._others if name in entries and now - self._heard_at[name] > silence]:
            return _lost(silent[0])
        absent = [name for name in self._others if name not in entries]
        if absent and now - self._started > JOIN_SECONDS:
            return JobError(
                f"Error: No contact with the host {listing(absent)} after {JOIN_SECONDS:.0f} seconds. The hosts' "
                "names must resolve, and a VPC's security group must allow all traffic among them."
            )
        return None

    def interface(self) -> str:
        """The configured network interface if it exists; local mode may name one that does not."""
        addresses = psutil.net_if_addrs()
        if self.hosts.interface and self.hosts.interface in addresses:
            return self.hosts.interface
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((self._others[0], PORT))  # sends nothing; only picks the route
            own = probe.getsockname()[0]
        return next(name for name, entries in addresses.items() if any(entry.address == own for entry in entries))

    def leave(self, failure: JobError | None) -> None:
        """Stay until the others have heard, since the store may go with us."""
        self._own.message = str(failure or "")
        self._own.status = failure.status if failure else 0
        heartbeat = self._own.heartbeat
        deadline = time.monotonic() + LEAVE_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:
            if self._own.heartbeat > heartbeat + 1 and all(map(self._is_informed, self._others)):
                break
            time.sleep(TICK_SECONDS)
        self._done.set()
        self._thread.join(2)

    def _wait_until(self, is_ready: Callable[[HostStatus], bool]) -> dict[str, HostStatus]:
        """The status of each other host, once all are ready."""
        while True:
            statuses = {name: self._statuses.get(name, HostStatus()) for name in self._others}
            if all(map(is_ready, statuses.values())):
                return statuses
            if failure := self.failure():
                raise failure
            time.sleep(TICK_SECONDS)

    def _is_informed(self, name: str) -> bool:
        entry = self._statuses.get(name)
        if entry is None:
            return False
        return entry.status is not None or entry.knows_of_failure or time.monotonic() - self._heard_at[name] > 5

    def _exchange_status(self) -> None:
        try:
            store = self._connect()
        except RuntimeError as error:
            self._broken = JobError(f"Error: The hosts cannot meet on port {PORT}: {first_line(error)}.")
            return
        try:
            while store and not self._done.wait(TICK_SECONDS):
                self._own.heartbeat += 1
                store.set(f"host/{self.hosts.current}", self._own.model_dump_json())
                for name in self._others:
                    if store.check([f"host/{name}"]):
                        self._hear(name, HostStatus.model_validate_json(store.get(f"host/{name}")))
        except RuntimeError:
            self._broken = _lost(self.hosts.names[0])

    def _hear(self, name: str, entry: HostStatus) -> None:
        if entry != self._statuses.get(name):
            self._heard_at[name] = time.monotonic()
            self._statuses[name] = entry
        if entry.status and self._own.status is None:
            self._own.knows_of_failure = True

    def _connect(self) -> TCPStore | None:
        timeout = timedelta(seconds=SILENCE_SECONDS)
        if self.hosts.rank == 0:
            return TCPStore("127.0.0.1", PORT, is_master=True, timeout=timeout, wait_for_workers=False)
        while not self._done.wait(TICK_SECONDS):
            with suppress(OSError):  # the name may not resolve yet, or nothing may be listening
                socket.create_connection((self.hosts.names[0], PORT), timeout=2).close()
                return TCPStore(self.hosts.names[0], PORT, timeout=timeout)
        return None


@contextmanager
def join_hosts(hosts: Hosts) -> Iterator[HostGroup]:
    group = HostGroup(hosts)
    try:
        yield group
    except stopping.Stop:
        group.leave(stopping.Stopped())
        raise
    except Exception as error:
        group.leave(as_job_error(error))
        raise
    group.leave(None)


def _lost(name: str) -> JobError:
    return JobError(f"Error: Lost the host {name}. Run the same job again to resume from its last checkpoint.")


def launch(job: Job, scratch: Path, host_group: HostGroup | None) -> None:
    if job.prepared.schedule.replicas == 1:
        from bertsmith.training.run import run  # seconds of imports, which a mere launcher can skip

        return run(job, Replica(torch.device(job.device_type)))
    if host_group:
        with stopping.interrupting():
            host_group.meet(_shared_config(job))
    # On one host all goes over loopback, which works where the host's own name does not resolve.
    interface = host_group.interface() if host_group else _loopback()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    with _supervising(scratch, job.local_replicas, host_group) as kill_reasons:
        exit_codes = _torchrun(job, scratch)
    if exit_codes:
        kill_reason = kill_reasons[0] if kill_reasons else None
        raise _with_cause(worker.cause_of_failure(scratch, exit_codes, kill_reason), host_group)


def _loopback() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def _shared_config(job: Job) -> dict[str, object]:
    """The fingerprint, and all else that decides when replicas wait for one another."""
    pacing = job.settings.model_dump(include={"logging_steps", "checkpoint_steps", "fast_path", "compile"})
    schedule = job.prepared.schedule
    layout = {"replicas": schedule.replicas, "hardware": f"{job.device_type}, {job.precision}"}
    others = {"model_candidates": [run_name(fingerprint_of(each)) for each in job.candidates]}
    return fingerprint_of(job) | dict(job.digests) | pacing | layout | others


def _torchrun(job: Job, scratch: Path) -> dict[int, int]:
    """It runs inside this process, so that PID 1 watches the workers. Returns the failed ones' exit codes.

    Each host's torchrun minds only its own workers, which then join the others. Its rendezvous across hosts could
    be neither interrupted by a signal nor told why a host has left.
    """
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    (scratch / worker.JOB).write_text(job.model_dump_json(), encoding="utf-8")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // job.local_replicas)))
    os.environ["PYTHONSAFEPATH"] = "1"  # or `-m` would import a user's random.py from the working directory
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # a TCP store listens on every interface
    arguments = [
        *("--nnodes=1", f"--nproc-per-node={job.local_replicas}", "--max-restarts=0", f"--log-dir={scratch}/torchrun"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={scratch}/rendezvous"),
        *(f"--rdzv-id={uuid.uuid4()}", "--local-addr=127.0.0.1"),
        "--signals-to-handle=SIGQUIT",  # on SIGTERM it would give the workers only 30 seconds to save
        *("--module", "bertsmith.training.worker", str(scratch), str(os.getpid())),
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
def _supervising(scratch: Path, workers: int, host_group: HostGroup | None) -> Iterator[list[JobError]]:
    """Passes a stop on to the workers, and kills them once the job is lost. The list then holds the reason."""
    done = threading.Event()
    heartbeats = worker.Heartbeats(scratch)
    kill_reasons: list[JobError] = []

    def supervise() -> None:
        while not done.wait(TICK_SECONDS):
            if (frozen := heartbeats.silent_for(SILENCE_SECONDS)) is not None:
                kill_reasons.append(
                    JobError(f"Error: Replica {frozen} has not responded for {SILENCE_SECONDS:g} seconds.")
                )
            elif host_group and (failure := host_group.failure()):
                kill_reasons.append(failure)
            if kill_reasons:
                _signal_workers(signal.SIGKILL)
            elif stopping.requested() and len(heartbeats) == workers:  # one with a heartbeat is listening
                _signal_workers(stopping.requested())

    thread = threading.Thread(target=supervise, daemon=True)
    thread.start()
    try:
        yield kill_reasons
    finally:
        done.set()
        thread.join()


def _signal_workers(number: int) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.send_signal(number)


def _with_cause(failure: JobError, host_group: HostGroup | None) -> JobError:
    """Replicas that have only lost a peer cannot say why. Another host may."""
    deadline = time.monotonic() + INQUIRY_SECONDS
    while host_group and worker.is_lost_peer(str(failure)) and time.monotonic() < deadline:
        if cause := host_group.failure(silence=INQUIRY_SECONDS / 2):
            return cause
        time.sleep(TICK_SECONDS)
    return failure
