"""bertsmith.json: what prediction needs beside the transformers checkpoint."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer, model_validator

from bertsmith import __version__
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.errors import UserError
from bertsmith.files import read_json_object, write_json
from bertsmith.migration import Versioned, lift_manifest
from bertsmith.models.layout import MANIFEST
from bertsmith.settings.schema import Conventions

Engine = Literal["torch", "onnx", "int8"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Abstention(Frozen):
    target_precision: float
    cutoff: float  # a row with less confidence gets no answer
    distance_weight: float = 0.0  # how much confidence a row loses for lying far from the training rows


class Decisions(Frozen):
    """How logits become an answer. The defaults are a plain softmax, or a sigmoid cut at 0.5."""

    temperature: float = Field(default=1.0, gt=0)
    offsets: tuple[float, ...] | None = None  # multi-label: added to each label's logit, after the temperature
    thresholds: tuple[float, ...] | None = None  # multi-label: the score that each label must exceed
    min_label_precision: float | None = None  # that the thresholds aim at. One of 1 could not reach it
    abstention: Abstention | None = None

    @property
    def needs_centroids(self) -> bool:
        return bool(self.abstention and self.abstention.distance_weight)


class Reference(Frozen):
    """The predictions on the validation rows, from which a server measures drift."""

    low_confidence: float  # their tenth percentile
    label_shares: tuple[float, ...]  # each label's share of all the labels that were given


class Manifest(Versioned, FeatureConfig):
    bertsmith_version: str = __version__
    finished: bool = True
    run: str | None = None  # the same for jobs that give the same model
    labels: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()  # the outputs of an entity model that bertsmith did not train
    label_ids: dict[str, str] | None = None  # what a number in a label column meant in training
    multi_label: bool = False
    decisions: Decisions = Decisions()
    reference: Reference | None = None
    interval_margin: float | None = Field(default=None, ge=0)  # regression: half the width of the 90% interval
    value_offset: float | None = None  # regression: the head's bias, with the digits that float32 lacks
    engine: Engine = "torch"  # the default on a CPU
    checksums: dict[str, str] = Field(default_factory=dict)  # SHA-256, by path within the model's folder
    conventions: Conventions = Conventions()
    truncates_by_default: bool = Field(default=False, exclude=True)  # then nobody need have chosen its long_text

    @field_serializer("conventions")
    def _unusual_conventions(self, conventions: Conventions) -> dict[str, object]:
        return conventions.model_dump(exclude_defaults=True)

    @model_validator(mode="after")
    def _one_for_each_label(self) -> Self:
        if any(each and len(each) != len(self.labels) for each in (self.decisions.offsets, self.decisions.thresholds)):
            raise ValueError("offsets and thresholds must have one value for each label")
        if self.reference and len(self.reference.label_shares) != len(self.labels):
            raise ValueError("label_shares must have one value for each label")
        return self


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, manifest.model_dump(mode="json"))


def read_manifest(folder: Path) -> Manifest:
    name = str(folder / MANIFEST)
    content = lift_manifest(read_json_object(folder / MANIFEST), name)
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise UserError(f"Damaged ({cause}). Copy the model again.", name) from None
