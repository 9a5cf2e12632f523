"""Writing a file's predictions, a batch at a time."""

import csv
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from bertsmith.data.examples import Example
from bertsmith.data.formats.request import Stream
from bertsmith.data.read import read_part
from bertsmith.data.table import Table
from bertsmith.evaluation.cells import TOP, Record, as_text, labels_cell, ranked_cells
from bertsmith.faults import Findings
from bertsmith.files import replacing
from bertsmith.models.manifest import Manifest
from bertsmith.serving.inputs import Predict, Prediction, read_input
from bertsmith.serving.tables import SoundFile, columns_of, records_of


def write_predictions(sound: SoundFile, predict: Predict) -> int:
    with _opened(sound.out) as file:
        writer = _Writer(file, sound, predict)
        for part, manifest in sound.parts:
            stream = Stream(columns_of(manifest, sound.id_col), partial(writer.write, manifest))
            read_part(part, "test", sound.settings, Findings(), stream)
    return writer.rows


@contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        sys.stdout.flush()
        with os.fdopen(os.dup(1), "w", encoding="utf-8", newline="") as file:
            yield file
    else:
        with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            yield file


class _Writer:
    def __init__(self, file: TextIO, sound: SoundFile, predict: Predict) -> None:
        self._file, self._sound, self._predict, self.rows = file, sound, predict, 0
        manifest, id_col = sound.parts[0][1], sound.id_col or ""
        blank = {"labels": [], "scores": dict.fromkeys(manifest.labels, 0.0), "abstained": True, "truncated": False}
        blank |= {"completion": "", "fills": []}
        header = _cells(Example(""), blank, manifest)
        self._id_field = "id" if id_col.isdecimal() or id_col in header | blank else id_col
        self._csv = csv.writer(file)
        if sound.format == "csv":
            self._csv.writerow(map(as_text, self._id({}) | header))

    def write(self, manifest: Manifest, table: Table) -> None:
        records = list(records_of(table))
        examples = [read_input(manifest, record, self._sound.max_new_tokens) for record in records]
        for record, example, prediction in zip(records, examples, self._predict(examples), strict=True):
            if self._sound.format == "csv":
                self._csv.writerow(map(as_text, (self._id(record) | _cells(example, prediction, manifest)).values()))
            else:
                self._file.write(json.dumps(self._id(record) | prediction, ensure_ascii=False) + "\n")
        self.rows += len(records)

    def _id(self, record: Mapping[str, str]) -> Record:
        id_col = self._sound.id_col
        return {self._id_field: record.get(id_col, "")} if id_col else {}


def _cells(example: Example, prediction: Prediction, manifest: Manifest) -> Record:
    given: Record = {"text": example.text} | ({"text_pair": example.pair} if manifest.text_pair_col else {})
    if manifest.task != "classification":
        return given | {"completion": prediction["completion"], "truncated": json.dumps(prediction["truncated"])}
    return {
        **given,
        "predicted": "" if prediction["abstained"] else labels_cell(prediction["labels"], manifest.multi_label),
        **ranked_cells(prediction["scores"], TOP),
        **{flag: json.dumps(prediction[flag]) for flag in ("abstained", "truncated")},
    }
