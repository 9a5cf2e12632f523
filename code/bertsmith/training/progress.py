"""What a training job shows as it runs, from the leader only: its log, a meter, and TensorBoard events."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertsmith.charted import log_name
from bertsmith.job import Metrics
from bertsmith.meter import Meter, metered
from bertsmith.process import log, log_metrics


@dataclass(frozen=True)
class Progress:
    meter: Meter | None = None  # only the leader has one
    board: Any | None = None

    def line(self, text: str) -> None:
        if self.meter:
            log(text)

    def metrics(self, opening: str, step: int, closing: str = "", **splits: Metrics) -> None:
        if self.meter:
            scores = (metric_line(split, each) for split, each in splits.items())
            log_metrics(" ".join(filter(None, [opening, *scores, closing])))
        for split, metrics in splits.items():
            for name, value in metrics.items():
                if self.board and value is not None:
                    self.board.add_scalar(f"{split}/{name}", value, step)

    def reached(self, step: int) -> None:
        if self.meter:
            self.meter.reach(step)


@contextmanager
def showing_progress(steps: int, is_leader: bool, with_bar: bool, tensorboard: Path | None) -> Iterator[Progress]:
    if not is_leader:
        yield Progress()
        return
    with ExitStack() as stack:
        meter = stack.enter_context(metered("Training", steps, "update", with_bar))
        board = None
        if tensorboard:
            from tensorboardX import SummaryWriter

            board = stack.enter_context(SummaryWriter(str(tensorboard), flush_secs=10))
        yield Progress(meter, board)


def metric_line(prefix: str, metrics: Metrics) -> str:
    """`val_accuracy=0.91;`, which a SageMaker metric regex such as `val_accuracy=([0-9.eE+-]+);` reads."""
    return " ".join(f"{prefix}_{log_name(name)}={value:.6g};" for name, value in metrics.items() if value is not None)
