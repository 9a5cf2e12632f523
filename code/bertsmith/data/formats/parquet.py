"""Parquet. Only the wanted columns are read."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from bertsmith.data import limits
from bertsmith.data.formats.base import ReadRequest, TableBuilder, add_typed, as_labels, as_nested
from bertsmith.data.table import Table
from bertsmith.errors import UserError, first_line, names

BATCH_ROWS, MEASURED_ROWS = 1024, 65_536


def read_parquet(request: ReadRequest) -> Table:
    try:
        with parquet.ParquetFile(request.path) as file:
            return _read(file, request)
    except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise UserError(
            f"A damaged or incomplete Parquet file ({first_line(error)}). Write it again.", request.name
        ) from None


def _read(file: Any, request: ReadRequest) -> Table:
    paths = list(_leaves(file.schema_arrow, ()))
    limits.require_columns(len(paths), request.name)
    header = [".".join(path) for path in paths]
    chosen = {column: paths[index] for column, index in request.locate(header).items()}
    for column in request.extra:  # another kind of answer may be a list of objects, which no cell can hold
        if column in chosen and pa.types.is_nested(file.schema_arrow.field(chosen[column][0]).type):
            del chosen[column]
    label_col = request.label_col or ""
    if label_col and label_col not in chosen:  # spaCy's cats, as a struct
        structs = (
            name for name in (label_col, "cats" * (label_col == "label")) if any(path[0] == name for path in paths)
        )
        if struct := next(structs, None):
            chosen[label_col] = (struct,)
    chosen |= {
        name: (name,) for name in request.nested if name not in chosen and any(path[0] == name for path in paths)
    }
    columns = list({path[0] for path in chosen.values()})
    batch_rows = _measure(file, columns, request)
    class_names = (
        _class_names(file, chosen[label_col])
        if label_col in chosen and request.settings.conventions.class_names
        else ()
    )
    if class_names:
        request.findings.note(f"The labels are stored as ids, with the names {names(class_names, 5)}.", request.name)

    tag_names = {column: _class_names(file, path) for column, path in chosen.items() if column in request.nested}
    builder, number = TableBuilder(request, list(chosen), is_packed=True), 0
    for batch in file.iter_batches(batch_rows, columns=columns) if chosen else ():
        cells = {column: _column(batch, path).to_pylist() for column, path in chosen.items()}
        for column, own_names in tag_names.items():
            cells[column] = [as_nested(_named(value, own_names) if own_names else value) for value in cells[column]]
        if label_col in cells and not request.nested:
            cells[label_col] = [
                _named(value, class_names) if class_names else as_labels(value) for value in cells[label_col]
            ]
        for values in zip(*cells.values(), strict=True):
            add_typed(builder, number := number + 1, values)
    return replace(builder.finish(header), keyed=True, class_names=class_names)


def _measure(file: Any, columns: list[str], request: ReadRequest) -> int:
    """Refuses a file that would unpack to too much, before it is unpacked. Returns the rows to read at a time."""
    packed, groups = request.path.stat().st_size, list(map(file.metadata.row_group, range(file.num_row_groups)))
    size = max(sum(group.total_byte_size for group in groups), file.metadata.num_rows * 8)
    limits.require_unpacked_size(size, packed, request.name)
    # That counts a repeated text once. Read as a dictionary, it can be measured without being repeated.
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    if any(
        encoding.startswith("DELTA_") and encoding.endswith("ARRAY") for chunk in chunks for encoding in chunk.encodings
    ):
        return 8  # which Arrow cannot read as a dictionary
    texts, size = list({chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}), 0
    with parquet.ParquetFile(request.path, read_dictionary=texts) as encoded:
        for batch in encoded.iter_batches(MEASURED_ROWS, columns=columns):
            size += sum(map(_unpacked_size, batch.columns))
            limits.require_unpacked_size(size, packed, request.name)
    return BATCH_ROWS


def _unpacked_size(array: Any) -> int:
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_unpacked_size, array.flatten()))
    return _unpacked_size(array.values) if pa.types.is_nested(array.type) else array.nbytes


def _class_names(file: Any, path: tuple[str, ...]) -> tuple[str, ...]:
    """The datasets library keeps those of a ClassLabel, or of a list of them, in the schema's metadata."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        feature = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        for name in path:
            feature = feature[name]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return tuple(map(str, feature["names"]))
    return ()


def _named(value: object, class_names: tuple[str, ...]) -> object:
    """-1 marks a row that has no label."""
    if isinstance(value, list):
        return None if value == [-1] else [_named(each, class_names) for each in value]
    return (
        None if value == -1 else class_names[value] if type(value) is int and 0 <= value < len(class_names) else value
    )


def _leaves(fields: Any, parents: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*parents, field.name))
        else:
            yield (*parents, field.name)


def _column(batch: Any, path: tuple[str, ...]) -> Any:
    column = batch[path[0]]
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    # As a Python float, a float32 0.1 would become 0.10000000149.
    return column.cast(pa.string()).cast(pa.float64()) if pa.types.is_float32(column.type) else column
