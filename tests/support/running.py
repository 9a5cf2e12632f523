"""Running bertsmith's commands, each in a real process of its own."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from bertsmith.cli import main

COMMAND = [sys.executable, "-m", "bertsmith"]
PATIENCE = 240

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["support.warm"])


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    def ok(self):
        assert self.status == 0, self.stdout + self.stderr
        return self

    def refused(self, *phrases):
        assert self.status == 2, self.stdout + self.stderr
        assert "Traceback" not in self.stderr
        for phrase in phrases:
            assert phrase in self.stderr
        return self

    def values(self, metric):
        """What SageMaker's regex for this metric would capture."""
        return [float(value) for value in re.findall(rf"\b{metric}=([0-9.eE+-]+);", self.stdout)]


def flags(**settings):
    encoded = {key: json.dumps(value) if isinstance(value, list) else str(value) for key, value in settings.items()}
    return [word for key, value in encoded.items() for word in ("--" + key.replace("_", "-"), value)]


class Running:
    """A command in the background."""

    def __init__(self, arguments, env, before, folder):
        self._logs = [Path(folder, name) for name in ("1", "2")]
        for log in self._logs:
            log.touch()
        self._process = forks.Process(target=_main, args=(arguments, env, folder, before))
        self._process.start()
        self.pid, self.is_alive = self._process.pid, self._process.is_alive

    def log(self):
        return self._logs[0].read_text()

    def wait_for(self, phrase):
        deadline = time.monotonic() + PATIENCE
        while phrase not in self.log():
            assert self._process.is_alive() and time.monotonic() < deadline, self.end()
            time.sleep(0.01)
        return self

    def worker(self, local_rank):
        children = psutil.Process(self._process.pid).children()
        return next(child for child in children if child.environ().get("LOCAL_RANK") == str(local_rank))

    def send(self, number):
        os.kill(self._process.pid, number)
        return self

    def end(self, patience=0):
        self._process.join(patience)
        self._process.kill()
        return Result(self._process.exitcode, *(log.read_text() for log in self._logs))

    def result(self):
        return self.end(PATIENCE)


@contextmanager
def running(*arguments, env=None, before=None, **settings):
    """`before` is a function to call first in that process, to plant a fault."""
    words, env = [*map(str, arguments), *flags(**settings)], {key: str(value) for key, value in (env or {}).items()}
    with tempfile.TemporaryDirectory() as folder:
        command = Running(words, env, before, folder)
        try:
            yield command
        finally:
            command.end()


def run(*arguments, **options):
    with running(*arguments, **options) as command:
        return command.result()


def run_cold(*arguments, env=None, command=COMMAND, cwd=None, **settings):
    """In a new interpreter, where imports and environment variables are the command's own."""
    done = subprocess.run(
        [*map(str, (*command, *arguments)), *flags(**settings)],
        env=os.environ | {key: str(value) for key, value in (env or {}).items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    return Result(done.returncode, done.stdout, done.stderr)


def check(data, **settings):
    result = run("check", data, "--json", **settings)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.status == (0 if report["ok"] else 2)
    return report


def predict(model, file, **options):
    return [
        json.loads(line) for line in run("predict", model, file, format="jsonl", **options).ok().stdout.split("\n")[:-1]
    ]


def _main(arguments, env, folder, before):
    os.environ.update(env)
    if before:
        before()
    for descriptor in (1, 2):
        os.dup2(os.open(Path(folder, str(descriptor)), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(main(arguments))
