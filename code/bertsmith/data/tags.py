"""Reading the tags of words, in any of the schemes BIO, IOB1, IO, BIOES, BILOU and BMES."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

UNTYPED = "ENTITY"  # for tags that are just B and I
_PREFIXES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}
_TAG = re.compile(r"(?P<prefix>[BIMELSU]|[biesul](?=-))(?:[-_](?P<label>.+))?")
_REVERSED_TAG = re.compile(r"(?P<label>.+)[-_](?P<prefix>[BI])")


class Tag(NamedTuple):
    prefix: str  # B, I, O, E or S
    label: str

    def __str__(self) -> str:
        return f"{self.prefix}-{self.label}".removesuffix("-")


def parse_tag(name: str) -> Tag:
    """One without a prefix is inside an entity."""
    name = " ".join(name.split())
    if name in ("O", "o", "0", "_", ""):
        return Tag("O", "")
    if match := _TAG.fullmatch(name) or _REVERSED_TAG.fullmatch(name):
        return Tag(_PREFIXES[match["prefix"].upper()], match["label"] or UNTYPED)
    return Tag("I", name)


def chunks(tags: Sequence[Tag]) -> Iterator[tuple[int, int, str]]:
    """Each entity's first and last token, and its type. A tag that cannot continue an entity begins one."""
    first = 0
    for index, tag in enumerate(tags):
        after = tags[index + 1] if index + 1 < len(tags) else None
        if not (after and tag.prefix in "BI" and after.prefix in "IE" and after.label == tag.label):
            if tag.prefix != "O":
                yield first, index, tag.label
            first = index + 1


def labels_of(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tag.label for tag in map(parse_tag, names) if tag.label))
