"""The models of a job that names none: a few small encoders, each at a few depths, for validation to choose among."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bertsmith.errors import Findings, UserError
from bertsmith.files import Inputs
from bertsmith.models.depth import depth_of
from bertsmith.models.source import ModelSource, description_folder, find_model
from bertsmith.settings.schema import Settings

# MiniLM is best at topics and intents, and e5 at sentiment and tone. The image has both, under Apache 2.0 and MIT.
ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEPTHS = (1, 2 / 3)  # a sentence encoder's top layers keep what a text is about, and drop much of its tone
TRAINED_LAYERS = 6  # so that a deep encoder costs little more to fine-tune than a shallow one


@dataclass(frozen=True)
class Option:
    """A model, with the settings in which it differs from the job's other options."""

    model: ModelSource
    values: Mapping[str, object]


def find_options(
    settings: Settings, language: str | None, inputs: Inputs, scratch: Path, findings: Findings
) -> list[Option]:
    """The first is the one to train if there are too few rows to choose by."""
    if language in (None, "en"):
        return _english_options(settings, inputs, scratch, findings)
    cause = f"The texts seem not to be in English (detected: {language})"
    try:
        model = fetch_model(settings, MULTILINGUAL_MODEL, inputs, scratch, findings)
    except UserError:
        findings.warn(
            f"{cause}, but the default models know only English, and {MULTILINGUAL_MODEL} is not available here. "
            "Set model_name to a model for the language."
        )
        model = replace(find_model(settings, inputs, scratch, findings), may_lack_the_language=True)
    else:
        findings.note(f"{cause}, so the model is {MULTILINGUAL_MODEL}. To use another, set model_name.")
    return [Option(model, {})]


def fetch_model(settings: Settings, name: str, inputs: Inputs, scratch: Path, findings: Findings) -> ModelSource:
    """With its tokenizer, since a cache may hold nothing but the config."""
    model = find_model(settings.model_copy(update={"model_name": name}), inputs, scratch, findings)
    description_folder(model.checkpoint)
    return model


def note_skipped(name: str, findings: Findings) -> None:
    findings.note(
        f"{name} is neither here nor to be had from the hub, so it is skipped in choosing the model. "
        "To have it tried, let the job reach the hub, or use an image that has it."
    )


def _english_options(settings: Settings, inputs: Inputs, scratch: Path, findings: Findings) -> list[Option]:
    models = []
    failures: dict[str, UserError] = {}
    for name in ENCODERS:
        try:
            models.append(fetch_model(settings, name, inputs, scratch, findings))
        except UserError as error:
            failures[name] = error
    if not models:
        raise failures[ENCODERS[0]]
    for name in failures:
        note_skipped(name, findings)
    options = [
        Option(model, {"layers": layers, "frozen_layers": max(0, layers - TRAINED_LAYERS)})
        for model in models
        for layers in _depths(settings, model)
    ]
    return options or [Option(models[-1], {})]  # whose check will say why the settings do not suit it


def _depths(settings: Settings, model: ModelSource) -> list[int]:
    whole = depth_of(model.config) or 0
    if settings.layers:
        depths = [settings.layers]
    elif settings.text_pair_col:  # a probe cannot tell how many layers it takes to relate two texts
        depths = [whole]
    else:
        depths = list(dict.fromkeys(round(share * whole) for share in DEPTHS))
    frozen = settings.frozen_layers or 0
    least = frozen + 1 if settings.lora_rank else max(1, frozen)  # adapters need a layer that is trained
    return [depth for depth in depths if least <= depth <= whole]
