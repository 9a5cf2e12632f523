"""Running a model's ONNX export on a CPU, with neither torch nor transformers."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from pydantic import BaseModel

from bertsmith.cores import usable_cores
from bertsmith.data.store import Tokens, pad
from bertsmith.data.table import Indices, Matrix
from bertsmith.models.engine import ModelOutputs
from bertsmith.models.layout import GRAPHS

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "special_tokens.json"
PASS_TOKENS = 1024  # a larger pass is no quicker for each token
PADDING_TOKENS = 24  # that take about as long as one more pass would


class TokenizerConfig(BaseModel):
    """What a transformers tokenizer knows beside its tokenizer.json, under the same names."""

    pad_token_id: int
    unk_token_id: int | None
    all_special_tokens: list[str]
    model_input_names: list[str]
    split_special_tokens: bool


class SavedTokenizer:
    """As much of a transformers tokenizer as the featurizer uses. It never changes, so threads may share it."""

    def __init__(self, folder: Path) -> None:
        config = TokenizerConfig.model_validate_json((folder / TOKENIZER_CONFIG).read_bytes())
        self._backend = backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = config.split_special_tokens
        self.pad_token_id, self.unk_token_id = config.pad_token_id, config.unk_token_id
        self.all_special_tokens = config.all_special_tokens
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.convert_tokens_to_ids = backend.token_to_id
        self.normalizer = backend.normalizer
        self._has_segments = "token_type_ids" in config.model_input_names

    def __call__(
        self, text: str | list[str], pair: str | None = None, return_offsets_mapping: bool = False, **_: object
    ) -> dict[str, Any]:
        """A list of texts gets no special tokens, and a single text or pair does."""
        if return_offsets_mapping:
            batch = self._backend.encode_batch(text, add_special_tokens=False)
            return {"input_ids": [each.ids for each in batch], "offset_mapping": [each.offsets for each in batch]}
        if isinstance(text, list):
            return {"input_ids": [each.ids for each in self._backend.encode_batch_fast(text, add_special_tokens=False)]}
        encoding = self._backend.encode(text, pair)
        segments = {"token_type_ids": encoding.type_ids} if self._has_segments else {}
        return {"input_ids": encoding.ids, "special_tokens_mask": encoding.special_tokens_mask, **segments}


class OnnxEngine:
    """Threads may share it. `workers` is the number of such models that share the CPU."""

    def __init__(self, path: Path, max_length: int, workers: int = 1) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = max(1, usable_cores() // workers)
        options.log_severity_level = 4  # its errors are raised too
        options.enable_mem_pattern = False  # it would keep a plan for every shape that it sees
        options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores to the HTTP server
        self._is_int8 = path.name == GRAPHS["int8"]
        # Idle threads sleep between steps, but int8's steps are so short that to wake them would cost more.
        options.add_session_config_entry("session.intra_op.allow_spinning", "1" if self._is_int8 else "0")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._inputs = {each.name for each in self._session.get_inputs()}
        padding = self._session.get_modelmeta().custom_metadata_map
        self._pad_id = int(padding["pad_token_id"])
        self._pads_left = padding["padding_side"] == "left"
        self._max_length = max_length

    def __call__(self, tokens: Tokens) -> ModelOutputs:
        logits, *features = self._outputs(tokens.each_window())
        if tokens.target_positions is not None:
            logits = logits[tokens.flat_positions()]
        return ModelOutputs(logits, *features)

    def _outputs(self, tokens: Tokens) -> list[Matrix]:
        """Each of the graph's outputs, for all rows. One that is by token has the rows' tokens end to end."""
        widths = [len(ids) for ids in tokens.token_ids]
        if self._is_int8:
            widths = [min(padded_length(width), self._max_length) for width in widths]
        batches = list(_batches(widths, 0 if self._is_int8 else PADDING_TOKENS))
        outputs = [self._run(tokens, batch, widths[batch[0]]) for batch in batches]
        order = np.argsort(np.concatenate(batches))

        def joined(parts: Sequence[Matrix]) -> Matrix:
            if parts[0].ndim == 2:
                return np.concatenate(parts)[order]
            padded = [row for part in parts for row in part]
            rows = zip((padded[index] for index in order), map(len, tokens.token_ids), strict=True)
            return np.concatenate([row[-length:] if self._pads_left else row[:length] for row, length in rows])

        return list(map(joined, zip(*outputs, strict=True)))

    def _run(self, tokens: Tokens, batch: list[int], width: int) -> list[Matrix]:
        def grid(rows: Sequence[Indices], filler: int) -> Indices:
            return pad(rows, filler, width, self._pads_left)

        ids = [tokens.token_ids[row] for row in batch]
        inputs = {"input_ids": grid(ids, self._pad_id), "attention_mask": grid(list(map(np.ones_like, ids)), 0)}
        if tokens.segment_ids is not None:
            inputs["token_type_ids"] = grid([tokens.segment_ids[row] for row in batch], 0)
        return self._session.run(None, {name: inputs[name] for name in self._inputs})


def _batches(widths: Sequence[int], most_padding: int) -> Iterator[list[int]]:
    """Of rows, each with its widest first."""
    batch = list[int]()
    padding = 0
    for row in sorted(range(len(widths)), key=widths.__getitem__, reverse=True):
        width = widths[batch[0] if batch else row]
        padding += width - widths[row]
        if batch and (padding > most_padding or (len(batch) + 1) * width > PASS_TOKENS):
            yield batch
            batch = []
            padding = 0
        batch.append(row)
    yield batch


def padded_length(length: int) -> int:
    """It depends on the row alone. Padding changes the last bits of a sum, and int8's rounding would magnify that."""
    step = max(4, 2 ** length.bit_length() // 16)
    return -(-length // step) * step
