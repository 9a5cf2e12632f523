"""Predicting with a saved language model: filling masks, or continuing a text."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from bertsmith.data.featurizer import SpecialTokens
from bertsmith.data.rows import Example
from bertsmith.data.sampler import longest_first
from bertsmith.data.store import Tokens
from bertsmith.data.tokenizer import Ids, TextTokenizer
from bertsmith.errors import UserError, not_finite
from bertsmith.models.load import load_model, load_saved_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.parity import fastest_network
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.lm import MODEL_CLASSES
from bertsmith.tasks.lm.model import LanguageModel

CANDIDATES = 5
NEW_TOKENS = 50
PASS_ROWS, PASS_TOKENS = 16, 2048


def _load(folder: Path, manifest: Manifest, device: torch.device) -> tuple[Any, Any]:
    tokenizer, start = load_saved_tokenizer(folder, manifest, MODEL_CLASSES[manifest.task])
    loaded = load_model(start, MODEL_CLASSES[manifest.task])
    if loaded.untrained:
        raise UserError("The weights have no language-model head. Copy the model again.", start.title)
    if not all(parameter.isfinite().all() for parameter in loaded.model.parameters()):
        raise not_finite(start.title)
    return tokenizer, loaded.model.to(device).eval()


class FillMaskPipeline:
    def __init__(self, folder: Path, manifest: Manifest, device: torch.device) -> None:
        self._tokenizer, model = _load(folder, manifest, device)
        self._network = fastest_network(partial(LanguageModel, model), self._tokenizer).eval()
        self._tokenize = TextTokenizer(self._tokenizer, manifest.split_special_tokens, self._tokenizer.mask_token_id)
        self._special_tokens = SpecialTokens.of(self._tokenizer, 1)
        self._room = self._special_tokens.room(manifest.max_seq_length)

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        """Of a long text, the tokens around its first mask are read. A mask beyond them has no candidates."""
        mask = self._tokenizer.mask_token
        whole = list(self._tokenize([self._near_first_mask(example.text) for example in examples]))
        found = self._candidates([np.array(self._special_tokens.around(self._around_first_mask(ids))) for ids in whole])
        for example, ids, fills in zip(examples, whole, found, strict=True):
            text, *rest = example.text.split(mask)
            fills = (fills + [[]] * len(rest))[: len(rest)]
            for candidates, after in zip(fills, rest, strict=True):
                word = candidates[0]["token"] if candidates else mask
                is_suffix = word.startswith("##") and len(word) > 2  # WordPiece's mark
                text = (text.rstrip() + word[2:] if is_suffix else text + word) + after
            yield {"completion": text, "fills": fills, "truncated": len(ids) > self._room}

    def _near_first_mask(self, text: str) -> str:
        """Far more than can be read, and yet little enough to tokenize at once."""
        first = max(0, text.find(self._tokenizer.mask_token))
        reach = 100 * self._room
        return text[max(0, first - reach) : first + reach]

    def _around_first_mask(self, ids: Ids) -> Ids:
        first = ids.index(self._tokenizer.mask_token_id) if self._tokenizer.mask_token_id in ids else 0
        start = max(0, min(first - self._room // 2, len(ids) - self._room))
        return ids[start : start + self._room]

    @torch.no_grad()
    def _candidates(self, rows: list[Any]) -> list[list[Any]]:
        target_positions = [np.flatnonzero(row == self._tokenizer.mask_token_id) for row in rows]
        lengths = np.array([len(row) for row in rows])
        found = list[list[Any]]([] for _ in rows)
        masked = longest_first(np.flatnonzero([len(each) for each in target_positions]), lengths)
        for batch in self._network.passes(masked, lengths, PASS_ROWS * 4, PASS_TOKENS):
            logits = self._network(
                Tokens([rows[row] for row in batch], target_positions=[target_positions[row] for row in batch])
            )
            if not logits.isfinite().all():
                raise not_finite()
            scores, tokens = (each.tolist() for each in logits.softmax(1)[:, : len(self._tokenizer)].topk(CANDIDATES))
            for row, *best in zip(
                np.repeat(batch, [len(target_positions[row]) for row in batch]), tokens, scores, strict=True
            ):
                pairs = zip(*best, strict=True)
                found[row].append([{"token": self._word(token), "score": score} for token, score in pairs])
        return found

    def _word(self, token: int) -> str:
        return self._tokenizer.decode([token]).strip()


class TextGenerationPipeline:
    """Greedy, so that a text always gets the same continuation."""

    def __init__(self, folder: Path, manifest: Manifest, device: torch.device) -> None:
        self._tokenizer, self._model = _load(folder, manifest, device)
        self._tokenize = TextTokenizer(self._tokenizer, manifest.split_special_tokens)
        self._opening = SpecialTokens.of(self._tokenizer, 1).ids[0]
        self._length = manifest.max_seq_length
        self._model.generation_config = GenerationConfig()  # the checkpoint's own may ask for sampling

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        """A text and its continuation share the model's length. A long text loses its start, down to half of that."""
        texts = [example.text for example in examples]
        prompts = []
        bounds = []
        truncated = []
        for example, ids in zip(examples, self._tokenize.ends(texts, self._length, has_tail=True), strict=True):
            room = self._length - len(self._opening)
            bounds.append(min(example.max_new_tokens or NEW_TOKENS, max(room - len(ids), room // 2)))
            truncated.append(len(ids) > room - bounds[-1])
            prompts.append(self._opening + ids[bounds[-1] - room :] if ids else [])
        continuations = [""] * len(examples)
        rows = sorted(
            filter(prompts.__getitem__, range(len(prompts))), key=lambda row: (bounds[row], len(prompts[row]))
        )
        for bound, group in groupby(rows, bounds.__getitem__):
            alike = list(group)
            for batch in (alike[start : start + PASS_ROWS] for start in range(0, len(alike), PASS_ROWS)):
                for row, text in zip(batch, self._generate([prompts[row] for row in batch], bound), strict=True):
                    continuations[row] = text
        for continuation, is_cut in zip(continuations, truncated, strict=True):
            yield {"completion": continuation, "truncated": is_cut}

    def _generate(self, prompts: list[Ids], bound: int) -> Iterator[str]:
        tokenizer = self._tokenizer
        inputs = tokenizer.pad(
            {"input_ids": prompts}, padding_side="left", return_attention_mask=True, return_tensors="pt"
        )
        ends = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        grid = self._model.generate(
            **inputs.to(self._model.device), max_new_tokens=max(1, bound), do_sample=False, **ends
        )
        for prompt, new in zip(prompts, grid[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            # Decoded together, since how a token is spaced depends on the one before it.
            before, after = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + new))
            yield after[len(before) :] if after.startswith(before) else tokenizer.decode(new, skip_special_tokens=True)
