"""Regression: a text, a pair of texts or a table's row to one number."""

from collections.abc import Mapping
from typing import Any

from bertsmith.settings.schema import Conventions, Settings
from bertsmith.tasks.regression.answers import to_cells
from bertsmith.tasks.supervised.spec import ROW_SETTINGS, Parts, SupervisedSpec, sequence_classifier


class RegressionSpec(SupervisedSpec):
    def data_defaults(self, settings: Settings, dataset: Any) -> Mapping[str, object]:
        """A frozen encoder says little about how two texts relate, so a pair is fine-tuned in the plain way."""
        if not settings.text_pair_col or settings.epochs == 0 or settings.model_candidates:
            return {}
        batch = {} if settings.train_batch_size else {"global_batch_size": 16}
        return {"head_init": "random", "pooling": "first", **batch}


SPEC = RegressionSpec(
    model_class=sequence_classifier("regression model"),
    parts=Parts(
        targets=f"{__name__}.targets:ValueTargets",
        head=f"{__name__}.head:ValueHead",
        answers=f"{__name__}.answers:ValueAnswers",
        scorer=f"{__name__}.scorer:ValueScorer",
        reporter=f"{__name__}.reporter:ValueReporter",
    ),
    settings=(*ROW_SETTINGS, "model_candidates", "head_init"),
    conventions=Conventions(numeric_labels=True),
    empty_prediction=lambda _: {"value": None, "interval": None, "truncated": False},
    file_cells=lambda prediction, *_: to_cells(prediction) | {"truncated": prediction["truncated"]},
    response_cells=lambda prediction, _: to_cells(prediction),
)
