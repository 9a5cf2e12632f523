"""The model's ordered set of labels, from the label file or the data. Labels match by name, never by position."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import sparse

from bertsmith.data import limits
from bertsmith.data.formats.dialects import DELIMITERS, EXCEL_HINT
from bertsmith.data.formats.encoding import choose_encoding
from bertsmith.data.formats.json_records import DECODER, JSON_START
from bertsmith.data.formats.packed import unzipped
from bertsmith.data.formats.text import read_lines
from bertsmith.data.rows import LabelSet
from bertsmith.data.sources import Part
from bertsmith.data.spelling import folded, merge_spellings
from bertsmith.data.table import Indices, Table, normalize_name
from bertsmith.errors import SHOWN, Findings, UserError, listing, names, plural, quote, suggestion
from bertsmith.settings.schema import Settings
from bertsmith.tasks.classification.labels import LabelForm, ParsedLabels, clean_label

HEADINGS = {"label", "labels", "label name", "label_name", "name", "names", "class", "classes", "category", "intent"}
_NUMBER = re.compile(r"-?\d+")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


_WHOLE = re.compile(r"(-?\d+)(\.0*)?")


@dataclass(frozen=True)
class LabelFile:
    name: str
    labels: tuple[str, ...]
    by_id: Mapping[str, str]  # what a number in the data would mean
    may_have_header: bool = False  # bare lines, of which the first was taken as a label


def read_label_file(part: Part, settings: Settings, in_use: Collection[str], findings: Findings) -> LabelFile:
    """One name per line, a JSON list or mapping, or a table. `in_use` are the data's labels, which settle doubts."""
    lines = _lines(part, settings, findings)
    from_json = _json_rows("".join(lines), part.name)
    rows = _text_rows(lines, in_use) if from_json is None else from_json
    if has_header := from_json is None and _has_header(rows, settings, in_use):
        findings.note("The first line is a header.", part.name, excerpt=f"It is {quote(', '.join(rows.pop(0)))}.")
    if not rows:
        raise UserError("The label file is empty. List one label per line, or remove the file.", part.name)

    columns = list(zip(*rows, strict=True))
    numbered = next((column for column in columns if len(columns) > 1 and _are_numbers(column)), None)
    named = [column for column in columns if column is not numbered]
    spellings = set(map(folded, in_use))
    labels = max(named, key=lambda column: sum((cell in in_use) + (folded(cell) in spellings) for cell in column))
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise UserError(f"Lists {names(repeated)} more than once. List each label once.", part.name)
    if not all(labels) or any("\n" in label or "\r" in label for label in labels):
        raise UserError("A label is empty or holds a line break. List one name per line.", part.name)
    if numbered and len(set(numbered)) < len(numbered):
        numbered = None  # counts, say, and not ids
    ids = numbered or map(str, range(len(labels)))
    bare = from_json is None and not has_header and not numbered
    return LabelFile(part.name, labels, dict(zip(ids, labels, strict=True)), bare)


def write_label_file(path: Path, labels: tuple[str, ...]) -> None:
    """Bare lines, as fast-bert's readers expect; quoted only where a bare one would read back differently."""
    lines = ('"' + label.replace('"', '""') + '"' if _QUOTED.fullmatch(label) else label for label in labels)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, cells))


def _has_header(rows: list[Sequence[str]], settings: Settings, in_use: Collection[str]) -> bool:
    if len(rows) < 2:
        return False
    first = rows[0]
    if len(first) > 1:
        above_numbers = (top for top, *below in zip(*rows, strict=True) if _are_numbers(below))
        if any(not _NUMBER.fullmatch(top) and top not in in_use for top in above_numbers):
            return True
    headings = set(map(normalize_name, (*HEADINGS, *settings.label_col)))
    return not headings.isdisjoint(map(normalize_name, first)) and not any(cell in in_use for cell in first)


