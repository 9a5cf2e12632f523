"""Running a classifier over a whole split."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, softmax

from bertsmith.data.plan import longest_first, micro_batches
from bertsmith.data.store import Store
from bertsmith.models.forward import Classifier
from bertsmith.replica import Replica

Matrix = NDArray[np.floating]


@torch.no_grad()
def compute_logits(classifier: Classifier, store: Store, replica: Replica, most_rows: int) -> Matrix:
    """Every row's logits, on every replica. Each row runs once, in full precision."""
    classifier.eval()
    rows = longest_first(np.arange(len(store)), store.lengths)
    batches = micro_batches(rows, store.lengths, most_rows, replica.pass_cost)
    logits = torch.zeros(len(store), classifier.model.config.num_labels, device=replica.device)
    for batch in batches[replica.rank :: replica.world_size]:
        logits[torch.from_numpy(batch)] = classifier(store.tokens(batch))
    return replica.total(logits).cpu().numpy()


def to_scores(logits: Matrix, multi_label: bool) -> Matrix:
    scores: Matrix = expit(logits) if multi_label else softmax(logits, axis=1)
    return scores
