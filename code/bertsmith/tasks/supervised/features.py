"""The frozen encoder's features, from which new heads start."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.distributed import Replica, to_device
from bertsmith.models.classifier import Classifier, compute_features, finite_or_in_fp32, output_layer
from bertsmith.tasks.base import Autocast


class FrozenFeatures:
    """What the output layer is given before the first update. A training row is encoded once, for all heads."""

    def __init__(self, network: Classifier, train: Store, replica: Replica, autocast: Autocast) -> None:
        self._network, self._train, self._replica = network, train, replica
        self.autocast = autocast
        self._places = np.full(len(train), -1)  # of each row among those that are known
        self._known = torch.zeros(0, device=replica.device)

    def of_training_rows(self, rows: Indices) -> Tensor:
        new = rows[self._places[rows] < 0]
        if new.size:
            self._places[new] = len(self._known) + np.arange(len(new))
            self._known = torch.cat([self._known, self.of(self._train, new)])
        return self._known[to_device(self._places[rows], self._replica.device)]

    def of(self, store: Store, rows: Indices) -> Tensor:
        layer = output_layer(self._network.model)
        assert layer
        compute = partial(
            compute_features, self._network, store, rows, self._replica, lambda _, given: given, layer.in_features
        )
        return finite_or_in_fp32(compute, self.autocast())
