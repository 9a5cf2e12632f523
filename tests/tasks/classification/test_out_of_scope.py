"""Texts that fit no label: the distance from a class, what it does to confidence, and what the model stores for it."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.spatial.distance import cosine
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from bertsmith import UserError
from bertsmith.models.centroids import Centroids, fit_centroids
from bertsmith.tasks.classification.calibration import CalibrationOptions, fit_decisions
from bertsmith.tasks.classification.postprocessing import postprocess
from support.data import LABELS, messages, read_json, write_messages
from support.running import run

WIDTH, CLASSES = 64, 3


def draw(count, seed, leaves_its_class=False):
    """Each class varies along eight axes of its own. A row that leaves it goes as far, along another class's."""
    shape, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means, axes = shape.normal(size=(CLASSES, WIDTH)), shape.normal(size=(CLASSES, 8, WIDTH))
    labels = np.arange(count) % CLASSES
    varied = np.einsum("ra,raw->rw", rng.normal(size=(count, 8)), axes[(labels + leaves_its_class) % CLASSES])
    return means[labels] + varied / 4 + rng.normal(size=(count, WIDTH)) / 4, labels


def logits_of(labels):
    return 5.0 * np.eye(CLASSES)[labels]


def test_the_distance_is_what_the_principal_axes_of_the_class_leave_unexplained(tmp_path):
    (features, labels), (new, new_labels) = draw(300, 1), draw(30, 2)
    fit_centroids(features, labels, CLASSES).save(tmp_path / "centroids")
    distances = Centroids.load(tmp_path / "centroids", CLASSES).distances(logits_of(new_labels), new)
    for label in range(CLASSES):
        points = normalize(features[labels == label])
        pca = PCA().fit(points)
        axes = pca.components_[pca.explained_variance_ratio_.cumsum() < 0.8]
        offsets = normalize(new[new_labels == label]) - pca.mean_ / np.linalg.norm(pca.mean_)
        _, squared_residuals, *_ = np.linalg.lstsq(axes.T, offsets.T)
        assert distances[new_labels == label] == pytest.approx(squared_residuals / 2, abs=1e-6)


@pytest.mark.parametrize("scale", [1, 0.25])
def test_a_confident_row_that_leaves_its_class_is_declined_whatever_the_encoders_scale(scale):
    centroids = fit_centroids(*draw(300, 1), CLASSES)

    def outputs(*args):
        features, labels = draw(*args)
        return logits_of(labels), scale * centroids.distances(logits_of(labels), features)

    logits, distances = map(np.concatenate, zip(outputs(300, 2), outputs(60, 4, True), strict=True))
    targets = logits / 5 * (np.arange(360) < 300)[:, None]  # the last rows have no label that the model knows
    decisions = fit_decisions(CalibrationOptions(False, 0.97, True), logits, distances, targets)
    inside, outside = (postprocess(decisions, False, *outputs(300, 3, leaves)) for leaves in (False, True))
    assert inside.abstained.mean() < 0.1 and outside.abstained.mean() > 0.7
    keeps_its_score = inside.confidence == inside.scores.max(axis=1)
    assert keeps_its_score.mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("rows", [4, 5, 12, 100])
def test_no_training_row_lies_in_what_is_stored_for_its_class(rows):
    features, labels = draw(CLASSES * rows, 1)
    centroids = fit_centroids(features, labels, CLASSES)
    assert centroids.axes.shape[1] <= rows // 4
    assert centroids.distances(logits_of(labels), features).min() > 0.005


def test_thousands_of_labels_take_little_room():
    features = np.random.default_rng(0).normal(size=(2000 * 16, 16))
    centroids = fit_centroids(features, np.arange(len(features)) % 2000, 2000)
    assert centroids.axes.shape == (2000, 2, 16)


def test_a_file_without_axes_gives_the_cosine_distance_about_its_centre(tmp_path):
    features, labels = draw(9, 1)
    centre, directions = features.mean(axis=0), normalize(draw(CLASSES, 2)[0])
    save_file({"centre": centre, "directions": directions}, tmp_path / "centroids")
    distances = Centroids.load(tmp_path / "centroids", CLASSES).distances(logits_of(labels), features)
    expected = [cosine(row - centre, directions[label]) for row, label in zip(features, labels, strict=True)]
    assert distances == pytest.approx(expected)
    with pytest.raises(UserError, match="Copy the whole model folder again"):
        Centroids.load(tmp_path / "centroids", CLASSES + 1)


@pytest.mark.slow
def test_a_class_of_few_different_texts_stores_nothing_on_any_number_of_replicas(tmp_path, bert):
    repeated = [(text, ["rare"]) for text in ("why why why", "late late late")] * 10
    write_messages(tmp_path / "data/train.csv", messages(90) + repeated)
    write_messages(tmp_path / "data/val.csv", messages(45, 1))
    stored = []
    for processes in (1, 2):
        out = tmp_path / f"out-{processes}"
        job = {"model_name": bert, "epochs": 0, "target_precision": 0.9, "processes": processes}
        run("train", tmp_path / "data", out=out, **job).ok()
        stored.append(load_file(out / "model/landmarks.safetensors"))
    manifest = read_json(out / "model/bertsmith.json")
    one, two = stored
    assert one["measured"].tolist() == [label in LABELS for label in manifest["labels"]]
    assert not one["directions"][~one["measured"]].any() and not one["axes"][~one["measured"]].any()
    assert all(np.allclose(one[name], two[name], atol=1e-4) for name in one)
    assert manifest["decisions"]["abstention"]["usual_distance"] > 0
