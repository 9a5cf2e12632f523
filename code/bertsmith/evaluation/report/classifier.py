"""A classifier's report and model card."""

from pathlib import Path

import numpy as np

from bertsmith.evaluation.assessment import Assessment, Judged
from bertsmith.evaluation.calibration import calibration_error, reliability
from bertsmith.evaluation.metrics import wholly_right
from bertsmith.evaluation.mistakes import confusions, suspects
from bertsmith.evaluation.report.charts import Chart, line_chart
from bertsmith.evaluation.report.pages import Story, learning_curves, write_page

LEAST_IN_BIN = 5
CURVE_POINTS = 50


def write_report(path: Path, story: Story, assessment: Assessment) -> None:
    verdict, label_set = assessment.verdict, assessment.label_set
    second = {"f1_micro": "micro F1"} if label_set.multi_label else {"accuracy": "accuracy"}
    details: dict[str, object] = {"curves": learning_curves(story, "Validation", {"f1_macro": "macro F1", **second})}
    if verdict:
        judged = assessment.splits[verdict.split]
        details |= _calibration(judged, label_set.multi_label) | {
            "labels": sorted(story.summary["per_label"].items(), key=lambda row: (row[1]["f1"] is None, row[1]["f1"])),
            "confusions": confusions(judged, label_set.all_names),
            "suspects": suspects(list(assessment.splits.values()), label_set.all_names, label_set.multi_label),
            "abstaining": _abstaining(judged) if assessment.decisions.abstention else None,
        }
    write_page(path, "classifier.html", story, verdict=verdict, decisions=assessment.decisions, **details)


def write_card(path: Path, story: Story, assessment: Assessment) -> None:
    write_page(path, "classifier.md", story, verdict=assessment.verdict, decisions=assessment.decisions)


def _calibration(judged: Judged, multi_label: bool) -> dict[str, object]:
    after, before = (reliability(each, judged.truth, multi_label) for each in (judged.fair.scores, judged.uncalibrated))
    series = {
        name: [(each.score, each.hit_rate) for each in bins if each.count >= LEAST_IN_BIN]
        for name, bins in (("as served", after), ("uncalibrated", before))
    }
    chart = line_chart("Share that is right", "score", {**series, "ideal": [(0, 0), (1, 1)]})
    return {"reliability": chart, "uncalibrated_error": calibration_error(before)}


def _abstaining(judged: Judged) -> Chart | None:
    right = wholly_right(judged.truth, judged.fair.chosen)[np.argsort(-judged.fair.confidence, kind="stable")]
    counts = np.unique(np.linspace(0, len(right), CURVE_POINTS + 1)[1:].round().clip(min=1).astype(int))
    points = [(count / len(right), right[:count].mean()) for count in counts]
    return line_chart("Precision", "share of rows answered, most confident first", {"precision": points})
