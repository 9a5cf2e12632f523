"""The prompt that a sentence-transformers model expects before every text, and building it into a tokenizer.

It goes into the template of special tokens, as [CLS] does. So truncation leaves room for it, every window has it, a
token's offsets still count from the start of the text, and plain transformers needs no extra step.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers, processors

from bertsmith.data.featurizer import SpecialTokens
from bertsmith.data.tokenizer import Ids
from bertsmith.errors import UserError
from bertsmith.files import read_json_object
from bertsmith.models.checksums import digests
from bertsmith.models.folders import has_tokenizer

PROMPTS_FILE = "config_sentence_transformers.json"

# Only the model cards of the E5 family say that it needs a prompt. A copy under another name is known by its config.
E5_PROMPT = "query: "
E5_NAME = re.compile(r"(^|[/:]|--)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?(/snapshots/\w+)?/?$")
E5_CONFIGS = {"5dfb0363cd0243be179c03bcaafd1542d0fbb95e8cbcf575fff3e229342adc2f"}  # SHA-256: e5-small-v2

# What a tokenizer's class knows, and its tokenizer.json does not.
OPTIONS = ("model_max_length", "model_input_names", "padding_side", "truncation_side", "split_special_tokens")


def find_prompt(folder: Path) -> str:
    """Of an encoder. Empty if it has none."""
    return _recorded_prompt(folder / PROMPTS_FILE) or (E5_PROMPT if _is_e5(folder) else "")


def _recorded_prompt(path: Path) -> str:
    content = read_json_object(path) if path.is_file() else {}
    prompts = content.get("prompts") or {}
    if not (isinstance(prompts, dict) and all(isinstance(each, str | None) for each in prompts.values())):
        raise UserError("prompts must be an object with a text for each name. Correct it.", str(path))
    by_name = {name.lower(): prompt for name, prompt in prompts.items() if prompt}
    preferred = [str(content.get("default_prompt_name")).lower(), "classification"]
    # A prompt for queries alone is for search. With one for documents too, the model has never read a bare text.
    if by_name.keys() & {"document", "passage"}:
        preferred.append("query")
    return next((by_name[name] for name in preferred if name in by_name), "")


def _is_e5(folder: Path) -> bool:
    config = folder / "config.json"
    names = (folder.absolute().as_posix(), str(read_json_object(config).get("_name_or_path")))
    # Without a tokenizer these are bare weights, which have only borrowed the config.
    return has_tokenizer(folder) and (any(map(E5_NAME.search, names)) or not E5_CONFIGS.isdisjoint(digests([config])))


def has_prompt(tokenizer: Any, prompt: str) -> bool:
    spell = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return spell(SpecialTokens.of(tokenizer, 1).ids[0]).endswith(spell(_prompt_ids(tokenizer, prompt)).strip())


def with_prompt(tokenizer: Any, prompt: str) -> Any:
    """A copy of the generic class, since one such as BertTokenizer puts its own template back as it is loaded."""
    from transformers import TokenizersBackend

    ids = _prompt_ids(tokenizer, prompt)
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = _template(tokenizer, ids)
    # In a byte-level vocabulary, the space that ends the prompt belongs to the text's first token.
    if prompt.endswith(" ") and _ids(tokenizer, f"{prompt}a") != ids + _ids(tokenizer, "a"):
        steps = [normalizers.Prepend(" "), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    options = {name: getattr(tokenizer, name) for name in OPTIONS}
    return TokenizersBackend(tokenizer_object=backend, **tokenizer.special_tokens_map, **options)


def _template(tokenizer: Any, prompt: Ids) -> processors.TemplateProcessing:
    """The tokenizer's own, with the prompt before the first text."""
    names: dict[int, str] = {}  # a token's own spelling, such as ":", may not be one that a template can have

    def pieces(ids: Ids, segments: Ids) -> list[str]:
        return [f"{names.setdefault(each, f'id{each}')}:{segment}" for each, segment in zip(ids, segments, strict=True)]

    def around(*texts: str) -> list[str]:
        special = SpecialTokens.of(tokenizer, len(texts)).with_prompt(prompt)
        template = pieces(special.ids[0], special.segments[0])
        for index, text in enumerate(texts):
            template.append(f"{text}:{special.text_segments[index]}")
            template += pieces(special.ids[index + 1], special.segments[index + 1])
        return template

    single, pair = around("$A"), around("$A", "$B")
    tokens = [
        {"id": name, "ids": [each], "tokens": [tokenizer.convert_ids_to_tokens(each)]} for each, name in names.items()
    ]
    return processors.TemplateProcessing(single, pair, tokens)


def _prompt_ids(tokenizer: Any, prompt: str) -> Ids:
    return _ids(tokenizer, prompt.removesuffix(" "))


def _ids(tokenizer: Any, text: str) -> Ids:
    return tokenizer(text, add_special_tokens=False, split_special_tokens=False)["input_ids"]
