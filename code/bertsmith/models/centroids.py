"""Class centroids, which give a row its out-of-scope score."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import normalize

from bertsmith.data.store import Store
from bertsmith.distributed import Replica, to_device
from bertsmith.models.classifier import Classifier, compute_features, output_layer

ROWS_PER_LABEL, MIN_ROWS, MAX_ROWS = 50, 2000, 30_000


@dataclass(frozen=True)
class Centroids:
    """Each class's mean features.

    A row's score is the cosine distance between its features and the centroid of its predicted class, both taken
    relative to the mean of all rows.
    """

    centre: Tensor
    directions: Tensor  # from the centre to each class's mean

    def distances(self, logits: Tensor, features: Tensor) -> Tensor:
        return 1 - (normalize(features - self.centre) * self.directions[logits.argmax(1)]).sum(1)

    def save(self, path: Path) -> None:
        save_file({"centre": self.centre, "directions": self.directions}, path)


def fit_centroids(classifier: Classifier, train: Store, labels: int, replica: Replica) -> Centroids | None:
    """None for a model whose head has no last linear layer."""
    layer = output_layer(classifier.model)
    if layer is None:
        return None
    rows = train.rows_of_different_labels(int(np.clip(ROWS_PER_LABEL * labels, MIN_ROWS, MAX_ROWS)))
    features = compute_features(classifier, train, rows, replica, lambda _, given: given, layer.in_features)
    members = to_device(train.targets(rows, labels), replica.device)
    centre = features.mean(0)
    return Centroids(centre, normalize(members.T @ (features - centre)))
