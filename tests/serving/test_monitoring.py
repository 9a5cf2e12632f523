"""The server's metrics, drift, log and version."""

import json
import math
import re
import shutil
import signal
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.data import CUES, LABELS, read_csv, read_json
from support.serving import serving

VERSION = "X-Bertsmith-Model-Version"


def metrics_of(endpoint):
    families = text_string_to_metric_families(endpoint.request("GET", "/metrics").ok().text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name.removeprefix("bertsmith_"), *each.labels.values()): each.value for each in samples}


def test_counts_and_a_summary_without_the_users_text(trained):
    with serving(trained / "model", summary_seconds=0.2) as endpoint:
        endpoint.post({"inputs": ["my parcel", "", "secret " * 99]}).ok()
        endpoint.post({"inputs": [["secret"]]}).refused(400, "secret")
        assert len(endpoint.post('"a"\n["secret", 1]\n', "application/jsonlines").lines()) == 2
        endpoint.post({"inputs": ["a"]}).ok()
        metrics = metrics_of(endpoint)
        endpoint.process.wait_for("p99_ms=")
        log = endpoint.process.end()
    assert (metrics["requests_total", "200"], metrics["requests_total", "400"], metrics[("errors_total",)]) == (3, 1, 1)
    assert [metrics[(f"{name}_total",)] for name in ("rows", "rows_abstained", "rows_truncated")] == [5, 1, 1]
    assert (metrics[("request_seconds_count",)], metrics[("queue_requests",)]) == (4, 0)
    assert sum(metrics["rows_answered_total", label] for label in LABELS) == 4
    assert math.isnan(metrics[("drift_labels",)]) and metrics[("rows_unreadable_total",)] == 1
    assert "secret" not in log.stdout + log.stderr and "1 of 2 records" in log.stdout and log.values("requests")


def test_the_rows_that_were_cut_are_logged_at_the_end(trained):
    with serving(trained / "model", batch=True) as endpoint:
        endpoint.post("why\n" + "parcel " * 99, "text/plain").ok()
        log = endpoint.process.send(signal.SIGTERM).result()
    assert (log.values("rows"), log.values("truncated")) == ([2], [1])


def test_drift_is_level_on_the_validation_rows_and_rises_on_others(trained):
    rows = read_csv(trained / "results/val_predictions.csv")
    with serving(trained / "model") as endpoint:
        endpoint.post({"inputs": [row["text"] for row in rows] * 2 + [""] * 50}).ok()
        level = metrics_of(endpoint)
        (answer,) = endpoint.post({"inputs": [CUES[LABELS[0]]] * 1000}).json()[0]["labels"]
        moved = metrics_of(endpoint)
        unsure = min(rows, key=lambda row: max(float(row[f"score_{label}"]) for label in LABELS))
        endpoint.post({"inputs": [unsure["text"]] * 700}).ok()
        assert metrics_of(endpoint)[("drift_low_confidence",)] >= 0.7
    assert level[("drift_low_confidence",)] == pytest.approx(0.1, abs=0.02)
    assert level[("drift_labels",)] == pytest.approx(0, abs=1e-9)
    assert moved[("drift_labels",)] == pytest.approx(1 - Counter(row["predicted"] for row in rows)[answer] / len(rows))


def test_every_reply_names_the_version_which_follows_the_model(trained, tmp_path):
    copy = shutil.copytree(trained / "model", tmp_path / "copy")
    with serving(trained / "model") as endpoint, serving(copy) as same:
        replies = [endpoint.post({"text": "a"}), endpoint.post("{"), endpoint.request("GET", "/ping"), same.post(["a"])]
        (version,) = {reply.headers[VERSION] for reply in replies}
        asked = endpoint.post(["a"], X_Amzn_SageMaker_Custom_Attributes="version")
    assert re.fullmatch("[0-9a-f]{12}", version)
    assert asked.headers["X-Amzn-SageMaker-Custom-Attributes"] == f"truncated=0,abstained=0,version={version}"
    manifest = read_json(copy / "bertsmith.json")
    manifest["decisions"]["temperature"] *= 2
    (copy / "bertsmith.json").write_text(json.dumps(manifest))
    with serving(copy) as changed:
        assert changed.post(["a"]).headers[VERSION] != version
