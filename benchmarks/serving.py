"""`predict` and the endpoint beside the transformers pipeline, on BANKING77's test rows: `make bench-serving`."""

import argparse
import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
from running import read_rows, run, run_bertsmith, write_rows

CLIENTS = 16
PIPELINE = Path(__file__).with_name("pipeline.py")


def compare_files(model, rows, folder, repeats):
    """Start-up is what the same command takes for a file of one row."""
    files, out = [write_rows(folder / f"{len(each)}.csv", each) for each in (rows[:1], rows)], folder / "out.jsonl"
    commands = {
        "bertsmith predict": ["-m", "bertsmith", "predict", model],
        "pipeline, batch 32": [PIPELINE, model / "model_out", "--file"],
    }
    seconds = {(name, file): [] for name in commands for file in files}
    for _ in range(repeats):
        for name, file in seconds:
            start = time.perf_counter()
            run([*commands[name], file], {"out": out})
            seconds[name, file].append(time.perf_counter() - start)
    print("| | Whole command, seconds | Of which start-up | Rows a second |", "|" + " --- |" * 4, sep="\n")
    for name in commands:
        start_up, whole = (statistics.median(seconds[name, file]) for file in files)
        print(f"| {name} | {whole:.1f} | {start_up:.1f} | {len(rows) / (whole - start_up):,.0f} |", flush=True)


@contextmanager
def server(command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen(map(str, [sys.executable, *command, "--port", port]), stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()


def load(port, texts):
    """One text a request. Returns the seconds in all, and those of each request that was answered."""

    def client(share):
        connection, latencies = http.client.HTTPConnection("127.0.0.1", port), []
        for text in share:
            start, body = time.perf_counter(), json.dumps({"inputs": [text]}).encode()
            connection.request("POST", "/invocations", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if len(json.loads(response.read())) == 1 and response.status == 200:
                latencies.append(time.perf_counter() - start)
        return latencies

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        shares = list(pool.map(client, (texts[index::CLIENTS] for index in range(CLIENTS))))
    return time.perf_counter() - start, [latency for share in shares for latency in share]


def compare_endpoints(model, texts, requests):
    commands = {"bertsmith serve": ["-m", "bertsmith", "serve", model], "pipeline": [PIPELINE, model / "model_out"]}
    print("\n| | Requests a second | p50, ms | p99, ms | Lost | MB after each fifth |", "|" + " --- |" * 6, sep="\n")
    for name, command in commands.items():
        with server(command) as (port, process):
            load(port, texts[:200])
            stream, seconds, latencies, memory = cycle(texts), 0.0, [], []
            for _ in range(5):
                taken, answered = load(port, list(islice(stream, requests // 5)))
                seconds, latencies = seconds + taken, latencies + answered
                memory.append(f"{process.memory_info().rss / 1e6:.0f}")
        cuts = statistics.quantiles(latencies, n=100)
        speed = f"{len(latencies) / seconds:.0f} | {1000 * cuts[49]:.0f} | {1000 * cuts[98]:.0f}"
        print(f"| {name} | {speed} | {requests // 5 * 5 - len(latencies)} | {', '.join(memory)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds banking77/")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = read_rows(options.data / "banking77/test.csv", "text", "category")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run_bertsmith(options.data / "banking77/train.csv", out=folder, label_col="category", epochs=0)
        compare_files(folder / "model", rows, folder, options.repeats)
        compare_endpoints(folder / "model", [text for text, _ in rows], options.requests)


if __name__ == "__main__":
    main()
