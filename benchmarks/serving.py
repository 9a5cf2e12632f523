"""Each engine beside the transformers pipeline, on BANKING77's test rows: `make bench-serving`."""

import argparse
import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, cycle, islice, takewhile
from pathlib import Path

import psutil
from running import MINILM, RELEASE, ROOT, code_at, print_header, read_rows, run, run_bertsmith, using, write_rows

ENGINES = ("torch", "onnx", "int8")
PIPELINE = Path(__file__).with_name("pipeline.py")
ROUNDS = 5  # the programs take turns, so that a slow minute of the machine falls on all of them


@dataclass(frozen=True)
class Turn:
    """One start of a server."""

    start_up: float
    memory_mb: float
    latencies: list[float]  # these three are with 16 clients
    seconds: float
    cpu_seconds: float
    alone_per_second: float
    lost: int


def compare_files(model, rows, folder, repeats):
    """Start-up is what the same command takes for a file of one row."""
    files = [write_rows(folder / f"{len(each)}.csv", each) for each in (rows[:1], rows)]
    commands = {"pipeline": [PIPELINE, model / "model_out", "--file"]}
    commands |= {engine: ["-m", "bertsmith", "predict", "--engine", engine, model] for engine in ENGINES}
    seconds = {(name, file): [] for name in commands for file in files}
    for _ in range(repeats):
        for name, file in seconds:
            start = time.perf_counter()
            run([*commands[name], file], {"out": folder / f"{name}.jsonl"})
            seconds[name, file].append(time.perf_counter() - start)
    print_header("A file", "Rows a second", "Whole command, seconds", "Of which start-up", "Accuracy")
    for name in commands:
        start_up, whole = (statistics.median(seconds[name, file]) for file in files)
        answers = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
        labels = [each[0]["label"] if name == "pipeline" else each["labels"][0] for each in answers]
        accuracy = statistics.fmean(label == row[1] for label, row in zip(labels, rows, strict=True))
        print(f"| {name} | {len(rows) / (whole - start_up):,.0f} | {whole:.1f} | {start_up:.1f} | {accuracy:.2%} |")


