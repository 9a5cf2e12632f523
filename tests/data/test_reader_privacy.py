"""However a file is misshapen, what is said of it quotes no text. Only an excerpt may."""

import json

import pytest

from support.forms import delimited, json_lines, save
from support.reading import read

MARKER = "zqxsecret"
TEXTS = [f"{MARKER} {'very ' * n}late" for n in range(30)]
ROWS = [[text, "ab"[n % 2]] for n, text in enumerate(TEXTS)]
TABLE = [["text", "label"], *ROWS]
SWAPPED = {"text_col": "label", "label_col": "text"}
NER = {"task": "ner"}


def tagged(**last):
    return json_lines([{"text": "Bo left", "label": [[0, 2, "PER"]]}, {"text": f"{MARKER} Lee left"} | last])


FILES = {
    "no header": ("a.csv", delimited(ROWS), {}),
    "no header, and texts of one word": ("a.csv", delimited([[f"{MARKER}{n}", "a"] for n in range(9)]), {}),
    "no header, and one column": ("a.csv", f"{MARKER}\nother\n", {}),
    "a first row taken for a header": ("a.csv", delimited(ROWS), {"text_col": "0", "label_col": "1", "header": True}),
    "swapped columns": ("a.csv", delimited(TABLE), SWAPPED),
    "a few swapped rows": ("a.csv", delimited(TABLE[:7]), SWAPPED),
    "swapped columns whose texts repeat": ("a.csv", delimited([*TABLE, *ROWS]), SWAPPED),
    "swapped multi-label columns": ("a.csv", delimited(TABLE), SWAPPED | {"multi_label": True}),
    "one swapped row": ("a.csv", delimited([*TABLE, ["a", MARKER]]), {}),
    "a text for a label": ("a.csv", delimited([*TABLE, ["why", TEXTS[9]]]), {}),
    "lines for a label": ("a.csv", delimited([*TABLE, ["why", f"{MARKER}\nbye"]]), {}),
    "a text for an indicator": ("a.csv", f"text,a,b\nx,1,0\ny,0,{MARKER}\n", {"label_col": ["a", "b"]}),
    "a text for a value": ("a.csv", f"text,label\nx,1\ny,{MARKER}\n", {"task": "regression"}),
    "a text for a number": ("a.csv", f"text,label,n\nx,a,1\ny,b,{MARKER}\n", {"numeric_cols": "n"}),
    "tokens for labels": ("a.jsonl", json_lines({"text": "x", "label": text.split() * 2} for text in TEXTS), {}),
    "a legacy encoding": ("a.csv", delimited([*TABLE, [f"{MARKER}é café", "a"]]).encode("cp1252"), {}),
    "a broken line": ("a.jsonl", f'{{"text": "x", "label": "a"}}\n{{"text": "{MARKER}\\q"}}\n', {}),
    "a broken document": ("a.json", f'[\n{{"text": "{MARKER}" "label"}}]', {}),
    "labels by text": ("a.json", json.dumps(dict(ROWS)), {}),
    "lists by text": ("a.json", json.dumps({text: ["a"] * (n % 3) for n, text in enumerate(TEXTS)}), {}),
    "spans by text": ("a.json", json.dumps({text: [[0, 3, "A"]] for text in TEXTS}), NER),
    "a cut word": ("a.jsonl", tagged(label=[[0, 11, "PER"]]), NER),
    "an overlap": ("a.jsonl", tagged(label=[[0, 9, "PER"], [0, 13, "ORG"]]), NER),
    "unreadable spans": ("a.jsonl", tagged(label=[{"text": MARKER}]), NER),
    "a token that is not there": ("a.jsonl", tagged(label=["B-PER"], tokens=[f"{MARKER}s"]), NER),
    "words for tags": ("a.jsonl", json_lines({"text": text, "label": text.split()} for text in TEXTS), NER),
    "swapped tags": ("a.csv", delimited([["text", "label"], *[[f"{MARKER} left", "B-PER O"]] * 2]), NER | SWAPPED),
}


@pytest.mark.parametrize("case", FILES)
def test_no_text_is_logged(tmp_path, case):
    name, content, settings = FILES[case]
    reading = read(save(tmp_path / name, content), **settings)
    assert reading.errors or reading.excerpts
    assert MARKER not in reading.logged


@pytest.mark.parametrize("rows", [[["a", MARKER]], [row[::-1] for row in ROWS]])
@pytest.mark.parametrize("listed", [False, True])
def test_nor_from_a_validation_file(tmp_path, rows, listed):
    save(tmp_path / "train.csv", delimited(TABLE))
    save(tmp_path / "val.csv", delimited([TABLE[0], *rows]))
    if listed:
        save(tmp_path / "labels.csv", "a\nb\n")
    reading = read(tmp_path)
    assert reading.errors.startswith("val.csv") and MARKER not in reading.logged


@pytest.mark.parametrize("header", [["body", "topic"], ["Review Text", "stars"], ["what they wrote", "label"]])
def test_a_real_header_is_shown(tmp_path, header):
    errors = read(save(tmp_path / "a.csv", delimited([header, *ROWS]))).errors
    assert f"The columns are {header[0]!r}, {header[1]!r}." in errors
