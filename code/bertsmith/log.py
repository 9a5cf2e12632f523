"""The job's log: plain lines from us, and nothing from the libraries."""

import logging
import os
import sys
import warnings


def say(line: str = "") -> None:
    print(line, flush=True)


def complain(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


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
