"""Running bertsmith's commands, each in a real process of its own."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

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


def run(*arguments, env=None, before=None, **settings):
    """`before` is a function to call first in that process, to plant a fault."""
    with tempfile.TemporaryDirectory() as folder:
        words = [*map(str, arguments), *flags(**settings)]
        process = forks.Process(
            target=_main, args=(words, {key: str(value) for key, value in (env or {}).items()}, folder, before)
        )
        process.start()
        process.join(PATIENCE)
        process.kill()
        return Result(process.exitcode, *(Path(folder, name).read_text() for name in ("1", "2")))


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


def _main(arguments, env, folder, before):
    os.environ.update(env)
    if before:
        before()
    for descriptor in (1, 2):
        os.dup2(os.open(Path(folder, str(descriptor)), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(main(arguments))
