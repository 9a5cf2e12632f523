"""Dynamic batching: predicting the rows of concurrent requests together.

Nothing waits for a batch to fill: a worker that comes free takes whatever has arrived meanwhile, a little from
each request in turn, so that a short request never queues behind the whole of a long one.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from bertsmith.data.rows import Example
from bertsmith.serving.inputs import Predict
from bertsmith.tasks.base import Prediction

MAX_CHARACTERS = 200_000  # in one batch, however few its rows


@dataclass
class _Work:
    examples: Sequence[Example]
    deliver: Callable[[int, Prediction], None]
    done: Future[None] = field(default_factory=Future)
    taken: int = 0
    answered: int = 0


Batch = list[tuple[_Work, int]]


class Batcher:
    def __init__(self, workers: Iterable[Predict], max_rows: int) -> None:
        self._max_rows, self._queue, self._arrival = max_rows, deque[_Work](), threading.Condition()
        for predict in workers:
            threading.Thread(target=self._work, args=(predict,), daemon=True).start()

    def submit(self, examples: Sequence[Example], deliver: Callable[[int, Prediction], None]) -> Future[None]:
        """`deliver` is called on a worker's thread. To cancel the future drops the rows that still wait."""
        work = _Work(examples, deliver)
        if not examples:
            work.done.set_result(None)
        with self._arrival:
            self._queue.append(work)
            self._arrival.notify_all()
        return work.done

    def _work(self, predict: Predict) -> None:
        while True:
            self._answer(self._take(), predict)

    def _take(self) -> Batch:
        batch, characters = Batch(), 0
        with self._arrival:
            self._arrival.wait_for(lambda: self._queue)
            while self._queue and len(batch) < self._max_rows and characters < MAX_CHARACTERS:
                work = self._queue.popleft()
                if work.done.done():
                    continue
                batch.append((work, work.taken))
                characters += len(work.examples[work.taken].text)
                work.taken += 1
                if work.taken < len(work.examples):
                    self._queue.append(work)
        return batch

    def _answer(self, batch: Batch, predict: Predict) -> None:
        try:
            predictions = list(predict(work.examples[index] for work, index in batch))
            for (work, index), prediction in zip(batch, predictions, strict=True):
                work.deliver(index, prediction)
        except Exception as error:
            if len(batch) > 1:  # only the request at fault is to fail
                for row in batch:
                    self._answer([row], predict)
            else:
                with suppress(InvalidStateError):
                    batch[0][0].done.set_exception(error)
            return
        with self._arrival:
            for work, _ in batch:
                work.answered += 1
                if work.answered == len(work.examples):
                    with suppress(InvalidStateError):  # its client has gone
                        work.done.set_result(None)
