"""`predict` and `serve`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bertsmith import stopping
from bertsmith.aws import container
from bertsmith.commands.checking import Flags
from bertsmith.faults import counted, merged
from bertsmith.files import scratch_folder
from bertsmith.log import complain
from bertsmith.models.saved import UNFINISHED, opening
from bertsmith.serving import tables
from bertsmith.serving.options import read_options
from bertsmith.serving.writer import write_predictions


def predict(model: Path, file: str, out: Path | None, flags: Flags) -> int:
    """Standard output has only the predictions."""
    with stopping.interrupting(), opening(model) as (folder, manifest), _seekable(file) as name:
        sound = tables.check_file(name, manifest, flags, out)
        if not manifest.finished:
            complain(UNFINISHED)
        for warning in merged(sound.findings.warnings):
            complain(f"Warning: {warning}")

        from bertsmith.serving.predictor import load

        rows = write_predictions(sound, load(folder, manifest))
    if out:
        complain(f"Wrote {counted(rows, 'prediction')} to {out}.")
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
