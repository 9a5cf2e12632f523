"""The frozen encoder's features, from which new heads start."""

import hashlib
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.distributed import Replica, to_device
from bertsmith.models.classifier import Classifier, compute_features, finite_or_in_fp32, output_layer
from bertsmith.tasks.base import Autocast

# The last features that `of_recurring` gave, for the job's other fits. Every replica makes the same calls.
_recurring: dict[bytes, Tensor] = {}


class FrozenFeatures:
    """What the output layer is given before the first update. A training row is encoded once, for all heads."""

    def __init__(self, network: Classifier, model: str, train: Store, replica: Replica, autocast: Autocast) -> None:
        """`model` is the same for fits that start from the same weights."""
        self._network, self._model, self._train, self._replica = network, model, train, replica
        self.autocast = autocast
        self._places = np.full(len(train), -1)  # of each row among those that are known
        self._known = torch.zeros(0, device=replica.device)

    def of_training_rows(self, rows: Indices) -> Tensor:
        new = rows[self._places[rows] < 0]
        is_weak = self._train.flag("weak")[new]
        for own, compute in ((new[~is_weak], self.of), (new[is_weak], self.of_recurring)):
            if own.size:
                self._places[own] = len(self._known) + np.arange(len(own))
                self._known = torch.cat([self._known, compute(self._train, own)])
        return self._known[to_device(self._places[rows], self._replica.device)]

    def of_recurring(self, store: Store, rows: Indices) -> Tensor:
        """Of rows that every fold has, such as weak or unlabelled ones. They are encoded once in a job."""
        digest = hashlib.sha256(self._model.encode() + store.lengths[rows].tobytes())
        digest.update(np.concatenate(store.gather("token_ids", rows)).tobytes())
        key = digest.digest()
        if key not in _recurring:
            _recurring.clear()
            _recurring[key] = self.of(store, rows)
        return _recurring[key]

    def of(self, store: Store, rows: Indices) -> Tensor:
        layer = output_layer(self._network.model)
        assert layer
        compute = partial(
            compute_features, self._network, store, rows, self._replica, lambda _, given: given, layer.in_features
        )
        return finite_or_in_fp32(compute, self.autocast())
