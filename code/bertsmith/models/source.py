"""Finding the model to start from, without loading it.

Unless `model_config_file` asks for none, the `model` channel comes first, then `finetuned_model`, then `model_name`.
The last also supplies the config or tokenizer that a set of starting weights lacks.
"""

import os
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from bertsmith import variables
from bertsmith.errors import Findings, UserError, names, quote, suggestion
from bertsmith.files import Inputs, describe_contents, read_json_object, write_json
from bertsmith.models.folders import (
    checkpoint_folder,
    has_tokenizer,
    lone_weights,
    pair_with_config,
    require_weights,
    unpack_if_archive,
)
from bertsmith.models.saved import require_undamaged
from bertsmith.models.sentence_encoder import SentenceHead
from bertsmith.settings.schema import Settings

Location = Path | str  # a folder, or a name on the hub


@dataclass(frozen=True)
class ModelSource:
    title: str
    config: dict[str, Any]
    checkpoint: Location
    tokenizer: Location
    has_weights: bool = True
    may_lack_the_language: bool = False  # an English default, which nobody chose for these texts


@dataclass(frozen=True)
class StartingModel:
    """Where a model's weights come from, and what this run changes in its config."""

    folder: Path
    title: str
    pad_id: int
    dropout: float | None = None
    has_weights: bool = True
    pooling: Literal["mean", "first"] | None = None
    sentence_head: SentenceHead | None = None
    layers: int | None = None  # None for all that it has
    frozen_layers: int = 0


def find_model(settings: Settings, inputs: Inputs, scratch: Path, findings: Findings) -> ModelSource:
    if settings.model_config_file:
        return _from_config(settings.model_config_file, settings, inputs, scratch)
    model = _pretrained(settings, inputs, scratch, findings)
    if settings.tokenizer_name:
        return replace(model, tokenizer=_tokenizer_location(settings.tokenizer_name, inputs))
    return model


def _from_config(name: str, settings: Settings, inputs: Inputs, scratch: Path) -> ModelSource:
    if settings.finetuned_model or "model" in inputs.channels:
        raise UserError("model_config_file trains from scratch, but the job has starting weights too. Leave one out.")
    path = given_path("model_config_file", name, inputs)
    if path is None or not path.is_file():
        raise UserError(f"model_config_file {quote(name)} is not in {inputs.folder} or its config/. Put it there.")
    config = {"model_type": settings.model_type} | read_json_object(path)
    if not config["model_type"]:
        raise UserError('Names no model_type. Add one, such as "model_type": "gpt2".', name)
    if not settings.tokenizer_name:
        raise UserError("model_config_file needs a tokenizer. Set tokenizer_name to a hub name or a folder.")
    folder = scratch / "config"
    folder.mkdir()
    write_json(folder / "config.json", config)
    return ModelSource(name, config, folder, _tokenizer_location(settings.tokenizer_name, inputs), has_weights=False)


def _tokenizer_location(name: str, inputs: Inputs) -> Location:
    for path in _places(name, inputs):
        if os.path.isdir(path) and has_tokenizer(path):
            return path
    if is_path(name) or any(map(os.path.exists, _places(name, inputs))):
        raise UserError(f"tokenizer_name {quote(name)} is not a folder with a tokenizer's files. Correct it.")
    return name


def _pretrained(settings: Settings, inputs: Inputs, scratch: Path, findings: Findings) -> ModelSource:
    if channel := inputs.channels.get("model"):
        if settings.model_candidates:
            raise UserError("model_candidates chooses the model, but the job has a model channel. Leave one out.")
        if settings.finetuned_model:
            findings.warn("finetuned_model is ignored, because the job has a model channel.")
        return _from_path(channel, "the model channel", settings, inputs, scratch)
    if name := settings.finetuned_model:
        return _from_path(_finetuned_path(name, inputs), f"finetuned_model {quote(name)}", settings, inputs, scratch)
    key = "model_candidates" if settings.model_candidates else "model_name"
    location = _named_location(settings.model_name, inputs, scratch, key)
    if isinstance(location, Path):
        require_weights(location)
        require_undamaged(location)
    return ModelSource(settings.model_name, _read_config(location), location, location)


