"""What only a real GPU can tell: `make bench-gpu`. The weights and texts are random, so it downloads nothing.

batches: tokens a second against the size of an update, with eager passes, CUDA graphs and torch.compile.
predict: rows a second in fp32, and in half precision.
lora: the memory that a decoder of 7 billion weights trains in. It needs 64 GB of the host's memory.
"""

import argparse
import io
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers
from running import write_rows
from speed import SHAPES, WORKLOADS, draw_rows, save_random_model

import bertsmith
from bertsmith.cli import main as command
from bertsmith.models.packed import graphs
from bertsmith.training import run  # noqa: F401  so that no fork has to import it

MODES = ("eager", "graphs", "compile")
UPDATES, EPOCHS = 40, 4  # the last epoch is timed
A10G_BYTES = 21 * 2**30  # of its 22.5 GiB, CUDA itself takes up to 1.5


def forked(function, *arguments):
    """This process never starts CUDA, so each fork has the GPU afresh."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


class Enough(BaseException):
    """Ends a job before its export."""


class LogUntil(io.StringIO):
    def __init__(self, start):
        super().__init__()
        self._start = start

    def write(self, text):
        written = super().write(text)
        if text.startswith(self._start):
            raise Enough
        return written


def train(data, out, until="\0", **settings):
    settings = {"out": out, "train_size": 1, "head_init": "random", "processes": 1} | settings
    flags = [word for key, value in settings.items() for word in ("--" + key.replace("_", "-"), str(value))]
    with redirect_stdout(LogUntil(until)) as log:
        try:
            status = command(["train", str(data), *flags])
        except Enough:
            status = 0
    if status or "is not used" in log.getvalue():
        sys.exit(log.getvalue())
    return log.getvalue()


def last_value(log, name):
    return float(re.findall(rf"\b{name}=([^;]+);", log)[-1])


def time_updates(folder, batch_size, mode):
    if mode == "eager":
        graphs.MAX_LAYOUTS = 0
    settings = {"model_name": folder / "model", "global_batch_size": batch_size, "compile": mode == "compile"}
    start = time.perf_counter()
    log = train(folder / "rows.csv", folder / "out", f"epoch={EPOCHS};", epochs=EPOCHS, **settings)
    rate, memory = last_value(log, "tokens_per_second"), torch.cuda.max_memory_reserved() / 1e6
    return f"{rate / 1e3:,.0f}k, {memory:,.0f} MB, {time.perf_counter() - start:.0f} s"


def batches(options, folder):
    print("| Model | Tokens an update |", " | ".join(options.modes), "|")
    for name in options.models:
        rows = draw_rows(WORKLOADS["short"], None, UPDATES * max(options.batch_sizes))
        forked(save_random_model, folder / "model", *SHAPES[name], rows)
        for batch_size in options.batch_sizes:
            write_rows(folder / "rows.csv", rows[: UPDATES * batch_size])
            tokens = batch_size * statistics.mean(len(text.split()) + 2 for text, _ in rows)
            cells = [forked(time_updates, folder, batch_size, mode) for mode in options.modes]
            print(f"| {name} | {tokens:,.0f} |", " | ".join(cells), "|", flush=True)


def time_predictions(model, texts):
    predictor, cells, expected = bertsmith.Predictor(model), [], None
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                scores = torch.tensor([each["scores"]["a"] for each in predictor.predict(texts)])
            seconds.append(time.perf_counter() - start)
        expected = scores if expected is None else expected
        cells.append(
            f"{len(texts) / statistics.median(seconds[1:]):,.0f} (off by {(scores - expected).abs().max():.0e})"
        )
    return cells


def predict(options, folder):
    print("| Model | Texts | fp32 | fp16 | bf16 |")
    workloads = {"short": draw_rows(WORKLOADS["short"], None, 4096), "long": draw_rows(WORKLOADS["long"], None, 512)}
    data = write_rows(folder / "rows.csv", workloads["long"][:64])
    for name in options.models:
        forked(save_random_model, folder / "model", *SHAPES[name], workloads["long"])
        forked(train_briefly, data, folder / name, folder / "model")
        for kind, rows in workloads.items():
            cells = forked(time_predictions, folder / name / "model", [text for text, _ in rows])
            print(f"| {name} | {kind} |", " | ".join(cells), "|", flush=True)


def train_briefly(data, out, model):
    train(data, out, model_name=model, max_steps=1, max_seq_length=512, long_text="truncate")


def save_decoder(folder, rows):
    save_random_model(folder, 48, 1, rows)  # for its tokenizer
    (folder / "model.safetensors").unlink()
    with torch.device("cuda"):
        transformers.AutoModel.from_config(transformers.MistralConfig(), dtype=torch.bfloat16).save_pretrained(folder)


def train_decoder(folder):
    torch.cuda.set_per_process_memory_fraction(min(1.0, A10G_BYTES / torch.cuda.mem_get_info()[1]))
    settings = {"lora_rank": 16, "gradient_checkpointing": True, "train_batch_size": 4, "global_batch_size": 32}
    settings |= {"model_name": folder / "model", "max_seq_length": 512, "long_text": "truncate", "train_size": 0.75}
    log = train(folder / "rows.csv", folder / "out", "epoch=1;", epochs=1, **settings)
    return f"{log}\nThe allocator held {torch.cuda.max_memory_reserved() / 1e9:.1f} GB."


def lora(options, folder):
    rows = draw_rows(WORKLOADS["long"], None, 128)
    write_rows(folder / "rows.csv", rows)
    forked(save_decoder, folder / "model", rows)
    print(forked(train_decoder, folder))


def main():
    parts = {"batches": batches, "predict": predict, "lora": lora}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32, 128, 256, 512, 1024])
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