def _lines(part: Part, settings: Settings, findings: Findings) -> list[str]:
    try:
        with unzipped(part.path, part.name) as path:
            if path.stat().st_size > limits.LABELS * 1000:
                raise UserError(f"Too large to be a list of at most {limits.LABELS:,} labels.", part.name)
            with path.open("rb") as file:
                if file.read(4) in (b"PK\x03\x04", b"PAR1"):
                    raise UserError("A label file is text, with one label per line. Save it as CSV.", part.name)
            # The setting is meant for the data, which often comes from another program.
            encoding = choose_encoding(path, part.name, None, findings, expected=settings.encoding)
            return [line for line in read_lines(path, part.name, encoding) if not EXCEL_HINT.fullmatch(line)]
    except OSError as error:
        raise UserError(f"Cannot be read: {error.strerror}.", part.name) from None


def _json_rows(text: str, name: str) -> list[Sequence[str]] | None:
    """None if the text is not JSON."""
    fix = 'Write ["a", "b"], {"0": "a", "1": "b"}, the same under "id2label", or one name per line.'
    try:
        content = DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError):
        if JSON_START.match(text):
            raise UserError(f"Not one valid JSON value. {fix}", name) from None
        return None
    if not isinstance(content, list | dict):
        return None
    if isinstance(content, dict) and isinstance(by_id := content.get("id2label"), dict):
        content = dict(sorted(by_id.items(), key=lambda pair: (len(pair[0]), pair[0])))  # "10" is saved before "2"
    pairs = list(content.items()) if isinstance(content, dict) else []
    rows = [(item,) for item in content] if isinstance(content, list) else pairs
    if not all(isinstance(cell, str) for row in rows for cell in row):
        raise UserError(f"This JSON is not a list or mapping of labels. {fix}", name)
    return [tuple(map(clean_label, row)) for row in rows]


def _text_rows(lines: list[str], in_use: Collection[str]) -> list[Sequence[str]]:
    lines = [line.rstrip() for line in lines if clean_label(line).strip(DELIMITERS)]  # a leading tab is an empty cell
    spellings = set(map(folded, in_use))
    whole = [
        clean_label(line[1:-1].replace('""', '"')) if _QUOTED.fullmatch(line) else line
        for line in map(clean_label, lines)
    ]
    unindented = (label for label, line in zip(whole, lines, strict=True) if not line.startswith("\t"))
    if not any(label in in_use or ("\t" not in label and folded(label) in spellings) for label in unindented):
        for delimiter in DELIMITERS:
            rows = [[clean_label(cell) for cell in next(csv.reader([line], delimiter=delimiter))] for line in lines]
            if len(set(map(len, rows))) == 1 and len(rows[0]) > 1:
                filled = [index for index in range(len(rows[0])) if any(row[index] for row in rows)]
                if len(rows) == 1:  # all the names on one line
                    return [(rows[0][index],) for index in filled]
                return [[row[index] for index in filled] for row in rows]
    return [(label,) for label in whole]


def make_label_set(
    parsed: Mapping[str, ParsedLabels],
    tables: Mapping[str, Table],
    form: LabelForm,
    label_file: LabelFile | None,
    findings: Findings,
) -> LabelSet:
    if label_file:
        labels = label_file.labels
        if form.kind == "indicators":
            _compare_columns(parsed["train"].names, label_file, findings)
        else:
            for split in parsed:
                _refuse_unlisted(parsed[split], tables[split], label_file, findings)
    elif form.kind == "indicators":
        labels = tuple(parsed["train"].names)
    else:
        order = {name: index for index, name in enumerate(class_names(tables))}
        labels = tuple(
            sorted(set(parsed["train"].names), key=lambda name: (order.get(name, len(order)), _numbers_first(name)))
        )
    unseen = {name for split in parsed.values() for name in split.names} - set(labels)
    ids = label_file.by_id if label_file else {str(index): name for index, name in enumerate(class_names(tables))}
    return LabelSet(labels, form.multi_label, tuple(sorted(unseen)), ids)


