"""Showing how far some work has come: a bar on a terminal, an event for a parent process, or a line in a log."""

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Literal

from tqdm import tqdm

from bertsmith.process import console, log, log_metrics

EVENTS_VARIABLE = "BERTSMITH_PROGRESS_EVENTS"  # set by a parent that draws the bar itself
EVENT_MARK = "\x1e"  # opens a line of the log that is an event, as in a JSON text sequence (RFC 7464)
DRAW_SECONDS = 0.2
QUIET_SECONDS = 60  # a slow job's log shows life at least this often

Unit = Literal["update", "B"]


@dataclass(frozen=True)
class Reading:
    title: str
    unit: Unit
    total: int
    done: int = 0
    initial: int = 0  # what was done before the clock started, as in a resumed job
    seconds: float = 0
    is_over: bool = False

    def bar(self) -> str:
        if self.is_over:
            return ""
        return tqdm.format_meter(
            self.done,
            self.total,
            self.seconds,
            ncols=min(80, shutil.get_terminal_size().columns - 1),
            prefix=self.title,
            ascii="utf" not in (sys.stdout.encoding or "").lower(),
            unit=self.unit,
            unit_scale=self.unit == "B",
            initial=self.initial,
        )

    def line(self) -> str:
        if self.unit == "B":
            return f"{self.title}: {show_size(self.done)} of {show_size(self.total)}"
        return f"{self.title}: {self.unit} {self.done} of {self.total}"

    def event(self) -> str:
        return EVENT_MARK + json.dumps(asdict(self))

    @staticmethod
    def from_event(line: str) -> "Reading | None":
        """None for an ordinary line of the log."""
        if not line.startswith(EVENT_MARK):
            return None
        try:
            return Reading(**json.loads(line.removeprefix(EVENT_MARK)))
        except (ValueError, TypeError):  # another replica has written into the line
            return None


class Meter:
    """Threads may share it."""

    def __init__(self, start: Reading, has_bar: bool) -> None:
        self._reading = start
        self._sends_events = EVENTS_VARIABLE in os.environ
        self._has_bar = has_bar or self._sends_events
        self._lock = threading.RLock()
        self._opened_at = time.monotonic()
        self._started_at: float | None = None
        self._drawn_at = -DRAW_SECONDS

    def advance(self, amount: int) -> None:
        with self._lock:
            self.reach(self._reading.done + amount)

    def reach(self, done: int) -> None:
        with self._lock:
            now = time.monotonic()
            if self._started_at is None:
                self._started_at = now
                self._reading = replace(self._reading, initial=done)
            self._reading = replace(self._reading, done=done, seconds=now - self._started_at)
            if self._has_bar and now - self._drawn_at >= DRAW_SECONDS:
                self._drawn_at = now
                self._draw(self._reading)
            elif not self._has_bar and now - max(console.written_at, self._opened_at) > QUIET_SECONDS:
                log(self._reading.line())

    def close(self) -> None:
        if self._has_bar:
            self._draw(replace(self._reading, is_over=True))

    def _draw(self, reading: Reading) -> None:
        if self._sends_events:
            log_metrics(reading.event())
        else:
            console.draw(reading.bar())


@contextmanager
def metered(title: str, total: int, unit: Unit, has_bar: bool) -> Iterator[Meter]:
    meter = Meter(Reading(title, unit, total), has_bar)
    try:
        yield meter
    finally:
        meter.close()


def show_size(size: int) -> str:
    return tqdm.format_sizeof(size, "B")
