"""The Python functions. Each runs the command of the same name, in a process of its own."""

import html
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack, cast

from bertsmith.commands.isolated import Request, call
from bertsmith.data.frames import FRAME, Frame, is_frame, write_frame
from bertsmith.data.sources import SIDES
from bertsmith.errors import UserError
from bertsmith.files import METRICS, REPORT, Inputs, local_inputs, read_json_object, scratch_folder
from bertsmith.settings.schema import SIDE_KEYS
from bertsmith.settings.typed import EvaluateSettings, TrainSettings

StrPath = str | os.PathLike[str]
Data = StrPath | Frame


@dataclass(frozen=True)
class Run:
    """A finished training job. In a notebook it displays its report."""

    model: Path
    """The folder to give to `Predictor`, `evaluate` or `bertsmith serve`."""
    results: Path
    """The folder with the report and the predictions."""
    metrics: dict[str, Any] = field(repr=False)
    """The contents of metrics.json."""
    _report: str = field(repr=False)

    def _repr_html_(self) -> str:
        return _framed(self._report)


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on labelled rows. In a notebook it displays its report."""

    metrics: dict[str, Any]
    """The contents of metrics.json. The scores are under "test"."""
    _report: str = field(repr=False)

    def _repr_html_(self) -> str:
        return _framed(self._report)


def train(
    data: Data, out: StrPath, *, val: Data | None = None, test: Data | None = None, **settings: Unpack[TrainSettings]
) -> Run:
    """Train on a DataFrame, a file or a folder, as `bertsmith train` does, and write everything to the folder `out`.

    >>> run = bertsmith.train(frame, out="out/tickets", text_col="message", epochs=2)

    `unlabelled_file`, `weak_file` and `corrections_file` may be DataFrames too.
    Faults in the data or the settings raise UserError. An interrupt saves a checkpoint, from which the same call
    resumes.
    """
    folder = _path(out).absolute()
    with scratch_folder() as scratch:
        inputs, given = _job(data, val, test, settings, scratch)
        call(Request(command="train", inputs=inputs, out=folder, flags=given))
    return Run(folder / "model", folder / "results", *_read_results(folder / "results"))


def check(
    data: Data, *, val: Data | None = None, test: Data | None = None, **settings: Unpack[TrainSettings]
) -> dict[str, Any]:
    """Check a job without training it. Raises UserError with every fault, or returns what `check --json` prints."""
    with scratch_folder() as scratch:
        inputs, given = _job(data, val, test, settings, scratch)
        return call(Request(command="check", inputs=inputs, flags=given))


def evaluate(
    model: StrPath,
    data: Data,
    out: StrPath | None = None,
    *,
    against: StrPath | None = None,
    fail_if_worse: bool = False,
    **settings: Unpack[EvaluateSettings],
) -> Evaluation:
    """Score a stored model on labelled rows, as `bertsmith evaluate` does. With `out`, its files are kept there.

    `against` is another model to compare with. A score below `min_score` raises UserError. With `fail_if_worse`, so
    does one that is clearly worse than the other model's.
    """
    with scratch_folder() as scratch:
        inputs, given = _job(data, None, None, settings, scratch)
        folder = _path(out) if out else scratch / "results"
        request = Request(
            command="evaluate",
            inputs=inputs,
            out=folder,
            flags=given,
            model=_path(model),
            against=_path(against) if against else None,
            fail_if_worse=fail_if_worse,
        )
        call(request)
        return Evaluation(*_read_results(folder))


def _job(
    data: Data, val: Data | None, test: Data | None, settings: Mapping[str, object], scratch: Path
) -> tuple[Inputs, dict[str, object]]:
    given = dict(settings)
    frames = {}
    for split, rows in (("val", val), ("test", test)):
        if rows is not None and given.get(f"{split}_file"):
            raise UserError(f"Both {split} and {split}_file are given. Leave one out.")
        if isinstance(rows, str | os.PathLike):
            given[f"{split}_file"] = str(_path(rows).absolute())
        elif rows is not None:
            frames[split] = write_frame(rows, scratch / f"{split} {FRAME}")
    for side, key in zip(SIDES, SIDE_KEYS, strict=True):
        if is_frame(frame := given.get(key)):
            path = scratch / FRAME if frame is data else write_frame(cast(Frame, frame), scratch / f"{side} {FRAME}")
            frames[side], given[key] = path, path.name
    if isinstance(data, str | os.PathLike):
        inputs = local_inputs(_path(data))
    else:
        inputs = Inputs(Path(), train_file=FRAME)
        frames["train"] = write_frame(data, scratch / FRAME)
    return replace(inputs, frames=frames, flags_origin="argument"), given


def _path(path: StrPath) -> Path:
    return Path(path).expanduser()


def _read_results(folder: Path) -> tuple[dict[str, Any], str]:
    metrics = read_json_object(folder / METRICS)
    return metrics, "" if "report" in metrics.get("lacks", ()) else (folder / REPORT).read_text(encoding="utf-8")


def _framed(page: str) -> str:
    """In a frame of its own, the page's styles leave the notebook alone."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width: 100%; height: 44rem; border: 0"></iframe>'


def _list_settings(function: Any, settings: Any) -> None:
    """Type checkers read Unpack, but a notebook's completion and help read the signature."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    listed = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in settings.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=own + listed)


_list_settings(train, TrainSettings)
_list_settings(check, TrainSettings)
_list_settings(evaluate, EvaluateSettings)