@contextmanager
def server(model, name):
    """Yields its port, its process, and the seconds that it took to its first answer."""
    command = [PIPELINE, model / "model_out"] if name == "pipeline" else ["-m", "bertsmith", "serve", model]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command, start = [*command, "--port", port, *["--engine", name] * (name in ENGINES)], time.perf_counter()
    with subprocess.Popen(map(str, [sys.executable, *command]), stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    ask(port, ["My card has not come"])
                    break
                time.sleep(0.02)
            yield port, psutil.Process(process.pid), time.perf_counter() - start
        finally:
            process.terminate()


def memory_mb(process):
    return process.memory_info().rss / 1e6


def cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


def ask(port, texts):
    """One text a request, on one connection. Returns the seconds of each that was answered."""
    connection, latencies = http.client.HTTPConnection("127.0.0.1", port), []
    for text in texts:
        start, body = time.perf_counter(), json.dumps({"inputs": [text]}).encode()
        connection.request("POST", "/invocations", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if len(json.loads(response.read())) == 1 and response.status == 200:
            latencies.append(time.perf_counter() - start)
    return latencies


def load(port, texts, clients):
    """Returns the seconds in all, and those of each request that was answered."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        shares = list(pool.map(ask, [port] * clients, (texts[index::clients] for index in range(clients))))
    return time.perf_counter() - start, [latency for share in shares for latency in share]


def percentiles(latencies):
    cuts = statistics.quantiles(latencies, n=100)
    return f"{1000 * cuts[49]:.0f} | {1000 * cuts[98]:.0f}"


def take_turn(model, name, texts):
    alone = texts[: len(texts) // 5]
    with server(model, name) as (port, process, start_up):
        at_start = memory_mb(process)
        load(port, texts[:100], 16)
        before = cpu_seconds(process)
        seconds, latencies = load(port, texts, 16)
        used = cpu_seconds(process) - before
        alone_seconds, answered = load(port, alone, 1)
    lost = len(texts) + len(alone) - len(latencies) - len(answered)
    return Turn(start_up, at_start, latencies, seconds, used, len(answered) / alone_seconds, lost)


def compare_endpoints(model, servers, texts, requests):
    """`servers` has each one's engine, and the folder of its code."""
    turns = {title: [] for title in servers}
    stream = cycle(texts)
    for _ in range(ROUNDS):
        sent = list(islice(stream, requests // ROUNDS))
        for title, (name, code) in servers.items():
            with using(code):
                turns[title].append(take_turn(model, name, sent))
    loaded = ("16 clients: requests a second", "For each CPU second", "p50, ms", "p99, ms")
    print_header("An endpoint", "Start-up, s", "MB", *loaded, "One client", "Lost")
    for title, own in turns.items():
        latencies = [latency for turn in own for latency in turn.latencies]
        cells = [
            f"{statistics.median(turn.start_up for turn in own):.1f}",
            f"{statistics.median(turn.memory_mb for turn in own):.0f}",
            f"{len(latencies) / sum(turn.seconds for turn in own):.0f}",
            f"{len(latencies) / sum(turn.cpu_seconds for turn in own):.0f}",
            percentiles(latencies),
            f"{statistics.median(turn.alone_per_second for turn in own):.0f}",
            str(sum(turn.lost for turn in own)),
        ]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def mixed_load(model, texts):
    """48 clients send tiny requests for as long as 16 others take to send ten texts of 5.8 MB each."""
    huge, done = (" ".join(texts) * 40)[:5_800_000], threading.Event()

    def tiny_client(port):
        numbers = takewhile(lambda _: not done.is_set(), sent := count())
        return ask(port, (texts[number % len(texts)] for number in numbers)), next(sent) - 1

    print_header(
        "Mixed load", "Tiny requests", "p50, ms", "p99, ms", "Huge requests", "p50, ms", "p99, ms", "Lost", "MB"
    )
    with server(model, "onnx") as (port, process, _):
        for _ in range(3):
            done.clear()
            with ThreadPoolExecutor(48) as pool:
                tiny = [pool.submit(tiny_client, port) for _ in range(48)]
                large = load(port, [huge] * 160, 16)[1]
                done.set()
            small = [latency for each in tiny for latency in each.result()[0]]
            lost = 160 - len(large) + sum(each.result()[1] for each in tiny) - len(small)
            rows = f"{len(small)} | {percentiles(small)} | {len(large)} | {percentiles(large)}"
            print(f"| onnx | {rows} | {lost} | {memory_mb(process):.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds banking77/")
    parser.add_argument("--model", type=Path, help="one that --commit trained with --quantize true; default: a new one")
    parser.add_argument(
        "--runs", nargs="+", default=["file", "endpoint", "mixed"], choices=["file", "endpoint", "mixed"]
    )
    parser.add_argument("--commit", default=RELEASE, help="whose server to compare with; it trains the model too")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = read_rows(options.data / "banking77/test.csv", "text", "category")
    with tempfile.TemporaryDirectory() as name:
        folder, texts = Path(name), [text for text, _ in rows]
        earlier = code_at(options.commit, folder)
        if not options.model:
            train = options.data / "banking77/train.csv"
            with using(earlier):
                run_bertsmith(train, out=folder, model_name=MINILM, label_col="category", epochs=0, quantize=True)
        model = options.model or folder / "model"
        if "file" in options.runs:
            compare_files(model, rows, folder, options.repeats)
        if "endpoint" in options.runs:
            servers = {name: (name, ROOT / "code") for name in ("pipeline", *ENGINES)}
            servers |= {f"{name} at {options.commit}": (name, earlier) for name in ("onnx", "int8")}
            compare_endpoints(model, servers, texts, options.requests)
        if "mixed" in options.runs:
            mixed_load(model, texts)


if __name__ == "__main__":
    main()
