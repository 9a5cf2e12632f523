"""Choosing what makes a job quick without changing its updates."""

import ctypes
import platform
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from bertsmith.data.store import Store
from bertsmith.models.forward import Network, has_packed_pass
from bertsmith.models.packed.options import Options, uncompiled_parts
from bertsmith.models.parity import disagreement
from bertsmith.models.vocabulary import only_embeddings_of
from bertsmith.replica import Replica
from bertsmith.training.job import Job
from bertsmith.training.precision import job_precision, lowers_precision
from bertsmith.training.progress import Progress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def choose_pass(
    job: Job, build: Callable[[Options | None], Network], train: Store, replica: Replica, progress: Progress
) -> Network:
    """The quickest forward pass that is right on every replica's device."""
    settings, stock = job.settings, build(None)
    model, plain = stock.model, Options(recompute=settings.gradient_checkpointing)
    in_training = partial(job_precision, job) if lowers_precision(job) else None

    def agrees(options: Options, name: str) -> bool:
        fault = disagreement(build(options), train, job.prepared.reading.max_seq_length, in_training)
        if options.compile and uncompiled_parts:
            fault = fault or "torch.compile did not compile it"
        if failed := any(replica.gather(fault is not None)[0]):
            progress.line(f"Warning: The {name} forward pass is not used: {fault or 'it failed on another replica'}.")
        return not failed

    if settings.fast_path and has_packed_pass(model.config) and agrees(plain, "padding-free"):
        compiles = settings.compile and agrees(replace(plain, compile=True), "compiled")
        name = "compiled" if compiles else "padding-free"
        progress.line(f"The {name} forward pass agrees with the stock one, and is used.")
        return build(replace(plain, compile=compiles))

    progress.line("The stock forward pass is used, on length-sorted batches.")
    if settings.compile:
        progress.line("Warning: compile has no effect, because only the padding-free forward pass can be compiled.")
    if settings.gradient_checkpointing and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif settings.gradient_checkpointing:
        progress.line("Warning: gradient_checkpointing is ignored, because this model does not support it.")
    return stock


def lean_embeddings(job: Job, model: Any, stores: Iterable[Store]) -> AbstractContextManager[None]:
    settings = job.settings
    # Weight decay moves the embeddings of absent tokens too, and LAMB's norm counts them.
    is_exact = not settings.weight_decay and settings.optimizer_type != "lamb"
    if not (is_exact and has_packed_pass(model.config)):
        return nullcontext()
    return only_embeddings_of(reduce(np.union1d, (store.vocabulary() for store in stores)), model)


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next update then pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(M_TRIM_THRESHOLD, 2**30)
