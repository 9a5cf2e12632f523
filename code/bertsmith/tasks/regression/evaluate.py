"""A regression model's metrics, its prediction interval, and its baselines."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np
from scipy.stats import rankdata
from sklearn.linear_model import Ridge

from bertsmith.data.rows import Rows
from bertsmith.data.store import Store, write_store
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import usable_device
from bertsmith.errors import quote
from bertsmith.job import Metrics
from bertsmith.report import format_number, scatter_chart
from bertsmith.tasks.base import Cells, EvaluatedModel, Evaluation
from bertsmith.tasks.evaluate import Scored, SplitResult, baseline_answers, main_metric
from bertsmith.tasks.metrics import Metric
from bertsmith.tasks.regression.model import load_torch_pipeline
from bertsmith.tasks.regression.pipeline import to_cells, to_prediction
from bertsmith.tasks.regression.values import VALUE
from bertsmith.tasks.tfidf import fit_tfidf

TEMPLATES = Path(__file__).with_name("templates")
COVERAGE_PERCENT = 90
SHOWN_ROWS = 20

RMSE = Metric(
    key="rmse",
    sign=-1,
    of_ratio=np.sqrt,
    errors=lambda sums: sums[:, 0],
    extremes=lambda sums: ((0, 1), (sums[:, 0].max(), 1)),
    gate="spearman",
    titles={"rmse": "RMSE", "mae": "MAE", "pearson": "Pearson correlation", "spearman": "Spearman correlation"},
    baselines={"mean": "always answering the mean", "tfidf": "ridge regression on TF-IDF"},
)


def interval_margin(residuals: Matrix) -> float | None:
    """Split conformal prediction: a new row's error ranks anywhere among these with equal chance."""
    rank = ceil((len(residuals) + 1) * COVERAGE_PERCENT / 100)
    return float(np.sort(np.abs(residuals))[rank - 1]) if rank <= len(residuals) else None


def split_result(store: Store, values: Matrix, margin: float | None = None, offset: float | None = None) -> SplitResult:
    truths, labelled = store.flat(VALUE), store.labelled
    truth, predicted, metrics = truths[store.scored], values[store.scored], Metrics()
    if (errors := np.abs(predicted - truth)).size:
        metrics = {
            "mae": float(errors.mean()),
            "rmse": float(np.sqrt(np.mean(errors**2))),
            "pearson": _correlation(truth, predicted),
            "spearman": _correlation(rankdata(truth), rankdata(predicted)),
        }
        metrics |= {} if margin is None else {"coverage": float(np.mean(errors <= margin))}

    def cells(row: int) -> Cells:
        answer = to_cells(to_prediction(float(values[row]), margin, False, offset))
        return {
            "ground_truth": float(truths[row]) if labelled[row] else None,
            "predicted": answer.pop("value"),
            **answer,
        }

    return SplitResult(store, metrics, np.stack([errors**2, np.ones_like(errors)], axis=1), cells)


def _correlation(left: Matrix, right: Matrix) -> float | None:
    return float(np.corrcoef(left, right)[0, 1]) if np.ptp(left) and np.ptp(right) else None


def score_splits(
    stores: Mapping[str, Store],
    evaluations: Mapping[str, Evaluation],
    margin: float | None,
    offset: float | None,
    train: Store | None,
    column: str,
    fits_baselines: bool = False,
) -> Scored:
    splits = {}
    for split, each in evaluations.items():
        result = split_result(stores[split], each.logits, margin, offset)
        splits[split] = replace(result, metrics=each.metrics | result.metrics, folds=each.folds)
    main = main_metric(RMSE, splits, partial(_baselines, train, fits_baselines))
    paragraph, details = (
        f"This model predicts the column {quote(column)}.",
        {"margin": margin, "scatter": None, "worst": None},
    )
    scored = Scored(RMSE, splits, main, TEMPLATES, paragraph, details, {"interval_margin": margin})
    if main is None:
        return scored
    paragraph += (
        f" On average it is off by {format_number(main.model['mae'])}. "
        f"Always answering the mean would be off by {format_number(main.baselines['mean']['mae'])}."
    )
    if margin is not None:
        paragraph += f" Its 90% interval reaches {format_number(margin)} to each side of a prediction."
        if main.split == "test":
            paragraph += f" That holds the true value for {main.model['coverage']:.1%} of these rows."
    result, rows = splits[main.split], splits[main.split].scored
    worst = rows[np.argsort(-RMSE.errors(result.sums), kind="stable")[:SHOWN_ROWS]]
    points = zip(result.store.flat(VALUE)[rows].tolist(), evaluations[main.split].logits[rows].tolist(), strict=True)
    shown = {
        "scatter": scatter_chart("Predicted value", "true value", list(points)),
        "worst": [
            {"id": ""} | record | result.cells(row)
            for row, record in zip(worst, result.store.records(worst), strict=True)
        ],
    }
    return replace(scored, paragraph=paragraph, details={**details, **shown})


def _baselines(train: Store | None, with_tfidf: bool, result: SplitResult) -> dict[str, SplitResult]:
    store = result.store
    if train is None:
        return {"mean": split_result(store, np.full(len(store), store.flat(VALUE)[store.scored].mean()))}
    targets = train.flat(VALUE)

    def mean(training_rows: Indices, rows: Indices) -> list[float]:
        return [targets[training_rows].mean()] * len(rows)

    def tfidf(training_rows: Indices, rows: Indices) -> list[float]:
        if (words := fit_tfidf(train, training_rows, store, 1)) is None:
            return mean(training_rows, rows)
        ridge = Ridge().fit(words.features, targets[words.rows])
        return [value for block in words.transform(rows) for value in ridge.predict(block)]

    baselines = {"mean": mean} | ({"tfidf": tfidf} if with_tfidf else {})
    results = {
        name: split_result(store, np.array(baseline_answers(each, train, result))) for name, each in baselines.items()
    }
    results["mean"].metrics.update(pearson=None, spearman=None)  # the folds' means differ, which says nothing
    return results


def score_stored(model: EvaluatedModel, rows: Rows, path: Path) -> Scored:
    pipeline = load_torch_pipeline(model.folder, model.manifest, usable_device(None))
    write_store(path, rows, pipeline.featurize)
    store, manifest = Store(path), model.manifest
    evaluations = {"test": Evaluation({}, pipeline.values(store))}
    column = model.settings.label_col[0]
    return score_splits({"test": store}, evaluations, manifest.interval_margin, manifest.value_offset, None, column)
