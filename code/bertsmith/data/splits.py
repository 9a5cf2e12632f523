"""Reading the train, validation and test splits, each from one file or many, into tables."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from bertsmith.data.file_names import SPLIT_NAMES
from bertsmith.data.formats import ReadPart, read_part
from bertsmith.data.formats.request import section_for
from bertsmith.data.number_checks import check_notation
from bertsmith.data.sources import Part, Source, find_sources
from bertsmith.data.table import TEXT, RowLocations, Table, describe_columns, normalize_name
from bertsmith.data.votes import names_a_person
from bertsmith.errors import Findings, names, quote, suggestion
from bertsmith.files import Inputs
from bertsmith.settings.schema import Settings

SMALL_PART = 1000  # rows
ENTITY_COLUMN = re.compile(r"(ner_tags|spans|entities)\b|.*\.0\.start")

Pairs = list[tuple[Part, Table]]
ReadParts = Callable[[Source, str, Settings, Findings], Pairs]


def read_splits(
    settings: Settings, inputs: Inputs, findings: Findings, read: ReadParts, is_corpus: bool = False
) -> dict[str, tuple[str, Pairs]]:
    """Each split's name and parts. Which splits there are may show only once the training file has been read."""
    sources = find_sources(settings, inputs, is_corpus, findings)
    splits: dict[str, tuple[str, Pairs]] = {}
    for split in SPLIT_NAMES:
        training = splits["train"][1] if "train" in splits else []
        if source := sources.get(split) or _beside_training(split, training, settings):
            splits[split] = source.name, read(source, split, settings, findings)
    _report_unused_sections([pair for _, pairs in splits.values() for pair in pairs], findings)
    return splits


def read_tables(
    settings: Settings, inputs: Inputs, findings: Findings, reader: ReadPart = read_part
) -> dict[str, Table]:
    splits = read_splits(settings, inputs, findings, partial(_read_parts, reader))
    tables = {split: _joined(name, [table for _, table in pairs]) for split, (name, pairs) in splits.items() if pairs}
    _check_numbers(tables, settings, findings)
    return tables


def read_table(source: Source, settings: Settings, findings: Findings, reader: ReadPart = read_part) -> Table | None:
    """Rows that must have labels, unless the reader finds them to be unlabelled."""
    pairs = _read_parts(reader, source, "test", settings, findings, needs_labels=True)
    _report_unused_sections(pairs, findings)
    if not pairs:
        return None
    table = _joined(source.name, [table for _, table in pairs])
    _check_numbers({"test": table}, settings, findings)
    return table


def _check_numbers(tables: Mapping[str, Table], settings: Settings, findings: Findings) -> None:
    for column in settings.number_cols:
        check_notation(tables, column, column in settings.numeric_cols, findings)


def _beside_training(split: str, training: Pairs, settings: Settings) -> Source | None:
    """A file with a part called train may hold the other splits too."""
    if not training or getattr(settings, f"{split}_file"):
        return None
    part, table = training[0]
    section = section_for(split, table.sections)
    if section is None or any(section == table.section for _, table in training):
        return None
    name = f"{part.name.removesuffix(f'#{part.section}')}#{section}"
    return Source(name, (Part(name, part.path, section),))


def _read_parts(
    reader: ReadPart, source: Source, split: str, settings: Settings, findings: Findings, needs_labels: bool = False
) -> Pairs:
    pairs = []
    earlier_errors = len(findings.errors)
    for part in source.parts:
        with findings.collecting():
            table = reader(part, split, settings, findings)
            if table.header or len(table):
                table = table if split == "train" else _with_every_target(table, settings, findings)
                has_labels = needs_labels or any(column in table.cells for column in settings.label_col)
                is_labelled = (split != "test" or has_labels) and not table.unlabelled
                require_columns(table, is_labelled, settings, findings, is_training=split == "train")
                pairs.append((part, table))
            elif len(source.parts) > 1:
                findings.note("Empty, and skipped.", part.name)
    if not all(table.unlabelled for _, table in pairs):  # then a part without labels has lost them
        for table in (table for _, table in pairs if table.unlabelled):
            require_columns(table, True, settings, findings, is_training=True)
    if any(len(table) for _, table in pairs):
        return pairs
    if len(findings.errors) == earlier_errors:
        findings.error("Has no rows. Check the export that made it.", source.name)
    return []


def _with_every_target(table: Table, settings: Settings, findings: Findings) -> Table:
    """Rows to score may have labels for only some of the targets."""
    absent = [column for column in settings.targets or () if column not in table.cells]
    if not absent or len(absent) == len(settings.label_col):
        return table
    findings.warn(f"Has no column {names(absent)}, so that is not scored.{_hint(absent[0], table, True)}", table.name)
    return table.with_empty(absent)


