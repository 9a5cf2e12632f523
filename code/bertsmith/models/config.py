"""Loading a model's config and tokenizer, and finding how many tokens it can read. Imports no torch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from bertsmith.errors import Findings, UserError, first_line, is_out_of_memory, nearest, quote
from bertsmith.files import describe_contents, read_json_object, write_json
from bertsmith.settings.schema import DEFAULT_LENGTH, Settings

POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")

# These number their positions from pad_token_id + 1, so RoBERTa's 514 hold 512 tokens.
COUNT_FROM_PADDING = {
    *("camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm"),
    *("mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}
POOLED_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")  # that models/pooling_layer.py can save


@dataclass(frozen=True)
class ModelClass:
    """The kind of transformers model that a task trains."""

    auto_class: str
    description: str  # these two are for the message that refuses another kind
    example: str
    supports: Callable[[Any], bool]  # given a config


def model_types(head: str) -> Collection[str]:
    """The model types for which transformers has a head, such as MASKED_LM."""
    tables = import_module("transformers.models.auto.modeling_auto")  # as an attribute, it would demand torch
    return getattr(tables, f"MODEL_FOR_{head}_MAPPING_NAMES")


def load_config(folder: Path, title: str, model_class: ModelClass) -> Any:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise UserError(
            f"transformers cannot read the config of {title}: {first_line(error)}. "
            "Choose a model that it supports; a model's own code is never run."
        ) from None
    if not model_class.supports(config):
        raise UserError(
            f"{title} is of the type {quote(config.model_type)}, which cannot be used as a {model_class.description}. "
            f"Choose another task, or a model such as {model_class.example}."
        )
    return config


def complete_config(
    folder: Path, tokenizer_folder: Path, title: str, model_class: ModelClass, findings: Findings
) -> None:
    """For training from scratch: what the config leaves out comes from the tokenizer, not from the class's defaults."""
    config = load_config(folder, title, model_class)
    tokenizer = _read_tokenizer(tokenizer_folder, config, title)
    known = {*type(config)().to_dict(), *config.attribute_map}
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    given = {key: value for key, value in read_json_object(folder / "config.json").items() if value is not None}
    for key in sorted(given.keys() - known):
        meant = nearest(key, known - given.keys(), cutoff=0.85)
        if meant and not key.startswith("_"):
            findings.error(
                f"{quote(key)} is not an option of a {config.model_type} model. Did you mean {meant}?", title
            )
    write_json(folder / "config.json", {"vocab_size": len(tokenizer)} | special | given)


def load_tokenizer(folder: Path, config: Any, max_length: int, title: str) -> Any:
    """The tokenizer as it is saved with the model: it knows the training length, and it can pad."""
    tokenizer = _read_tokenizer(folder, config, title)
    embeddings = getattr(config.get_text_config(), "vocab_size", None)
    if embeddings and len(tokenizer) > embeddings:
        raise UserError(
            f"The tokenizer of {title} has {len(tokenizer):,} tokens, but the model has {embeddings:,}. "
            "Use the tokenizer that the model was trained with; from scratch, leave vocab_size out."
        )
    tokenizer.model_max_length = max_length
    tokenizer.truncation_side = "right"
    if getattr(config, "type_vocab_size", 0) < 2 and config.model_type != "xlnet":
        tokenizer.model_input_names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
    # Padding on the left would shift absolute positions. XLNet has none, and classifies its last token.
    tokenizer.padding_side = "left" if config.model_type == "xlnet" else "right"
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    options = read_json_object(path := folder / "tokenizer_config.json")
    if options.get("tokenizer_class") == "TokenizersBackend":  # transformers 4 knows it only by its other name
        write_json(path, options | {"tokenizer_class": "PreTrainedTokenizerFast"})


def _read_tokenizer(folder: Path, config: Any, title: str) -> Any:
    from transformers import AutoTokenizer

    kind = {} if (folder / "config.json").is_file() else {"config": config}  # bare vocabulary files name no class
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, **kind, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"Cannot load the tokenizer of {title}: {first_line(error)}. {describe_contents(folder)}"
        ) from None
    # Given no vocabulary, transformers makes a tokenizer of special tokens alone and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(
            f"There is no vocabulary in {title}. {describe_contents(folder)} "
            "Add tokenizer.json, or its vocab and merges files."
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise UserError(f"The tokenizer of {title} has no token to pad with. Set pad_token in its config.")
    return tokenizer


def first_position(config: Mapping[str, Any]) -> int:
    if str(config.get("model_type")) not in COUNT_FROM_PADDING:
        return 0
    pad_id = config.get("pad_token_id")
    if not isinstance(pad_id, int) or config["model_type"] == "mpnet":  # MPNet ignores its config's
        pad_id = 1
    return pad_id + 1


def position_limit(config: Mapping[str, Any]) -> int | None:
    """None for a model with no table of positions, such as XLNet."""
    config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    positions = next((config[key] for key in POSITION_KEYS if isinstance(config.get(key), int)), -1)
    return positions - first_position(config) if positions > 0 else None


def default_length(config: Mapping[str, Any]) -> int:
    return min(DEFAULT_LENGTH, position_limit(config) or DEFAULT_LENGTH)


def choose_length(settings: Settings, config: Mapping[str, Any], title: str, has_windows: bool) -> int:
    limit = position_limit(config)
    key = "block_size" if (settings.block_size or 0) > 0 else "max_seq_length"
    asked: int | None = getattr(settings, key)
    if asked and limit and asked > limit:
        longer = (
            ". To read all of a longer document, set long_text to windows, or choose a model for long documents, "
            "such as answerdotai/ModernBERT-base"
        )
        other = longer if has_windows else ", or leave it out"
        raise UserError(
            f"{key} is {asked}, but {title} can read at most {limit} tokens. Set it to {limit} or less{other}."
        )
    if asked:
        return asked
    return limit if limit and settings.block_size is not None else default_length(config)


def ends_in_pooling_layer(config: Mapping[str, Any]) -> bool:
    """Whether such a model, as saved, has the extra layer of models/pooling_layer.py."""
    is_pooled = config.get("classifier_pooling") == "mean" or config.get("classifier_dense") in ("none", "linear")
    return is_pooled and config.get("model_type") in POOLED_FAMILIES
