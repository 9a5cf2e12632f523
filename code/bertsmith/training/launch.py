"""Starting the replicas: one in this process, or several under torchrun."""

import os
import socket
import uuid
from pathlib import Path

import torch

from bertsmith.faults import stopped_by
from bertsmith.replica import Replica
from bertsmith.training.failures import root_cause
from bertsmith.training.job import Job


def launch(job: Job, scratch: Path) -> None:
    if job.prepared.plan.replicas > 1:
        _launch_with_torchrun(job, scratch)
    else:
        from bertsmith.training.run import run  # seconds of imports, which a mere launcher can skip

        run(job, Replica(torch.device(job.device_type)))


def _launch_with_torchrun(job: Job, scratch: Path) -> None:
    """torchrun runs inside this process, so that PID 1 is the one that watches the workers."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    replicas = job.prepared.plan.replicas
    job_file = scratch / "job.json"
    job_file.write_text(job.model_dump_json(), encoding="utf-8")
    # On one host all goes over loopback, which works where the host's own name does not resolve.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // replicas)))
    os.environ["PYTHONSAFEPATH"] = "1"  # or `-m` would import a user's random.py from the working directory
    arguments = [
        *("--nnodes=1", f"--nproc-per-node={replicas}", "--max-restarts=0", f"--log-dir={scratch / 'torchrun'}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--rdzv-id={uuid.uuid4()}", "--local-addr=127.0.0.1"),
        *("--module", "bertsmith.training.worker", str(job_file)),
    ]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except SignalException as stop:
        raise stopped_by(stop.sigval) from None
    except ChildFailedError as error:
        raise root_cause(scratch, {rank: failure.exitcode for rank, failure in error.failures.items()}) from None