def class_names(tables: Mapping[str, Table]) -> tuple[str, ...]:
    """Those that a file stores beside its label ids."""
    return next((tuple(map(clean_label, table.class_names)) for table in tables.values() if table.class_names), ())


def align(parsed: ParsedLabels, order: Sequence[str]) -> sparse.csr_array:
    """The same values, with a column for each name in `order`."""
    position = {name: index for index, name in enumerate(order)}
    moved = np.array([position[name] for name in parsed.names], np.int32)
    values = parsed.values
    aligned = sparse.csr_array(
        (values.data.copy(), moved[values.indices], values.indptr.copy()), shape=(values.shape[0], len(order))
    )
    aligned.sum_duplicates()
    return aligned.minimum(1)


def rows_with(values: sparse.csr_array, columns: Sequence[int]) -> Indices:
    return np.flatnonzero(values[:, columns].sum(axis=1))


def _numbers_first(name: str) -> tuple[bool, int, str]:
    is_number = name.isdecimal() and len(name) < 20
    return not is_number, int(name) if is_number else 0, name


def _compare_columns(columns: Sequence[str], label_file: LabelFile, findings: Findings) -> None:
    if unlisted := [column for column in columns if column not in label_file.labels]:
        hint = suggestion(unlisted[0], set(label_file.labels) - set(columns))
        message = f"label_col names {names(unlisted)}, which the label file lacks.{hint} Make the two agree."
        findings.error(message, label_file.name)
    if absent := [label for label in label_file.labels if label not in columns]:
        findings.error(f"Lists {names(absent)}, which label_col does not name. Make the two agree.", label_file.name)


def _refuse_unlisted(parsed: ParsedLabels, table: Table, label_file: LabelFile, findings: Findings) -> None:
    listed = set(label_file.labels)
    unlisted = [index for index, name in enumerate(parsed.names) if name not in listed]
    fix = f"Correct the rows, or add the label to {label_file.name}."
    for index in unlisted[:SHOWN]:
        name = parsed.names[index]
        cause = f"The label {quote(name)}, which {label_file.name} lacks, appears"
        hint = suggestion(name, label_file.labels)
        findings.errors.append(table.locations.fault(rows_with(parsed.values, [index]), cause, f"{hint} {fix}".strip()))
    if rest := unlisted[SHOWN:]:
        cause = f"{plural(len(rest), 'more label')} that {label_file.name} lacks appear"
        findings.errors.append(table.locations.fault(rows_with(parsed.values, rest), cause, "Is label_col right?"))


def respell(
    parsed: Mapping[str, ParsedLabels], tables: Mapping[str, Table], label_file: LabelFile | None, findings: Findings
) -> dict[str, ParsedLabels]:
    used, stored = sorted({name for split in parsed.values() for name in split.names}), class_names(tables)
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


def count_rows(parsed: Iterable[ParsedLabels]) -> Counter[str]:
    """For each name, the rows that have it."""
    counts = Counter[str]()
    for each in parsed:
        own = np.bincount(each.values.indices, minlength=len(each.names))
        for name, count in zip(each.names, own.tolist(), strict=True):
            counts[name] += count
    return counts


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
    by_id = label_file.by_id
    first, count = next(iter(by_id)), len(by_id)
    if first == "0" and "0" not in numbers.values() and str(count) in numbers.values() and str(count) not in by_id:
        message = (
            f"The labels are ids up to {count}, but ids count this file's lines from 0. "
            f"If they count from 1, write each line as id,name (1,{label_file.labels[0]})."
        )
        findings.error(message, label_file.name)
    elif label_file.may_have_header and str(count - 2) in numbers.values() and str(count - 1) not in numbers.values():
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
    return {name: by_id[number] for name, number in numbers.items() if number in by_id}
