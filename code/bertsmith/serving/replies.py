"""Writing the answer to a Call."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import islice

from bertsmith.data.examples import Example
from bertsmith.evaluation.cells import ranked, ranked_cells
from bertsmith.serving.calls import CSV, Call, Record
from bertsmith.serving.inputs import Prediction

TOP_PAIRS = 10


class Reply:
    """Each prediction becomes text as soon as it is made, since its dictionary is many times larger."""

    def __init__(self, call: Call, labels: int, csv_pairs: int | None) -> None:
        self._call, self._pairs = call, min(labels, csv_pairs or labels)
        ranks = [f"{name}_{place}" for place in range(1, self._pairs + 1) for name in ("label", "confidence")]
        self._columns = ["text", *(ranks or ["completion"])]  # a language model has no labels
        self._shapes = [record.shape for record in call.records for _ in record.examples]
        self.examples: list[Example] = [example for record in call.records for example in record.examples]
        self._rendered = [""] * len(self.examples)
        self._flagged: dict[str, list[int]] = {"truncated": [], "abstained": []}

    def add(self, index: int, prediction: Prediction) -> None:
        for flag, indices in self._flagged.items():
            if prediction.get(flag):
                indices.append(index)
        if self._call.reply_type == CSV:
            example = self.examples[index]
            cells = (
                ranked_cells(prediction["scores"], self._pairs).values() if self._pairs else [prediction["completion"]]
            )
            self._rendered[index] = self._csv_line([example.text, *(() if example.is_empty else cells)])
        else:
            pairs = self._shapes[index] == "pairs"
            self._rendered[index] = json.dumps(ranked(prediction["scores"], TOP_PAIRS) if pairs else prediction)

    @property
    def attributes(self) -> str:
        """For fast-bert's formats, which have no place to say it."""
        return ",".join(f"{flag}={len(indices)}" for flag, indices in self._flagged.items())

    def body(self) -> str:
        call, rendered = self._call, iter(self._rendered)
        lines = [line for record in call.records for line in self._lines(record, rendered)]
        return "".join(f"{line}\n" for line in [*self._header(), *lines])

    def _header(self) -> list[str]:
        if not self._call.header:
            return []
        return [self._csv_line(self._columns) if self._call.reply_type == CSV else '{"header": true}']

    def _lines(self, record: Record, rendered: Iterator[str]) -> Iterator[str]:
        is_csv, own = self._call.reply_type == CSV, islice(rendered, len(record.examples))
        if record.fault:
            yield self._csv_line([record.raw]) if is_csv else json.dumps({"error": record.fault})
        elif record.shape == "list" and not is_csv:
            yield f"[{', '.join(own)}]"
        else:
            yield from own

    def _csv_line(self, cells: Iterable[object]) -> str:
        line, row = io.StringIO(), list(cells)
        csv.writer(line).writerow(row + [""] * (len(self._columns) - len(row)))
        return line.getvalue().removesuffix("\r\n")
