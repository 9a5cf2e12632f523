"""The CSV files of several targets, made from those that each would have alone."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from bertsmith.data.store import Store
from bertsmith.errors import quote
from bertsmith.files import ORIGINAL_LABEL
from bertsmith.settings.by_target import qualified
from bertsmith.tasks.base import Cells
from bertsmith.tasks.multi_target.hierarchy import breaking_rows
from bertsmith.tasks.supervised.reporter import MAX_SUSPECTS, source_cells
from bertsmith.tasks.supervised.scorer import SplitResult
from bertsmith.tasks.supervised.spec import Target

SOURCE = ("file", "row", "id", "text", "text_pair")
ANSWER = ("predicted", "confidence", "label")  # in one target's to_label.csv


def side_by_side(results: Mapping[str, SplitResult[Any]]) -> Iterator[Cells]:
    """Each row once, with every target's cells."""
    store = next(iter(results.values())).store
    for row, record in enumerate(store.records()):
        for name, result in results.items():
            record |= {qualified(name, key): cell for key, cell in result.cells(row).items()}
        yield record


def stacked(tables: Mapping[str, Iterable[Cells]]) -> Iterator[Cells]:
    for name, records in tables.items():
        for record in records:
            yield _source(record) | {"target": name} | record


def suspects(tables: Mapping[str, Iterable[Cells]], breaking: Iterable[Cells]) -> Iterator[Cells]:
    """The rows that break a hierarchy come first, and then the least likely labels of any target."""
    by_probability: list[Any] = [record | {"reason": "The model expects another label."} for record in stacked(tables)]
    by_probability.sort(key=lambda record: record["probability"])
    unique = _first_of_each(chain(breaking, by_probability), ("file", "row", "target"))
    return islice(unique, MAX_SUSPECTS)


def rows_breaking_hierarchies(targets: Mapping[str, Target], stores: Sequence[Mapping[str, Store]]) -> Iterator[Cells]:
    """Each split has a store for each target."""
    pairs = [(child, parent) for child, own in targets.items() for parent in own.manifest.parents]
    for by_target in stores:
        for child, parent in pairs:
            children, labels = by_target[child].first_labels(), by_target[parent].first_labels()
            parents = np.array(targets[child].manifest.parents[parent])
            child_names, parent_names = targets[child].labels.all_names, targets[parent].labels.all_names
            rows = np.flatnonzero(breaking_rows(children, labels, parents))[:MAX_SUSPECTS]
            for row, record in zip(rows, by_target[child].records(rows), strict=True):
                yield source_cells(record) | {
                    "target": parent,
                    "label": parent_names[labels[row]],
                    "predicted": parent_names[parents[children[row]]],
                    "probability": 0.0,
                    ORIGINAL_LABEL: parent_names[labels[row]],
                    "reason": f"Other rows whose {child} is {quote(child_names[children[row]])} have that {parent}.",
                }


def rows_to_label(tables: Mapping[str, Iterable[Cells]], targets: Collection[str], count: int) -> Iterator[Cells]:
    """The targets take turns to choose a row, and each has a column to fill in."""
    in_turns = filter(None, chain.from_iterable(zip_longest(*tables.values())))
    for record in islice(_first_of_each(in_turns, ("file", "row")), count):
        inputs = {key: cell for key, cell in record.items() if key not in ANSWER}
        source = {f"source {key}" if key in targets else key: cell for key, cell in inputs.items()}
        yield source | dict.fromkeys(targets, "")


def _source(record: Cells) -> Cells:
    return {key: record[key] for key in SOURCE if key in record}


def _first_of_each(records: Iterable[Cells], keys: Sequence[str]) -> Iterator[Cells]:
    seen = set()
    for record in records:
        identity = tuple(record[key] for key in keys)
        if identity not in seen:
            seen.add(identity)
            yield record
