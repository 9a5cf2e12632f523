"""Writing the response to a request."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import islice

from bertsmith.data.rows import Example
from bertsmith.models.manifest import Manifest
from bertsmith.serving.requests import CSV, ParsedRequest, Record
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Prediction


class ResponseWriter:
    """Each prediction becomes text as soon as it is made, since its dictionary is many times larger."""

    def __init__(self, request: ParsedRequest, manifest: Manifest, csv_labels: int | None) -> None:
        self._request, self._spec, self._csv_labels = request, TASKS[manifest.task], csv_labels
        self._columns = ["text"]
        if request.response_type == CSV:
            self._columns += self._spec.response_cells(self._spec.empty_prediction(manifest), csv_labels)
        self._shapes = [record.shape for record in request.records for _ in record.examples]
        self.examples: list[Example] = [example for record in request.records for example in record.examples]
        self._rendered = [""] * len(self.examples)
        self._flagged: dict[str, list[int]] = {"truncated": [], "abstained": []}

    def add(self, index: int, prediction: Prediction) -> None:
        for flag, indices in self._flagged.items():
            if prediction.get(flag):
                indices.append(index)
        if self._request.response_type == CSV:
            example = self.examples[index]
            cells = self._spec.response_cells(prediction, self._csv_labels).values()
            self._rendered[index] = self._csv_line([example.text, *(() if example.is_empty else cells)])
        else:
            as_pairs = self._spec.fast_bert_response if self._shapes[index] == "pairs" else None
            self._rendered[index] = json.dumps(as_pairs(prediction) if as_pairs else prediction)

    @property
    def attributes(self) -> str:
        """For fast-bert's formats, which have no place to say it."""
        return ",".join(f"{flag}={len(indices)}" for flag, indices in self._flagged.items())

    def body(self) -> str:
        request, rendered = self._request, iter(self._rendered)
        lines = [line for record in request.records for line in self._lines(record, rendered)]
        return "".join(f"{line}\n" for line in [*self._header(), *lines])

    def _header(self) -> list[str]:
        if not self._request.header:
            return []
        return [self._csv_line(self._columns) if self._request.response_type == CSV else '{"header": true}']

    def _lines(self, record: Record, rendered: Iterator[str]) -> Iterator[str]:
        is_csv, own = self._request.response_type == CSV, islice(rendered, len(record.examples))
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
