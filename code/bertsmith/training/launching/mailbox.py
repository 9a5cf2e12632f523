"""What a launcher and its workers tell each other, as files in the scratch folder."""

import json
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from bertsmith import stopping
from bertsmith.faults import JobError
from bertsmith.training.launching.timing import TICK_SECONDS

JOB, STOP = "job.json", "stop"
# What a replica sees when another one dies.
LOST_PEER = (
    *("Connection closed by peer", "Connection reset by peer", "remote process exited", "Broken pipe"),
    *("DistNetworkError", "Application timeout caused pair closure"),
)


def post_stop(folder: Path, number: int) -> None:
    _post(folder / STOP, number)


def posted_stop(folder: Path) -> int:
    return int((folder / STOP).read_text()) if (folder / STOP).exists() else 0


def post_pulse(folder: Path, rank: int) -> None:
    (folder / f"pulse-{rank}").touch()


class Pulses:
    """Counts looks and not seconds, so that a suspended laptop does not wake to a failed job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[Path, tuple[int, int]] = {}  # the last pulse, and the looks since

    def silent_for(self, seconds: float) -> int | None:
        for path in self._folder.glob("pulse-*"):
            pulse, (last, looks) = path.stat().st_mtime_ns, self._seen.get(path, (0, 0))
            self._seen[path] = (pulse, looks + 1 if pulse == last else 0)
        silent = (path for path, (_, looks) in self._seen.items() if looks * TICK_SECONDS > seconds)
        return next((int(path.name.removeprefix("pulse-")) for path in silent), None)


def post_ending(folder: Path, sender: object, ending: JobError) -> None:
    _post(folder / f"ending-{sender}.json", {"time": time.time(), "message": str(ending), "status": ending.status})


def is_lost_peer(message: str) -> bool:
    return any(symptom in message for symptom in LOST_PEER)


def outcome(folder: Path, exit_codes: Mapping[int, int]) -> JobError | None:
    """The cause, and not its consequences. `exit_codes` are by rank, and negative for a signal."""
    endings = sorted((json.loads(path.read_text()) for path in folder.glob("ending-*.json")), key=lambda e: e["time"])
    if not exit_codes and (leaders := folder / "ending-0.json").exists():
        endings = [json.loads(leaders.read_text())]  # after a stop, it knows best what was saved
    for ending in endings:
        if not is_lost_peer(ending["message"]):
            return JobError(ending["message"], ending["status"])
    for rank, code in exit_codes.items():
        if -code in stopping.SIGNALS and stopping.requested():
            return stopping.Stopped()  # it came before the worker could listen
        if code < 0:
            name = signal.Signals(-code).name
            advice = " The host may be out of memory: lower train_batch_size or processes." * (name == "SIGKILL")
            return JobError(f"Error: Replica {rank} was killed by {name}.{advice}")
    if endings:
        return JobError(endings[0]["message"])
    for rank, code in exit_codes.items():
        return JobError(f"Error: Replica {rank} exited with status {code}. The log above may say why.")
    return None


def _post(path: Path, content: object) -> None:
    """Only the first word counts, and nobody sees half of it."""
    if not path.exists():
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(content))
        draft.rename(path)
