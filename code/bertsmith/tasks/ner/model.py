"""The token classifier: its network, and loading it with a head for the job's tags."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bertsmith.data.store import Tokens, TokenSource
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import Replica, to_device
from bertsmith.errors import UserError, plural
from bertsmith.models.classifier import name_outputs, rearrange_head
from bertsmith.models.config import load_config
from bertsmith.models.foreign import saved_tags
from bertsmith.models.load import LoadedModel, load_model, load_saved_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.network import Network, run_batched
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.parity import fastest_network
from bertsmith.models.source import StartingModel
from bertsmith.tasks.ner import MODEL_CLASS, require_offsets
from bertsmith.tasks.ner.featurizer import WordFeaturizer
from bertsmith.tasks.ner.pipeline import EntityPipeline
from bertsmith.tasks.ner.tags import tag_names

PART_TOKENS = 8192  # a longer row is run in parts, so that its memory does not grow with its length


class TokenClassifier(Network):
    """Logits for the positions that are asked for, row after row."""

    def forward(self, tokens: Tokens) -> Tensor:
        windows, positions = tokens.each_window(), tokens.flat_positions()
        if len(tokens.token_ids) > 1 or len(tokens.token_ids[0]) <= PART_TOKENS:
            return self._logits(windows, positions)
        width, parts = len(windows.token_ids[0]), []
        for first in range(0, len(windows.token_ids), count := max(1, PART_TOKENS // width)):
            span = slice(first, first + count)
            part = Tokens(windows.token_ids[span], windows.segment_ids and windows.segment_ids[span])
            own = positions[(positions >= span.start * width) & (positions < span.stop * width)] - first * width
            on_device = torch.empty(0, device=self.model.device)  # shows checkpoint whose dropout state to keep
            run = partial(self._logits, part, own, replay=False)
            parts.append(checkpoint(lambda run, _: run(), run, on_device, use_reentrant=False))
        return torch.cat(parts)

    def _logits(self, windows: Tokens, positions: Indices, replay: bool = True) -> Tensor:
        if self.packed:
            return self._packed(self._family.tag_logits, windows, positions, replay).float()
        lengths = np.array([len(ids) for ids in windows.token_ids])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        places = np.flatnonzero(is_real[:, ::-1] if self.pads_left else is_real)[positions]
        return self._padded(windows).flatten(0, 1).index_select(0, to_device(places, self.model.device)).float()


@dataclass(frozen=True)
class LoadedTagger(LoadedModel):
    kept_tags: tuple[str, ...]  # those whose weights come from the checkpoint's own head


def load_tagger(start: StartingModel, tags: tuple[str, ...]) -> LoadedTagger:
    config, earlier = load_config(start.folder, start.title, MODEL_CLASS), saved_tags(start.folder)
    name_outputs(config, earlier or tags)
    config.problem_type = None
    loaded = load_model(start, MODEL_CLASS, config)
    kept = tuple(tag for tag in tags if tag in earlier and not loaded.untrained)
    if earlier != tags:
        kept = kept if len(kept) > 1 else ()  # O alone says nothing of the new types
        rearrange_head(loaded.model, tags, {tag: earlier.index(tag) for tag in kept}, start.title)
    return LoadedTagger(**vars(loaded), kept_tags=kept)


def word_logits(
    network: TokenClassifier, source: TokenSource, rows: Indices, replica: Replica, stoppable: bool = True
) -> Matrix:
    counts = source.output_counts[rows]
    logits = torch.zeros(int(counts.sum()), network.model.config.num_labels, device=replica.device)
    logits = run_batched(
        logits, lambda batch: network(source.tokens(batch)), network, source, rows, replica, stoppable, counts
    )
    return logits.cpu().numpy()


def load_saved_tagger(
    start: StartingModel, manifest: Manifest, device: torch.device
) -> Callable[[PackedOptions | None], TokenClassifier]:
    """Returns a function that wraps its weights in either forward pass."""
    loaded = load_tagger(start, tags := manifest.tags or tag_names(manifest.labels))
    if loaded.kept_tags != tags:
        raise UserError(f"The weights have no trained head for {plural(len(tags), 'tag')}.", start.title)
    return partial(TokenClassifier, loaded.model.to(device))


def load_torch_pipeline(folder: Path, manifest: Manifest, device: torch.device) -> EntityPipeline:
    tokenizer, start = load_saved_tokenizer(folder, manifest, MODEL_CLASS)
    require_offsets(tokenizer, start.title)
    return torch_pipeline(manifest, tokenizer, fastest_network(load_saved_tagger(start, manifest, device), tokenizer))


def torch_pipeline(manifest: Manifest, tokenizer: Any, network: TokenClassifier) -> EntityPipeline:
    def forward(source: TokenSource) -> Matrix:
        return word_logits(network, source, np.arange(len(source.lengths)), Replica(network.model.device), False)

    return EntityPipeline(manifest, WordFeaturizer(tokenizer, manifest), forward)
