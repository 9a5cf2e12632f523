"""Classification metrics, and a confidence interval for macro F1.

`targets` may be wider than `logits`: the extra columns are labels that the model lacks, and so always misses.
"""

import numpy as np
from scipy import sparse
from scipy.special import log_expit, log_softmax

from bertsmith.data.rows import POSITIVE, LabelSet
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.job import Metrics
from bertsmith.tasks.classification.postprocessing import THRESHOLD, to_scores
from bertsmith.tasks.supervised.metrics import Baseline, Interval, Metric, Tally

RESAMPLES = 1000
SIGNIFICANCE = 0.05  # one-sided
MAX_DRAWS = 10**8  # a large split gets fewer resamples, and has a narrow interval anyway

FBETA_THRESHOLD = 0.3
BETA = 2


def measure(label_set: LabelSet, store: Store, logits: Matrix) -> Metrics:
    """On those of the store's rows that are scored."""
    rows = np.flatnonzero(store.scored)
    compute = multi_label_metrics if label_set.multi_label else single_label_metrics
    targets = store.targets(rows, len(label_set.all_names))
    return compute(logits[rows], targets) if rows.size else {}


def single_label_metrics(logits: Matrix, targets: Matrix) -> Metrics:
    truth = targets.argmax(axis=1)
    likeliest = np.arange(logits.shape[1]) == logits.argmax(axis=1, keepdims=True)
    known = np.flatnonzero(truth < logits.shape[1])
    losses = -log_softmax(logits.astype(np.float64), axis=1)[known, truth[known]]
    return {
        "loss": float(losses.mean()) if known.size else None,
        **decision_metrics(targets >= POSITIVE, likeliest, multi_label=False),
    }


def multi_label_metrics(logits: Matrix, targets: Matrix) -> Metrics:
    from sklearn.metrics import roc_auc_score  # a second of imports, which prediction can do without

    logits = logits.astype(np.float64)
    known = targets[:, : logits.shape[1]]
    losses = -(known * log_expit(logits) + (1 - known) * log_expit(-logits))
    scores = np.zeros(targets.shape)
    scores[:, : logits.shape[1]] = to_scores(logits, multi_label=True)
    truth = targets >= POSITIVE
    predicted = scores > THRESHOLD
    lenient = scores > FBETA_THRESHOLD

    row_hits = (truth & lenient).sum(axis=1)
    row_claims = BETA**2 * truth.sum(axis=1) + lenient.sum(axis=1)
    both_kinds = truth.any() and not truth.all()
    return {
        "loss": float(losses.mean()),
        **f1_scores(truth, predicted),
        "accuracy_thresh": float((truth == predicted).mean()),
        "roc_auc": float(roc_auc_score(truth.ravel(), scores.ravel())) if both_kinds else None,
        "fbeta": float(((1 + BETA**2) * row_hits / np.maximum(row_claims, 1)).mean()),
    }


def decision_metrics(truth: Mask, chosen: Mask, multi_label: bool) -> Metrics:
    """Those of `measure` that depend on how the labels are chosen."""
    accuracy: Metrics = {} if multi_label else {"accuracy": float(exact_match(truth, chosen).mean())}
    return accuracy | f1_scores(truth, chosen)


def f1_scores(truth: Mask, chosen: Mask) -> Metrics:
    """Macro F1 is over the labels that these rows have."""
    chosen = widened(chosen, truth)
    hits = (truth & chosen).sum(axis=0)
    claims = truth.sum(axis=0) + chosen.sum(axis=0)
    in_play = truth.any(axis=0)
    return {
        "f1_macro": float((2 * hits[in_play] / claims[in_play]).mean()) if in_play.any() else None,
        "f1_micro": float(2 * hits.sum() / claims.sum()) if claims.any() else None,
    }


def label_metrics(truth: Mask, chosen: Mask) -> list[Metrics]:
    """A label with no true rows has no recall, and so no F1."""
    chosen = widened(chosen, truth)
    counts = zip(*(cells.sum(axis=0).tolist() for cells in (truth & chosen, truth, chosen)), strict=True)
    return [
        {
            "support": support,
            "predicted": predicted,
            "precision": hits / predicted if predicted else None,
            "recall": hits / support if support else None,
            "f1": 2 * hits / (support + predicted) if support else None,
        }
        for hits, support, predicted in counts
    ]


def exact_match(truth: Mask, chosen: Mask) -> Mask:
    return (truth == widened(chosen, truth)).all(axis=1)


def widened(chosen: Mask, truth: Mask) -> Mask:
    return np.pad(chosen, ((0, 0), (0, truth.shape[1] - chosen.shape[1])))


def macro_f1(truth: Mask, chosen: Mask) -> float:
    return f1_scores(truth, chosen)["f1_macro"] or 0.0


def tally_of(truth: Mask, chosen: Mask) -> Tally:
    return np.stack([truth, widened(chosen, truth)], axis=1)


