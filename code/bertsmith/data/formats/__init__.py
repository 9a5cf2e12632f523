"""Reading a file of any supported format.

Every reader is a generator. It yields the rows in batches, and then one table with no rows, which describes the whole
file: its header, and the wanted columns that it has. JSON's records may differ, so these are known only at the end.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from bertsmith.data.formats.batches import whole_table
from bertsmith.data.formats.class_folders import read_class_folders
from bertsmith.data.formats.detection import read_file
from bertsmith.data.formats.packed import unzipped
from bertsmith.data.formats.prodigy import accepted_rows
from bertsmith.data.formats.request import ReadRequest
from bertsmith.data.sources import Part
from bertsmith.data.table import TEXT, FileFormat, Table, normalize_name
from bertsmith.errors import DISK_FAULTS, Findings, UserError, first_line
from bertsmith.settings.schema import Settings

# A task whose rows come in several layouts has its own of these, around `read_part` and `read_inputs`.
ReadPart = Callable[[Part, str, Settings, Findings], Table]
ReadInputs = Callable[[Part, Sequence[str], Settings, Findings, str | None], Iterator[Table]]


def read_part(
    part: Part, split: str, settings: Settings, findings: Findings, entity_columns: tuple[str, ...] = ()
) -> Table:
    """All of its labelled rows."""
    columns = (*settings.input_cols, *settings.label_col, *filter(None, [settings.id_col, settings.group_col]))
    request = ReadRequest(
        part.path, part.name, split, part.section, settings, findings, "labelled", columns, entity_columns
    )
    if part.documents:
        table = whole_table(read_class_folders(request, part.documents))
        return replace(table, format=FileFormat(class_folders=True, encoding=settings.encoding))

    table = _with_partitions(whole_table(_read_file(part, request)), _partitions(part, request.wanted))
    given = settings.model_dump(include={"header", "encoding", "delimiter", "quoting"})
    if part.suffix == ".txt":  # only its delimiter tells such a table from lines of text
        given["delimiter"] = table.format.delimiter
    return replace(accepted_rows(table, request), format=FileFormat(part.suffix, **given))


def read_inputs(
    part: Part,
    columns: Sequence[str],
    settings: Settings,
    findings: Findings,
    trained_encoding: str | None = None,
    entity_columns: tuple[str, ...] = (),
) -> Iterator[Table]:
    """Rows to predict."""
    request = ReadRequest(part.path, part.name, "test", part.section, settings, findings, "predicting", tuple(columns))
    return _read_batches(part, replace(request, entity_columns=entity_columns, expected_encoding=trained_encoding))


def read_texts(part: Part, split: str, settings: Settings, findings: Findings) -> Iterator[Table]:
    """Those of a corpus."""
    request = ReadRequest(part.path, part.name, split, part.section, settings, findings, "corpus", settings.text_col)
    return _read_batches(part, request)


def _read_batches(part: Part, request: ReadRequest) -> Iterator[Table]:
    if part.documents:
        return read_class_folders(request, part.documents)
    partitions = _partitions(part, request.wanted)
    return (_with_partitions(table, partitions) for table in _read_file(part, request))


def _read_file(part: Part, request: ReadRequest) -> Iterator[Table]:
    try:
        with unzipped(part.path, part.name) as path:
            for table in read_file(replace(request, path=path), part.suffix):
                yield table
    except OSError as error:
        if any(sign in str(error) for sign in DISK_FAULTS):  # while it was unpacked
            raise
        raise UserError(f"Cannot be read: {error.strerror or first_line(error)}.", part.name) from None
    if part.section is not None and table.section is None:
        raise UserError(f"Only a workbook or a JSON object has parts. Remove #{part.section}.", part.name)


def _partitions(part: Part, wanted: Sequence[str]) -> dict[str, str]:
    """Spark and pandas move a partitioning column out of the files and into folder names such as label=spam."""
    pairs = (folder.split("=", 1) for folder in Path(part.name).parent.parts if "=" in folder)
    values = {normalize_name(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}
    return {column: values[normalize_name(column)] for column in wanted if normalize_name(column) in values}


def _with_partitions(table: Table, partitions: Mapping[str, str]) -> Table:
    """A column of the file's own goes first, unless it is empty."""
    added = {
        column: pa.chunked_array([pa.repeat(pa.scalar(value, TEXT), len(table))])
        for column, value in partitions.items()
        if column not in table.cells or not any(table.cells[column].unique().to_pylist())
    }
    return replace(table, cells={**table.cells, **added})