def require_columns(
    table: Table, needs_labels: bool, settings: Settings, findings: Findings, is_training: bool = False
) -> None:
    needed = {key: getattr(settings, key) for key in ("text_col", "numeric_cols", "categorical_cols")}
    needed |= {key: (name,) for key in ("text_pair_col", "id_col") if (name := getattr(settings, key))}
    if is_training and needs_labels and settings.group_col:
        needed["group_col"] = (settings.group_col,)
    if needs_labels:
        needed["targets" if settings.targets else "label_col"] = settings.label_col
    missing = {key: [name for name in columns if name not in table.cells] for key, columns in needed.items()}
    absent = [name for columns in missing.values() for name in columns]
    if not absent:
        return
    if lists := _lists_inside_one_row(table):
        fix = "If the rows are in such lists, save them as one list, or as JSON Lines."
        findings.error(
            f"The whole file is one row, with lists deep inside it, such as {quote(lists[0])}. {fix}", table.name
        )
        return
    hints = "".join(_hint(name, table, name in settings.label_col) for name in absent[:2])
    fixes = " ".join(_fixes(table, missing, has_hints=bool(hints), is_ner=settings.task == "ner"))
    if is_training and missing.get("label_col") and not hints and settings.task == "classification":
        fixes += " If the rows have no labels, name this file as unlabelled_file too."
    columns, excerpt = describe_columns(table)
    findings.error(f"No column {names(absent)}.{hints} {columns} {fixes}", table.name, excerpt=excerpt)


def _lists_inside_one_row(table: Table) -> list[str]:
    """To name a column inside one of them would read only its first item."""
    if len(table) != 1 or table.doubtful_header:
        return []
    return [name.partition(".0.")[0] for name in table.header if "." in name.rpartition(".0.")[0].partition(".0.")[0]]


def _fixes(table: Table, missing: Mapping[str, list[str]], has_hints: bool, is_ner: bool) -> Iterator[str]:
    """`missing` has the columns that the table lacks, by the setting that names them."""
    keys = [key for key in missing if missing[key]]
    yield f"Set {' and '.join(keys)}."
    if not (table.cells or has_hints or table.keyed) and table.header[:1] != ("0",):
        yield "If the file has no header, name its columns by position, from 0."
    entity_columns = [name for name in table.header if ENTITY_COLUMN.match(name)]
    if "label_col" in keys and entity_columns and not is_ner:
        yield f"If {quote(entity_columns[0].partition('.')[0])} holds the labels, the task is ner. Set task to ner."
    if "," in missing[keys[0]][0]:
        yield 'Write several columns as a list: ["a", "b"].'
    if len(table.header) == 1 and not table.keyed:
        yield "If it has more columns than that, set delimiter."
        if table.name.endswith(".txt"):
            yield "If it is unlabelled text, set task to masked_lm or causal_lm."


def _hint(name: str, table: Table, is_label: bool) -> str:
    """A nested field of that name, or the one where Label Studio keeps its labels; else the nearest name."""
    free = [column for column in table.header if column not in table.cells]
    if is_label and (people := next((column for column in free if _is_one_of_several(column)), None)):
        return f" Did you mean {quote(people.partition('.0.')[0])}?"
    endings = (f".{normalize_name(name)}", ".choices") if is_label else (f".{normalize_name(name)}",)
    nested = next((column for column in free if normalize_name(column).endswith(endings)), None)
    return f" Did you mean {quote(nested)}?" if nested else suggestion(name, free)


def _is_one_of_several(column: str) -> bool:
    """As annotations.0.user is. The whole list gives the majority, where its first item would give one opinion."""
    _, is_in_list, field = column.partition(".0.")
    return bool(is_in_list) and (names_a_person(field) or field.startswith("result."))


def _report_unused_sections(pairs: Pairs, findings: Findings) -> None:
    by_path = defaultdict(list)
    for part, table in pairs:
        by_path[part.path].append(table)
    for path, tables in by_path.items():
        used = [table.section for table in tables]
        if unused := [section for section in tables[0].sections if section not in used]:
            example = quote(f"{path.name}#{used[0]}+{unused[0]}")
            message = f"Reading {names(used)}, and not {names(unused)}. To choose, name the file as in {example}."
            is_chosen = next(part.section for part, _ in pairs if part.path == path) is not None
            report = findings.note if is_chosen else findings.warn
            report(message, path.name)


def _joined(name: str, tables: list[Table]) -> Table:
    """A column that any part lacks is left out; that fault has been reported, unless it is a test file's labels."""
    if len(tables) == 1:
        return replace(tables[0], name=name)
    columns = [column for column in tables[0].cells if all(column in table.cells for table in tables)]
    cells = {
        column: pa.chunked_array([chunk for table in tables for chunk in table.cells[column].chunks], TEXT)
        for column in columns
    }
    if sum(map(len, tables)) < SMALL_PART * len(tables):  # to slice a column takes longer the more chunks it has
        cells = {column: pa.chunked_array([chunks.combine_chunks()]) for column, chunks in cells.items()}
    locations = RowLocations(
        tuple(table.name for table in tables),
        np.repeat(np.arange(len(tables), dtype=np.int32), [len(table) for table in tables]),
        np.concatenate([table.locations.numbers for table in tables]),
    )
    return replace(
        tables[0],
        name=name,
        cells=cells,
        locations=locations,
        unlabelled=all(table.unlabelled for table in tables),
        chosen_files=frozenset(file for table in tables for file in table.chosen_files),
    )