class MacroF1(Metric):
    """A row's entry in the tally has two lines: its true labels, and those that were chosen."""

    def value(self, tally: Tally) -> float:
        return macro_f1(tally[:, 0], tally[:, 1])

    def errors(self, tally: Tally) -> Matrix:
        return (tally[:, 0] != tally[:, 1]).any(axis=1).astype(float)

    def interval(self, tally: Tally) -> Interval:
        return f1_interval(tally[:, 0], tally[:, 1])

    def lead_interval(self, tally: Tally, other: Tally) -> Interval:
        return difference_interval(tally[:, 0], tally[:, 1], other[:, 1])

    def figures(self, tally: Tally) -> Metrics:
        """For multi-label, accuracy is the share of rows with every label right."""
        return {"f1_macro": self.value(tally), "accuracy": float(exact_match(tally[:, 0], tally[:, 1]).mean())}


MACRO_F1 = MacroF1(
    key="f1_macro",
    gate="f1_macro",
    titles={"f1_macro": "macro F1", "accuracy": "rows right"},
    percentages=("accuracy",),
    baselines={
        "tfidf": Baseline("TF-IDF", "a linear model on TF-IDF"),
        "majority": Baseline("Majority", "always giving the most common answer"),
    },
)


def f1_interval(truth: Mask, chosen: Mask) -> Interval:
    """A Bayesian bootstrap over rows, with one more row of the rarest label.

    A bootstrap alone never sees an outcome that the rows lack. So that row is mistaken for the next rarest label at
    the lower end, and found at the upper one. For a single proportion, this gives the Clopper-Pearson interval.
    """
    present = truth.any(axis=0)
    if not present.any():
        return 0.0, 1.0
    hits, claims = _counts(truth[:, present], widened(chosen, truth)[:, present])
    rng = np.random.default_rng(0)
    rarity = claims.sum(axis=1).argsort().argsort()
    samples = []
    for _ in range(min(RESAMPLES, max(50, MAX_DRAWS // len(truth)))):
        weights = rng.exponential(size=len(truth))
        extra = rng.exponential()
        right, claimed = hits @ weights, claims @ weights
        found = extra * (rarity == 0)
        mistaken = extra * (rarity <= 1)
        halves = right / claimed, right / (claimed + mistaken), (right + found) / (claimed + 2 * found)
        samples.append(2 * np.mean(halves, axis=1))
    plain, low, high = np.transpose(samples)
    # Macro F1 on few rows for each label comes out too low, and the bootstrap's lower still by about as much.
    bias = max(0.0, macro_f1(truth, chosen) - plain.mean())
    return float(np.quantile(low, 0.025)), float(min(1.0, np.quantile(high, 0.975) + 2 * bias))


def difference_interval(truth: Mask, chosen: Mask, other: Mask) -> Interval:
    """Of macro F1, by the same bootstrap. Both models get the same weights, so what they share cancels out.

    Here the extra row is found by only one of them: by `other` at the lower end, and by `chosen` at the upper.
    """
    present = truth.any(axis=0)
    if not (present.any() and (chosen != other).any()):
        return 0.0, 0.0
    sides = [_counts(truth[:, present], each[:, present]) for each in (chosen, other)]
    rng = np.random.default_rng(0)
    rarity = truth[:, present].sum(axis=0).argsort().argsort()
    samples = []
    for _ in range(min(RESAMPLES, max(50, MAX_DRAWS // len(truth)))):
        weights = rng.exponential(size=len(truth))
        extra = rng.exponential()
        found = extra * (rarity == 0)
        mistaken = extra * (rarity <= 1)
        sums = [(hits @ weights, claims @ weights) for hits, claims in sides]
        best = [2 * np.mean((right + found) / (claimed + 2 * found)) for right, claimed in sums]
        worst = [2 * np.mean(right / (claimed + mistaken)) for right, claimed in sums]
        samples.append((worst[0] - best[1], best[0] - worst[1]))
    low, high = np.transpose(samples)
    return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))


def is_clearly_better(truth: Mask, chosen: Mask, other: Mask) -> bool:
    """Whether `chosen` leads in macro F1 by more than chance does when the answers of random rows are swapped."""
    present = truth.any(axis=0)
    rng = np.random.default_rng(0)
    differing = np.flatnonzero((chosen != other).any(axis=1))
    if not (present.any() and differing.size):
        return False
    ours, theirs = (_counts(truth[:, present], widened(each, truth)[:, present]) for each in (chosen, other))
    totals = [[counts.sum(axis=1) for counts in side] for side in (ours, theirs)]
    changes = [(after - before)[:, differing] for before, after in zip(ours, theirs, strict=True)]

    def lead(swapped: Indices) -> float:
        hits, claims = (change @ swapped for change in changes)
        f1 = [(side[0] + sign * hits) / (side[1] + sign * claims) for side, sign in zip(totals, (1, -1), strict=True)]
        return float((f1[0] - f1[1]).mean())

    observed = lead(np.zeros(differing.size, int))
    by_chance = [lead(rng.integers(2, size=differing.size)) >= observed - 1e-12 for _ in range(RESAMPLES)]
    return bool(np.mean(by_chance) < SIGNIFICANCE)


def _counts(truth: Mask, chosen: Mask) -> tuple[sparse.csr_array, sparse.csr_array]:
    """For each label and row, the two sums in F1 = 2 * hits / claims."""
    return sparse.csr_array((truth & chosen).T.astype(np.int8)), sparse.csr_array(truth.T.astype(np.int8) + chosen.T)
