"""How many tokens a model can read. Its positions decide; tokenizers often state no limit, or a wrong one."""

from collections.abc import Mapping
from typing import Any

from bertsmith.faults import UserError
from bertsmith.settings.schema import DEFAULT_LENGTH, Settings

POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")

# These number their positions from pad_token_id + 1, so RoBERTa's 514 hold 512 tokens.
COUNT_FROM_PADDING = {
    *("camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm"),
    *("mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}


def first_position(config: Mapping[str, Any]) -> int:
    if str(config.get("model_type")) not in COUNT_FROM_PADDING:
        return 0
    pad_id = config.get("pad_token_id")
    return (pad_id if isinstance(pad_id, int) and config["model_type"] != "mpnet" else 1) + 1


def position_limit(config: Mapping[str, Any]) -> int | None:
    """None for a model with no table of positions, such as XLNet."""
    config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    positions = next((config[key] for key in POSITION_KEYS if isinstance(config.get(key), int)), -1)
    return positions - first_position(config) if positions > 0 else None


def default_length(config: Mapping[str, Any]) -> int:
    return min(DEFAULT_LENGTH, position_limit(config) or DEFAULT_LENGTH)


def choose_length(settings: Settings, config: Mapping[str, Any], title: str) -> int:
    limit, block_size = position_limit(config), max(settings.block_size or 0, 0)
    key, asked = ("block_size", block_size) if block_size else ("max_seq_length", settings.max_seq_length)
    if asked and limit and asked > limit:
        longer = (
            ". To read all of a longer document, set long_text to windows, or choose a model for long documents, "
            "such as answerdotai/ModernBERT-base"
        )
        other = longer if settings.classifies else ", or leave it out"
        raise UserError(
            f"{key} is {asked}, but {title} can read at most {limit} tokens. Set it to {limit} or less{other}."
        )
    return asked or (settings.block_size is not None and limit) or default_length(config)
