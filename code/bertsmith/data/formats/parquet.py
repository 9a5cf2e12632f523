"""Parquet. Only the wanted columns are read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from bertsmith.data import limits
from bertsmith.data.formats.base import ReadRequest, TableBuilder, add_typed
from bertsmith.data.table import Table
from bertsmith.errors import UserError, first_line

BATCH_ROWS = 256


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
    positions = request.locate(header)
    chosen = [paths[index] for index in positions.values()]
    packed, groups = request.path.stat().st_size, map(file.metadata.row_group, range(file.num_row_groups))
    limits.require_unpacked_size(sum(group.total_byte_size for group in groups), packed, request.name)

    builder, number, unpacked = TableBuilder(request, list(positions)), 0, 0
    for batch in file.iter_batches(BATCH_ROWS, columns=list({path[0] for path in chosen})) if chosen else ():
        unpacked += batch.nbytes  # the metadata counts a repeated value only once
        limits.require_unpacked_size(unpacked, packed, request.name)
        for values in zip(*(_column(batch, path).to_pylist() for path in chosen), strict=True):
            add_typed(builder, number := number + 1, values)
    return replace(builder.finish(header), keyed=True)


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
