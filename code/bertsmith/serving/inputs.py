"""One input to a model: a text, or an object with the columns that it was trained on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bertsmith.data.formats.json_table import ABSENT, look_up
from bertsmith.faults import UserError, names, quote
from bertsmith.models.manifest import Manifest

Input = str | Mapping[str, Any]
Prediction = dict[str, Any]


@dataclass(frozen=True)
class Example:
    text: str

    @property
    def is_empty(self) -> bool:
        return not self.text.strip()


Predict = Callable[[Iterable[Example]], Iterator[Prediction]]


def read_input(manifest: Manifest, item: object) -> Example:
    """`text` stands in for the model's own text columns."""
    if isinstance(item, str):
        return Example(_whole_characters(item))
    if not isinstance(item, Mapping):
        raise UserError(f"An input must be a text or an object, but one is {quote(item)}.")
    record = {str(key): value for key, value in item.items()}
    for columns in (manifest.text_col, ("text",)):
        cells = [look_up(record, column) for column in columns]
        if ABSENT not in cells:
            return Example(_joined(columns, cells))
    wanted = names(manifest.text_col) + " or 'text'" * (manifest.text_col != ("text",))
    raise UserError(f"An input has no {wanted}. Its keys are {names(record) or 'none'}.")


def _joined(columns: tuple[str, ...], cells: list[object]) -> str:
    for column, cell in zip(columns, cells, strict=True):
        if not (isinstance(cell, str) or (cell is None and len(cells) > 1)):
            raise UserError(f"{quote(column)} must be a text, but it is {quote(cell)}. Send several as inputs.")
    texts = [_whole_characters(str(cell or "")) for cell in cells]
    return texts[0] if len(texts) == 1 else "\n".join(texts).strip()


def _whole_characters(text: str) -> str:
    """JSON can hold half of an emoji, which a tokenizer refuses."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
