"""How the launchers of several hosts keep track of each other, from their first second to their last.

The first host serves a key-value store. Each launcher keeps rewriting its own entry there and reading the others',
so each learns of a failure, a stop or a silence anywhere, even while no replica is running.
"""

import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
from pydantic import BaseModel
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from bertsmith import stopping
from bertsmith.faults import JobError, UserError, as_job_error, first_line, listing
from bertsmith.layout import Hosts
from bertsmith.log import say
from bertsmith.training.launching.timing import JOIN_SECONDS, PORT, SILENCE_SECONDS, TICK_SECONDS
from bertsmith.training.recipe import differences

FAREWELL_SECONDS = 15


class Entry(BaseModel):
    beat: int = 0
    plan: dict[str, Any] | None = None  # once the host is ready to train
    status: int | None = None  # once it is leaving
    message: str = ""
    knows_of_failure: bool = False


class Crew:
    def __init__(self, hosts: Hosts) -> None:
        self.hosts, self._own = hosts, Entry()
        self._others = [name for name in hosts.names if name != hosts.current]
        self._entries: dict[str, Entry] = {}
        self._heard_at: dict[str, float] = {}
        self._broken: JobError | None = None
        self._started, self._done = time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._gossip, daemon=True)
        self._thread.start()

    def meet(self, plan: Mapping[str, Any]) -> None:
        """Wait until every host is ready, and check that they would all train the same thing."""
        self._own.plan = dict(plan)
        say(f"Waiting for {listing(self._others)}.")
        while not all(name in self._entries and self._entries[name].plan for name in self._others):
            if trouble := self.trouble():
                raise trouble
            time.sleep(TICK_SECONDS)
        for name in self._others:
            if differing := differences(plan, self._entries[name].plan or {}):
                raise UserError(
                    f"The hosts {name} and {self.hosts.current} differ in {listing(differing, 8)}. "
                    "Give every host the same settings and all of the data (FullyReplicated)."
                )

    def trouble(self, silence: float = SILENCE_SECONDS) -> JobError | None:
        """Another host's failure or stop, or that it is lost."""
        entries, now = dict(self._entries), time.monotonic()
        for name, entry in entries.items():
            if entry.status and not entry.knows_of_failure:
                return JobError(f"{entry.message}\n(Reported by the host {name}.)", entry.status)
        if any(entry.status == 0 for entry in entries.values()):
            return None  # the model is saved
        if self._broken:
            return self._broken
        if silent := [name for name in self._others if name in entries and now - self._heard_at[name] > silence]:
            return _lost(silent[0])
        if (absent := [name for name in self._others if name not in entries]) and now - self._started > JOIN_SECONDS:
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
            probe.connect((self.hosts.names[self.hosts.rank == 0], PORT))  # sends nothing; only picks the route
            own = probe.getsockname()[0]
        return next(name for name, entries in addresses.items() if any(entry.address == own for entry in entries))

    def leave(self, failure: JobError | None) -> None:
        """Stay until the others have heard, since the store may go with us."""
        self._own.message, self._own.status = str(failure or ""), failure.status if failure else 0
        beat, deadline = self._own.beat, time.monotonic() + FAREWELL_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:
            if self._own.beat > beat + 1 and all(map(self._is_informed, self._others)):
                break
            time.sleep(TICK_SECONDS)
        self._done.set()
        self._thread.join(2)

    def _is_informed(self, name: str) -> bool:
        entry = self._entries.get(name)
        if entry is None:
            return False
        return entry.status is not None or entry.knows_of_failure or time.monotonic() - self._heard_at[name] > 5

    def _gossip(self) -> None:
        try:
            store = self._connect()
        except RuntimeError as error:
            self._broken = JobError(f"Error: The hosts cannot meet on port {PORT}: {first_line(error)}.")
            return
        try:
            while store and not self._done.wait(TICK_SECONDS):
                self._own.beat += 1
                store.set(f"host/{self.hosts.current}", self._own.model_dump_json())
                for name in self._others:
                    if store.check([f"host/{name}"]):
                        self._hear(name, Entry.model_validate_json(store.get(f"host/{name}")))
        except RuntimeError:
            self._broken = _lost(self.hosts.names[0])

    def _hear(self, name: str, entry: Entry) -> None:
        if entry != self._entries.get(name):
            self._heard_at[name], self._entries[name] = time.monotonic(), entry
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
def joining(hosts: Hosts) -> Iterator[Crew]:
    crew = Crew(hosts)
    try:
        yield crew
    except stopping.Stop:
        crew.leave(stopping.Stopped())
        raise
    except Exception as error:
        crew.leave(as_job_error(error))
        raise
    crew.leave(None)


def _lost(name: str) -> JobError:
    return JobError(f"Error: Lost the host {name}. Run the same job again to resume from its last checkpoint.")
