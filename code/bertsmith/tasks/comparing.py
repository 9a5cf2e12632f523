"""What every task needs for `evaluate`: counting a file's rows, and matching those of two models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.errors import Findings, UserError, merged, names
from bertsmith.process import log

CHANGED_HEADER = ("file", "row", "id", "text", "label", "before", "after", "outcome")


def log_findings(findings: Findings) -> None:
    for note in merged(findings.notes):
        log(str(note))
    for warning in merged(findings.warnings):
        log(f"Warning: {warning}")


def row_counts(store: Store) -> dict[str, Any]:
    """For metrics.json."""
    repeated = int((store.labelled & ~store.scored).sum())
    return {
        "rows": {"test": len(store)},
        "trained_on_rows": repeated,
        "repeated_rows": {"test": repeated},
        "truncated_rows": {"test": int(store.truncated.sum())},
    }


def match_rows(own: Store, other: Store) -> tuple[Indices, Indices]:
    """The rows that both models are scored on, as indices among each one's scored rows."""

    def places(store: Store) -> list[tuple[str, int]]:
        return [(record["file"], record["row"]) for record in store.records(np.flatnonzero(store.scored))]

    theirs = {place: index for index, place in enumerate(places(other))}
    pairs = [(index, theirs[place]) for index, place in enumerate(places(own)) if place in theirs]
    if not pairs:
        raise UserError(
            "No labelled row is new to both models and has the texts that both read, so they cannot be compared."
        )
    own_indices, other_indices = np.transpose(pairs)
    return own_indices, other_indices


def match_labels(own: Sequence[str], other: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Those of both models, those that the first lacks, and those that the other lacks."""
    both = set(own) & set(other)
    if own and not both:
        raise UserError("The two models have no label in common, so they cannot be compared.")
    return (
        [label for label in own if label in both],
        [label for label in other if label not in both],
        [label for label in own if label not in both],
    )


def describe_lacks(other: str, own_lacks: Sequence[str], other_lacks: Sequence[str]) -> str:
    """A sentence to append, or nothing."""
    lacks = [
        f"{model} lacks {names(labels)}"
        for model, labels in (("this model", own_lacks), (other, other_lacks))
        if labels
    ]
    return f" Only the labels that both know are compared: {', and '.join(lacks)}." if lacks else ""
