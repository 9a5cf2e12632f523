"""SageMaker Ground Truth output manifests: JSON Lines whose labels are ids, named in a twin key."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

TWIN = "-metadata"


@dataclass(frozen=True)
class Manifest:
    attributes: tuple[str, ...]  # one for each labelling job in the chain
    aliases: dict[str, str]  # so that the default text_col and label_col work

    def translate(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record with names for ids. Raises ValueError with the cause and the fix."""
        if "source-ref" in record and "source" not in record:
            raise ValueError("The text is in S3 (source-ref)", "Put each text in its line, as source.")
        named = {key: _names(record[key], record.get(key + TWIN)) for key in self.attributes if key in record}
        record = record | named
        return record | {alias: record.get(key) for alias, key in self.aliases.items()}


def recognise(records: Iterable[object]) -> Manifest | None:
    attributes: dict[str, None] = {}
    keys: set[str] = set()
    for record in records:
        if isinstance(record, dict):
            keys.update(record)
            twins = (key for key, value in record.items() if key.endswith(TWIN) and _is_metadata(value))
            attributes.update(dict.fromkeys(key.removesuffix(TWIN) for key in twins))
    if not attributes:
        return None
    aliases = {"text": "source"} | ({"label": next(iter(attributes))} if len(attributes) == 1 else {})
    return Manifest(tuple(attributes), {alias: key for alias, key in aliases.items() if alias not in keys})


def _is_metadata(value: object) -> bool:
    return isinstance(value, dict) and ("class-name" in value or "class-map" in value)


def _names(ids: Any, metadata: Any) -> Any:
    if not isinstance(metadata, dict) or "failure-reason" in metadata:
        return None
    if "class-name" in metadata and not isinstance(ids, list):
        return metadata["class-name"]
    try:
        # Not confidence-map, which also lists the labels that lost the vote.
        named = [metadata["class-map"][item] for item in (ids if isinstance(ids, list) else [ids])]
    except (KeyError, TypeError):
        raise ValueError("A label's id is not in its class-map", "Export the manifest again.") from None
    return named if isinstance(ids, list) else named[0]
