"""How much of a file a batch transform should send at once, going by a trial of this model on this machine."""

import json
import os
import time

from bertsmith.data.rows import Example
from bertsmith.models.manifest import Manifest
from bertsmith.serving.batcher import Batcher
from bertsmith.serving.options import ServerOptions

CHUNK_SECONDS = 400  # SageMaker gives a batch transform's request 600
CPU_CHUNK_MB = 1
GPU_CHUNK_MB = 6
TRIAL_TEXT = "The parcel that I ordered has not come yet"
LONG_TRIAL_REPEATS = 128  # three windows of 512 tokens


def execution_parameters(
    batcher: Batcher, manifest: Manifest, options: ServerOptions, rows: int, on_gpu: bool
) -> dict[str, object]:
    """One request at a time keeps a file's header ahead of its rows. `rows` are those of a full batch."""
    trials = [[Example(TRIAL_TEXT)] * rows]
    if manifest.long_text == "windows":  # they overlap, so a long text costs more than as many bytes of short ones
        long = Example(" ".join([TRIAL_TEXT] * LONG_TRIAL_REPEATS))
        trials.append([long] * (8 if on_gpu else 1))
    seconds_per_mb = max(_seconds_per_mb(batcher, examples) for examples in trials)
    most = min(GPU_CHUNK_MB if on_gpu else CPU_CHUNK_MB, options.payload_bytes / 2**20)
    chunk_mb = int(min(CHUNK_SECONDS / seconds_per_mb, most))

    strategy = "MULTI_RECORD" if chunk_mb else "SINGLE_RECORD"  # a chunk cannot be smaller than 1 MB
    # The SDK's local mode, which shows by its capital T, refuses the spelling that the service documents.
    if os.environ.get("SAGEMAKER_BATCH") == "True":
        strategy = strategy.title().replace("_", "")
    return {"MaxConcurrentTransforms": 1, "BatchStrategy": strategy, "MaxPayloadInMB": chunk_mb or 1}


def _seconds_per_mb(batcher: Batcher, examples: list[Example]) -> float:
    start = time.perf_counter()
    batcher.submit(examples, lambda _, prediction: json.dumps(prediction)).result()
    return (time.perf_counter() - start) * 2**20 / sum(len(example.text) for example in examples)
