"""Setting up a process before it imports torch and transformers, and writing its log."""

import atexit
import gc
import json
import logging
import os
import re
import sys
import warnings
from typing import TextIO

PROGRESS_VARIABLE = "BERTSMITH_PROGRESS_SECONDS"  # for a parent that draws a bar from the log's lines
_METRIC_SIGN = re.compile(r"(?<=\w)=(?=[0-9.eE+-]+;)")  # as in val_loss=0.1;


def prepare_process() -> None:
    _silence_libraries()
    os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download code, and run it
    # Those imports make a million lasting objects, and each full collection, the one at exit too, walks them all.
    gc.set_threshold(20_000, 10, 100)
    atexit.register(gc.freeze)


def _silence_libraries() -> None:
    """BERTSMITH_DEBUG=1 lets them speak."""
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


def log(line: str = "") -> None:
    """SageMaker searches the whole log for metrics, so a label or a text in this line must not look like one."""
    _write(_METRIC_SIGN.sub(" = ", line), sys.stdout)


def log_metrics(line: str) -> None:
    _write(line, sys.stdout)


def log_json(content: object) -> None:
    _write(_METRIC_SIGN.sub(r"\\u003d", json.dumps(content, indent=2)), sys.stdout)


def log_error(line: str) -> None:
    _write(_METRIC_SIGN.sub(" = ", line), sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    """Ctrl-C ends a `tee` before it ends us, and a lost log must not cost the model."""
    try:
        print(line, file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
