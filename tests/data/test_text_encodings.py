"""Text in any common encoding reads rightly, or the message names the line or the setting."""

import tracemalloc

import pytest

from bertsmith.data.formats.encoding import choose_encoding
from bertsmith.errors import Findings, UserError
from support.forms import delimited, save
from support.reading import read

ROWS = [["text", "label"], ["late", "a"], ["rude", "b"]]
FILLER = [[f"my parcel number {number} has still not arrived", "a"] for number in range(300)]


@pytest.fixture
def reading(tmp_path):
    return lambda content, **settings: read(save(tmp_path / "data.csv", content), **settings)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "I paid £5 at the café \u2013 naïve"),
        ("cp1252", "it\u2019s late"),
        ("iso8859-2", "Przesyłka nie dotarła, proszę o zwrot pieniędzy, ślę żądanie"),
        ("koi8-r", "Моя посылка не пришла"),
        ("cp1250", "Przesyłka nie dotarła, proszę o zwrot pieniędzy"),
        ("cp1251", "Моя посылка не пришла"),
        ("cp1251", "Я жду посылку уже неделю, верните деньги"),
        ("iso8859-2", "Przesyłka nie dotarła, proszę o zwrot pieniędzy, bo czekam już miesiąc i mam dość"),
        ("koi8-r", "Моя посылка не пришла, верните деньги"),
        ("cp1253", "Το δέμα μου δεν έφτασε"),  # noqa: RUF001
        ("cp850", "Größe zu klein für mich, bitte zurück"),
        ("cp932", "荷物がまだ届きません"),
        ("gbk", "我的包裹还没有到"),
        ("cp949", "택배가 아직 도착하지 않았습니다"),
    ],
)
def test_windows_code_pages_are_detected_and_the_guess_is_shown(reading, encoding, text):
    result = reading(delimited([*ROWS, [text, "a"]]).encode(encoding))
    assert result.texts()[-1] == text
    assert "set encoding" in result.warnings and result.warnings.isascii() and not result.excerpts.isascii()


def test_a_csv_for_the_macintosh_is_read_rightly_or_refused(reading):
    text = "Größe zu klein für mich, bitte zurück"
    result = reading(content := delimited([*ROWS, [text, "a"]]).encode("mac-roman"))
    assert "could be cp1252 or mac-roman. Set encoding" in result.errors or result.texts()[-1] == text
    assert reading(content, encoding="mac-roman").texts()[-1] == text


@pytest.mark.parametrize("rows", [0, 200, 5000])
def test_a_nul_beside_the_only_accent_is_not_utf16(reading, rows):
    filler = [[f"hello there my friend {number}", "a"] for number in range(rows)]
    assert reading(delimited([*ROWS, *filler, ["café a\0b", "b"]])).texts()[-1].startswith("café a")


def test_a_file_that_is_clearly_not_in_the_encoding_of_the_training_file_is_refused(tmp_path):
    def choose(text, encoding):
        path = save(tmp_path / "new.csv", f"text\n{text}\n".encode(encoding))
        return choose_encoding(path, path.name, None, Findings(), expected="windows-1252")

    assert choose("¿Dónde está mi tarjeta?", "cp1252") == "windows-1252"
    with pytest.raises(UserError, match=r"trained on cp1252, but this looks like cp1251\. Set encoding"):
        choose("Моя посылка не пришла, верните деньги", "cp1251")


def test_a_given_encoding_wins_and_a_wrong_one_names_the_line(reading):
    content = delimited([*ROWS, ["é", "a"]]).encode("cp850")
    assert reading(content, encoding="cp850").texts()[-1] == "é"
    assert "Line 4 is not valid utf-8" in reading(content, encoding="utf-8").errors


