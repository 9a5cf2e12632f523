"""How far a row lies from the training rows of the class that it is given.

The distance is one minus the cosine between its features and that class's mean, both seen from the mean of all rows.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from bertsmith.data.store import Store
from bertsmith.evaluation.scoring import Matrix, Source, compute_features, compute_logits
from bertsmith.faults import UserError, first_line
from bertsmith.layout import LANDMARKS
from bertsmith.models.forward import Classifier, output_layer
from bertsmith.models.manifest import Decisions
from bertsmith.replica import Replica, to_device

ROWS_A_LABEL, LEAST_ROWS, MOST_ROWS = 50, 2000, 30_000


@dataclass(frozen=True)
class Landmarks:
    centre: Tensor
    directions: Tensor  # from there to each class's mean

    def distances(self, logits: Tensor, features: Tensor) -> Tensor:
        return 1 - (normalize(features - self.centre) * self.directions[logits.argmax(1)]).sum(1)


def fit_landmarks(classifier: Classifier, train: Store, replica: Replica) -> Landmarks | None:
    """None for a model whose head has no last linear layer."""
    if (head := output_layer(classifier.model)) is None:
        return None
    rows = train.rows_of_different_labels(int(np.clip(ROWS_A_LABEL * head.out_features, LEAST_ROWS, MOST_ROWS)))
    features = compute_features(classifier, train, rows, replica, lambda _, given: given, head.in_features)
    members = to_device(train.targets(rows, head.out_features), replica.device)
    centre = features.mean(0)
    return Landmarks(centre, normalize(members.T @ (features - centre)))


def logits_and_distances(
    classifier: Classifier, landmarks: Landmarks | None, source: Source, replica: Replica, stoppable: bool = True
) -> tuple[Matrix, Matrix]:
    """Without landmarks, every distance is zero."""
    rows = np.arange(len(source.lengths))
    if landmarks is None:
        return compute_logits(classifier, source, rows, replica, stoppable), np.zeros(len(rows))

    def both(logits: Tensor, features: Tensor) -> Tensor:
        return torch.cat([logits, landmarks.distances(logits, features)[:, None]], dim=1)

    width = len(landmarks.directions) + 1
    table = compute_features(classifier, source, rows, replica, both, width, stoppable).cpu().numpy()
    return table[:, :-1], table[:, -1]


def save_landmarks(folder: Path, landmarks: Landmarks) -> None:
    save_file({"centre": landmarks.centre, "directions": landmarks.directions}, folder / LANDMARKS)


def load_landmarks(folder: Path, decisions: Decisions, device: torch.device) -> Landmarks | None:
    if not (decisions.abstention and decisions.abstention.distance_weight):
        return None
    try:
        return Landmarks(**load_file(folder / LANDMARKS, str(device)))
    except (OSError, SafetensorError, TypeError) as error:
        message = f"Cannot be read ({first_line(error)}). Copy the whole model folder again."
        raise UserError(message, str(folder / LANDMARKS)) from None
