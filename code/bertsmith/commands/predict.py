"""`bertsmith predict` and `bertsmith serve`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bertsmith import stopping
from bertsmith.aws import container
from bertsmith.commands.prepare import Flags
from bertsmith.errors import merged, plural
from bertsmith.files import scratch_folder
from bertsmith.models.folders import UNFINISHED, open_model
from bertsmith.process import log_error
from bertsmith.serving.files import check_file, write_predictions
from bertsmith.serving.options import read_options


def predict(model: Path, file: str, out: Path | None, flags: Flags) -> int:
    """Standard output has only the predictions."""
    with stopping.interrupting(), open_model(model) as (folder, manifest), _seekable(file) as name:
        checked = check_file(name, manifest, flags, out)
        if not manifest.finished:
            log_error(UNFINISHED)
        for warning in merged(checked.findings.warnings):
            log_error(f"Warning: {warning}")

        from bertsmith.serving.predictor import load

        rows = write_predictions(checked, load(folder, manifest))
    if out:
        log_error(f"Wrote {plural(rows, 'prediction')} to {out}.")
    return 0


def serve(model: Path | None, flags: Flags) -> int:
    from bertsmith.serving import server

    server.serve(model or container.model_dir(), read_options(flags))
    raise stopping.Stop


@contextmanager
def _seekable(file: str) -> Iterator[str]:
    """Readers pass over a file more than once, so a pipe is copied first."""
    if file != "-" and (os.path.isfile(file) or os.path.isdir(file) or not os.path.exists(file)):
        yield file
        return
    with scratch_folder() as scratch, Path(file).open("rb") if file != "-" else os.fdopen(os.dup(0), "rb") as source:
        with (scratch / "stdin").open("wb") as copy:
            shutil.copyfileobj(source, copy)
        yield str(scratch / "stdin")