@pytest.mark.parametrize("settings", [{}, {"encoding": "utf-8"}])
def test_a_byte_order_mark_holds_despite_a_stray_byte(reading, settings):
    content = delimited([*ROWS, ["Müller", "a"]]).encode("utf-8-sig") + b"caf\xe9,b\n"
    assert "Line 5 is not valid utf-8" in reading(content, **settings).errors


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rows", [1, 20_000])
def test_a_file_that_mixes_encodings_is_refused_with_the_line(reading, order, rows):
    parts = ["größer,a\n".encode() * rows, "café,b\n".encode("cp1252")][::order]
    errors = reading(delimited(ROWS).encode() + b"".join(parts)).errors
    assert f"Line {4 + rows if order == 1 else 4} is not valid utf-8" in errors and "were joined" in errors


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café"), ("cp1251", "Моя посылка не пришла")])
def test_an_encoding_that_shows_only_late_in_the_file(reading, encoding, text):
    filler = [[f"text {number} " * 20, "a"] for number in range(12_000)]
    assert reading(delimited([*ROWS, *filler, [text, "b"]]).encode(encoding)).texts()[-1] == text


@pytest.mark.parametrize("text", ["+AGE-b", "~{abc~}", "\x1b[0m\x01\x02", '<meta charset="koi8-r"> é', "a\0b"])
def test_utf8_is_never_taken_for_another_encoding(reading, text):
    result = reading(delimited([*ROWS, [text, "a"]]))
    assert result.texts()[-1] == text and not result.warnings


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_mark_and_a_utf8_label_file_win_over_the_encoding_setting(tmp_path, marked):
    save(tmp_path / "train.csv", "text,label\nlate,café\nrude,thé\n".encode("cp1252"))
    save(tmp_path / "val.csv", "text,label\nnaïve,café\n".encode(marked))
    save(tmp_path / "labels.csv", "thé\ncafé\n")
    result = read(tmp_path, encoding="cp1252")
    assert (result.labels, result.texts("val")) == (["thé", "café"], ["naïve"])


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "I was charged £5 for a transfer that should have been free"),
        ("cp1252", "Die Lieferung kam zu spät, ich möchte mein Geld zurück"),
        ("cp1250", "Czekam już miesiąc i mam dość"),
        ("cp1251", "Очень плохое качество"),
        ("shift_jis", "荷物がまだ届きません"),
        ("gbk", "我的包裹还没有到"),
        *((encoding, "très 語 😀") for encoding in ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ],
)
def test_one_row_beyond_ascii_among_many(reading, encoding, text):
    rows = [*ROWS, *FILLER, [text, "b"], *FILLER]
    assert reading(delimited(rows).encode(encoding)).texts() == [row[0] for row in rows[1:]]


def test_utf8_whose_first_accent_comes_after_ten_megabytes(tmp_path):
    path = save(tmp_path / "data.csv", delimited([*ROWS, *[["late " * 200, "a"]] * 11_000, ["café", "b"]]))
    result = read(path)
    assert result.texts()[-1] == "café" and "UTF-8" not in result.warnings
    tracemalloc.start()
    try:
        choose_encoding(path, path.name, None, Findings())
        assert tracemalloc.get_traced_memory()[1] < 2**20 < path.stat().st_size / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("text", ["Größe zu klein für mich", "Моя посылка не пришла", "我的包裹还没有到"])
@pytest.mark.parametrize("others", [0, 50])
def test_utf8_with_one_damaged_byte_is_refused(reading, text, others):
    whole = f"{text},a\n".encode()
    first = next(index for index, byte in enumerate(whole) if byte > 127)
    damaged = whole[:first] + whole[first + 1 :]
    assert "Line 4 is not valid utf-8" in reading(delimited(ROWS).encode() + damaged + whole * others).errors


def test_a_file_that_could_be_in_either_encoding_names_the_setting(reading):
    content = delimited([*ROWS, ["Le café était déjà froid", "a"]]).encode("cp1252")
    result = reading(content)
    assert "could be cp1252 or cp1251. Set encoding" in result.errors and "'café'" in result.excerpts
    assert reading(content, encoding="cp1252").texts()[-1] == "Le café était déjà froid"
