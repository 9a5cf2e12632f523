"""Logging a job to MLflow: its settings, its metrics by step, and its model card. No text and no path is sent.

A thread of its own does the sending, and keeps what it cannot deliver, so a server that is down costs no training.
"""

import json
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bertsmith import stopping
from bertsmith.charted import log_name
from bertsmith.errors import first_line
from bertsmith.job import Job, Metrics, TrainState
from bertsmith.process import log
from bertsmith.report import ReportData
from bertsmith.training.description import public_settings
from bertsmith.training.fingerprint import model_run_name, rows_per_replica
from bertsmith.training.mlflow_run import MlflowRun, Point
from bertsmith.training.variants import with_batch_size

RECORD = "mlflow.json"
INTERVAL_SECONDS = 5
LEAVE_SECONDS = 30  # that the end of a job waits for the server
LEAVE_SECONDS_AFTER_A_STOP = 5


class Tracker:
    def __init__(self, run: MlflowRun) -> None:
        self._run = run
        self._params: dict[str, str] = {}
        self._metrics: dict[Point, float] = {}
        self._card: str | None = None
        self._status = "RUNNING"
        self._fault: str | None = "it did not answer in time"  # None once all is delivered
        self._has_warned = False
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add_scalar(self, name: str, value: float, step: int) -> None:
        """As TensorBoard's writer has it."""
        if math.isfinite(value):
            self._metrics.setdefault((log_name(name), step), value)

    def add_settings(self, values: Mapping[str, object]) -> None:
        given = {key: value for key, value in values.items() if value not in (None, [])}
        self._params |= {key: value if isinstance(value, str) else json.dumps(value) for key, value in given.items()}

    def add_results(self, report: ReportData, state: TrainState, card: Path | None) -> None:
        """The curves again too: those of a job with folds, or from before a resume, are known only from its state."""
        self.add_settings(report.settings)
        self._add_all("val/", state.start, 0)
        for step, loss in state.losses:
            self.add_scalar("train/loss", loss, step)
        for epoch in state.history:
            self._add_all("train/", {"loss": epoch.train_loss}, epoch.step)
            self._add_all("val/", epoch.val, epoch.step)
        for split in ("val", "test"):
            self._add_all(f"{split}_", report.summary[split] or {}, state.steps)
        self._card = card.read_text(encoding="utf-8") if card and card.is_file() else None

    def close(self, status: str) -> None:
        self._status = status
        self._ending.set()
        self._thread.join(LEAVE_SECONDS_AFTER_A_STOP if stopping.requested() else LEAVE_SECONDS)
        if self._fault:
            log(f"Warning: MLflow lacks some or all of this job: {self._fault}. The model is not affected.")

    def _add_all(self, prefix: str, metrics: Metrics, step: int) -> None:
        for name, value in metrics.items():
            if isinstance(value, int | float):
                self.add_scalar(prefix + name, value, step)

    def _work(self) -> None:
        while not self._ending.is_set():
            if (fault := self._send(is_last=False)) and not self._has_warned:
                self._has_warned = True
                log(f"Warning: Cannot log to MLflow: {fault}. Training goes on, and tries again.")
            self._ending.wait(INTERVAL_SECONDS)
        self._fault = self._send(is_last=True)

    def _send(self, is_last: bool) -> str | None:
        """Whatever the server lacks. Returns the cause if that fails."""
        try:
            self._run.open()
            self._run.log_params(self._params.copy())
            self._run.log_metrics(self._metrics.copy())
            if is_last:
                self._run.end(self._status)
                if self._card:  # last, since it goes to another store, which may fail by itself
                    self._run.log_card(self._card)
        except Exception as error:  # the client lets through those of requests, boto3 and its plugins
            return first_line(error)
        return None


@contextmanager
def tracking(job: Job, is_leader: bool) -> Iterator[Tracker | None]:
    if not (is_leader and job.settings.mlflow_uri):
        yield None
        return
    name = job.settings.run_text or Path(job.data_title).name
    record = job.outputs.checkpoints and job.outputs.checkpoints / RECORD
    # With train_batch_size alone, the size of an update depends on the hardware, which a resumed job may change.
    rows = rows_per_replica(job)
    same_job = model_run_name([with_batch_size(each, rows) if rows else each for each in job.options])
    tracker = Tracker(MlflowRun(job.settings.mlflow_uri, name, same_job, record))
    settings = public_settings(job.settings.model_dump(mode="json"))
    tracker.add_settings({key: settings[key] for key in job.origins if key in settings})  # the rest may yet be chosen
    status = "FAILED"
    try:
        yield tracker
        status = "FINISHED"
    finally:
        tracker.close("KILLED" if stopping.requested() and status == "FAILED" else status)
