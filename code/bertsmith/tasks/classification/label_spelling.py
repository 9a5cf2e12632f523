"""One name for each label, where cells give it as an id, as 1.0 for 1, or in another letter case."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from bertsmith.data.label_files import LabelFile
from bertsmith.data.spelling import merge_spellings
from bertsmith.data.table import Table
from bertsmith.errors import Findings, listing, quote
from bertsmith.tasks.classification.label_set import class_names, count_rows
from bertsmith.tasks.classification.labels import ParsedLabels

_WHOLE = re.compile(r"(-?\d+)(\.0*)?")


def respell(
    parsed: Mapping[str, ParsedLabels], tables: Mapping[str, Table], label_file: LabelFile | None, findings: Findings
) -> dict[str, ParsedLabels]:
    used = sorted({name for split in parsed.values() for name in split.names})
    stored = class_names(tables)
    meant = (label_file and _ids(used, label_file, findings)) or _whole_numbers(used, label_file, findings)
    # The label file's names replace those that a file stores, and these also serve the ids in another file.
    renames = label_file.by_id if label_file and set(stored).isdisjoint(label_file.labels) else {}
    by_id = {str(index): renames.get(str(index), name) for index, name in enumerate(stored)}
    by_name = dict(zip(stored, by_id.values(), strict=True))
    respelled = {}
    for split, each in parsed.items():
        has_names = tables[split].class_names or by_name.keys() >= set(each.names)
        own = meant | (by_name if has_names else by_name | by_id)
        respelled[split] = replace(each, names=[own.get(name, name) for name in each.names])
    return respelled


def unify_spellings(
    parsed: Mapping[str, ParsedLabels], known: Collection[str], findings: Findings
) -> dict[str, ParsedLabels]:
    """Labels that differ only in case or spacing get the `known` spelling, or else the training rows' usual one."""
    trained = count_rows([parsed["train"]] if "train" in parsed else [])
    counts = {name: trained[name] for each in parsed.values() for name in each.names}
    meant = merge_spellings(counts, known, findings)
    return {
        split: replace(each, names=[meant.get(name, name) for name in each.names]) for split, each in parsed.items()
    }


def spelled_as(parsed: ParsedLabels, known: Collection[str], findings: Findings) -> ParsedLabels:
    """For a file from elsewhere. A spreadsheet writes 1.0 as 1, and pandas 1 as 1.0."""
    by_number = {_number(name): name for name in known if _number(name)}
    respelled = [name if name in known else by_number.get(_number(name), name) for name in parsed.names]
    return unify_spellings({"train": replace(parsed, names=respelled)}, known, findings)["train"]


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
        findings.note(
            f"Reading the label {pairs}, which is how {label_file.name if label_file else 'other rows'} spell it."
        )
    return meant


def _ids(used: list[str], label_file: LabelFile, findings: Findings) -> dict[str, str]:
    numbers = {name: number for name in used if (number := _number(name))}
    are_names = not set(used).isdisjoint(label_file.labels) or all(map(_number, label_file.labels))
    if are_names or not label_file.by_id or len(numbers) <= len(used) / 2:
        return {}
    _report_ids(set(numbers.values()), label_file, findings)
    return {name: label_file.by_id[number] for name, number in numbers.items() if number in label_file.by_id}


def _report_ids(ids: set[str], label_file: LabelFile, findings: Findings) -> None:
    """They may be off by one, if they count from 1 or the file has a header."""
    by_id = label_file.by_id
    first = next(iter(by_id))
    count = len(by_id)
    if first == "0" and "0" not in ids and str(count) in ids and str(count) not in by_id:
        message = (
            f"The labels are ids up to {count}, but ids count this file's lines from 0. "
            f"If they count from 1, write each line as id,name (1,{label_file.labels[0]})."
        )
        findings.error(message, label_file.name)
    elif label_file.may_have_header and str(count - 2) in ids and str(count - 1) not in ids:
        message = (
            f"The first line may be a header: id 0 would be {quote(by_id[first])}, and no row has the last line, "
            f"{quote(label_file.labels[-1])}. If it is a header, remove it. If it is a label, write each line as "
            f"id,name (0,{by_id[first]})."
        )
        # The rows outside a sample may have that id.
        report = findings.warn if findings.is_sample else findings.error
        report(message, label_file.name, 1)
    else:
        findings.note(f"The labels are ids into this file: {first} is {quote(by_id[first])}.", label_file.name)
