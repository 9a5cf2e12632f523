"""Running a model over many rows. Each runs once, on one replica, in full precision; all get the result."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, softmax
from torch import Tensor

from bertsmith.data.examples import Encoded
from bertsmith.data.plan import longest_first
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.faults import is_out_of_memory, row_too_large
from bertsmith.models.forward import Classifier, Network
from bertsmith.replica import Replica, to_device

Matrix = NDArray[np.floating]
Source = Store | Encoded

# In one pass. With no gradients to keep, it can be far larger than one of training.
MOST_ROWS, MOST_TOKENS = 512, {"cpu": 2048, "cuda": 16_384}


def compute_logits(
    classifier: Classifier, store: Source, rows: Indices, replica: Replica, stoppable: bool = True
) -> Matrix:
    logits = torch.zeros(len(rows), classifier.model.config.num_labels, device=replica.device)
    logits = fill(logits, lambda batch: classifier(store.tokens(batch)), classifier, store, rows, replica, stoppable)
    return logits.cpu().numpy()


def compute_features(
    classifier: Classifier,
    store: Source,
    rows: Indices,
    replica: Replica,
    reduce: Callable[[Tensor, Tensor], Tensor],
    width: int,
    stoppable: bool = True,
) -> Tensor:
    """`reduce` is given each pass's logits and what the output layer made them from. It keeps `width` columns."""

    def compute(batch: Indices) -> Tensor:
        return reduce(*classifier.with_features(store.tokens(batch)))

    result = torch.zeros(len(rows), width, device=replica.device)
    return fill(result, compute, classifier, store, rows, replica, stoppable)


@torch.no_grad()
def fill(
    result: Tensor,
    compute: Callable[[Indices], Tensor],
    network: Network,
    store: Source,
    rows: Indices,
    replica: Replica,
    stoppable: bool,
) -> Tensor:
    """Gives `compute` the rows a pass at a time, and puts what it returns for each row into `result`."""
    if network.training or network.model.training:  # to set it walks every module
        network.eval()
    lengths = store.lengths[rows]
    batches = network.passes(
        longest_first(np.arange(len(rows)), lengths), lengths, MOST_ROWS, MOST_TOKENS[replica.device.type]
    )

    def attempt(batch: Indices) -> None:
        try:
            result[to_device(batch, replica.device)] = compute(rows[batch])
            return
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if len(batch) == 1:
            raise row_too_large(int(lengths[batch[0]]))
        for half in np.array_split(batch, 2):
            attempt(half)

    for turn in range(0, len(batches), replica.world_size):
        if stoppable:
            replica.poll()
        if turn + replica.rank < len(batches):
            attempt(batches[turn + replica.rank])
    return replica.total(result)


def to_scores(logits: Matrix, multi_label: bool) -> Matrix:
    return expit(logits) if multi_label else softmax(logits, axis=1)
