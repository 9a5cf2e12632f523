"""What the server has done: Prometheus metrics, drift from the validation rows, and a summary for the log."""

import threading
from collections import Counter as Tally
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector, generate_latest

from bertsmith.charted import log_name
from bertsmith.models.manifest import Manifest
from bertsmith.serving.drift import MEASURES, Drift
from bertsmith.settings.by_target import qualified
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Prediction, answers_in, has_flag

RECENT_REQUESTS = 100_000  # whose latencies the summary keeps
LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
FLAGS = ("abstained", "truncated")


class Monitor:
    """It is given predictions and never texts, so none can reach the log."""

    def __init__(self, manifest: Manifest, version: str, engine: str, queue: Callable[[], int]) -> None:
        self._version = version
        self._queue = queue
        self._labels_of = TASKS[manifest.task].labels_of
        self._registry = registry = CollectorRegistry()
        self._lock = threading.Lock()
        self._since_summary = Tally[str]()
        self._latencies = deque[float](maxlen=RECENT_REQUESTS)
        targets = manifest.by_target
        self._drifts = {name: Drift(own, own.reference) for name, own in targets.items() if own.reference}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"bertsmith_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"bertsmith_{name}", meaning, labels, registry=registry)

        ProcessCollector(registry=registry)
        Info("bertsmith_model", "The model served", registry=registry).info({"version": version, "engine": engine})
        self._requests = counter("requests", "Requests to /invocations", "status")
        self._errors = counter("errors", "Requests that got an error")
        self._seconds = Histogram("bertsmith_request_seconds", "Latency", buckets=LATENCY_BUCKETS, registry=registry)
        self._rows = counter("rows", "Rows that were predicted")
        self._unreadable = counter("rows_unreadable", "Rows that got an error or a placeholder in a good response")
        self._flagged = {flag: counter(f"rows_{flag}", f"Rows whose prediction says {flag}") for flag in FLAGS}
        answered = counter("rows_answered", "Rows that were given a label", "label")
        self._answered = {
            (name, label): answered.labels(qualified(name, label)) for name in targets for label in targets[name].labels
        }
        gauge("queue_requests", "Requests in progress").set_function(queue)
        for measure, meaning in MEASURES.items() if self._drifts else ():
            family = gauge(f"drift_{measure}", meaning, *(["target"] if manifest.targets else []))
            for name, drift in self._drifts.items():
                own = family.labels(name) if manifest.targets else family
                own.set_function(partial(drift.read, measure))

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._errors.inc(status >= 400)
        self._seconds.observe(seconds)
        with self._lock:
            self._since_summary.update(requests=1, errors=int(status >= 400))
            self._latencies.append(seconds)

    def count_unreadable(self, rows: int) -> None:
        self._unreadable.inc(rows)

    def count_row(self, prediction: Prediction, is_empty: bool) -> None:
        self._rows.inc()
        flags = [flag for flag in FLAGS if has_flag(prediction, flag)]
        for flag in flags:
            self._flagged[flag].inc()
        for name, answer in answers_in(prediction).items():
            for label in self._labels_of(answer):
                self._answered[name, label].inc()
            if name in self._drifts and not is_empty:
                self._drifts[name].add(answer)
        with self._lock:
            self._since_summary.update(["rows", *flags])

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def summary(self) -> str:
        """Since the last one, in the form of the training log's metrics."""
        with self._lock:
            counts = self._since_summary
            self._since_summary = Tally()
            latencies = list(self._latencies)
            self._latencies.clear()
        values: dict[str, object] = {name: counts[name] for name in ("requests", "errors", "rows", *FLAGS)}
        values["queue"] = self._queue()
        if latencies:
            values |= {f"p{rank}_ms": f"{1000 * np.percentile(latencies, rank):.1f}" for rank in (50, 99)}
        for target, drift in self._drifts.items():
            measured = drift.measure().items()
            values |= {f"drift_{log_name(qualified(target, name))}": f"{value:.3f}" for name, value in measured}
        return f"Model {self._version}: " + " ".join(f"{name}={value};" for name, value in values.items())
