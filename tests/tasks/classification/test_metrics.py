import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch.nn import functional

from bertsmith.tasks.classification.metrics import multi_label_metrics, single_label_metrics
from bertsmith.training.progress import metric_line


def test_single_label_metrics_by_hand():
    logits = np.array([[2.0, 0], [1, 0], [0, 1], [3, 0]])
    result = single_label_metrics(logits, np.eye(2)[[0, 0, 1, 1]])
    loss = functional.cross_entropy(torch.tensor(logits), torch.tensor([0, 0, 1, 1])).item()
    assert result == pytest.approx({"loss": loss, "accuracy": 0.75, "f1_macro": (4 / 5 + 2 / 3) / 2, "f1_micro": 0.75})


def test_a_label_that_the_model_lacks_counts_as_an_error():
    result = single_label_metrics(np.array([[9.0, 0], [9, 0]]), np.eye(3)[[0, 2]])
    assert result["accuracy"] == 0.5
    assert result["loss"] < 0.001
    assert multi_label_metrics(np.array([[9.0]]), np.array([[1.0, 1.0]]))["f1_macro"] == 0.5


@pytest.mark.parametrize("seed", range(3))
def test_multi_label_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    logits, targets = rng.normal(size=(60, 5)), rng.random((60, 5)) ** 2
    scores, truth = 1 / (1 + np.exp(-logits)), targets >= 0.5
    assert multi_label_metrics(logits, targets) == pytest.approx(
        {
            "loss": functional.binary_cross_entropy_with_logits(torch.tensor(logits), torch.tensor(targets)).item(),
            "f1_macro": sk.f1_score(truth, scores > 0.5, average="macro"),
            "f1_micro": sk.f1_score(truth, scores > 0.5, average="micro"),
            "accuracy_thresh": 1 - sk.hamming_loss(truth, scores > 0.5),
            "roc_auc": sk.roc_auc_score(truth, scores, average="micro"),
            "fbeta": sk.fbeta_score(truth, scores > 0.3, beta=2, average="samples", zero_division=0),
        }
    )


def test_undefined_metrics_are_none_and_stay_out_of_the_log():
    result = multi_label_metrics(np.full((3, 2), -5.0), np.zeros((3, 2)))
    assert (result["roc_auc"], result["f1_macro"]) == (None, None)
    assert "roc_auc" not in metric_line("val", result)
