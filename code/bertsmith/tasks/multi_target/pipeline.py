"""Answering so that no target contradicts a hierarchy, in NumPy alone.

Where a label and its parent's answer disagree, the pair that is likeliest together takes their place. The scores stay
as they are, so they are still calibrated.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.models.manifest import Decisions, Manifest
from bertsmith.tasks.classification.postprocessing import PredictionArrays, recalled_labels
from bertsmith.tasks.supervised.pipeline import SupervisedPipeline

SMALLEST_SCORE = 1e-30
# Added to a log score. Each outweighs any sum of the kinds before it.
RECALLED, SETTLED = 1e4, 1e8


class MultiTargetPipeline(SupervisedPipeline):
    @staticmethod
    def reconcile(manifests: Mapping[str, Manifest], answers: list[Any]) -> list[Any]:
        by_target = dict(zip(manifests, answers, strict=True))
        related = {name for child, own in manifests.items() for parent in own.parents for name in (child, parent)}
        if not related:
            return answers
        decisions = {name: manifests[name].decisions for name in related}
        usual = {name: _log_scores(by_target[name], decisions[name]) for name in related}
        insisting = {
            name: usual[name] + RECALLED * recalled_labels(decisions[name], False, by_target[name].scores)
            for name in related
        }
        usual_labels = _consistent_labels(manifests, usual, {name: by_target[name].usual for name in related})
        labels = _consistent_labels(manifests, insisting, {name: by_target[name].chosen for name in related})
        for name in related:
            by_target[name] = _answering(by_target[name], labels[name], usual_labels[name], decisions[name])

        for child in reversed(_finest_first(manifests)):
            by_target[child] = _withholding(child, manifests[child], by_target, labels)
        return list(by_target.values())


def _withholding(
    child: str, manifest: Manifest, by_target: Mapping[str, PredictionArrays], labels: Mapping[str, Indices]
) -> PredictionArrays:
    """No label fits a parent that has no children. A child that may abstain also does so where its parent does."""
    own = by_target[child]
    conflicts = [_disagree(labels[child], labels[name], np.array(each)) for name, each in manifest.parents.items()]
    none_fits = np.any(conflicts, axis=0)
    abstained = own.abstained | none_fits
    if manifest.decisions.abstention:
        is_recalled = recalled_labels(manifest.decisions, False, own.scores).any(axis=1)
        abstained |= np.any([by_target[name].abstained for name in manifest.parents], axis=0) & ~is_recalled
    fits = np.expand_dims(~none_fits, 1)
    return replace(own, chosen=own.chosen & fits, usual=own.usual & fits, abstained=abstained)


def _log_scores(answers: PredictionArrays, decisions: Decisions) -> Matrix:
    return np.log(np.maximum(answers.scores, SMALLEST_SCORE)) + np.array(decisions.shifts or 0.0)


def _finest_first(manifests: Mapping[str, Manifest]) -> list[str]:
    """The targets that have parents. Of two with as many labels, the later is the child."""
    children = [name for name, own in manifests.items() if own.parents]
    return sorted(children, key=lambda name: len(manifests[name].labels))[::-1]


def _consistent_labels(
    manifests: Mapping[str, Manifest], log_scores: Mapping[str, Matrix], chosen: Mapping[str, Mask]
) -> dict[str, Indices]:
    """Each child settles itself and its parents, as far as those that are settled already allow."""
    labels = {name: own.argmax(axis=1) for name, own in chosen.items()}
    utilities = dict(log_scores)
    for child in _finest_first(manifests):
        parents = {name: np.array(numbers) for name, numbers in manifests[child].parents.items()}
        conflicts = [
            _disagree(labels[child], labels[name], own) & _has_children(labels[name], own)
            for name, own in parents.items()
        ]
        rows = np.flatnonzero(np.any(conflicts, axis=0))
        joint = utilities[child][rows] + sum(_of_parents(utilities[name][rows], own) for name, own in parents.items())
        labels[child][rows] = joint.argmax(axis=1)
        for name, numbers in parents.items():
            implied = numbers[labels[child]]
            labels[name] = np.where(_has_children(labels[name], numbers) & (implied >= 0), implied, labels[name])
        for name in (child, *parents):
            utilities[name] = SETTLED * _one_hot(labels[name], utilities[name].shape[1])
    return labels


def _disagree(children: Indices, labels: Indices, parents: Indices) -> Mask:
    return (parents[children] >= 0) & (parents[children] != labels)


def _has_children(labels: Indices, parents: Indices) -> Mask:
    """A department may have no classes. It then stands, and the class is withheld."""
    return np.isin(labels, parents)


def _of_parents(utilities: Matrix, parents: Indices) -> Matrix:
    """A column for each of the child's labels. One whose parent is not known goes with the best."""
    return np.column_stack([utilities, utilities.max(axis=1)])[:, parents]


def _one_hot(labels: Indices, count: int) -> Mask:
    return np.arange(count) == labels[:, None]


def _answering(answers: PredictionArrays, labels: Indices, usual: Indices, decisions: Decisions) -> PredictionArrays:
    count = answers.scores.shape[1]
    chosen = _one_hot(labels, count)
    is_changed = (chosen != answers.chosen).any(axis=1)
    confidence = (
        answers.confidence * answers.scores[chosen] / np.maximum(answers.scores[answers.chosen], SMALLEST_SCORE)
    )
    cutoff = decisions.abstention.cutoff if decisions.abstention else 0.0
    abstained = np.where(is_changed, confidence < cutoff, answers.abstained)
    return replace(answers, chosen=chosen, usual=_one_hot(usual, count), confidence=confidence, abstained=abstained)
