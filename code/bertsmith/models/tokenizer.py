"""Loading a checkpoint's config and tokenizer."""

from importlib import import_module
from pathlib import Path
from typing import Any

from bertsmith.faults import Findings, UserError, first_line, nearest, quote
from bertsmith.files import read_json_object, write_json
from bertsmith.settings.schema import TaskName

TASK_WORDS = {
    "classification": "text classifier",
    "masked_lm": "masked language model",
    "causal_lm": "causal language model",
}
SUITED = {"classification": "bert-base-uncased", "masked_lm": "roberta-base", "causal_lm": "gpt2"}


def load_config(folder: Path, title: str, task: TaskName) -> Any:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise UserError(
            f"transformers cannot read the config of {title}: {first_line(error)}. "
            "Choose a model that it supports; a model's own code is never run."
        ) from None
    if not _suits(config, task):
        raise UserError(
            f"{title} is of the type {quote(config.model_type)}, which makes no {TASK_WORDS[task]}. "
            f"Choose another task, or a model such as {SUITED[task]}."
        )
    return config


def _suits(config: Any, task: TaskName) -> bool:
    """transformers would make a causal model of BERT, whose perplexity is superb because it sees the answer."""
    tables = import_module("transformers.models.auto.modeling_auto")  # as an attribute, it would demand torch
    kind, is_decoder = config.model_type, getattr(config, "is_decoder", False)
    if task == "classification":
        return kind in tables.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    reads_both_ways = (kind in tables.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder) or kind == "xlnet"
    table = (
        tables.MODEL_FOR_MASKED_LM_MAPPING_NAMES if task == "masked_lm" else tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    return kind in table and reads_both_ways == (task == "masked_lm") and not config.is_encoder_decoder


def complete_config(folder: Path, tokenizer_folder: Path, title: str, task: TaskName, findings: Findings) -> None:
    """For training from scratch: what the config leaves out comes from the tokenizer, not from the class's defaults."""
    config = load_config(folder, title, task)
    tokenizer, known = (
        _read_tokenizer(tokenizer_folder, config, title),
        {*type(config)().to_dict(), *config.attribute_map},
    )
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    given = {key: value for key, value in read_json_object(folder / "config.json").items() if value is not None}
    for key in sorted(given.keys() - known):
        if meant := nearest(key, known, cutoff=0.85):
            findings.warn(f"{quote(key)} means nothing to a {config.model_type} model. Did you mean {meant}?", title)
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


def _read_tokenizer(folder: Path, config: Any, title: str) -> Any:
    from transformers import AutoTokenizer

    kind = {} if (folder / "config.json").is_file() else {"config": config}  # bare vocabulary files name no class
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, **kind, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise UserError(f"Cannot load the tokenizer of {title}: {first_line(error)}.") from None
    # Given no vocabulary, transformers makes a tokenizer of special tokens alone and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"There is no vocabulary in {title}. Add tokenizer.json, or its vocab and merges files.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise UserError(f"The tokenizer of {title} has no token to pad with. Set pad_token in its config.")
    return tokenizer
