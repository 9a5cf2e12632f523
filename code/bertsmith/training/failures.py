"""Carrying a worker's failure to the launcher, and telling the cause from its consequences."""

import json
import signal
import time
from collections.abc import Mapping
from pathlib import Path

from bertsmith.faults import JobError, as_job_error

# What a replica sees when another one dies.
LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "remote process exited", "Broken pipe")


def record_failure(folder: Path, rank: int, error: Exception) -> int:
    failure = as_job_error(error)
    record = {"time": time.time(), "message": str(failure), "status": failure.status}
    draft = folder / f"failure-{rank}.draft"
    draft.write_text(json.dumps(record))
    draft.rename(draft.with_suffix(".json"))
    return failure.status


def root_cause(folder: Path, exit_codes: Mapping[int, int]) -> JobError:
    """`exit_codes` are by rank, and negative for a signal."""
    records = sorted((json.loads(path.read_text()) for path in folder.glob("failure-*.json")), key=lambda r: r["time"])
    for record in records:
        if not any(symptom in record["message"] for symptom in LOST_PEER):
            return JobError(record["message"], record["status"])
    # torchrun ends the survivors with SIGTERM, so any other signal came first.
    signalled = sorted((code == -signal.SIGTERM, rank, -code) for rank, code in exit_codes.items() if code < 0)
    if signalled:
        _, rank, number = signalled[0]
        advice = " The host may be out of memory: lower train_batch_size or processes."
        name = signal.Signals(number).name
        return JobError(f"Error: Replica {rank} was killed by {name}.{advice if name == 'SIGKILL' else ''}")
    if records:
        return JobError(records[0]["message"])
    rank, code = next(iter(exit_codes.items()))
    return JobError(f"Error: Replica {rank} exited with status {code}. The log above may say why.")
