"""A text file's encoding: one call to chardet, and then a strict decode. A file that leaves doubt is refused."""

import codecs
import re
from collections import Counter
from functools import partial
from itertools import filterfalse
from pathlib import Path

import chardet

from bertsmith.data.formats.packed import first_bytes
from bertsmith.errors import Findings, UserError, quote

MARKED = ("utf-8-sig", "utf-16", "utf-32")  # chardet's names for a file that begins with a byte-order mark
UNICODE = (*MARKED, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
# Those that files are still saved in. A further one would take files from the right one.
LEGACY = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs", "euc_jis_2004", "cp866", "iso8859-2", "koi8-r", "koi8-u"),
    *("iso8859-5", "cp850", "cp852", "mac-roman"),
)
# On English with a few accents they tie with cp1252, which is far likelier.
PRIORS = {"cp850": 0.87, "cp852": 0.7, "iso8859-5": 0.87, "mac-roman": 0.87}
WESTERN = "cp1252"
MIN_LEAD = 1.7  # times its score, for another encoding to be believed over one so common
SAMPLE_BYTES = 200_000
PIECE_BYTES = 1024  # of a long line
CHUNK = 2**16

UTF8_FIX = (
    "If a text was cut inside a character, correct it. If files from different programs were joined, save each as "
    "UTF-8. If none of it is UTF-8, set encoding."
)
OTHER_FIX = "Correct that line, set encoding, or save the file again as UTF-8."


def choose_encoding(path: Path, name: str, given: str | None, findings: Findings, expected: str | None = None) -> str:
    """The whole file is known to decode by the time this returns.

    `given` is the setting, which only a byte-order mark overrules. `expected` is for a file that is not Unicode.
    """
    sample = first_bytes(path)[:4] if given else _sample(path)
    scores = _detect(sample)
    encoding = next(iter(scores))
    if given and encoding not in MARKED:
        encoding = given
    elif encoding in UNICODE:
        encoding = encoding.removesuffix("-sig")
        _report_unicode(path, name, encoding, given, findings)
    elif expected and not codecs.lookup(expected).name.startswith("utf"):
        encoding = expected
        _refuse_partly_utf8(path, name, encoding)
        _refuse_unexpected(sample, name, codecs.lookup(expected).name, scores)
    else:
        _refuse_partly_utf8(path, name, encoding)
        _report_guess(sample, name, encoding, scores, findings)
    _require_decodable(path, name, encoding)
    return encoding


def is_unicode(path: Path) -> bool:
    return next(iter(_detect(_sample(path)))) in UNICODE


def _detect(sample: bytes) -> dict[str, float]:
    """The encodings that fit, the best first. What chardet calls ASCII or binary is left to UTF-8's decoder."""
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, compat_names=False, include_encodings=("ascii", *UNICODE, *LEGACY)
    )
    scores = {(guess["encoding"] or "ascii").replace("ascii", "utf-8"): guess["confidence"] for guess in guesses}
    weighed = {encoding: score * PRIORS.get(encoding, 1.0) for encoding, score in scores.items()}
    return dict(sorted(weighed.items(), key=lambda item: -item[1]))


def _sample(path: Path) -> bytes:
    """The lines that are not plain ASCII, since chardet scores only the first 16 kB that it is given."""
    head = first_bytes(path)
    if head.count(0) > 1:  # as in UTF-16, whose lines cannot be told apart by bytes
        return head
    sample = bytearray()
    with path.open("rb") as file:
        header = file.readline(PIECE_BYTES)
        file.seek(0)
        for line in iter(partial(file.readline, PIECE_BYTES), b""):
            if not line.isascii():
                sample += line.replace(b"\0", b"")  # a stray one would make so few bytes look like UTF-16
                if len(sample) > SAMPLE_BYTES:
                    break
    # A few letters are judged better with the header. Alone it would only cost chardet time.
    return header + sample.removeprefix(header) if sample else b""


def _report_unicode(path: Path, name: str, encoding: str, given: str | None, findings: Findings) -> None:
    head = first_bytes(path)
    if encoding == "utf-8" and head.count(0) > len(head) / 10:
        fix = "Save it as CSV, JSON Lines, Parquet or xlsx. If it is UTF-16, set encoding."
        raise UserError(f"Not a text file. {fix}", name)
    if given and not codecs.lookup(given).name.startswith(encoding):
        findings.note(f"Its byte-order mark says {encoding}, so the encoding setting does not apply to it.", name)
    if not given and encoding != "utf-8":
        findings.note(f"Read as {encoding}.", name)


def _refuse_partly_utf8(path: Path, name: str, encoding: str) -> None:
    """Most legacy encodings decode any bytes, so for one damaged byte they would garble all of a UTF-8 file."""
    with path.open(encoding="utf-8", errors="replace") as file:
        lines = filterfalse(str.isascii, iter(partial(file.readline, CHUNK), ""))
        is_utf8 = Counter(map(_is_mostly_whole, lines))
    # Chinese or Thai bytes often make UTF-8 characters by chance, but Western ones hardly ever.
    by_chance = is_utf8[False] / 20 if encoding == WESTERN else is_utf8[False]
    if is_utf8[True] >= by_chance:
        _require_decodable(path, name, "utf-8")


def _is_mostly_whole(line: str) -> bool:
    beyond_ascii = len(line) - len(line.encode("ascii", "ignore"))
    return 2 * line.count("\ufffd") <= beyond_ascii


def _report_guess(sample: bytes, name: str, encoding: str, scores: dict[str, float], findings: Findings) -> None:
    words = _words_beyond_ascii(sample, encoding)
    if scores[encoding] < MIN_LEAD * scores.get(WESTERN, 0):
        for western, other in zip(_words_beyond_ascii(sample, WESTERN), words, strict=False):
            if western != other:
                message = f"Not UTF-8, and could be {WESTERN} or {encoding}. Set encoding, or save it again as UTF-8."
                raise UserError(message, name, excerpt=f"They give {quote(western)} and {quote(other)}.")
    excerpt = f"That gives {quote(words[0])}." if words else None
    findings.warn(f"Not UTF-8. Read as {encoding}. If that is wrong, set encoding.", name, excerpt=excerpt)


def _refuse_unexpected(sample: bytes, name: str, expected: str, scores: dict[str, float]) -> None:
    best = next(iter(scores))
    if best == WESTERN:  # it leads on any English, whatever a few other letters are
        return
    is_far_behind = expected in LEGACY and scores[best] >= MIN_LEAD * scores.get(expected, 0)
    if is_far_behind and _words_beyond_ascii(sample, best) != _words_beyond_ascii(sample, expected):
        raise UserError(f"The model was trained on {expected}, but this looks like {best}. Set encoding.", name)


def _words_beyond_ascii(sample: bytes, encoding: str) -> list[str]:
    return re.findall(r"\S{0,20}[^\x00-\x7f]\S{0,20}", sample.decode(encoding, "replace"))


def _require_decodable(path: Path, name: str, encoding: str) -> None:
    if line := _first_bad_line(path, encoding):
        raise UserError(f"Line {line} is not valid {encoding}. {UTF8_FIX if encoding == 'utf-8' else OTHER_FIX}", name)


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    with path.open("rb") as file:
        try:
            while chunk := file.read(CHUNK):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:
            return line
    return None
