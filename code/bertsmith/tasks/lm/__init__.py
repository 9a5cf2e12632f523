"""Masked and causal language models."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bertsmith.data.store import Store
from bertsmith.errors import Findings, UserError
from bertsmith.files import Inputs
from bertsmith.job import Job
from bertsmith.models.config import ModelClass, model_types
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import Dataset, Pipeline, Task, TaskSpec
from bertsmith.tasks.lm.corpus import read_corpus

SETTINGS = ("mlm", "mlm_probability", "line_by_line", "block_size")
_ANY_MASK = re.compile(r"\[MASK\]|<mask>")


def implied_task(settings: Settings) -> str:
    return "causal_lm" if settings.mlm is False else "masked_lm"


def _is_bidirectional(config: Any) -> bool:
    is_encoder = config.model_type in model_types("MASKED_LM") and not getattr(config, "is_decoder", False)
    return is_encoder or config.model_type == "xlnet"


def _supports_masked(config: Any) -> bool:
    return config.model_type in model_types("MASKED_LM") and _is_bidirectional(config) and not config.is_encoder_decoder


def _supports_causal(config: Any) -> bool:
    """transformers would make a causal model of BERT, whose perplexity is superb because it sees the answer."""
    return config.model_type in model_types("CAUSAL_LM") and not (
        _is_bidirectional(config) or config.is_encoder_decoder
    )


MODEL_CLASSES = {
    "masked_lm": ModelClass("AutoModelForMaskedLM", "masked language model", "roberta-base", _supports_masked),
    "causal_lm": ModelClass("AutoModelForCausalLM", "causal language model", "gpt2", _supports_causal),
}


def _with_own_mask(text: str, manifest: Manifest) -> str:
    if manifest.mask_token and text.strip():
        text = _ANY_MASK.sub(lambda _: manifest.mask_token or "", text)
        if manifest.mask_token not in text:
            raise UserError(f"The text has no mask to fill. Write {manifest.mask_token} in place of a word.")
    return text


class LanguageModelSpec(TaskSpec):
    def check_settings(self, settings: Settings, findings: Findings) -> None:
        if settings.mlm is not None and settings.task != implied_task(settings):
            findings.error(f"task is {settings.task}, but mlm is {str(settings.mlm).lower()}. Leave one of them out.")
        if settings.min_score is not None:
            findings.error("min_score needs labels, which a language model does not have. Leave it out.")

    def read(self, settings: Settings, inputs: Inputs, findings: Findings) -> Dataset | None:
        return read_corpus(settings, inputs, findings)

    def load_task(self, job: Job, stores: Mapping[str, Store], replica: Any) -> Task:
        from bertsmith.tasks.lm.task import LanguageModelTask

        return LanguageModelTask(job, stores, replica)

    def load_pipeline(self, saved: SavedModel, device: Any) -> Pipeline:
        from bertsmith.tasks.lm.pipeline import FillMaskPipeline, TextGenerationPipeline

        kind = TextGenerationPipeline if self.generates else FillMaskPipeline
        return kind(saved.checkpoint, saved.manifest, device)


MASKED_SPEC = LanguageModelSpec(
    model_class=MODEL_CLASSES["masked_lm"],
    settings=SETTINGS,
    defaults={"model_name": "distilbert/distilbert-base-uncased"},
    default_lr=5e-5,
    is_language_model=True,
    prepare_text=_with_own_mask,
    empty_prediction=lambda _: {"completion": "", "truncated": False},
    file_cells=lambda prediction, *_: {key: prediction[key] for key in ("completion", "truncated")},
    response_cells=lambda prediction, *_: {"completion": prediction["completion"]},
)
CAUSAL_SPEC = replace(
    MASKED_SPEC,
    model_class=MODEL_CLASSES["causal_lm"],
    defaults={"model_name": "distilbert/distilgpt2"},
    generates=True,
)
