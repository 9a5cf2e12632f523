"""One spelling for each type of entity."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from bertsmith.data.spelling import folded, merge_spellings
from bertsmith.data.tags import labels_of
from bertsmith.errors import Findings
from bertsmith.tasks.ner.annotations import Entity

Entities = list[list[Entity] | None] | None  # each row's, unless the file has no labels


def merge_types(
    splits: Mapping[str, Entities], tag_names: Callable[[], Sequence[str]], findings: Findings
) -> dict[str, Entities]:
    """The training rows' usual spelling, or the label file's. `tag_names` reads that, if it is needed."""
    trained = _count(splits.get("train"))
    counts = {label: trained[label] for rows in splits.values() for label in _count(rows)}
    if len(set(map(folded, counts))) == len(counts):
        return dict(splits)
    meant = merge_spellings(counts, labels_of(tag_names()), findings)
    return {split: _renamed(rows, meant) for split, rows in splits.items()}


def spelled_as(labels: Sequence[str], rows: Entities, findings: Findings) -> Entities:
    """For `evaluate`, where `labels` are the model's."""
    return _renamed(rows, merge_spellings(_count(rows), labels, findings))


def _count(rows: Entities) -> Counter[str]:
    return Counter(entity.label for row in rows or () for entity in row or ())


def _renamed(rows: Entities, meant: Mapping[str, str]) -> Entities:
    if not (rows and meant):
        return rows
    return [row and [each._replace(label=meant.get(each.label, each.label)) for each in row] for row in rows]
