"""Where each class's features lie, which gives a row its out-of-scope score."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.migration import lift_centroids
from bertsmith.models.engine import read_arrays

ROWS_PER_LABEL, MIN_ROWS, MAX_ROWS = 100, 2000, 30_000
MAX_AXES = 24  # of a class. Chosen on CLINC150's validation rows
MAX_TOTAL_AXES = 4096  # bounds the file, however many labels there are

# A model must not hold its training rows' features. So each vector sums up several rows, and the axes of a class
# leave out part of how its rows differ.
ROWS_PER_VECTOR = 4
MAX_EXPLAINED_VARIANCE = 0.8


@dataclass(frozen=True)
class Centroids:
    """Each class's mean features, and the principal axes along which its rows vary.

    A row's score is the cosine distance to the centroid of its likeliest class, less the part that lies along those
    axes. So a text may differ from a class in the ways that the class's own rows do, but not in others.
    """

    centre: Matrix  # the origin of the features
    directions: Matrix  # [labels, width], of unit length
    axes: Matrix  # [labels, axes, width], orthonormal, and padded with zeros
    measured: Mask  # False for a class with too few rows, whose distances are zero

    def distances(self, logits: Matrix, features: Matrix) -> Matrix:
        points = _normalize(features.astype(np.float64) - self.centre)
        labels = logits.argmax(axis=1)
        distances = np.zeros(len(points))
        for label in np.unique(labels[self.measured[labels]]):
            rows = labels == label
            direction = self.directions[label]
            along_axes = (points[rows] - direction) @ self.axes[label].T
            distances[rows] = 1 - points[rows] @ direction - np.square(along_axes).sum(axis=1) / 2
        return distances

    def save(self, path: Path) -> None:
        save_file(vars(self), path)

    @classmethod
    def load(cls, path: Path, labels: int) -> "Centroids":
        shapes = {"centre": (), "directions": (labels,), "axes": (labels,), "measured": (labels,)}
        arrays = read_arrays(path, lift_centroids, **shapes)
        return cls(arrays["centre"], arrays["directions"], arrays["axes"], arrays["measured"].astype(bool))


def centroid_rows(train: Store, label_count: int) -> Indices:
    """Some of each label, and no text twice."""
    rows = train.rows_of_different_labels(int(np.clip(ROWS_PER_LABEL * label_count, MIN_ROWS, MAX_ROWS)))
    rows = rows[train.labelled[rows]]
    by_tokens = {ids.tobytes(): row for ids, row in zip(train.gather("token_ids", rows), rows, strict=True)}
    return np.array(list(by_tokens.values()))


def fit_centroids(features: Matrix, labels: Indices, label_count: int) -> Centroids:
    width = features.shape[1]
    max_axes = min(MAX_AXES, MAX_TOTAL_AXES // label_count)
    directions = np.zeros((label_count, width), np.float32)
    axes = np.zeros((label_count, max_axes, width), np.float32)
    measured = np.bincount(labels, minlength=label_count) >= ROWS_PER_VECTOR
    for label in np.flatnonzero(measured):
        points = _normalize(features[labels == label].astype(np.float64))
        directions[label] = _normalize(points.mean(axis=0))
        own = _principal_axes(points)[:max_axes]
        axes[label, : len(own)] = own
    is_used = axes.any(axis=(0, 2))
    return Centroids(np.zeros(width, np.float32), directions, np.ascontiguousarray(axes[:, is_used]), measured)


def _principal_axes(points: Matrix) -> Matrix:
    _, singular_values, axes = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    explained = np.cumsum(np.square(singular_values))
    count = np.count_nonzero(explained < MAX_EXPLAINED_VARIANCE * explained[-1])
    return axes[: min(count, len(points) // ROWS_PER_VECTOR)]


def _normalize(vectors: Matrix) -> Matrix:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
