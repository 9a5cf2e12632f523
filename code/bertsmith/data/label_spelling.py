"""Two cases where a label cell means another name: `1.0` for `1`, and an id for a line of the label file."""

import re
from collections.abc import Mapping
from dataclasses import replace

from bertsmith.data.label_cells import Marks
from bertsmith.data.label_file import LabelFile
from bertsmith.faults import Findings, listing, quote

_WHOLE = re.compile(r"(-?\d+)(\.0*)?")


def respell(marks: Mapping[str, Marks], label_file: LabelFile | None, findings: Findings) -> dict[str, Marks]:
    used = sorted({name for split in marks.values() for name in split.names})
    meant = (label_file and _ids(used, label_file, findings)) or _whole_numbers(used, label_file, findings)
    return {split: replace(each, names=[meant.get(name, name) for name in each.names]) for split, each in marks.items()}


def _number(name: str) -> str | None:
    match = _WHOLE.fullmatch(name)
    return match[1] if match else None


def _whole_numbers(used: list[str], label_file: LabelFile | None, findings: Findings) -> dict[str, str]:
    """A spreadsheet or pandas writes 1 as 1.0. The label file, or else the other rows, must show that it did."""
    known = label_file.labels if label_file else [name for name in used if _number(name) == name]
    by_number = {_number(name): name for name in known if _number(name)}
    meant = {name: by_number[_number(name)] for name in used if name not in known and _number(name) in by_number}
    if meant:
        pairs = listing([f"{quote(name)} as {quote(label)}" for name, label in meant.items()])
        findings.warn(
            f"Reading the label {pairs}, which is how {label_file.name if label_file else 'other rows'} spell it."
        )
    return meant


def _ids(used: list[str], label_file: LabelFile, findings: Findings) -> dict[str, str]:
    numbers = {name: number for name in used if (number := _number(name))}
    are_names = not set(used).isdisjoint(label_file.labels) or all(map(_number, label_file.labels))
    if are_names or len(numbers) <= len(used) / 2:
        return {}
    by_id = label_file.by_id
    first, count = next(iter(by_id)), len(by_id)
    if first == "0" and "0" not in numbers.values() and str(count) in numbers.values() and str(count) not in by_id:
        message = (
            f"The labels are ids up to {count}, but ids count this file's lines from 0. "
            f"If they count from 1, write each line as id,name (1,{label_file.labels[0]})."
        )
        findings.error(message, label_file.name)
    elif label_file.may_have_header and set(by_id) - set(numbers.values()) == {str(count - 1)}:
        message = (
            f"The first line may be a header: id 0 is read as {quote(by_id[first])}, and no row has the last line, "
            f"{quote(label_file.labels[-1])}. If it is a header, every name is off by one; remove that line."
        )
        findings.warn(message, label_file.name, 1)
    else:
        findings.note(f"The labels are ids into this file: {first} is {quote(by_id[first])}.", label_file.name)
    return {name: by_id[number] for name, number in numbers.items() if number in by_id}