def given_path(key: str, name: str, inputs: Inputs) -> Path | None:
    """The user's own file or folder that a setting names, if there is one."""
    usual = inputs.folder / {"finetuned_model": "finetuned", "model_config_file": "config"}.get(key, "")
    return next(filter(os.path.exists, (usual / name, inputs.folder / name, _home_expanded(name))), None)


def description_folder(location: Location) -> Path:
    return location if isinstance(location, Path) else _hub().fetch_description(location)


def weights_folder(location: Location) -> Path:
    return location if isinstance(location, Path) else _hub().fetch_weights(location)


def is_path(name: str) -> bool:
    """Whether it cannot be a name on the hub."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def _home_expanded(name: str) -> Path:
    return Path(os.path.expanduser(name))


def _finetuned_path(name: str, inputs: Inputs) -> Path:
    finetuned = inputs.folder / "finetuned"
    if path := given_path("finetuned_model", name, inputs):
        return path
    present = sorted(path.name for path in finetuned.glob("*"))
    fix = "Put it there, or leave finetuned_model out."
    raise UserError(f"finetuned_model {quote(name)} is not in {finetuned}/.{suggestion(name, present)} {fix}")


def _baked(inputs: Inputs) -> list[Path]:
    return [*inputs.baked_models, *map(Path, filter(None, [variables.BAKED_MODELS.read()]))]


def _places(name: str, inputs: Inputs) -> list[Path]:
    return [
        *(folder / _hub().baked_name(name) for folder in _baked(inputs)),
        inputs.folder / name,
        _home_expanded(name),
    ]


def _named_location(name: str, inputs: Inputs, scratch: Path, key: str = "model_name") -> Location:
    for path in _places(name, inputs):
        if os.path.exists(path):
            unpacked = unpack_if_archive(path, scratch / "named")
            if folder := checkpoint_folder(unpacked):
                return folder
            raise UserError(
                f"{key} {quote(name)} leads to {path}, which is not a folder with a config.json. "
                + describe_contents(unpacked)
            )
    if is_path(name):
        raise UserError(f"{key} {quote(name)} is not a local folder. Correct the path, or give a hub name.")
    try:
        _hub().fetch_config(name)
    except UserError as error:
        present = [path.name.replace(":", "/") for folder in _baked(inputs) for path in sorted(folder.glob("*"))]
        on_offer = f" Baked models: {names(present)}." if present else ""
        raise type(error)(error.fault.message + on_offer) from None
    return name


def _from_path(path: Path, title: str, settings: Settings, inputs: Inputs, scratch: Path) -> ModelSource:
    path = unpack_if_archive(path, scratch / "unpacked")
    folder = described = checkpoint_folder(path)
    if folder is None:
        weights = lone_weights(path, title)
        described = weights.parent
        config_file = weights.with_name("config.json")
        if not config_file.is_file():
            config_file = _config_path(_named_location(settings.model_name, inputs, scratch))
        folder = pair_with_config(weights, config_file, scratch / "paired")
    require_weights(folder)
    require_undamaged(folder)
    if described and (described / "config.json").is_file() and has_tokenizer(described):
        return ModelSource(title, _read_config(folder), folder, described)
    if settings.tokenizer_name:
        return ModelSource(title, _read_config(folder), folder, settings.tokenizer_name)

    base = _named_location(settings.model_name, inputs, scratch)
    config, base_config = _read_config(folder), _read_config(base)
    if any(config.get(key) != base_config.get(key) for key in ("model_type", "vocab_size")):
        raise UserError(
            f"There is no tokenizer in {title}, and that of model_name {quote(settings.model_name)} is for "
            "another model. Add the tokenizer's files, or set model_name to the model it was trained from."
        )
    return ModelSource(f"{title}, on {settings.model_name}", config, folder, base)


def _config_path(location: Location) -> Path:
    return location / "config.json" if isinstance(location, Path) else _hub().fetch_config(location)


def _read_config(location: Location) -> dict[str, Any]:
    return read_json_object(_config_path(location))


def _hub() -> ModuleType:
    """Imported only when needed, because the serving image has no huggingface_hub."""
    return import_module("bertsmith.models.hub")
