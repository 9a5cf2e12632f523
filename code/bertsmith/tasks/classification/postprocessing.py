"""From logits to predictions, in NumPy alone. Validation, `predict` and `serve` all end here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.models.manifest import Abstention, Decisions, Manifest, Reference
from bertsmith.tasks.base import Cells, Prediction, ranked, score_confidence

THRESHOLD = 0.5
NEVER = 1.0  # a threshold that no score exceeds
TOP_LABELS = 3  # fast-bert's test_result.csv has three label and confidence pairs


@dataclass(frozen=True)
class PredictionArrays:
    logits: Matrix  # these two are as the model gave them
    distances: Matrix
    scores: Matrix
    chosen: Mask  # the predicted labels, whether or not the model abstains. A hierarchy may leave none
    usual: Mask  # those that it would choose without target_recall
    confidence: Matrix
    abstained: Mask

    def __getitem__(self, rows: Indices) -> "PredictionArrays":
        return PredictionArrays(*(values[rows] for values in vars(self).values()))

    @staticmethod
    def join(parts: Sequence["PredictionArrays"]) -> "PredictionArrays":
        return PredictionArrays(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def to_scores(logits: Matrix, multi_label: bool) -> Matrix:
    """A sigmoid for each label, or a softmax over them."""
    if multi_label:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-logits))
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def postprocess(decisions: Decisions, multi_label: bool, logits: Matrix, distances: Matrix) -> PredictionArrays:
    """`distances` are out-of-scope scores, and zero for a model that does not measure them."""
    calibrated = logits.astype(np.float64) / decisions.temperature + np.array(decisions.offsets or 0.0)
    scores = to_scores(calibrated, multi_label)
    if multi_label:
        usual = scores > np.array(decisions.thresholds or THRESHOLD)
    else:
        usual = _highest(calibrated + np.array(decisions.shifts or 0.0))
    recalled = recalled_labels(decisions, multi_label, scores)
    is_recalled = recalled.any(axis=1)
    if multi_label:
        chosen = usual | recalled
        probability = np.where(chosen, scores, 1 - scores).prod(axis=1)
    else:
        chosen = np.where(np.expand_dims(is_recalled, 1), recalled, usual)
        probability = scores[chosen]
    rule = decisions.abstention
    confidence = scoped_confidence(probability, distances, rule) if rule else probability
    abstained = (confidence < (rule.cutoff if rule else 0.0)) & ~is_recalled  # to decline such a row is to miss it
    return PredictionArrays(logits, distances, scores, chosen, usual, confidence, abstained)


def recalled_labels(decisions: Decisions, multi_label: bool, scores: Matrix) -> Mask:
    """Those that target_recall insists on. For single-label, only the one that is most times over its threshold."""
    if not decisions.recall_thresholds:
        return np.zeros(scores.shape, bool)
    ratios = scores / np.array(decisions.recall_thresholds)
    return (ratios > 1) if multi_label else (ratios > 1) & _highest(ratios)


def _highest(values: Matrix) -> Mask:
    return np.arange(values.shape[1]) == values.argmax(axis=1, keepdims=True)


def scoped_confidence(probability: Matrix, distances: Matrix, rule: Abstention) -> Matrix:
    """The model's own probability of being right, lowered for a text that is unlike any it has seen."""
    return probability * np.exp(-rule.distance_weight * np.maximum(distances - rule.usual_distance, 0.0))


def drift_reference(predictions: PredictionArrays, multi_label: bool) -> Reference:
    counts = predictions.chosen[~predictions.abstained].sum(axis=0)
    return Reference(
        low_confidence=float(np.quantile(score_confidence(predictions.scores, multi_label), 0.1)),
        label_shares=tuple((counts / max(1, counts.sum())).tolist()),
    )


def empty_prediction(manifest: Manifest) -> Prediction:
    return {"labels": [], "scores": dict.fromkeys(manifest.labels, 0.0), "abstained": True, "truncated": False}


def file_cells(prediction: Prediction, manifest: Manifest, top_k: int | None) -> Cells:
    """A multi-label answer is a list, which a file holds as JSON."""
    labels = prediction["labels"]
    return {
        "predicted": None if prediction["abstained"] else labels if manifest.multi_label else labels[0],
        **ranked_cells(prediction, manifest, top_k or TOP_LABELS),
        **{flag: prediction[flag] for flag in ("abstained", "truncated")},
    }


def ranked_cells(prediction: Prediction, manifest: Manifest, count: int | None) -> Cells:
    cells: Cells = {}
    for place, (label, score) in enumerate(ranked(prediction, manifest, count), 1):
        cells |= {f"label_{place}": label, f"confidence_{place}": score}
    return cells


def labels_cell(labels: Sequence[str], multi_label: bool) -> str:
    return json.dumps(labels, ensure_ascii=False) if multi_label else next(iter(labels), "")
