"""Showing progress: a bar on a terminal, plain lines in a job's log, and only from the leader."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich import progress as bars

from bertsmith.log import say

QUIET_SECONDS = 60  # a slow job's log shows life at least this often


@dataclass
class Progress:
    steps: int
    speaks: bool
    bar: bars.Progress | None
    last_heard: float

    def line(self, text: str) -> None:
        self.last_heard = time.monotonic()
        if self.bar:
            self.bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif self.speaks:
            say(text)

    def reached(self, step: int) -> None:
        if self.bar:
            self.bar.update(self.bar.task_ids[0], completed=step)
        elif time.monotonic() - self.last_heard > QUIET_SECONDS:
            self.line(f"Update {step} of {self.steps}")


@contextmanager
def showing_progress(steps: int, speaks: bool, with_bar: bool) -> Iterator[Progress]:
    if not (speaks and with_bar):
        yield Progress(steps, speaks, None, time.monotonic())
        return
    columns = ("{task.description}", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    with bars.Progress(*columns, transient=True) as bar:
        bar.add_task("Training", total=steps)
        yield Progress(steps, speaks, bar, time.monotonic())
