"""The manifests of SageMaker Ground Truth, whose labels are ids with their names in a key beside them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

METADATA_SUFFIX = "-metadata"
SPANS = "groundtruth/text-span"  # the type of a job that labels entities


@dataclass(frozen=True)
class GroundTruth:
    attributes: tuple[str, ...]  # one for each labelling job in the chain
    aliases: dict[str, str]  # so that the default text_col and label_col work

    def is_doubtful(self, record: dict[str, Any], label_col: str) -> bool:
        """A multi-label array is no consensus: it has each label that any worker chose. 0 means not computed."""
        metadata = record.get(self.aliases.get(label_col, label_col) + METADATA_SUFFIX)
        match metadata:
            case {"confidence-map": dict(confidences), "class-map": dict(chosen)}:
                return any(0 < _as_number(confidences.get(key)) < 0.5 for key in chosen)
        return False

    def translate(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record with names for ids. Raises ValueError with the cause and the fix."""
        if "source-ref" in record and "source" not in record:
            raise ValueError("The text is in S3 (source-ref)", "Put each text in its line, as source.")
        named = {
            key: _class_names(record[key], record.get(key + METADATA_SUFFIX))
            for key in self.attributes
            if key in record
        }
        record = record | named
        return record | {alias: record.get(key) for alias, key in self.aliases.items()}


def detect_ground_truth(records: Iterable[object]) -> GroundTruth | None:
    attributes: dict[str, None] = {}
    keys: set[str] = set()
    for record in records:
        if isinstance(record, dict):
            keys.update(record)
            twins = (key for key, value in record.items() if key.endswith(METADATA_SUFFIX) and _is_metadata(value))
            attributes.update(dict.fromkeys(key.removesuffix(METADATA_SUFFIX) for key in twins))
    if not attributes:
        return None
    aliases = {"text": "source"} | ({"label": next(iter(attributes))} if len(attributes) == 1 else {})
    return GroundTruth(tuple(attributes), {alias: key for alias, key in aliases.items() if alias not in keys})


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return 0


def _is_metadata(value: object) -> bool:
    return isinstance(value, dict) and ("class-name" in value or "class-map" in value or value.get("type") == SPANS)


def _class_names(ids: Any, metadata: Any) -> Any:
    if not isinstance(metadata, dict) or "failure-reason" in metadata:
        return None
    if metadata.get("type") == SPANS:
        return ids
    if "class-name" in metadata and not isinstance(ids, list):
        return metadata["class-name"]
    try:
        named = [metadata["class-map"][item] for item in (ids if isinstance(ids, list) else [ids])]
    except (KeyError, TypeError):
        raise ValueError("A label's id is not in its class-map", "Export the manifest again.") from None
    return named if isinstance(ids, list) else named[0]
