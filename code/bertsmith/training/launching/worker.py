"""What torchrun starts: `python -m bertsmith.training.launching.worker SCRATCH_FOLDER LAUNCHER_PID`."""

import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from bertsmith import stopping
from bertsmith.faults import as_job_error
from bertsmith.startup import prepare_process
from bertsmith.training.job import Job
from bertsmith.training.launching import mailbox
from bertsmith.training.launching.timing import PORT, TICK_SECONDS

if TYPE_CHECKING:
    from bertsmith.replica import Replica

# A last resort. The launchers notice a lost replica far sooner, and a live one may be busy for minutes.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def work(job: Job, local_rank: int) -> None:
    from bertsmith.training.run import run

    replica = join(job, local_rank)
    try:
        run(job, replica)
    except stopping.Stopped:
        replica.gather(0)  # as below
        raise
    replica.gather(0)  # no host may exit until the model is saved


def join(job: Job, local_rank: int) -> "Replica":
    import torch
    import torch.distributed as dist

    from bertsmith.replica import Replica

    rank, world_size, store = job.first_rank + local_rank, job.prepared.plan.replicas, None
    if job.hosts:
        first = job.hosts.names[0] if job.hosts.rank else "127.0.0.1"
        store = dist.PrefixStore("replicas", dist.TCPStore(first, PORT, timeout=COLLECTIVE_TIMEOUT))  # type: ignore[attr-defined]
    device = torch.device("cuda", local_rank) if job.device_type == "cuda" else torch.device("cpu")
    backend, device_id = ("nccl", device) if job.device_type == "cuda" else ("gloo", None)
    if device_id:
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend, timeout=COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank, store=store, device_id=device_id
    )
    return Replica(device, rank, world_size, local_rank, dist.new_group(backend="gloo"))


def keep_in_touch(scratch: Path, rank: int, launcher: int) -> None:
    """torchrun gives workers sessions of their own, so they would train on after it was killed."""
    while os.getppid() == launcher:
        with suppress(OSError):  # a full disk
            mailbox.post_pulse(scratch, rank)
        time.sleep(TICK_SECONDS)
    os._exit(1)


def main() -> None:
    stopping.listen(answers=False)
    prepare_process()
    scratch, launcher, local_rank, status = Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["LOCAL_RANK"]), 0
    job = Job.model_validate_json((scratch / mailbox.JOB).read_bytes())
    threading.Thread(target=keep_in_touch, args=(scratch, job.first_rank + local_rank, launcher), daemon=True).start()
    try:
        work(job, local_rank)
    except Exception as error:
        failure = as_job_error(error)
        mailbox.post_ending(scratch, job.first_rank + local_rank, failure)
        status = failure.status
    # An orderly exit could wait for ever on a process group whose peers are gone.
    os._exit(status)


if __name__ == "__main__":
    main()
