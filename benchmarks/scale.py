"""Time and memory up to the first update, as the data grows: `make bench-scale`.

Memory is the peak of the whole process tree's proportional set size, so pages that replicas share count once.
Needs Linux. To compare with another commit, check it out in a folder and give that as --against.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "local_test/ml/input/data/training/train.csv"


def write_rows(folder: Path, count: int, files: int) -> None:
    """Each text is two of the sample's messages and a number, so that none repeats."""
    with SAMPLE.open(newline="", encoding="utf-8") as file:
        sample = list(csv.reader(file))[1:]
    rng = random.Random(0)
    folder.mkdir()
    for part in range(files):
        with (folder / f"part-{part}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["text", "label"])
            for number in range(part, count, files):
                (text, label), (more, _) = rng.choices(sample, k=2)
                writer.writerow([f"{text} {more} Order {number}", label])


def tree_memory(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def measure(checkout: Path, data: Path, model: str, processes: int) -> tuple[float, float]:
    """Seconds to the first update, and the peak in MB until then."""
    settings = ["--model-name", model, "--processes", str(processes), "--logging-steps", "1", "--head-init", "random"]
    out = tempfile.mkdtemp(dir=data.parent)  # a new one, or the job would resume
    command = [sys.executable, "-m", "bertsmith", "train", str(data), "--out", out, *settings]
    start, updated, peak = time.perf_counter(), threading.Event(), 0
    env = os.environ | {"PYTHONPATH": str(checkout.resolve() / "code")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:

        def watch() -> None:
            nonlocal peak
            while not updated.wait(0.2):
                peak = max(peak, tree_memory(psutil.Process(job.pid)))

        watcher = threading.Thread(target=watch)
        watcher.start()
        reached = any(line.startswith("step=1;") for line in job.stdout)
        seconds = time.perf_counter() - start
        updated.set()
        watcher.join()
        peak = max(peak, tree_memory(psutil.Process(job.pid)))
        job.terminate()
        job.communicate()
    if not reached:
        sys.exit("The job ended before its first update.")
    return seconds, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[100, 100_000, 1_000_000, 10_000_000])
    parser.add_argument("--files", type=int, nargs="*", default=[10_000], help="of two rows each")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--against", type=Path, nargs="*", default=[])
    options = parser.parse_args()
    print("| Rows | Files | MB | Replicas | Checkout | Seconds | Peak, MB |", "|" + " --- |" * 7, sep="\n")
    for count, files in [*((count, 1) for count in options.rows), *((2 * files, files) for files in options.files)]:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(data := Path(folder, "data"), count, files)
            size = sum(path.stat().st_size for path in data.iterdir()) / 1e6
            for processes, checkout in product([1, 2] if count <= 1_000_000 else [1], [*options.against, ROOT]):
                seconds, peak = measure(checkout, data, options.model, processes)
                cells = (
                    f"{count:,} | {files:,} | {size:,.0f} | {processes} | {checkout.name} | {seconds:.1f} | {peak:,.0f}"
                )
                print(f"| {cells} |", flush=True)


if __name__ == "__main__":
    main()
