"""What torchrun starts: `python -m bertsmith.training.worker JOB_FILE`."""

import os
import sys
import threading
import time
from pathlib import Path

from bertsmith.log import silence_libraries
from bertsmith.training.failures import record_failure


def work(job_file: Path) -> None:
    import torch
    import torch.distributed as dist

    from bertsmith.replica import Replica
    from bertsmith.training.job import Job
    from bertsmith.training.run import run

    job = Job.model_validate_json(job_file.read_bytes())
    if job.device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    run(job, Replica(device, dist.get_rank(), dist.get_world_size()))
    dist.barrier()
    dist.destroy_process_group()


def exit_when_orphaned() -> None:
    """torchrun gives workers sessions of their own, so they would train on after it was killed."""
    launcher = os.getppid()
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)


def main() -> None:
    silence_libraries()
    threading.Thread(target=exit_when_orphaned, daemon=True).start()
    job_file, status = Path(sys.argv[1]), 0
    try:
        work(job_file)
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        status = record_failure(job_file.parent, int(os.environ["RANK"]), error)
    # An orderly exit could wait for ever on a process group whose peers are gone.
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
