"""Faults that strike at a chosen moment, inside a real job's process."""

import importlib
import itertools
import os
import signal
import time
from functools import partial
from pathlib import Path

import torch

from bertsmith.models.classifier import Classifier
from bertsmith.tasks.classification.loss import ClassificationLoss
from bertsmith.tasks.lm.model import LanguageModel
from bertsmith.tasks.supervised.task import SupervisedTask

PLANTED = Path(__file__).with_name("planted")


def plant(fault, *arguments, in_workers=False):
    """Options for `run`."""
    if not in_workers:
        return {"before": partial(fault, *arguments)}
    path = os.pathsep.join([str(PLANTED), os.environ["PYTHONPATH"]])
    return {"env": {"PYTHONPATH": path, "PLANT": " ".join(map(str, [fault.__name__, *arguments]))}}


def on_call(owner, name, number, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def planted(*arguments, **options):
        if next(calls) == number:
            action()
        return original(*arguments, **options)

    setattr(owner, name, planted)


def _is_last_local_rank():
    return int(os.environ.get("LOCAL_RANK", 0)) == int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1


def signal_in_update(update, number=signal.SIGTERM):
    from bertsmith.training.step import TrainStep

    if _is_last_local_rank():
        on_call(TrainStep, "update", update, partial(os.kill, os.getpid(), number))


def signal_in_evaluation(evaluation):
    on_call(SupervisedTask, "evaluate", evaluation, partial(os.kill, os.getpid(), signal.SIGTERM))


def signal_in_probe():
    on_call(ClassificationLoss, "sum", 2, partial(os.kill, os.getpid(), signal.SIGTERM))


def signal_in_checks():
    from bertsmith.planning import candidates

    on_call(candidates, "prepare", 1, partial(os.kill, os.getpid(), signal.SIGTERM))


def kill_in_save(file):
    from bertsmith.training import checkpoints

    on_call(checkpoints, "save_file", file, partial(os.kill, os.getpid(), signal.SIGKILL))


def _exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)


def little_memory(max_tokens, in_backward, network="Classifier"):
    """A pass of more tokens asks for more memory than there is: at once, or after the head has its gradients."""
    kind = {"Classifier": Classifier, "LanguageModel": LanguageModel}[network]
    forward = kind.forward

    def planted(self, tokens):
        too_many = sum(map(len, tokens.token_ids)) > max_tokens and _is_last_local_rank()
        if too_many and not in_backward:
            _exhaust()
        embeddings = self.model.get_input_embeddings()
        if not (too_many and self.training):
            return forward(self, tokens)
        with embeddings.register_forward_hook(lambda _, __, output: output.register_hook(_exhaust) and None):
            return forward(self, tokens)

    kind.forward = planted


def overflow(first, last):
    """In those passes, one replica's loss is infinite."""
    loss_sum, calls = SupervisedTask.loss_sum, itertools.count(1)

    def planted(*arguments):
        strikes = first <= next(calls) <= last and _is_last_local_rank()
        return loss_sum(*arguments) * (torch.inf if strikes else 1)

    SupervisedTask.loss_sum = planted


def in_export(action, where="trace"):
    """`action` is a signal's number, or "hang" or "raise". `where` is a function of onnx_export."""
    from bertsmith.models import onnx_export

    job = os.getpid()

    def strike():
        if action == "raise":
            raise ValueError("planted")
        if action != "hang":
            os.kill(job if int(action) == signal.SIGTERM else os.getpid(), int(action))
        time.sleep(60)

    on_call(onnx_export, where, 1, strike)


def fail_in(module, name):
    def fail():
        raise ValueError("planted")

    on_call(importlib.import_module(module), name, 1, fail)


def kill_in_publishing(step):
    """Before that rename, link or deletion, counted from when the weights are staged."""
    from bertsmith.training import export

    steps = itertools.count(1)

    def killing(original):
        def planted(*arguments, **options):
            if next(steps) == int(step):
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        return planted

    def arm():
        for name in ("rename", "replace", "unlink", "hardlink_to"):
            setattr(Path, name, killing(getattr(Path, name)))

    on_call(export, "take_checksums", 1, arm)
