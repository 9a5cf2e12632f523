"""Stop or kill a two-replica job at seeded random moments, run it again, and compare its weights: `make soak`."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from support.data import read_json, write_folder
from support.running import run, running
from support.tiny import save_model

TRAINING = {"processes": 2, "epochs": 4, "global_batch_size": 8, "lr": 1e-3, "checkpoint_steps": 2, "logging_steps": 1}
BLOWS = ["SIGTERM", "SIGINT", "SIGKILL to all", "SIGKILL to the launcher", "SIGKILL to a replica"]
UPDATES = 48


def wait_for_a_moment(job, out, rng):
    """By the job's own progress, so that the blows spread over a run on a quick machine as on a slow one."""
    phase, update = (
        rng.choices(["start-up", "update", "save", "validation"], [1, 3, 3, 1])[0],
        rng.randrange(1, UPDATES - 8),
    )
    if phase == "start-up":
        job.wait_for(rng.choice(["Settings:", "Training with", "forward pass"]))
    elif phase == "validation":
        job.wait_for(f"step={12 * (update // 12 + 1)};")
    else:
        job.wait_for(f"step={update};")
    while phase == "save" and job.is_alive():
        if any(not (folder / "manifest.json").exists() for folder in out.glob("checkpoints/*")):
            return phase
    time.sleep(rng.uniform(0, 1.0 if phase == "start-up" else 0.02))
    return phase


def strike(job, blow, rng):
    launcher = psutil.Process(job.pid)
    workers = launcher.children()
    if blow in ("SIGTERM", "SIGINT"):
        launcher.send_signal(signal.Signals[blow])
    else:
        victims = {"all": [*workers, launcher], "launcher": [launcher], "replica": [rng.choice(workers or [launcher])]}
        for victim in victims[blow.split()[-1]]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    status = job.result().status
    psutil.wait_procs(workers, timeout=10)
    return status


def soak(folder, trials, seed=0):
    """Yields each trial's description, and whether it ended on the unbroken run's weights."""
    data, model = write_folder(folder / "data", train=96, val=60), save_model(folder / "start")
    job = {"out": (out := folder / "out"), "model_name": model, "env": {"TMPDIR": folder}, **TRAINING}
    files = [out / "model/model_out/model.safetensors", out / "results/val_predictions.csv"]

    def finish():
        result = run("train", data, **job).ok()
        (final,) = out.glob("checkpoints/*-final/state.json")
        # The saved epoch may precede the blow; the last epoch's validation loss cannot.
        outcome = [path.read_bytes() for path in files], [epoch["val"] for epoch in read_json(final)["history"]]
        shutil.rmtree(out)
        return outcome, result.stdout

    expected, _ = finish()
    for trial in range(trials):
        rng, blow = random.Random(f"{seed} {trial}"), BLOWS[trial % len(BLOWS)]
        with running("train", data, **job) as first:
            phase = wait_for_a_moment(first, out, rng)
            status = strike(first, blow, rng)
        assert status in {"SIGTERM": [143], "SIGINT": [130]}.get(blow, [1, -9]), (blow, phase, status)
        outcome, log = finish()
        yield f"{blow} in {phase}" + ", leaving a torn checkpoint" * ("is incomplete" in log), outcome == expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options, tally = parser.parse_args(), Counter()
    os.environ.update(PYTHONPATH=str(Path(__file__).parent), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as folder:
        for description, identical in soak(Path(folder), options.trials, options.seed):
            tally[identical] += 1
            print(f"{description}: {'identical' if identical else 'DIFFERENT'}", flush=True)
    print(f"{tally[True]} of {options.trials} ended on identical weights.")
    sys.exit(tally[False] > 0)


if __name__ == "__main__":
    main()
