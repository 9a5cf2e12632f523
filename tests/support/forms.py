"""Writing one table in each of the forms in which people save one."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
from pyarrow import parquet


def delimited(rows, **options):
    buffer = io.StringIO(newline="")
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def columns(rows):
    return {name: list(cells) for name, *cells in zip(*rows, strict=True)}


def json_lines(items, **options):
    return "".join(json.dumps(item, **options) + "\n" for item in items)


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if isinstance(cell.value, str)):
            cell.data_type = "s"  # or a text that starts with = would be a formula
    book.save(buffer)
    return buffer.getvalue()


def parquet_file(table):
    buffer = io.BytesIO()
    parquet.write_table(pa.table(table), buffer)
    return buffer.getvalue()


def by_index(rows):
    return {name: dict(enumerate(cells)) for name, cells in columns(rows).items()}


# File name -> a function from rows, header first, to text or bytes.
FORMS = {
    "plain.csv": delimited,
    "bom.csv": lambda rows: delimited(rows).encode("utf-8-sig"),
    "quoted.csv": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "old-mac.csv": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "semicolons.csv": lambda rows: delimited(rows, delimiter=";"),
    "excel-hint.csv": lambda rows: "sep=|\r\n" + delimited(rows, delimiter="|"),
    "tabs.csv": lambda rows: delimited(rows, delimiter="\t"),
    "unicode.txt": lambda rows: delimited(rows, delimiter="\t").encode("utf-16"),
    "unmarked-be.csv": lambda rows: delimited(rows).encode("utf-16-be"),
    "titled.csv": lambda rows: delimited([["Export"], [], *rows, [], [""] * len(rows[0])]),
    "indexed.csv": lambda rows: delimited([[number or "", *row, ""] for number, row in enumerate(rows)]),
    "shouting.csv": lambda rows: delimited([[f" {name.upper()} " for name in rows[0]], *rows[1:]]),
    "packed.csv.gz": lambda rows: gzip.compress(delimited(rows).encode()),
    "lines.jsonl": lambda rows: json_lines(records(rows), ensure_ascii=False),
    "lines.json.gz": lambda rows: gzip.compress(json_lines(records(rows)).encode()),
    "list.json": lambda rows: json.dumps(records(rows), indent=1).encode("utf-8-sig"),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": records(rows)}),
    "columns.json": lambda rows: json.dumps(columns(rows)),
    "pandas.json": lambda rows: json.dumps(by_index(rows)),
    "split.json": lambda rows: json.dumps({"columns": rows[0], "data": rows[1:]}),
    "table.parquet": lambda rows: parquet_file(columns(rows)),
    "book.xlsx": lambda rows: workbook(Sheet=[["Export"], [], *rows]),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def hub_parquet(texts, labels, names):
    """As the datasets library writes a ClassLabel column, or a list of them."""
    feature = {"names": names, "_type": "ClassLabel"}
    feature = {"feature": feature, "_type": "List"} if isinstance(labels[0], list) else feature
    metadata = {"huggingface": json.dumps({"info": {"features": {"text": {"_type": "Value"}, "label": feature}}})}
    return parquet_file(pa.table({"text": list(texts), "label": labels}, metadata=metadata))


def _class_folders(folder, rows):
    for number, (text, label) in enumerate(rows):
        save(folder / label / f"{number}.txt", text)
    return folder


def _spacy(folder, rows):
    cats = ({name: float(name == label) for _, name in rows} for _, label in rows)
    return save(
        folder / "a.jsonl", json_lines({"text": row[0], "cats": each} for row, each in zip(rows, cats, strict=True))
    )


def _hub(folder, rows):
    names = sorted({label for _, label in rows}, reverse=True)
    return save(
        folder / "a.parquet", hub_parquet([text for text, _ in rows], [names.index(row[1]) for row in rows], names)
    )


# A function that saves (text, label) rows in a folder, and returns the DATA to give.
LAYOUTS = {
    "fastText": lambda folder, rows: save(folder / "a.txt", "".join(f"__label__{b} {a}\n" for a, b in rows)),
    "class folders": _class_folders,
    "class folders under train": lambda folder, rows: _class_folders(folder / "train", rows).parent,
    "spaCy": _spacy,
    "hub": _hub,
}
