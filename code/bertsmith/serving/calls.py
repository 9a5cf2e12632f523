"""A request, once it has been read: records to answer, and the form to answer in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bertsmith.data.examples import Example

JSON, JSON_LINES, CSV = "application/json", "application/jsonlines", "text/csv"
GARBLED = "Not valid UTF-8. Encode it so, or name the charset in Content-Type."


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Record:
    """One JSON value or one row. A bad one has a fault in place of examples."""

    examples: Sequence[Example]
    shape: Literal["prediction", "list", "pairs"] = "prediction"
    fault: str | None = None
    raw: str = ""


@dataclass(frozen=True)
class Call:
    records: Sequence[Record]
    reply_type: str
    header: bool = False  # whether the reply opens with a line that answers no record


def split_lines(text: str) -> list[str]:
    """With their ends, and only where batch transform would cut."""
    *ended, last = text.split("\n")
    return [line + "\n" for line in ended] + [last] * bool(last)


def is_garbled(text: str) -> bool:
    """Whether it holds bytes that its encoding could not read."""
    return not text.isascii() and any("\udc80" <= character <= "\udcff" for character in text)
