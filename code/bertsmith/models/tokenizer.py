"""Loading a checkpoint's config and tokenizer, and encoding texts with them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertsmith.data.store import Encoded
from bertsmith.faults import UserError, first_line, quote

BATCH_CHARACTERS = 1_000_000  # while it works, a tokenizer holds about fifty bytes for each


def load_config(folder: Path, title: str) -> Any:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise UserError(
            f"transformers cannot read the config of {title}: {first_line(error)}. "
            "Choose a model that it supports; a model's own code is never run."
        ) from None
    if config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        raise UserError(f"transformers has no text classifier for the model type {quote(config.model_type)}.")
    return config


def load_tokenizer(folder: Path, config: Any, max_length: int, title: str) -> Any:
    """The tokenizer as it is saved with the model: it knows the training length, and it can pad."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        raise UserError(f"Cannot load the tokenizer of {title}: {first_line(error)}.") from None
    # Given no vocabulary, transformers makes a tokenizer of special tokens alone and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"There is no vocabulary in {title}. Add tokenizer.json, or its vocab and merges files.")
    embeddings = getattr(config.get_text_config(), "vocab_size", None)
    if embeddings and len(tokenizer) > embeddings:
        raise UserError(
            f"The tokenizer of {title} has {len(tokenizer):,} tokens, but the model has {embeddings:,}. "
            "Use the tokenizer that the model was trained with."
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise UserError(f"The tokenizer of {title} has no token to pad with. Set pad_token in its config.")
    if max_length <= (special := tokenizer.num_special_tokens_to_add()):
        raise UserError(f"max_seq_length {max_length} leaves no room beside {special} special tokens. Raise it.")
    tokenizer.model_max_length = max_length
    tokenizer.truncation_side = "right"
    # Padding on the left would shift absolute positions. XLNet has none, and classifies its last token.
    tokenizer.padding_side = "left" if config.model_type == "xlnet" else "right"
    return tokenizer


class Encoder:
    """Texts to token ids, cut as the tokenizer itself would, but remembering the uncut lengths."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._has_segments = any(probe.get("token_type_ids", ()))
        special = probe["special_tokens_mask"]
        self._closing_tokens = special[::-1].index(0) if 0 in special else 1
        self._filler = [tokenizer.pad_token_id]

    def __call__(self, texts: list[str]) -> Encoded:
        token_ids, segment_ids, full_lengths = [], [], []
        for batch in _batches(texts):
            whole = self._tokenizer(
                batch, truncation=False, return_attention_mask=False, return_token_type_ids=self._has_segments
            )
            token_ids += [self._cut(ids) or self._filler for ids in whole["input_ids"]]
            segment_ids += [self._cut(ids) for ids in whole.get("token_type_ids", ())]
            full_lengths += [len(ids) for ids in whole["input_ids"]]
        return Encoded(token_ids, segment_ids if self._has_segments else None, full_lengths)

    def _cut(self, ids: list[int]) -> list[int]:
        limit, closing = self._tokenizer.model_max_length, self._closing_tokens
        return ids if len(ids) <= limit else ids[: limit - closing] + ids[len(ids) - closing :]


def _batches(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for index, text in enumerate(texts, 1):
        size += len(text)
        if size > BATCH_CHARACTERS or index == len(texts):
            yield texts[start:index]
            start, size = index, 0
