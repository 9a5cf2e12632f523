"""Telling labels that are joined, as in `billing|bug`, from names that hold a separator, as `Toys, Games` does."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from bertsmith.data.spelling import folded

SEPARATORS = "|;,"
_DECIMAL = re.compile(r"-?\d+,\d+")


@dataclass(frozen=True)
class Joining:
    """The cells that one separator would take apart."""

    separator: str
    cells: list[str]
    pieces: int
    alone: int  # of the pieces, those that are also a whole cell

    @property
    def is_clear(self) -> bool:
        """Among 1, 2 and 5, the cell 2,5 may be two ids or a half."""
        return 2 * self.alone > self.pieces and not all(map(_DECIMAL.fullmatch, self.cells))


def find_joining(cells: Collection[str]) -> Joining | None:
    """By the first separator that clearly joins labels, or else that may. None if no piece ever occurs alone."""
    whole = set(map(folded, cells))
    found = []
    for separator in SEPARATORS:
        joined = [cell for cell in cells if len(_pieces(cell, separator)) > 1]
        pieces = {folded(piece) for cell in joined for piece in _pieces(cell, separator)}
        if alone := pieces & whole:
            found.append(Joining(separator, joined, len(pieces), len(alone)))
    return max(found, key=lambda joining: joining.is_clear, default=None)


def _pieces(cell: str, separator: str) -> list[str]:
    return [piece.strip() for piece in cell.split(separator) if piece.strip()]
