"""Regression: a text, a pair of texts or a table's row to one number."""

from collections.abc import Mapping
from typing import Any

from bertsmith.errors import Findings, quote
from bertsmith.job import Metrics
from bertsmith.models.config import POOLED_FAMILIES
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import Conventions, Settings
from bertsmith.tasks.regression.answers import to_cells
from bertsmith.tasks.supervised.spec import ROW_SETTINGS, Parts, SupervisedSpec, sequence_classifier

SENTENCE_ENCODERS = (*POOLED_FAMILIES, "modernbert", "mpnet")
MIN_CORRELATION = 0.3  # at which the cosine explains a tenth of the labels' variance


class RegressionSpec(SupervisedSpec):
    def check_model(self, settings: Settings, model: ModelSource, findings: Findings) -> None:
        super().check_model(settings, model, findings)
        if settings.pair_encoding == "apart":
            _check_apart(settings, model, findings)

    def variants(self, settings: Settings) -> list[Mapping[str, object]]:
        """Apart comes first, since from a handful of pairs nothing but their similarity can be learned."""
        if not settings.text_pair_col or settings.pair_encoding or settings.head_init == "random":
            return [{}]
        return [{"pair_encoding": "apart"}, {"pair_encoding": "together"}]

    def rules_out(self, settings: Settings, probe: Metrics) -> str | None:
        """Texts that are read together can be fine-tuned from no start at all, but a flat line on a cosine cannot."""
        if settings.pair_encoding == "apart" and (probe["pearson"] or 0) < MIN_CORRELATION:
            return "the labels barely follow the texts' similarity"
        return None

    def data_defaults(self, settings: Settings, dataset: Any) -> Mapping[str, object]:
        if settings.pair_encoding == "apart":
            return {"dropout": 0.0}  # it lowers every cosine, so training would fit them to another line
        # A frozen encoder says little about two texts that it reads together, so it is fine-tuned in the plain way.
        if not settings.text_pair_col or settings.epochs == 0 or settings.model_candidates:
            return {}
        batch = {} if settings.train_batch_size else {"global_batch_size": 16}
        return {"head_init": "random", "pooling": "first", **batch}


def _check_apart(settings: Settings, model: ModelSource, findings: Findings) -> None:
    kind = str(model.config.get("model_type"))
    if not settings.text_pair_col:
        findings.error("pair_encoding is apart, but there is no second text. Set text_pair_col, or leave it out.")
    if settings.head_init == "random":
        findings.error(
            "pair_encoding is apart, which starts from the texts' cosine, but head_init is random. "
            "Leave head_init out, or set pair_encoding to together."
        )
    if kind not in SENTENCE_ENCODERS or model.config.get("is_decoder"):
        findings.error(
            f"pair_encoding is apart, but {model.title} ({quote(kind)}) cannot be used as a sentence encoder. "
            "Set it to together, or choose a BERT, DistilBERT, RoBERTa, XLM-R, ModernBERT or MPNet encoder."
        )


PARTS = Parts(
    targets=f"{__name__}.targets:ValueTargets",
    head=f"{__name__}.head:ValueHead",
    answers=f"{__name__}.answers:ValueAnswers",
    scorer=f"{__name__}.scorer:ValueScorer",
    reporter=f"{__name__}.reporter:ValueReporter",
)
SPEC = RegressionSpec(
    model_class=sequence_classifier("regression model"),
    parts={"regression": PARTS},
    settings=(*ROW_SETTINGS, "model_candidates", "head_init", "pair_encoding", "quantize", "corrections_file"),
    conventions=Conventions(numeric_labels=True),
    empty_prediction=lambda _: {"value": None, "interval": None, "truncated": False},
    file_cells=lambda prediction, *_: to_cells(prediction) | {"truncated": prediction["truncated"]},
    response_cells=lambda prediction, *_: to_cells(prediction),
)
