"""What a reader is asked for, and how names in a file are matched with that."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bertsmith.data.table import Table
from bertsmith.faults import Findings, UserError, names, quote, suggestion
from bertsmith.settings.schema import Settings

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "validation", "valid", "dev"), "test": ("test",)}


class SinkFailure(BaseException):
    """Carries a sink's error past the reader's handlers, which would blame the file for it."""


@dataclass(frozen=True)
class Stream:
    """Hands the rows on a batch at a time, and leaves the reader's own table empty. Empty rows keep their place."""

    columns: tuple[str, ...]
    sink: Callable[[Table], None]
    is_corpus: bool = False  # then a .txt file is plain text, whatever its first line looks like


@dataclass(frozen=True)
class Request:
    path: Path  # already unzipped
    name: str
    split: str
    section: str | None  # a sheet, or a key of a JSON object
    settings: Settings
    findings: Findings
    stream: Stream | None = None

    @property
    def wanted(self) -> tuple[str, ...]:
        settings = self.settings
        columns = (*settings.input_cols, *settings.label_col, *filter(None, [settings.id_col]))
        return tuple(dict.fromkeys(self.stream.columns if self.stream else columns))

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """The position of each wanted column that the header has. By name, a similar name, or its position."""
        folded, positions = [fold(name) for name in header], {}
        for column in self.wanted:
            found = [index for index, name in enumerate(header) if name == column]
            found = found or [index for index, name in enumerate(folded) if name == fold(column)]
            if not found and column.isdecimal() and len(column) < 9 and int(column) < len(header):
                found = [int(column)]
            if len(found) > 1:
                raise UserError(f"{len(found)} columns are named {quote(column)}. Rename all but one.", self.name)
            if found:
                positions[column] = found[0]
                if header[found[0]] != column:
                    self.findings.note(f"The column {quote(header[found[0]])} serves as {quote(column)}.", self.name)
        return positions

    def choose_section(self, sections: Sequence[str]) -> str | None:
        """The section asked for, or else the one named after the split."""
        if self.section is None:
            return section_for(self.split, sections)
        if self.section not in sections:
            hint = suggestion(self.section, sections)
            raise UserError(f"Has no part {quote(self.section)}.{hint} Its parts are {names(sections)}.", self.name)
        return self.section


def fold(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_\ufeff]+", " ", unicodedata.normalize("NFKC", name[:500])).strip().casefold()


def section_for(split: str, sections: Sequence[str]) -> str | None:
    return next((section for section in sections if fold(section) in SPLIT_NAMES[split]), None)
