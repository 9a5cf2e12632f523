"""A regression model's metrics, its prediction interval, and its baselines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import ceil

import numpy as np
from scipy.stats import rankdata
from sklearn.linear_model import Ridge

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.job import Metrics
from bertsmith.tasks.base import Cells
from bertsmith.tasks.regression.answers import ValueAnswers, to_cells
from bertsmith.tasks.regression.values import VALUE
from bertsmith.tasks.supervised.metrics import Baseline, Metric, RatioMetric, Score, Tally
from bertsmith.tasks.supervised.scorer import (
    Calibration,
    Measured,
    Scorer,
    SplitResult,
    Trained,
    baseline_answers,
)
from bertsmith.tasks.supervised.tfidf import fit_tfidf

COVERAGE_PERCENT = 90

RMSE = RatioMetric(
    key="rmse",
    is_error=True,
    of_ratio=np.sqrt,
    extremes=lambda tally: ((0, 1), (tally[:, 0].max(), 1)),
    gate="spearman",
    titles={"rmse": "RMSE", "mae": "MAE", "pearson": "Pearson correlation", "spearman": "Spearman correlation"},
    baselines={
        "mean": Baseline("Mean", "always answering the mean"),
        "tfidf": Baseline("TF-IDF", "ridge regression on TF-IDF"),
    },
)
R2 = replace(RMSE, key="r2", is_error=False, of_ratio=lambda ratio: 1 - ratio)  # of errors in standard deviations


class ValueResult(SplitResult[Matrix]):
    @cached_property
    def truth(self) -> Matrix:
        return self.store.flat(VALUE)

    def measure(self) -> Metrics:
        metrics, margin = self.score_of(self.answers).figures, self.target.manifest.interval_margin
        if margin is not None:
            metrics["coverage"] = float(np.mean(self._errors(self.answers) <= margin))
        return metrics

    def tally(self, labels: Sequence[str] | None = None) -> Tally:
        return _tally(self._errors(self.answers))

    def cells(self, row: int) -> Cells:
        answer = to_cells(ValueAnswers(self.target.manifest).prediction(float(self.answers[row])))
        truth = float(self.truth[row]) if self.labelled[row] else None
        return {"ground_truth": truth, "predicted": answer.pop("value"), **answer}

    def score_of(self, values: Matrix) -> Score:
        """Of any answers for these rows."""
        errors = self._errors(values)
        truth = self.truth[self.scored]
        predicted = values[self.scored]
        figures = {
            "mae": float(errors.mean()),
            "rmse": float(np.sqrt(np.mean(errors**2))),
            "pearson": _correlation(truth, predicted),
            "spearman": _correlation(rankdata(truth), rankdata(predicted)),
        }
        return Score(_tally(errors), figures)

    def _errors(self, values: Matrix) -> Matrix:
        return np.abs(values - self.truth)[self.scored]


class ValueScorer(Scorer[ValueResult]):
    metric = RMSE
    result_class = ValueResult

    @property
    def unit_free_metric(self) -> Metric:
        return R2

    def without_units(self, store: Store, tally: Tally) -> Tally:
        variance = store.flat(VALUE)[store.scored].var()
        return tally / [variance or 1.0, 1.0]

    def calibrate(self, val: Measured | None, trained: Trained) -> Calibration:
        margin = None
        if val:
            margin = interval_margin((val.outputs.logits[:, 0] - val.store.flat(VALUE))[val.store.labelled])
        if margin is None and trained.earlier and not trained.has_learned:  # the same weights make the same errors
            margin = trained.earlier.interval_margin
        return Calibration({"interval_margin": margin})

    def quick_baselines(self, result: ValueResult, train: Store | None) -> dict[str, Score]:
        if train is None:
            values = np.full(len(result.store), result.truth[result.scored].mean())
        else:
            values = baseline_answers(partial(_mean_answers, train), train, result)
        score = result.score_of(values)
        score.figures.update(pearson=None, spearman=None)  # the folds' means differ, which says nothing
        return {"mean": score}

    def fitted_baselines(self, result: ValueResult, train: Store) -> dict[str, Score]:
        return {"tfidf": result.score_of(baseline_answers(partial(_ridge_answers, train, result.store), train, result))}


def interval_margin(residuals: Matrix) -> float | None:
    """Split conformal prediction: a new row's error ranks anywhere among these with equal chance."""
    rank = ceil((len(residuals) + 1) * COVERAGE_PERCENT / 100)
    return float(np.sort(np.abs(residuals))[rank - 1]) if rank <= len(residuals) else None


def _tally(errors: Matrix) -> Tally:
    return np.stack([errors**2, np.ones_like(errors)], axis=1)


def _correlation(left: Matrix, right: Matrix) -> float | None:
    return float(np.corrcoef(left, right)[0, 1]) if np.ptp(left) and np.ptp(right) else None


def _mean_answers(train: Store, training_rows: Indices, rows: Indices) -> Matrix:
    return np.full(len(rows), train.flat(VALUE)[training_rows].mean())


def _ridge_answers(train: Store, scored: Store, training_rows: Indices, rows: Indices) -> Matrix:
    words = fit_tfidf(train, training_rows, scored, 1)
    if words is None:
        return _mean_answers(train, training_rows, rows)
    ridge = Ridge().fit(words.features, train.flat(VALUE)[words.rows])
    return np.concatenate([ridge.predict(block) for block in words.transform(rows)])
