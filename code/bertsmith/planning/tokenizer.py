"""The tokenizer that a job reads its rows with, and saves with its model."""

from pathlib import Path
from typing import Any

from bertsmith.data.featurizer import SpecialTokens
from bertsmith.data.tokenizer import special_tokens
from bertsmith.errors import Findings, quote
from bertsmith.models.config import load_tokenizer, save_tokenizer
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import read_manifest
from bertsmith.models.prompts import find_prompt, has_prompt, with_prompt
from bertsmith.models.sentence_encoder import SentenceEncoder
from bertsmith.models.source import ModelSource, description_folder
from bertsmith.settings.schema import Settings
from bertsmith.tasks import TASKS

MIN_VOCABULARY_SHARE = 0.98  # models pad their embeddings to a round number


def prepare_tokenizer(
    settings: Settings,
    model: ModelSource,
    config: Any,
    encoder: SentenceEncoder | None,
    folder: Path,
    findings: Findings,
) -> tuple[Any, str]:
    """Saves it in `folder`. Returns it, and the model's prompt if that could not be built in."""
    assert settings.max_seq_length
    tokenizer = load_tokenizer(description_folder(model.tokenizer), config, settings.max_seq_length, model.title)
    is_another_models = settings.tokenizer_name and model.has_weights
    if is_another_models and len(tokenizer) < MIN_VOCABULARY_SHARE * config.get_text_config().vocab_size:
        findings.warn(
            f"tokenizer_name has fewer tokens than {model.title}, so it is probably not that model's tokenizer."
        )
    is_language_model = TASKS[settings.task].is_language_model
    if settings.conventions.special_tokens_as_text:
        # For those who load the model with transformers, where a language model's prompt may need its [MASK].
        tokenizer.split_special_tokens = not is_language_model
        tokenizer.init_kwargs["split_special_tokens"] = not is_language_model

    prompt = ""
    if settings.conventions.whole_sentence_encoder and model.has_weights and not is_language_model:
        prompt = _prompt(model, config, findings)
        if encoder and prompt and not encoder.pooling.include_prompt:
            findings.note(f"{model.title} leaves its prompt out of the pooling, but a transformers classifier cannot.")
        if encoder and encoder.reads_last_token:
            _pad_with_another_token(tokenizer, model.title, findings)

    if prompt and hasattr(tokenizer, "backend_tokenizer") and not has_prompt(tokenizer, prompt):
        save_tokenizer(with_prompt(tokenizer, prompt), folder)
        # As transformers will load it, which for a few types of model is without the prompt.
        tokenizer = load_tokenizer(folder, config, settings.max_seq_length, model.title)
    else:
        save_tokenizer(tokenizer, folder)
    return tokenizer, prompt if prompt and not has_prompt(tokenizer, prompt) else ""


def _prompt(model: ModelSource, config: Any, findings: Findings) -> str:
    """A model with a trained head goes on reading texts as it did, which its tokenizer usually sees to."""
    folder = description_folder(model.checkpoint)
    if (layout := Layout.around(folder)).is_ours:
        return read_manifest(layout.root).prompt
    has_head = any(name.endswith("Classification") for name in config.architectures or ())
    prompt = "" if has_head else find_prompt(folder)
    if prompt:
        findings.note(f"{model.title} expects the prompt {quote(prompt)}, so that is put before every text.")
    return prompt


def _pad_with_another_token(tokenizer: Any, title: str, findings: Findings) -> None:
    """transformers classifies the last token that is not padding, and many decoders pad with their end token."""
    ending = SpecialTokens.of(tokenizer, 1).ids[-1]
    if ending[-1:] != [tokenizer.pad_token_id]:
        return
    if others := [token for index, token in sorted(special_tokens(tokenizer).items()) if index not in ending]:
        tokenizer.pad_token = others[-1]
    else:
        findings.note(f"{title} has nothing to pad with but its last token, so the token before that one is read.")
