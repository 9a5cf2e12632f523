"""Running a program in a process of its own, with a time for each line of its log."""

import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROOT = Path(__file__).parents[1]
RELEASE = "10af28e"


@dataclass(frozen=True)
class Log:
    lines: list[tuple[float, str]]  # with the seconds since the process was started
    peak_host_mb: float
    host_mb_by_last_epoch: float  # the peak before the export, which needs more than training does

    def when(self, start):
        return next(seconds for seconds, line in self.lines if line.startswith(start))

    def values(self, name):
        return [float(value) for _, line in self.lines for value in re.findall(rf"\b{name}=([^;]+);", line)]

    @property
    def seconds(self):
        return self.lines[-1][0]

    @property
    def model(self):
        """The one that the job chose, and how it was saved."""
        text = "".join(line for _, line in self.lines)
        chosen = re.search(r"The model is (?:\S+/)?(.+), because", text)
        return f"{chosen[1] if chosen else 'no choice'}, {'probe' if 'Saved epoch 0' in text else 'fine-tuned'}"

    @property
    def peak_mb(self):
        return max(self.values("peak_gpu_mb"), default=self.peak_host_mb)

    @property
    def training_peak_mb(self):
        return max(self.values("peak_gpu_mb"), default=self.host_mb_by_last_epoch)


def run_bertsmith(data, **settings):
    with tempfile.TemporaryDirectory() as out:
        return run(["-m", "bertsmith", "train", data], {"out": out, **settings})


def code_at(commit, folder):
    """It needs a git checkout."""
    subprocess.run(["git", "archive", "-o", folder / "code.tar", commit, "code"], cwd=ROOT, check=True)
    subprocess.run(["tar", "-xf", "code.tar"], cwd=folder, check=True)
    return folder / "code"


def using(code):
    """Processes that start in this context import bertsmith from that folder."""
    return mock.patch.dict(os.environ, PYTHONPATH=str(code))


def read_metrics(out):
    return json.loads((out / "results/metrics.json").read_text(encoding="utf-8"))


def run_trainer(data, **options):
    return run([Path(__file__).with_name("trainer.py"), data], options)


def run(command, options, python=sys.executable):
    flags = [word for key, value in options.items() for word in ("--" + key.replace("_", "-"), value)]
    # With several GPUs the Trainer would split each batch among them.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": first_gpu, "TRANSFORMERS_VERBOSITY": "error"}
    words, start = [python, *map(str, [*command, *flags])], time.perf_counter()
    with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        lines, in_training = [], 0.0
        for line in process.stdout:
            lines.append((time.perf_counter() - start, line))
            in_training = peak_so_far(process.pid) if line.startswith("epoch=") else in_training
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("".join(line for _, line in lines))
    return Log(lines, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024), in_training)


def peak_so_far(pid):
    """In MB, on Linux."""
    status = Path(f"/proc/{pid}/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def print_header(*headings):
    print(f"\n| {' | '.join(headings)} |", "|" + " --- |" * len(headings), sep="\n", flush=True)


def read_rows(path, text, label, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return [(row[text], row[label]) for row in csv.DictReader(file, delimiter=delimiter)]


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path
