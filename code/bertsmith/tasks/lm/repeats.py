"""Finding the lines of a validation or test text that the training text has too, with only the former in memory."""

from collections.abc import Callable, Mapping

from bertsmith.data.rows import without_spacing

MIN_CHARACTERS = 40  # in running text, a shorter line such as a heading recurs by nature

Sink = Callable[[list[str]], None]
Read = Callable[[Sink], None]  # hands a split's lines to the sink


def find_repeats(train: Read, others: Mapping[str, Read], line_by_line: bool) -> dict[str, Callable[[str], bool]]:
    """For each of the other splits, whether a line is to be left out."""
    keys = {split: _keys(read) for split, read in others.items()}
    wanted, shared = set[int]().union(*keys.values()), set[int]()
    if wanted:
        train(lambda lines: shared.update(wanted.intersection(map(_key, lines))))

    def test_for(own: set[int]) -> Callable[[str], bool]:
        is_copy = 2 * len(own & shared) > len(own)
        shortest = 0 if line_by_line or is_copy else MIN_CHARACTERS
        return lambda line: len(line) >= shortest and _key(line) in shared

    return {split: test_for(own) for split, own in keys.items()}


def _keys(read: Read) -> set[int]:
    keys = set[int]()
    read(lambda lines: keys.update(_key(line) for line in lines if line.strip()))
    return keys


def _key(line: str) -> int:
    return hash(without_spacing(line))
