"""Choosing what runs a model, torch or ONNX Runtime, and loading the model into it."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import Literal, get_args

from bertsmith.data.rows import Example
from bertsmith.errors import UserError, first_line, names, quote
from bertsmith.hardware import Machine, detect_machine, has_gpu_device
from bertsmith.migration import is_older
from bertsmith.models.layout import GRAPHS
from bertsmith.models.manifest import Engine
from bertsmith.models.saved import ONLY_AN_EXPORT, SavedModel
from bertsmith.serving.inputs import Predict
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Pipeline, Prediction
from bertsmith.tasks.supervised.spec import SupervisedSpec

EngineName = Literal["auto", "torch", "onnx", "int8"]
PrecisionName = Literal["auto", "fp32", "fp16"]

BLOCK = 1024  # rows that are tokenized, sorted by length and answered together
TITLES = {"torch": "torch", "onnx": "ONNX Runtime, fp32", "int8": "ONNX Runtime, int8"}


@dataclass(frozen=True)
class Choice:
    engine: Engine
    machine: Machine
    device: str | None = None  # the one that the user named
    in_fp16: bool = False  # if the model passes a comparison with fp32

    @property
    def on_gpu(self) -> bool:
        return bool(self.machine.gpus) or str(self.device).startswith("cuda")

    def __str__(self) -> str:
        title = "torch, fp16 where it agrees with fp32" if self.in_fp16 else TITLES[self.engine]
        return f"{self.machine.gpu_name or 'the CPU'}, with the {self.engine} engine ({title})"


def choose_engine(
    saved: SavedModel, asked: object = "auto", device: str | None = None, precision: object = "auto"
) -> Choice:
    """A model that an earlier release or another tool stored keeps answering in fp32, unless it is asked not to."""
    if precision not in get_args(PrecisionName):
        raise UserError(f"precision is {quote(precision)}, but must be one of {names(get_args(PrecisionName))}.")
    choice = _choose_runner(saved, asked, device)
    is_language_model = TASKS[saved.manifest.task].is_language_model
    is_possible = choice.on_gpu and not is_language_model
    if precision == "fp16" and not is_possible:
        cause = "but a language model runs only in fp32" if is_language_model else "which needs torch on a GPU"
        raise UserError(f"precision is fp16, {cause}. Set it to auto, or leave it out.")
    is_new = saved.is_ours and not is_older(saved.manifest)
    return replace(choice, in_fp16=precision == "fp16" or (precision == "auto" and is_possible and is_new))


def _choose_runner(saved: SavedModel, asked: object, device: str | None) -> Choice:
    """A GPU means torch. A CPU means the engine that training chose, if its files are there."""
    if asked not in get_args(EngineName):
        raise UserError(f"engine is {quote(asked)}, but must be one of {names(get_args(EngineName))}.")
    wants_gpu = device is not None and str(device) != "cpu"
    has_torch = find_spec("torch") is not None
    if asked in GRAPHS:
        if wants_gpu:
            raise UserError(f"The {asked} engine runs only on a CPU, but device is {quote(device)}. Leave one out.")
        if not saved.has_graph(str(asked)):
            fix = "Train it with --quantize true" if asked == "int8" else "Train it again to get one"
            raise UserError(f"This model has no {asked} export. {fix}, or leave engine out.", str(saved.root))
        return Choice("int8" if asked == "int8" else "onnx", Machine(0))
    machine = detect_machine() if has_torch and device is None and _may_have_gpu() else Machine(0)
    if asked == "auto" and not (machine.gpus or wants_gpu) and saved.has_graph(saved.manifest.engine):
        return Choice(saved.manifest.engine, machine)
    if not saved.has_weights:
        raise UserError(f"{ONLY_AN_EXPORT} Choose that engine, or give the model that training wrote.", str(saved.root))
    if not has_torch:
        cause = "engine is torch" if asked == "torch" else "This model has no ONNX export, so it needs torch"
        raise UserError(f"{cause}, which is not installed. Use the full image in place of the serving one.")
    return Choice("torch", machine, device)


def load_workers(saved: SavedModel, choice: Choice, workers: int = 1) -> list[Predict]:
    """What `predict`, `serve` and Predictor all call. Threads may share what it returns."""
    spec = TASKS[saved.manifest.task]
    if choice.engine != "torch":
        assert isinstance(spec, SupervisedSpec)
        try:
            pipeline = spec.load_onnx_pipeline(saved, saved.graph(choice.engine), workers)
        except UserError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            message = f"Cannot load the {choice.engine} export ({first_line(error)}). Set engine to torch."
            raise UserError(message, str(saved.root)) from None
        return [_in_blocks(pipeline, is_thread_safe=True)] * workers

    import torch

    from bertsmith.distributed import usable_device

    if workers > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    gpus = choice.machine.gpus if workers > 1 else 0
    devices = [usable_device(f"cuda:{index % gpus}" if gpus else choice.device) for index in range(workers)]
    load: Callable[[SavedModel, torch.device], Pipeline] = spec.load_pipeline
    if choice.in_fp16:
        assert isinstance(spec, SupervisedSpec)
        load = partial(spec.load_pipeline, in_fp16=True)
    return [_in_blocks(load(saved, device), is_thread_safe=False) for device in devices]


def _in_blocks(pipeline: Pipeline, is_thread_safe: bool) -> Predict:
    lock = nullcontext() if is_thread_safe else threading.Lock()  # for transformers' tokenizers and torch's hooks

    def predict(examples: Iterable[Example]) -> Iterator[Prediction]:
        remaining = iter(examples)
        while block := list(islice(remaining, BLOCK)):
            with lock:
                predictions = list(pipeline(block))
            yield from predictions

    return predict


def _may_have_gpu() -> bool:
    """Without importing torch to ask. /dev/dxg is WSL's."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "torch" in sys.modules or (not is_hidden and (has_gpu_device() or os.path.exists("/dev/dxg")))
