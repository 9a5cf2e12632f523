"""How a file counts its offsets. Each way is tried, and the one whose spans fit their texts best is taken."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from bertsmith.data.table import Indices, Table
from bertsmith.errors import Findings, plural
from bertsmith.settings.schema import Settings
from bertsmith.tasks.ner.spans import Span
from bertsmith.tasks.ner.words import is_inside_word

Spans = Mapping[int, list[Span]]  # by row
Key = TypeVar("Key")

# Each has the characters that it counts otherwise than Python does, and what it is called.
UNITS = {
    "utf-16": (re.compile("[\U00010000-\U0010ffff]"), "count UTF-16 units, as doccano's do"),
    "bytes": (re.compile(r"[^\x00-\x7f]"), "count bytes of UTF-8"),
}
# Tried only where every span has its own text, since whole words always look right.
WORDS = {
    "words": (re.compile(r"\S+"), "count words"),
    "tokens": (re.compile(r"\w+|[^\w\s]"), "count words and punctuation marks"),
}
LINE_ENDS = {
    1: (re.compile("\r\n"), "count CR LF as one character"),
    2: (re.compile("(?<!\r)\n"), "count a line's end as two characters"),
}
SHIFTS = {(0, 1): "include their end", (-1, 0): "count from 1, and include their end", (-1, -1): "count from 1"}
NOWHERE = (-1, -1)
# What a span costs a convention: a cut word or an odd edge costs 1.
OUTSIDE, OTHER_TEXT = 3, 10
CLEARLY = 4  # how many times better a rare convention must fit, so that a few sloppy spans cannot choose it
BREAKS = frozenset("\u3002\uff0c\u3001\uff01\uff1f\uff1b\uff1a,!?;: \n")  # at which a clause ends
MIN_STRANDED = 8  # different characters, since right spans may have one of a few particles beside them
CHECK_A_SPAN = (
    "Look at text[start:end] in a few rows. If that is the whole entity, set offset_unit to code_points. "
    "If not, correct the offsets so that it is."
)


class Convention(NamedTuple):
    unit: str = "code_points"
    line_end: int | None = None  # characters. None for as many as the text has
    shift: tuple[int, int] = (0, 0)  # to add to the start and the end

    def __str__(self) -> str:
        parts = ((UNITS | WORDS).get(self.unit), LINE_ENDS.get(self.line_end or 0))
        return ", and ".join(filter(None, [*(part[1] for part in parts if part), SHIFTS.get(self.shift)]))

    def convert(self, text: str, spans: list[Span]) -> list[Span]:
        """To offsets in code points, whose end is past the entity."""
        offsets = [(span.start + self.shift[0], span.end + self.shift[1]) for span in spans]
        parts = (UNITS.get(self.unit), LINE_ENDS.get(self.line_end or 0))
        if self.unit in WORDS:
            words = dict(enumerate(match.span() for match in WORDS[self.unit][0].finditer(text)))
            offsets = [(words.get(start, NOWHERE)[0], words.get(end - 1, NOWHERE)[1]) for start, end in offsets]
        elif any(part[0].search(text) for part in parts if part):
            starts = self._starts(text)
            given = np.array(offsets).reshape(-1, 2)
            beyond = np.minimum(given, 0) + np.maximum(given - starts[-1], 0)
            offsets = (np.searchsorted(starts, given.clip(0, starts[-1])) + beyond).tolist()
        return [span._replace(start=start, end=end) for span, (start, end) in zip(spans, offsets, strict=True)]

    def _starts(self, text: str) -> Indices:
        """Each character's offset as this convention counts, and that of the text's end."""
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        limits = {"utf-16": [0xFFFF], "bytes": [0x7F, 0x7FF, 0xFFFF]}.get(self.unit, [])
        widths = 1 + np.searchsorted(limits, points)
        if self.line_end:
            ends = [match.start() for match in LINE_ENDS[self.line_end][0].finditer(text)]
            widths[ends] = 0 if self.line_end == 1 else 2
        return np.concatenate([[0], np.cumsum(widths)])


def in_code_points(table: Table, texts: Sequence[str], spans: Spans, settings: Settings, findings: Findings) -> Spans:
    marked = {row: each for row, each in spans.items() if each}
    usual = Convention("utf-16" if settings.offset_unit == "utf-16" else "code_points")

    def converted(convention: Convention) -> Spans:
        return {row: convention.convert(texts[row], each) for row, each in marked.items()}

    def cost(convention: Convention) -> int:
        return sum(_misfit(texts[row], span) for row, each in converted(convention).items() for span in each)

    is_auto = settings.offset_unit == "auto"
    units = _occurring(UNITS, texts, marked) if is_auto else []
    shifts = [(0, 0), *SHIFTS] if is_auto else [(0, 0)]
    common = [usual, *(Convention(unit) for unit in units if unit == "utf-16")]
    costs = {each: cost(each) for each in common}
    chosen = min(costs, key=costs.__getitem__)
    if costs[chosen] >= OUTSIDE:
        units += WORDS if all(span.text for each in marked.values() for span in each) else ()
        every = product([usual.unit, *units], [None, *_occurring(LINE_ENDS, texts, marked)], shifts)
        rare = {each: cost(each) for each in map(Convention._make, every) if each not in costs}
        clearly_better = [each for each in rare if CLEARLY * rare[each] <= costs[chosen]]
        chosen = min(clearly_better, key=rare.__getitem__, default=chosen)

    result = converted(chosen)
    if chosen == usual and len(set(costs.values())) < len(costs):
        _report_tie(table, result, converted(common[1]), findings)
    elif chosen != usual:
        changed = plural(sum(result[row] != each for row, each in marked.items()), "row")
        findings.note(f"The offsets {chosen}. They are converted in {changed}.", table.name)
    if chosen == usual and is_auto:
        _check_edges(table, texts, result, findings)
    return {**spans, **result}


def _occurring(kinds: Mapping[Key, tuple[re.Pattern[str], str]], texts: Sequence[str], spans: Spans) -> list[Key]:
    return [key for key, (pattern, _) in kinds.items() if any(pattern.search(texts[row]) for row in spans)]


def _report_tie(table: Table, one: Spans, other: Spans, findings: Findings) -> None:
    if differing := [row for row in one if one[row] != other[row]]:
        cause = "It is unclear whether the offsets count an emoji as one character or, as doccano does, as two,"
        fault = table.locations.fault(np.array(differing), cause, "Set offset_unit to code_points or utf-16.")
        # The rows outside a sample may settle it.
        (findings.warnings if findings.is_sample else findings.errors).append(fault)


def _check_edges(table: Table, texts: Sequence[str], spans: Spans, findings: Findings) -> None:
    """Without spaces, any span looks like a whole word. But entities often touch a break, unless they are cut."""
    bare = [(texts[row], span) for row, each in spans.items() for span in each if span.text is None]
    after = [text[span.end : span.end + 2] for text, span in bare]
    before = [text[max(0, span.start - 2) : span.start][::-1] for text, span in bare]
    for beside, edge in ((after, "last"), (before, "first")):
        touching = sum(map(_is_break, beside))
        stranded = [each[0] for each in beside if not _is_break(each) and _is_break(each[1:])]
        if len(set(stranded)) >= MIN_STRANDED and len(stranded) >= 10 * touching:
            cause = f"{len(stranded)} are one short of punctuation or the text's edge, and {touching} touch it"
            findings.error_of_all_rows(
                f"The spans may lack their {edge} character: {cause}. {CHECK_A_SPAN}", table.name
            )


def _is_break(text: str) -> bool:
    return not text or text[0] in BREAKS


def _misfit(text: str, span: Span) -> int:
    is_inside = 0 <= span.start < span.end <= len(text)
    found = text[span.start : span.end]
    if span.text is not None:
        return 0 if is_inside and span.fits(found) else OTHER_TEXT
    if not is_inside:
        return OUTSIDE
    return sum(_cuts_word(text, at) for at in span[:2]) + sum(not edge.isalnum() for edge in (found[0], found[-1]))


def _cuts_word(text: str, offset: int) -> bool:
    """A span may well end between a number and its unit, as in 25g."""
    return is_inside_word(text, offset) and not (text[offset - 1].isdigit() and text[offset].isalpha())
