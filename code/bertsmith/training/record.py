"""What a run has done so far. With the weights and the optimizer's state, it is all that a checkpoint holds."""

from pydantic import BaseModel

from bertsmith.evaluation.metrics import Metrics


class Epoch(BaseModel):
    epoch: int
    step: int
    train_loss: float | None  # None if every update was skipped
    val: Metrics


class Record(BaseModel):
    """Neither the order of rows nor dropout has state to keep: both follow from the seed and the step."""

    precision: str
    steps: int = 0
    start: Metrics = {}  # on the validation rows before any update, where the head was worth scoring
    start_gauge: float = 0.0
    history: list[Epoch] = []
    losses: list[tuple[int, float]] = []  # the logged ones, by update
    best_epoch: int | None = None
    counters: dict[str, list[float]] = {}  # what lives on the device between checkpoints

    @property
    def saved_metrics(self) -> Metrics:
        return self.history[self.best_epoch - 1].val if self.best_epoch else self.start

    @property
    def saved_epoch(self) -> int:
        return len(self.history) if self.best_epoch is None else self.best_epoch
