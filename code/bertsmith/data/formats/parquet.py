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
from bertsmith.data.formats.batches import Batcher
from bertsmith.data.formats.cells import as_labels, as_structure
from bertsmith.data.formats.request import ReadRequest
from bertsmith.data.table import Table
from bertsmith.errors import UserError, first_line, names

BATCH_ROWS = 1024
UNMEASURED_BATCH_ROWS = 8
MEASURED_ROWS = 65_536

FieldPath = tuple[str, ...]  # a column, and the fields that lead into it if it is a struct


def read_parquet(request: ReadRequest) -> Iterator[Table]:
    try:
        with parquet.ParquetFile(request.path) as file:
            yield from _read(file, request)
    except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise UserError(
            f"A damaged or incomplete Parquet file ({first_line(error)}). Write it again.", request.name
        ) from None


def _read(file: Any, request: ReadRequest) -> Iterator[Table]:
    paths = list(_leaves(file.schema_arrow, ()))
    limits.require_columns(len(paths), request.name)
    header = [".".join(path) for path in paths]
    chosen = {column: paths[index] for column, index in request.locate(header).items()}
    for column in request.extra:  # another kind of answer may be a list of objects, which no cell can hold
        if column in chosen and pa.types.is_nested(file.schema_arrow.field(chosen[column][0]).type):
            del chosen[column]
    chosen |= _whole_structs({path[0] for path in paths}, chosen, request)
    stored = [column for column in request.label_cols if column in chosen and request.settings.conventions.class_names]
    class_names = {column: own for column in stored if (own := _class_names(file, chosen[column]))}
    for own in class_names.values():
        request.findings.note(f"The labels are stored as ids, with the names {names(own, 5)}.", request.name)

    batcher = Batcher(request, list(chosen), is_packed=True)
    yield from batcher.batches(batcher.as_text(enumerate(_rows(file, chosen, class_names, request), 1)))
    yield replace(batcher.finish(header), keyed=True, class_names=class_names)


def _whole_structs(present: set[str], chosen: dict[str, FieldPath], request: ReadRequest) -> dict[str, FieldPath]:
    """Those that hold labels, as spaCy's cats do, or entities. The header names only their fields."""
    structs: dict[str, FieldPath] = {}
    for label_col in set(request.label_cols) - chosen.keys():
        if label_col in present:
            structs[label_col] = (label_col,)
        elif label_col == "label" and "cats" in present:
            structs[label_col] = ("cats",)
    for name in request.entity_columns:
        if name in present and name not in chosen:
            structs[name] = (name,)
    return structs


def _rows(
    file: Any, chosen: dict[str, FieldPath], label_names: dict[str, tuple[str, ...]], request: ReadRequest
) -> Iterator[tuple[object, ...]]:
    columns = list({path[0] for path in chosen.values()})
    batch_rows = _measure(file, columns, request)
    if not chosen:
        return
    tag_names = {
        column: _class_names(file, path) for column, path in chosen.items() if column in request.entity_columns
    }
    class_names = label_names | tag_names
    for batch in file.iter_batches(batch_rows, columns=columns):
        cells = (
            _as_cells(_column(batch, path).to_pylist(), column, class_names.get(column, ()), request)
            for column, path in chosen.items()
        )
        yield from zip(*cells, strict=True)


def _as_cells(values: list[object], column: str, class_names: tuple[str, ...], request: ReadRequest) -> list[object]:
    if column in request.entity_columns:
        return [as_structure(_named(value, class_names) if class_names else value) for value in values]
    if column in request.label_cols and not request.entity_columns:
        return [_named(value, class_names) if class_names else as_labels(value) for value in values]
    return values


def _measure(file: Any, columns: list[str], request: ReadRequest) -> int:
    """Refuses a file that would unpack to too much, before it is unpacked. Returns the rows to read at a time."""
    packed = request.path.stat().st_size
    groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
    stated = max(sum(group.total_byte_size for group in groups), file.metadata.num_rows * 8)
    limits.require_unpacked_size(stated, packed, request.name)

    # That counts a repeated text once. Read as a dictionary, it can be measured without being repeated.
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    encodings = {encoding for chunk in chunks for encoding in chunk.encodings}
    if encodings & {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}:  # which Arrow cannot read as a dictionary
        return UNMEASURED_BATCH_ROWS
    texts = list({chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"})
    size = 0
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


def _class_names(file: Any, path: FieldPath) -> tuple[str, ...]:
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
    if type(value) is int and 0 <= value < len(class_names):
        return class_names[value]
    return None if value == -1 else value


def _leaves(fields: Any, parents: FieldPath) -> Iterator[FieldPath]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*parents, field.name))
        else:
            yield (*parents, field.name)


def _column(batch: Any, path: FieldPath) -> Any:
    column = batch[path[0]]
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    # As a Python float, a float32 0.1 would become 0.10000000149.
    return column.cast(pa.string()).cast(pa.float64()) if pa.types.is_float32(column.type) else column
