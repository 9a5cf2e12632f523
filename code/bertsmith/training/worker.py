"""A worker is the process that torchrun starts for each replica, with the scratch folder and the launcher's PID.

It reports to its launcher through files in that folder: a heartbeat, and its error if it fails.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from bertsmith import stopping, variables
from bertsmith.errors import JobError, as_job_error
from bertsmith.job import Job
from bertsmith.process import prepare_process

if TYPE_CHECKING:
    from bertsmith.distributed import Replica

PORT = variables.PORT.read()
JOIN_SECONDS = variables.JOIN_SECONDS.read()  # hosts do not all start at once
SILENCE_SECONDS = variables.SILENCE_SECONDS.read()
TICK_SECONDS = 0.1

JOB = "job.json"
# What a replica sees when another one dies.
LOST_PEER = (
    *("Connection closed by peer", "Connection reset by peer", "remote process exited", "Broken pipe"),
    *("DistNetworkError", "Application timeout caused pair closure"),
)

# A last resort. The launchers notice a lost replica far sooner, and a live one may be busy for minutes.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
EXPORT_TIMEOUT = timedelta(days=7)  # the others wait for the leader, whose slow steps have limits of their own


def post_heartbeat(folder: Path, rank: int) -> None:
    (folder / f"heartbeat-{rank}").touch()


class Heartbeats:
    """Counts polls and not seconds, so that a suspended laptop does not wake to a failed job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[Path, tuple[int, int]] = {}  # the last heartbeat, and the polls since

    def __len__(self) -> int:
        return len(self._seen)

    def silent_for(self, seconds: float) -> int | None:
        for path in self._folder.glob("heartbeat-*"):
            heartbeat = path.stat().st_mtime_ns
            last, polls = self._seen.get(path, (0, 0))
            self._seen[path] = (heartbeat, polls + 1 if heartbeat == last else 0)
        silent = (path for path, (_, polls) in self._seen.items() if polls * TICK_SECONDS > seconds)
        return next((int(path.name.removeprefix("heartbeat-")) for path in silent), None)


def post_error(folder: Path, rank: int, error: JobError) -> None:
    # After a stop, the leader knows best what was saved.
    order = rank if isinstance(error, stopping.Stopped) else time.time()
    with suppress(OSError):  # on a full disk, the exit status must do
        draft = folder / f"error-{rank}.draft"
        draft.write_text(json.dumps([order, str(error), error.status]))
        draft.rename(draft.with_suffix(".json"))


def is_lost_peer(message: str) -> bool:
    return any(symptom in message for symptom in LOST_PEER)


def cause_of_failure(folder: Path, exit_codes: Mapping[int, int], kill_reason: JobError | None) -> JobError:
    """`exit_codes` are the failed workers', and negative for a signal. `kill_reason` is the launcher's."""
    posted = sorted(json.loads(path.read_text()) for path in folder.glob("error-*.json"))
    errors = [JobError(message, status) for _, message, status in posted]
    if cause := next((error for error in errors if not is_lost_peer(str(error))), kill_reason):
        return cause
    for rank, code in exit_codes.items():
        if code - 128 in stopping.SIGNALS or (-code in stopping.SIGNALS and stopping.requested()):
            stopping.request(code - 128)
            return stopping.Stopped("Run the same job again to resume.")
        if code < 0:
            name = signal.Signals(-code).name
            message = f"Error: Replica {rank} was killed by {name}."
            if name == "SIGKILL":
                message += " The host may be out of memory: lower train_batch_size or processes."
            return JobError(message)
    rank, code = next(iter(exit_codes.items()))
    return errors[0] if errors else JobError(f"Error: Replica {rank} exited with status {code}. The log may say why.")


def work(job: Job, local_rank: int, scratch: Path) -> None:
    """No replica ends before the model is saved, and if the leader was stopped, they all were."""
    import torch
    import torch.distributed as dist

    from bertsmith.training.run import run

    replica = join(job, local_rank, scratch)
    ending = dist.new_group(backend="gloo", timeout=EXPORT_TIMEOUT)
    try:
        run(job, replica)
    except stopping.Stopped:
        dist.all_reduce(torch.tensor(stopping.requested()), dist.ReduceOp.MAX, group=ending)
        raise
    signal_number = torch.tensor(0)
    dist.all_reduce(signal_number, dist.ReduceOp.MAX, group=ending)
    if signal_number:
        stopping.request(int(signal_number))
        raise stopping.Stopped("Run the same job again to resume.")


def join(job: Job, local_rank: int, scratch: Path) -> "Replica":
    import torch
    import torch.distributed as dist

    from bertsmith.distributed import Replica

    rank = job.first_rank + local_rank
    world_size = job.prepared.schedule.replicas
    if job.hosts:
        first = job.hosts.names[0] if job.hosts.rank else "127.0.0.1"
        store = dist.PrefixStore("replicas", dist.TCPStore(first, PORT, timeout=COLLECTIVE_TIMEOUT))  # type: ignore[attr-defined]
    else:
        store = dist.PrefixStore("replicas", dist.FileStore(str(scratch / "replicas"), world_size))  # type: ignore[attr-defined]
    device = torch.device("cuda", local_rank) if job.device_type == "cuda" else torch.device("cpu")
    backend, device_id = ("nccl", device) if job.device_type == "cuda" else ("gloo", None)
    if device_id:
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend, timeout=COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank, store=store, device_id=device_id
    )
    return Replica(device, rank, world_size, local_rank, dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT))


def send_heartbeats(scratch: Path, rank: int, launcher: int) -> None:
    """torchrun gives workers sessions of their own, so they would train on after it was killed."""
    while os.getppid() == launcher:
        with suppress(OSError):  # a full disk
            post_heartbeat(scratch, rank)
        time.sleep(TICK_SECONDS)
    os._exit(1)


def main() -> None:
    stopping.listen(acknowledge=False)
    prepare_process()
    scratch, launcher = Path(sys.argv[1]), int(sys.argv[2])
    job = Job.model_validate_json((scratch / JOB).read_bytes())
    local_rank = int(os.environ["LOCAL_RANK"])
    rank = job.first_rank + local_rank
    threading.Thread(target=send_heartbeats, args=(scratch, rank, launcher), daemon=True).start()
    exit_code = 0
    try:
        work(job, local_rank, scratch)
    except Exception as error:
        failure = as_job_error(error)
        post_error(scratch, rank, failure)
        exit_code = failure.status
    # An orderly exit could wait for ever on a process group whose peers are gone.
    os._exit(exit_code)


if __name__ == "__main__":
    main()
