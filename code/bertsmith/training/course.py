"""What differs between kinds of model before the first update and after the last. The loop between is the same."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from bertsmith.evaluation.report.pages import Story
from bertsmith.faults import UserError
from bertsmith.models.forward import Network
from bertsmith.models.load import Loaded
from bertsmith.models.packed.options import Options
from bertsmith.tasks.task import Evaluation, Task
from bertsmith.training.loop import Loop
from bertsmith.training.progress import Progress

Writer = Callable[[Path, Story], None]


@dataclass(frozen=True)
class Conclusion:
    summary: Mapping[str, Any]  # its part of metrics.json, with `val` and `test`
    write_results: Writer
    write_model_files: Writer
    manifest: Mapping[str, Any] = field(default_factory=dict)
    remarks: Sequence[str] = ()  # for the log
    failure: UserError | None = None  # why the model is not to be saved


class Course(Protocol):
    loaded: Loaded

    @property
    def task(self) -> Task: ...

    @property
    def starts_at_random(self) -> bool:
        """Then there is nothing to score or to save before the first update."""

    def network(self, packed: Options | None) -> Network: ...

    def economizing(self) -> AbstractContextManager[None]:
        """Around the updates."""

    def start(self, network: Any, progress: Progress) -> None:
        """Before the first update, and not on resuming."""

    def last_evaluations(self, loop: Loop) -> dict[str, Evaluation]:
        """Of the finished model, on all replicas."""

    def conclude(self, loop: Loop, evaluations: Mapping[str, Evaluation], finished: bool) -> Conclusion:
        """On the leader."""
