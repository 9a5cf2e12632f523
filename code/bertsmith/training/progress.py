"""Showing progress, from the leader only: a bar on a terminal, plain lines in a log, and TensorBoard events."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import progress as bars

from bertsmith.job import Metrics
from bertsmith.process import PROGRESS_VARIABLE, log, log_metrics

QUIET_SECONDS = float(os.environ.get(PROGRESS_VARIABLE, 60))  # a slow job's log shows life at least this often


@dataclass
class Progress:
    steps: int
    is_leader: bool
    bar: bars.Progress | None
    board: Any | None
    last_heard: float

    def line(self, text: str, write: Callable[[str], None] = log) -> None:
        self.last_heard = time.monotonic()
        if self.bar:
            self.bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif self.is_leader:
            write(text)

    def metrics(self, opening: str, step: int, closing: str = "", **splits: Metrics) -> None:
        scores = (metric_line(split, each) for split, each in splits.items())
        self.line(" ".join(filter(None, [opening, *scores, closing])), log_metrics)
        for split, metrics in splits.items():
            for name, value in metrics.items():
                if self.board and value is not None:
                    self.board.add_scalar(f"{split}/{name}", value, step)

    def reached(self, step: int) -> None:
        if self.bar:
            self.bar.update(self.bar.task_ids[0], completed=step)
        elif time.monotonic() - self.last_heard > QUIET_SECONDS:
            self.line(f"Update {step} of {self.steps}")


@contextmanager
def showing_progress(steps: int, is_leader: bool, with_bar: bool, tensorboard: Path | None) -> Iterator[Progress]:
    with ExitStack() as stack:
        bar = board = None
        if is_leader and with_bar:
            columns = ("{task.description}", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
            bar = stack.enter_context(bars.Progress(*columns, transient=True))
            bar.add_task("Training", total=steps)
        if is_leader and tensorboard:
            from tensorboardX import SummaryWriter

            board = stack.enter_context(SummaryWriter(str(tensorboard), flush_secs=10))
        yield Progress(steps, is_leader, bar, board, time.monotonic())


def metric_line(prefix: str, metrics: Metrics) -> str:
    """`val_accuracy=0.91;`, which a SageMaker metric regex such as `val_accuracy=([0-9.eE+-]+);` reads."""
    return " ".join(f"{prefix}_{name}={value:.6g};" for name, value in metrics.items() if value is not None)
