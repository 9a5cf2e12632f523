"""Dynamic batching: predicting the rows of concurrent requests together.

Nothing waits for a batch to fill: a worker that comes free takes whatever has arrived meanwhile, a little from
each request in turn. Small requests have a queue and threads of their own, so they never share a batch with a
long text.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from bertsmith.data.rows import Example
from bertsmith.serving.inputs import Predict
from bertsmith.tasks.base import Prediction

# Of a whole request.
SMALL_ROWS = 16
SMALL_CHARACTERS = 1000

Deliver = Callable[[int, Prediction], object]


@dataclass
class _Work:
    examples: Sequence[Example]
    deliver: Deliver
    done: Future[None] = field(default_factory=Future)
    taken: int = 0
    answered: int = 0


Batch = list[tuple[_Work, int]]


class Batcher:
    def __init__(self, workers: Sequence[Predict], max_rows: int, max_characters: int) -> None:
        self._small = _Queue(workers, max_rows, max_characters)
        self._large = _Queue(workers, max_rows, max_characters)

    def submit(self, examples: Sequence[Example], deliver: Deliver) -> Future[None]:
        """`deliver` is called on a worker's thread. To cancel the future drops the rows that still wait."""
        work = _Work(examples, deliver)
        if not examples:
            work.done.set_result(None)
        elif len(examples) <= SMALL_ROWS and sum(map(_characters, examples)) <= SMALL_CHARACTERS:
            self._small.put(work)
        else:
            self._large.put(work)
        return work.done


class _Queue:
    def __init__(self, workers: Sequence[Predict], max_rows: int, max_characters: int) -> None:
        self._max_rows = max_rows
        self._max_characters = max_characters
        self._queue = deque[_Work]()
        self._arrival = threading.Condition()
        for predict in workers:
            threading.Thread(target=self._work, args=(predict,), daemon=True).start()

    def put(self, work: _Work) -> None:
        with self._arrival:
            self._queue.append(work)
            self._arrival.notify_all()

    def _work(self, predict: Predict) -> None:
        while True:
            self._answer(self._take(), predict)

    def _take(self) -> Batch:
        batch: Batch = []
        characters = 0
        with self._arrival:
            self._arrival.wait_for(lambda: self._queue)
            while self._queue and len(batch) < self._max_rows and characters < self._max_characters:
                work = self._queue.popleft()
                if work.done.done():
                    continue
                batch.append((work, work.taken))
                characters += _characters(work.examples[work.taken])
                work.taken += 1
                if work.taken < len(work.examples):
                    self._queue.append(work)
        return batch

    def _answer(self, batch: Batch, predict: Predict) -> None:
        try:
            predictions = list(predict(work.examples[index] for work, index in batch))
        except Exception as error:
            if len(batch) == 1:
                _fail(batch[0][0], error)
                return
            for row in batch:  # only the request at fault is to fail
                self._answer([row], predict)
            return
        for (work, index), prediction in zip(batch, predictions, strict=True):
            try:
                work.deliver(index, prediction)
            except Exception as error:
                _fail(work, error)
        with self._arrival:
            for work, _ in batch:
                work.answered += 1
                if work.answered == len(work.examples):
                    with suppress(InvalidStateError):  # it has failed, or its client has gone
                        work.done.set_result(None)


def _characters(example: Example) -> int:
    return len(example.text) + len(example.pair)


def _fail(work: _Work, error: Exception) -> None:
    with suppress(InvalidStateError):
        work.done.set_exception(error)
