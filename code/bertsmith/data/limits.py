"""Generous limits on data files. Past one, a file is refused before it can exhaust the host."""

from bertsmith.errors import UserError

CELL_CHARACTERS = 10_000_000
LINE_CHARACTERS = 50_000_000
COLUMNS = 20_000
LABELS = 10_000
JSON_DOCUMENT_BYTES = 2**30  # it is parsed whole; JSON Lines is streamed and has no limit
UNPACKED_BYTES = 512 * 2**20
UNPACKED_RATIO = 200  # a packed file may grow to whichever of the two is more


def require_unpacked_size(unpacked: int, packed: int, name: str) -> None:
    limit = max(UNPACKED_BYTES, UNPACKED_RATIO * packed)
    if unpacked > limit:
        cause = f"Unpacks to more than {limit // 2**20:,} MiB, the limit for its size."
        raise UserError(f"{cause} If that is right, use plain CSV.", name)


def require_columns(count: int, name: str, row: int | None = None) -> None:
    if count > COLUMNS:
        raise UserError(f"Has more than the limit of {COLUMNS:,} columns. Keep only those that you need.", name, row)


def cell_too_long(name: str, row: int) -> UserError:
    message = f"A cell is longer than the limit of {CELL_CHARACTERS:,} characters. Shorten it, or close its quote."
    return UserError(message, name, row)
