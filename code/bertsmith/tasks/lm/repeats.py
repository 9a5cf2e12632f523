"""Finding the lines of a validation or test text that the training text has too, with only the former in memory."""

from collections.abc import Callable, Iterable, Mapping

from bertsmith.data.rows import without_spacing

MIN_CHARACTERS = 40  # in running text, a shorter line such as a heading recurs by nature


def find_repeats(
    train: Iterable[str], others: Mapping[str, Iterable[str]], line_by_line: bool
) -> dict[str, Callable[[str], bool]]:
    """For each of the other splits, whether a line is to be left out."""
    keys = {split: {_key(line) for line in lines if line.strip()} for split, lines in others.items()}
    wanted = set[int]().union(*keys.values())
    shared = wanted.intersection(map(_key, train)) if wanted else set()

    def test_for(own: set[int]) -> Callable[[str], bool]:
        is_copy = 2 * len(own & shared) > len(own)
        shortest = 0 if line_by_line or is_copy else MIN_CHARACTERS
        return lambda line: len(line) >= shortest and _key(line) in shared

    return {split: test_for(own) for split, own in keys.items()}


def _key(line: str) -> int:
    return hash(without_spacing(line))
