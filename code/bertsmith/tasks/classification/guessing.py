"""Guessing the labels of unlabelled texts, from how they cluster around the labels' names and any labelled rows.

benchmarks/README.md has the runs behind the constants.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

ROUNDS = 7
TEMPERATURE = 0.02  # of cosines
BALANCE = 0.5  # how far the classes' sizes are evened out
MIN_FIT = 0.5  # the mean cosine of a cluster and its name, below which the texts cluster by something else
ROWS_PER_NEIGHBOUR, MAX_NEIGHBOURS = 20, 8  # so a class of 100 texts is smoothed over 5
TRIAL_FOLDS, TRIAL_ROWS = 3, 5000

# Given features, targets and the rows' weights, the logits for other features.
Probe = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def guess_from_names(pool: Tensor, names: Tensor, targets: Tensor) -> tuple[Tensor, bool]:
    """Each text's probabilities, and whether the clusters gave them. `targets` are those of the `names`."""
    guesses = cluster(pool, names, targets, pull=0.5, smooths=True)
    mean = pool.mean(0)
    centres = normalize(guesses.T @ normalize(pool - mean))
    fit = (centres * normalize(targets.T @ normalize(names - mean))).sum(1).mean()
    if fit >= MIN_FIT:
        return guesses, True
    cosines = normalize(pool) @ normalize(targets.T @ normalize(names)).T
    return (cosines / TEMPERATURE).softmax(1), False


def cluster(pool: Tensor, known: Tensor, targets: Tensor, pull: float = 1.0, smooths: bool = False) -> Tensor:
    """Soft k-means on the sphere. A label's centre starts at the mean of its `known` rows, and is pulled back to it."""
    mean = pool.mean(0)
    points = normalize(pool - mean)
    neighbours = min(MAX_NEIGHBOURS, len(pool) // (ROWS_PER_NEIGHBOUR * targets.shape[1])) if smooths else 0
    if neighbours:
        blocks = (points[(block @ points.T).topk(1 + neighbours).indices].mean(1) for block in points.split(1024))
        points = normalize(torch.cat(list(blocks)))
    anchors = normalize(targets.T @ normalize(known - mean))
    is_absent = targets.sum(0) == 0
    centres = anchors
    for _ in range(ROUNDS):
        logits = (points @ centres.T / TEMPERATURE).masked_fill(is_absent, -torch.inf)
        shares = logits.softmax(1).mean(0).clamp(min=1e-6)
        guesses = (logits - BALANCE * shares.log()).softmax(1)
        centres = normalize(normalize(guesses.T @ points) + pull * anchors)
    return guesses


def pool_weight(labelled: int, pool: int) -> float:
    """Of each of its rows, so that together they count as much as the labelled ones."""
    return min(1.0, labelled / pool)


def pool_helps(pool: Tensor, known: Tensor, targets: Tensor, rows: int, probe: Probe) -> bool:
    """By cross-validation on the first `rows` of the `known`, if its lead in accuracy is above a standard error."""
    pool = pool[:: 1 + (len(pool) - 1) // TRIAL_ROWS]
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0)).to(known.device)
    wins = losses = 0
    for fold in range(min(TRIAL_FOLDS, rows)):
        left_out = order[fold::TRIAL_FOLDS]
        is_kept = torch.ones(len(known), dtype=torch.bool, device=known.device).index_fill(0, left_out, False)
        features, own = known[is_kept], targets[is_kept]
        weights = features.new_ones(len(features))
        alone = probe(features, own, weights, known[left_out])

        own = torch.cat([own, cluster(pool, features, own)])
        weights = torch.cat([weights, pool.new_full([len(pool)], pool_weight(len(features), len(pool)))])
        together = probe(torch.cat([features, pool]), own, weights, known[left_out])

        truth = targets[left_out].argmax(1)
        was_right, is_right = alone.argmax(1) == truth, together.argmax(1) == truth
        wins += int((is_right & ~was_right).sum())
        losses += int((was_right & ~is_right).sum())
    return wins - losses > (wins + losses) ** 0.5
