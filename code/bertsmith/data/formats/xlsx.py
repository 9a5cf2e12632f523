"""Excel workbooks (xlsx)."""

import zipfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from bertsmith.data import limits
from bertsmith.data.formats.cells import cell_text
from bertsmith.data.formats.grid import SAMPLE_ROWS, find_header, read_grid
from bertsmith.data.formats.request import ReadRequest
from bertsmith.data.formats.unsupported import refuse_zipped
from bertsmith.data.table import Table
from bertsmith.errors import UserError, first_line, names, quote


def read_workbook(request: ReadRequest) -> Iterator[Table]:
    try:
        with request.path.open("rb") as file:  # openpyxl would judge a path by its extension
            _inspect(zipfile.ZipFile(file), request)
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in workbook.worksheets}
            filled = [title for title, sheet in sheets.items() if _first_rows(sheet)]
            title = request.choose_section(filled) or _likeliest(sheets, filled, request)
            for table in read_grid(_records(sheets[title]), request, rectangular=True):
                yield replace(table, section=title, sections=tuple(filled))
    except (UserError, MemoryError):
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own
        message = f"A damaged or incomplete xlsx workbook ({type(error).__name__}). Save it again."
        raise UserError(message, request.name, excerpt=f"The reader says: {first_line(error)}.") from None


def _inspect(package: zipfile.ZipFile, request: ReadRequest) -> None:
    refuse_zipped(package.namelist(), request.name)
    if not any(name.startswith("xl/workbook") for name in package.namelist()):
        raise UserError("A zip file, but not an xlsx workbook. Unzip it, or save it as xlsx or CSV.", request.name)
    unpacked = sum(entry.file_size for entry in package.infolist())
    limits.require_unpacked_size(unpacked, request.path.stat().st_size, request.name)


def _records(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs store a size that leaves rows out
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [unescape(value) if isinstance(value, str) else cell_text(value) for value in values]


def _first_rows(sheet: Any) -> list[list[str]]:
    return [cells for _, cells in islice(_records(sheet), SAMPLE_ROWS) if "".join(cells).strip()]


def _likeliest(sheets: dict[str, Any], filled: list[str], request: ReadRequest) -> str:
    """The sheet that has the most of the wanted columns, since one of instructions often comes first."""

    def fit(title: str) -> tuple[int, bool]:
        sheet = sheets[title]
        return find_header(_first_rows(sheet), request.wanted).matches, sheet.sheet_state == "visible"

    fits = {title: fit(title) for title in filled or sheets}
    best = max(fits, key=fits.__getitem__)
    rivals = [title for title in fits if fits[title] == fits[best]]
    if len(rivals) > 1 and fits[best][0] >= min(2, len(request.wanted)):
        one, both = quote(f"{request.name}#{best}"), quote(f"{request.name}#{best}+{rivals[1]}")
        message = f"The sheets {names(rivals)} each have the columns. Name one, as in {one}, or several, as in {both}."
        raise UserError(message, request.name)
    return best
