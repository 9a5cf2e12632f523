"""How many operations one update dispatches on a GPU, beside the stock model's: part of `make bench`.

On short texts a GPU spends its time waiting for these launches. Without a GPU, the tests' simulated one is used.
"""

import argparse
import io
import os
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from running import write_rows
from speed import SHAPES, WORKLOADS, draw_rows, save_random_model
from torch.utils._python_dispatch import TorchDispatchMode

from bertsmith.cli import main as bertsmith
from bertsmith.training.step import TrainStep

UPDATES, WORKLOAD = 6, WORKLOADS["short"]


class Operations(TorchDispatchMode):
    """Counts all but views, which launch nothing."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func.namespace == "aten" and func.__name__ != "_unsafe_view.default":
            self.counts[func.__name__] += 1
        return func(*args, **(kwargs or {}))


def count_ours(data, model, optimizer, precision):
    """From the start of one update to that of the next, so that the loop's own bookkeeping counts too."""
    update, operations, totals = TrainStep.update, Operations(), []

    def counted(*arguments):
        if not totals:
            operations.__enter__()
        totals.append(operations.counts.copy())
        if len(totals) == UPDATES:
            operations.__exit__(None, None, None)
        return update(*arguments)

    TrainStep.update = counted
    flags = ["--model-name", model, "--optimizer-type", optimizer, "--precision", precision, "--processes", 1]
    flags += ["--max-steps", UPDATES, "--train-size", 1, "--head-init", "random"]
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        if bertsmith([str(word) for word in ("train", data, "--out", out, *flags)]):
            sys.exit(1)
    TrainStep.update = update
    return [after - before for before, after in pairwise(totals)]


def count_stock(rows, folder, precision):
    """The Trainer's update: autocast, the model's own loss, clipping and fused AdamW."""
    labels, counts = sorted({label for _, label in rows}), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"num_labels": len(labels), "use_kernels": False}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options)
    optimizer = torch.optim.AdamW(model.to("cuda").train().parameters(), fused=True)
    for start in range(0, len(rows), WORKLOAD.batch):
        texts, names = zip(*rows[start : start + WORKLOAD.batch], strict=True)
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        inputs["labels"] = torch.tensor([labels.index(name) for name in names])
        with Operations() as operations:
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                loss = model(**inputs.to("cuda")).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        counts.append(operations.counts)
    return counts


def simulate_gpu():
    os.environ["SIMULATED_GPUS"] = "1 A10G"
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import cuda

    cuda.install()
    # On a GPU, attention is one operation with its dropout. On a CPU it is one only without.
    cuda.wrap(torch.nn.functional, "scaled_dot_product_attention")(
        lambda original, *args, **kwargs: original(*args[:4], **kwargs | {"dropout_p": 0.0})
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="random-small")
    parser.add_argument("--details", action="store_true", help="also list the operations by name")
    options, rows = parser.parse_args(), draw_rows(WORKLOAD, None, UPDATES * WORKLOAD.batch)
    transformers.logging.set_verbosity_error()
    width, layers = SHAPES[options.model]
    if is_simulated := not torch.cuda.is_available():
        simulate_gpu()
        # The count depends on the layers alone, and a CPU without AVX-512 takes minutes over wide ones in bf16.
        width = 48
    print(f"\nOperations an update: {options.model}, {'simulated ' * is_simulated}{torch.cuda.get_device_name()}\n")
    print("| Precision | bertsmith, AdamW | bertsmith, LAMB | Stock model, AdamW |", "|" + " --- |" * 4, sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(model := Path(folder, "model"), width, layers, rows)
        data = write_rows(Path(folder, "rows.csv"), rows)
        for precision in ("bf16", "fp32"):
            runs = [count_ours(data, model, optimizer, precision) for optimizer in ("adamw", "lamb")]
            runs.append(count_stock(rows, model, precision))
            # The first update also makes the optimizer's state.
            medians = [statistics.median_high(counts.total() for counts in run[1:]) for run in runs]
            print(f"| {precision} | {' | '.join(f'{median:,}' for median in medians)} |", flush=True)
            for run in runs if options.details else ():
                print(dict(run[-1].most_common()))


if __name__ == "__main__":
    main()
