"""A manifest for a model that has none: fast-bert's, or a plain transformers checkpoint."""

from pathlib import Path
from typing import Any

from bertsmith.data.label_files import read_saved_labels
from bertsmith.data.tags import labels_of
from bertsmith.errors import UserError, first_line
from bertsmith.files import read_json_object
from bertsmith.models.config import default_length, position_limit
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import Manifest
from bertsmith.settings import values
from bertsmith.settings.schema import MAX_WINDOWS, Conventions

Config = dict[str, Any]


def infer_manifest(layout: Layout) -> Manifest | None:
    """None where nothing names the model's outputs."""
    config = read_json_object(layout.config)
    if layout.has(layout.label_file) and layout.has(layout.settings_file):
        return _from_fast_bert(layout, config)
    if tags := saved_tags(layout.checkpoint):
        return Manifest(
            task="ner",
            tags=tags,
            labels=labels_of(tags),
            long_text="windows",
            max_windows=MAX_WINDOWS,
            max_seq_length=default_length(config),
        )
    if not _has_head(config, "SequenceClassification"):
        return None
    labels = _output_names(config)
    multi_label = config.get("problem_type") == "multi_label_classification" or len(labels) == 1
    return Manifest(labels=labels, multi_label=multi_label, max_seq_length=default_length(config))


def as_regression(layout: Layout, manifest: Manifest, title: str) -> Manifest:
    """The same manifest, unless what it takes for labels are the outputs of a regression."""
    # transformers trains a model with a single output that way, unless its config says otherwise.
    default = "regression" if manifest.labels == ("LABEL_0",) else None
    problem_type = read_json_object(layout.config).get("problem_type") or default
    if not manifest.labels or problem_type != "regression":
        return manifest
    if len(manifest.labels) > 1:
        raise UserError("This regression model predicts several numbers, and bertsmith supports one.", title)
    changes = {"task": "regression", "labels": (), "multi_label": False}
    return manifest.model_copy(update={**changes, "conventions": Conventions(numeric_labels=True)})


def saved_tags(checkpoint: Path) -> tuple[str, ...]:
    """The outputs of a token classifier. Empty for any other model."""
    layout = Layout.around(checkpoint)
    config = read_json_object(layout.config)
    if not _has_head(config, "TokenClassification"):
        return ()
    tags = _output_names(config)
    if are_names(tags) or not layout.has(layout.tag_file):
        return tags
    return tuple(map(str.strip, read_saved_labels(layout.tag_file)))


def are_names(labels: tuple[str, ...]) -> bool:
    return labels != tuple(f"LABEL_{index}" for index in range(len(labels)))


def _has_head(config: Config, kind: str) -> bool:
    return any(str(name).endswith(kind) for name in config.get("architectures") or ())


def _output_names(config: Config) -> tuple[str, ...]:
    by_id = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # transformers leaves its default out
    return tuple(str(by_id[key]) for key in sorted(by_id, key=int))


def _from_fast_bert(layout: Layout, config: Config) -> Manifest:
    """Its checkpoints know their labels only by number."""
    settings = read_json_object(layout.settings_file)
    try:
        asked = values.read_integer(settings.get("max_seq_length") or 0)
        return Manifest(
            labels=read_saved_labels(layout.label_file),
            multi_label=values.read_switch(settings.get("multi_label") or False),
            max_seq_length=min(asked, position_limit(config) or asked) or default_length(config),
            text_col=values.read_names(settings.get("text_col") or "text"),
        )
    except (OSError, ValueError) as error:
        message = f"Cannot read fast-bert's labels.csv and model_config.json ({first_line(error)}). Copy them again."
        raise UserError(message, str(layout.root)) from None
