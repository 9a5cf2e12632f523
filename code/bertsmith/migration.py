"""Opening what earlier releases stored, so that the rest of the code need know only today's forms.

A manifest is lifted as it is read. A stopped job goes on with the defaults and the split that it began with.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data.columns import category_digest
from bertsmith.data.rows import BLOCK, Fingerprints, Rows, without_spacing
from bertsmith.data.table import TEXT, Mask
from bertsmith.errors import Findings
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import Settings

if TYPE_CHECKING:  # the serving image has no scipy
    from bertsmith.data.holdout import Holdout

OLD_FORMATS = (2, 1)
SINCE_FORMAT_2 = {
    "group_col",
    "folds",
    "label_descriptions",
    "model_candidates",
    "pooling",
    "label_smoothing",
    "lora_rank",
}
INHERITED_SINCE_FORMAT_3 = ("multi_label", "target_precision", "min_label_precision")

HoldoutRule = Callable[[Rows, Mask, Settings, Findings], "Holdout"]


class _Format1Settings(Settings):
    format_version: ClassVar[int] = 1


class _Format2Settings(Settings):
    format_version: ClassVar[int] = 2


def for_format(settings: Settings, version: int) -> Settings:
    """The same values, under the rules of a stored model or checkpoint."""
    return {1: _Format1Settings, 2: _Format2Settings}.get(version, Settings).model_construct(**dict(settings))


def lift_manifest(content: Mapping[str, Any]) -> dict[str, Any]:
    """Until format 3, a categorical column's values were stored as they are."""

    def lifted(column: Any) -> Any:
        if not (isinstance(column, dict) and isinstance(column.get("categories"), dict)):
            return column
        return column | {"digests": {category_digest(value): at for value, at in column["categories"].items()}}

    columns = content.get("columns")
    return {**content, "columns": list(map(lifted, columns))} if isinstance(columns, list) else dict(content)


def truncated_by_default(version: int) -> bool:
    """If so, that a stored model truncates need not have been anybody's choice."""
    return version in OLD_FORMATS


def formats_to_try(resolved: Resolved) -> tuple[int, ...]:
    """The old ones in which a job with these settings may have begun."""
    return OLD_FORMATS if resolved.origins.keys().isdisjoint(SINCE_FORMAT_2) else (2,)


def as_begun(resolved: Resolved, version: int) -> Resolved:
    """With that format's defaults as plain values."""
    if version not in OLD_FORMATS:
        return resolved
    values: dict[str, object] = {}
    if "long_text" not in resolved.origins and resolved.settings.task != "ner":
        values["long_text"] = "truncate"
    # What has an origin is not inherited.
    origins = dict.fromkeys(INHERITED_SINCE_FORMAT_3, "the checkpoint") | dict(resolved.origins)
    return replace(resolved, settings=for_format(resolved.settings.model_copy(update=values), version), origins=origins)


def model_format(version: int) -> int:
    """Of the model that a job of this format saves. Only format 1's models read their input by rules of their own."""
    return 1 if version == 1 else Settings.format_version


def keeps_validation_rows(settings: Settings) -> bool:
    """A job that began in an old format goes on with all of them, even those that repeat a training row."""
    return settings.format_version in OLD_FORMATS


def keeps_placeholder_labels(settings: Settings) -> bool:
    """In its validation rows, where format 1 read NA and the like as a class."""
    return settings.format_version == 1


def old_holdout_rule(settings: Settings) -> HoldoutRule | None:
    """For a job that began in an old format."""
    return {1: _holdout_of_format_1, 2: _holdout_of_format_2}.get(settings.format_version)


def _holdout_of_format_1(train: Rows, seen: Mask, settings: Settings, findings: Findings) -> "Holdout":
    from bertsmith.data.holdout import Holdout, pick

    def key(text: str) -> int:
        return int.from_bytes(blake2b(" ".join(text.casefold().split()).encode(), digest_size=8).digest())

    return Holdout(pick(train, _hash_joined(train, key), 1 - settings.train_size, settings.random_state))


def _holdout_of_format_2(train: Rows, seen: Mask, settings: Settings, findings: Findings) -> "Holdout":
    """A pair's order counted, a text could be in several folds, and seen rows were scored for want of others."""
    from bertsmith.data.holdout import by_repeats_and_groups, choose_holdout

    if train.pairs is not None:
        train = replace(train, texts=_joined([train.texts, train.pairs]), pairs=None)

    def choose(excluded: Mask) -> "Holdout":
        return choose_holdout(train, excluded, settings, findings, lambda *given: by_repeats_and_groups(*given[:2])[0])

    holdout = choose(seen)
    return choose(np.zeros_like(seen)) if seen.any() and not holdout.scored.any() else holdout


def in_old_record(rows: Rows, fingerprints: Fingerprints) -> Mask:
    """Format 2 recorded a CRC-32 of each training row, and a model that is retrained from it passes those on."""
    checksums = fingerprints[fingerprints < 2**32]
    if not checksums.size:
        return np.zeros(len(rows), bool)
    return np.isin(_hash_joined(rows, lambda text: zlib.crc32(without_spacing(text))), checksums)


def _hash_joined(rows: Rows, function: Callable[[str], int]) -> Fingerprints:
    """Of each row's texts as one, with its other columns if it has no text."""
    has_text = pc.not_equal(pc.utf8_trim_whitespace(rows.texts), "")
    cells = [pc.if_else(has_text, pa.scalar(None, TEXT), column) for column in rows.cells.values()]
    columns = [rows.texts, *([] if rows.pairs is None else [rows.pairs]), *cells]
    blocks = (_joined([column.slice(start, BLOCK) for column in columns]) for start in range(0, len(rows), BLOCK))
    return np.fromiter((function(text) for block in blocks for text in block.to_pylist()), np.uint64, len(rows))


def _joined(columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*columns, pa.scalar("\0", TEXT), null_handling="skip")
