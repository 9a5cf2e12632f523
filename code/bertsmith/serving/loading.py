"""What every kind of saved model starts with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bertsmith.data.examples import Tokens
from bertsmith.models.forward import Network, has_packed_pass
from bertsmith.models.manifest import Manifest
from bertsmith.models.packed.options import Options
from bertsmith.models.parity import predicts_alike
from bertsmith.models.source import Start
from bertsmith.models.tokenizer import load_config, load_tokenizer

TRIAL_LENGTHS = (150, 24, 4)

N = TypeVar("N", bound=Network)


def tokenizer_and_start(folder: Path, manifest: Manifest) -> tuple[Any, Start]:
    config = load_config(folder, str(folder), manifest.task)
    tokenizer = load_tokenizer(folder, config, manifest.max_seq_length, str(folder))
    return tokenizer, Start(folder, str(folder), tokenizer.pad_token_id)


def quickest(build: Callable[[Options | None], N], tokenizer: Any) -> N:
    """The padding-free pass, if on this device it gives the stock one's logits."""
    fast, rng = build(Options()), np.random.default_rng(0)
    rows = [rng.integers(len(tokenizer), size=min(length, tokenizer.model_max_length)) for length in TRIAL_LENGTHS]
    return fast if has_packed_pass(fast.model.config) and predicts_alike(fast, Tokens(rows)) else build(None)
