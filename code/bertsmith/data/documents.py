"""Telling a folder of classes, whose files are one text each, from a folder of tables."""

import os
import re
from pathlib import Path

from bertsmith.data.file_names import is_aside, is_table_file

SAMPLE_FILES = 7
_DELIMITERS = "\t,;|"


def are_documents(paths: list[Path], text_col: str) -> bool:
    """Whether most of them are, by their names and by a look into a few."""
    texts = [path for path in paths if not is_table_file(path)]
    if 2 * len(texts) <= len(paths):
        return False
    sample = texts[:: 1 + len(texts) // SAMPLE_FILES]
    return 2 * sum(holds_table(path, text_col) for path in sample) <= len(sample)


def holds_table(path: Path, text_col: str) -> bool:
    """Whether a file such as 2024/may.txt or part-00000 is many rows. It may be binary, so this is only a glance."""
    try:
        with path.open("rb") as file:
            head = file.read(4096).replace(b"\0", b"").decode("utf-8", "ignore").lstrip("\ufeff")
    except OSError:
        return False
    if re.match(r'PAR1|__label__|\s*(\[\s*)?\{\s*"', head):
        return True
    lines = [line for line in head.splitlines() if line.strip()][:20][:-1]  # the last may be cut short
    cells = {_letters(cell) for line in lines for cell in re.split(f"[{_DELIMITERS}]", line)}
    return _letters(text_col) in cells or _are_regular(lines)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _are_regular(lines: list[str]) -> bool:
    """Whether each has some delimiter equally often. The tabs in an e-mail's header do not count."""
    rows = [re.sub(r'"[^"]*"|^[\w-]+:\t', "", line) for line in lines]
    counts = ({row.count(mark) for row in rows} for mark in _DELIMITERS)
    return len(rows) > 2 and any(len(each) == 1 and each != {0} for each in counts)


def documents_under(folder: Path) -> list[Path]:
    """A class may have any name, so of folders only hidden ones and the job's own are skipped."""
    found = []
    for place, folders, files in os.walk(folder, followlinks=True):
        here = Path(place)
        folders[:] = sorted(name for name in folders if may_be_class(here / name, is_top=here == folder))
        found += [here / name for name in sorted(files) if _is_document(here / name, is_top=here == folder)]
    return found


def may_be_class(path: Path, is_top: bool) -> bool:
    if path.name.startswith(".") or path.name == "__MACOSX" or (path.is_symlink() and not is_top):
        return False
    is_ours = path.name in ("config", "finetuned") and any(
        each.suffix in (".json", ".safetensors", ".bin", ".gz") for each in path.rglob("*")
    )
    return not (is_ours or (path / "config.json").is_file())


def _is_document(path: Path, is_top: bool) -> bool:
    """Inside a class, a text may be Markdown, or be named by an id that starts with an underscore."""
    if is_top or path.name.startswith((".", "_SUCCESS")) or path.name.lower().startswith("readme."):
        return not is_aside(path)
    return path.name.startswith("_") or path.suffix == ".md" or not is_aside(path)
