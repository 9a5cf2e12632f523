"""One spelling for labels, or types of entity, that differ only in letter case or spacing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping

from bertsmith.errors import Findings, listing, quote

# A hyphen before a digit may be a sign, and one at the end a grade, as in A-. Between digits a space parts two numbers.
_SPACING = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W\d_])|(?<=[^\W\d_])_(?=\d)|(?<!\d)\s+|\s+(?!\d)|(?<=[^\W\d_])\.$")


def clean_label(label: str) -> str:
    """Without what nobody can see: spaces around it, a byte-order mark, an accent stored apart from its letter."""
    return unicodedata.normalize("NFC", label).replace("\ufeff", "").strip()


def folded(name: str) -> str:
    """The same for `Card arrival`, `card_arrival` and `CardArrival`."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", name).casefold())


def merge_spellings(
    counts: Mapping[str, int], known: Collection[str], findings: Findings, file: str | None = None
) -> dict[str, str]:
    """The spelling to use in place of each other one.

    `known` are those of a label file or a model, which are all kept. Otherwise the highest count wins.
    """
    alike = defaultdict[str, list[str]](list)
    for name in dict.fromkeys([*known, *counts]):
        alike[folded(name)].append(name)
    kept = set(known)
    meant = {}
    for spellings in alike.values():
        listed = [name for name in spellings if name in kept]
        if len(listed) > 1:  # the spelling matters here, so a further one is a label of its own
            continue
        chosen = listed[0] if listed else max(sorted(spellings), key=counts.__getitem__)
        meant.update({name: chosen for name in spellings if name != chosen})
    if meant:
        pairs = listing([f"{quote(name)} as {quote(chosen)}" for name, chosen in meant.items()])
        fix = "" if known else " To keep them apart, list both in a label file."
        findings.note(f"Reading {pairs}, since they differ only in letter case or spacing.{fix}", file)
    return meant
