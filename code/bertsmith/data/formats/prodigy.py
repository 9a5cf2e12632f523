"""Prodigy's exports, in whatever format they were saved. Only a row that its annotator accepted has a true label."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data.formats.request import ANSWER, ReadRequest
from bertsmith.data.table import TEXT, Table

ANSWERS = ("accept", "reject", "ignore")
BINARY = "Every row has the same label, so the answer is what there is to learn. Set label_col to answer."
IGNORED = "It is trained as a class. If these rows were skipped, remove them."


def accepted_rows(table: Table, request: ReadRequest) -> Table:
    if ANSWER not in table.cells:
        return table
    answers = table.cells[ANSWER]
    if request.extra:
        table = replace(table, cells={name: cells for name, cells in table.cells.items() if name != ANSWER})
    verdicts = pc.is_in(answers, pa.array(ANSWERS, TEXT)).to_numpy().sum()
    if 2 * verdicts <= pc.not_equal(answers, "").to_numpy().sum():  # as in questions and their answers
        return table
    if ANSWER in request.settings.label_col:
        ignored = np.flatnonzero(pc.equal(answers, "ignore").to_numpy())
        if ignored.size:
            request.findings.warnings.append(table.locations.fault(ignored, "The answer is ignore", IGNORED))
        return table
    if ANSWER in request.settings.input_cols:
        return table
    refused = pc.is_in(answers, pa.array(["reject", "ignore"], TEXT)).to_numpy()
    if refused.any():
        labels = table.cells.get("label") if request.label_col == "label" and not request.entity_columns else None
        fix = f"Left out. {BINARY}" if labels is not None and len(labels.unique()) == 1 else "Left out."
        cause = "Prodigy's answer is reject or ignore"
        request.findings.warnings.append(table.locations.fault(np.flatnonzero(refused), cause, fix))
    return table.keep(~refused)
