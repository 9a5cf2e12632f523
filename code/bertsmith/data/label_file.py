"""The label file: one name a line, in the order of the model's outputs."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from bertsmith.faults import UserError, names

_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class LabelFile:
    name: str
    labels: tuple[str, ...]


def read_label_file(path: Path, name: str) -> LabelFile:
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
    except UnicodeDecodeError:
        raise UserError("Not UTF-8. Save it as UTF-8.", name) from None
    except OSError as error:
        raise UserError(f"Cannot be read: {error.strerror}.", name) from None
    labels = [next(csv.reader([line]))[0].strip() if _QUOTED.fullmatch(line) else line for line in lines if line]
    if not labels:
        raise UserError("The label file is empty. List one label a line, or remove the file.", name)
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise UserError(f"Lists {names(repeated)} more than once. List each label once.", name)
    return LabelFile(name, tuple(labels))


def write_label_file(path: Path, labels: tuple[str, ...]) -> None:
    """Bare lines, as fast-bert's readers expect; quoted only where a bare one would read back differently."""
    lines = ('"' + label.replace('"', '""') + '"' if _QUOTED.fullmatch(label) else label for label in labels)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
