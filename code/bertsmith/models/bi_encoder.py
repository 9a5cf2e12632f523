"""A model that encodes the two texts of a pair apart, and answers from the cosine of their embeddings.

It trains inside a transformers classifier, whose own head is left unused. Only the encoder is saved as the checkpoint,
so nothing that is given both texts at once can pass for this model. The head's two numbers go in the manifest.
"""

from collections.abc import Mapping
from copy import copy, deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bertsmith.data.store import Tokens
from bertsmith.models.classifier import Classifier, pool_windows
from bertsmith.models.manifest import CosineHead
from bertsmith.models.pooling import is_mean_pooled


class BiEncoder(Classifier):
    """Where a classifier has a line of logits for each window, this has an embedding."""

    line_name = "embeddings"

    @property
    def line_width(self) -> int:
        return self.model.config.hidden_size

    def model_logits(self, tokens: Tokens) -> Tensor:
        windows = tokens.each_window()
        embeddings = self._packed(self._family.embeddings, windows) if self.packed else self._padded(windows)
        return embeddings.float()

    def stock_logits(self, inputs: Mapping[str, Tensor], **options: object) -> Tensor:
        hidden = self.model.base_model(**inputs, return_dict=True).last_hidden_state
        mask = inputs["attention_mask"][..., None]
        return (hidden * mask).sum(1) / mask.sum(1) if is_mean_pooled(self.model.config) else hidden[:, 0]

    def with_features(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """A row's one feature is its cosine."""
        return self.watch_features(partial(self, tokens), partial(self._input_ids, tokens))

    def _text_logits(self, tokens: Tokens) -> Tensor:
        embeddings = self.model_logits(tokens)
        if tokens.text_windows is None:  # single texts, on which the fast pass is checked
            return embeddings
        return self.model.cosine_head(_cosines(embeddings, tokens))


def _cosines(embeddings: Tensor, tokens: Tokens) -> Tensor:
    """From a line for each window to one for each pair. A long text has the mean of its windows' embeddings."""
    texts = pool_windows(embeddings, tokens.windows_by_text(), "mean")
    return nn.functional.cosine_similarity(texts[0::2], texts[1::2])[:, None]


class _Line(nn.Linear):
    def forward(self, cosines: Tensor) -> Tensor:
        """Autocast would round a matrix product to three digits, and some models' cosines all lie near 1."""
        return cosines * self.weight + self.bias


def pool_as(model: Any, head: CosineHead) -> None:
    model.config.classifier_pooling = "mean" if head.pooling == "mean" else "cls"


def add_cosine_head(model: Any, head: CosineHead) -> None:
    """As the model's last module, where `output_layer` finds it."""
    pool_as(model, head)
    unused = [child for child in model.children() if child is not model.base_model]
    for module in filter(None, [*unused, getattr(model.base_model, "pooler", None)]):
        module.requires_grad_(False)
    model.cosine_head = _Line(1, 1)
    model.cosine_head.load_state_dict({"weight": torch.tensor([[head.weight]]), "bias": torch.tensor([head.bias])})


def bare_encoder(model: Any) -> Any:
    """It shares the model's weights."""
    encoder = copy(model.base_model)
    encoder.config = deepcopy(model.config)
    encoder.config.classifier_pooling = "cls"  # or it would be taken to end in a pooling layer
    vars(encoder.config).pop("classifier_dense", None)
    return encoder
