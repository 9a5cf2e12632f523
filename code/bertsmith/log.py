"""The job's log: plain lines from us, and nothing from the libraries."""

import logging
import os
import sys
import warnings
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


def silence_libraries() -> None:
    """Call before they are imported. BERTSMITH_DEBUG=1 lets them speak."""
    if os.environ.get("BERTSMITH_DEBUG"):
        return
    for name, value in {
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "TRANSFORMERS_VERBOSITY": "critical",
    }.items():
        os.environ.setdefault(name, value)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
