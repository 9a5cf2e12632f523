"""Time and memory up to the first update, as the data grows: `make bench-scale`.

Memory is the peak of the whole process tree's proportional set size, so pages that replicas share count once.
Needs Linux.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

SAMPLE = Path(__file__).parents[1] / "local_test/ml/input/data/training/train.csv"


def write_rows(path: Path, count: int) -> None:
    """Each text is two of the sample's messages and a number, so that none repeats."""
    with SAMPLE.open(newline="", encoding="utf-8") as file:
        sample = list(csv.reader(file))[1:]
    rng = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for number in range(count):
            (text, label), (more, _) = rng.choices(sample, k=2)
            writer.writerow([f"{text} {more} Order {number}", label])


def tree_memory(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def measure(data: Path, model: str, processes: int) -> tuple[float, float]:
    """Seconds to the first update, and the peak in MB until then."""
    settings = ["--model-name", model, "--processes", str(processes), "--logging-steps", "1", "--head-init", "random"]
    out = tempfile.mkdtemp(dir=data.parent)  # a new one, or the job would resume
    command = [sys.executable, "-m", "bertsmith", "train", str(data), "--out", out, *settings]
    start, updated, peak = time.perf_counter(), threading.Event(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:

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
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 100_000, 1_000_000])
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    options = parser.parse_args()
    print("| Rows | File, MB | Replicas | Seconds | Peak, MB |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for count in options.rows:
            write_rows(data := Path(folder, "rows.csv"), count)
            for processes in (1, 2):
                seconds, peak = measure(data, options.model, processes)
                size = data.stat().st_size / 1e6
                print(f"| {count:,} | {size:.0f} | {processes} | {seconds:.1f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
