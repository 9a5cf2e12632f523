"""What workers tell their launcher, as files in the scratch folder."""

import json
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from bertsmith import stopping
from bertsmith.faults import JobError
from bertsmith.training.launching.timing import TICK_SECONDS

JOB = "job.json"
# What a replica sees when another one dies.
LOST_PEER = (
    *("Connection closed by peer", "Connection reset by peer", "remote process exited", "Broken pipe"),
    *("DistNetworkError", "Application timeout caused pair closure"),
)


def post_pulse(folder: Path, rank: int) -> None:
    (folder / f"pulse-{rank}").touch()


class Pulses:
    """Counts looks and not seconds, so that a suspended laptop does not wake to a failed job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[Path, tuple[int, int]] = {}  # the last pulse, and the looks since

    def __len__(self) -> int:
        return len(self._seen)

    def silent_for(self, seconds: float) -> int | None:
        for path in self._folder.glob("pulse-*"):
            pulse, (last, looks) = path.stat().st_mtime_ns, self._seen.get(path, (0, 0))
            self._seen[path] = (pulse, looks + 1 if pulse == last else 0)
        silent = (path for path, (_, looks) in self._seen.items() if looks * TICK_SECONDS > seconds)
        return next((int(path.name.removeprefix("pulse-")) for path in silent), None)


def post_ending(folder: Path, rank: int, ending: JobError) -> None:
    # After a stop, the leader knows best what was saved.
    order = rank if isinstance(ending, stopping.Stopped) else time.time()
    with suppress(OSError):  # on a full disk, the exit status must do
        draft = folder / f"ending-{rank}.draft"
        draft.write_text(json.dumps([order, str(ending), ending.status]))
        draft.rename(draft.with_suffix(".json"))


def is_lost_peer(message: str) -> bool:
    return any(symptom in message for symptom in LOST_PEER)


def cause_of_failure(folder: Path, exit_codes: Mapping[int, int], verdict: JobError | None) -> JobError:
    """`exit_codes` are the failed workers', and negative for a signal. `verdict` is why the launcher killed them."""
    posted = sorted(json.loads(path.read_text()) for path in folder.glob("ending-*.json"))
    endings = [JobError(message, status) for _, message, status in posted]
    if cause := next((ending for ending in endings if not is_lost_peer(str(ending))), verdict):
        return cause
    for rank, code in exit_codes.items():
        if code - 128 in stopping.SIGNALS or (-code in stopping.SIGNALS and stopping.requested()):
            stopping.request(code - 128)
            return stopping.Stopped("Run the same job again to resume.")
        if code < 0:
            name = signal.Signals(-code).name
            advice = " The host may be out of memory: lower train_batch_size or processes." * (name == "SIGKILL")
            return JobError(f"Error: Replica {rank} was killed by {name}.{advice}")
    rank, code = next(iter(exit_codes.items()))
    return endings[0] if endings else JobError(f"Error: Replica {rank} exited with status {code}. The log may say why.")
