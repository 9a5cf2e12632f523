"""The job's log: plain lines from us, and nothing from the libraries."""

import os
import sys
from typing import TextIO


def say(line: str = "") -> None:
    _write(line, sys.stdout)


def complain(line: str) -> None:
    _write(line, sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    """Ctrl-C ends a `tee` before it ends us, and a lost log must not cost the model."""
    try:
        print(line, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
