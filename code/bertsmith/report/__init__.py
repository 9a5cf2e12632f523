"""What every task's report.html and model card share: the page, its templates and its line charts.

A user's text is escaped by the template engine, never by hand.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from math import ceil, floor, log10
from pathlib import Path
from typing import Any, Literal

import jinja2

from bertsmith import __version__

WIDTH, HEIGHT = 440, 250
LEFT, RIGHT, TOP, BOTTOM = 44, 16, 10, 40
FRAME = {"WIDTH": WIDTH, "HEIGHT": HEIGHT, "LEFT": LEFT, "RIGHT": RIGHT, "BOTTOM": BOTTOM}  # for the SVG
MAX_POINTS = 300

Point = tuple[float, float]
Tone = Literal["good", "doubtful", "bad"]


@dataclass(frozen=True)
class Line:
    name: str
    points: list[Point]  # in pixels
    values: list[Point]


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    joined: bool = True  # or the first series is a scatter of dots


def line_chart(title: str, x_title: str, series: Mapping[str, Sequence[Point]], whole_x: bool = False) -> Chart | None:
    """None if there is nothing to draw."""
    series = {name: points[:: ceil(len(points) / MAX_POINTS)] for name, points in series.items() if points}
    if not series:
        return None
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    x_ticks = _ticks(min(xs), max(xs), 1 if whole_x else 0)
    y_ticks = _ticks(min(ys), max(ys), 0)

    def across(x: float) -> float:
        return round(LEFT + (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (WIDTH - LEFT - RIGHT), 1)

    def down(y: float) -> float:
        return round(TOP + (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]) * (HEIGHT - TOP - BOTTOM), 1)

    return Chart(
        title,
        x_title,
        [(across(tick), f"{tick:,.8g}") for tick in x_ticks],
        [(down(tick), f"{tick:,.6g}") for tick in y_ticks],
        [Line(name, [(across(x), down(y)) for x, y in points], list(points)) for name, points in series.items()],
    )


def scatter_chart(title: str, x_title: str, points: Sequence[Point]) -> Chart | None:
    """With the diagonal on which the two values would be equal."""
    low, high = min(map(min, points)), max(map(max, points))
    chart = line_chart(title, x_title, {"rows": points, "ideal": [(low, low), (high, high)]})
    return chart and replace(chart, joined=False)


def _ticks(low: float, high: float, min_step: float) -> list[float]:
    """About five round numbers that span the range."""
    rough = max((high - low) / 5, min_step, abs(high) / 200, 1e-4 if high == low else 0)
    steps = (factor * 10.0 ** floor(log10(rough)) for factor in (1, 2, 5, 10))
    step = next(step for step in steps if step >= rough * 0.999)
    first = floor(low / step + 1e-9)
    last = ceil(high / step - 1e-9)
    if first == last:
        first, last = (first - 1, last) if first > 0 else (first, last + 1)
    return [index * step for index in range(first, last + 1)]


@dataclass(frozen=True)
class ReportData:
    """What every task's report shows of a job."""

    title: str
    base_model: str
    rejection: str | None  # why the model does not pass
    summary: Mapping[str, Any]  # metrics.json
    losses: Sequence[tuple[int, float]]  # by update
    settings: Mapping[str, Any]
    origins: Mapping[str, str]
    warnings: Sequence[str]
    notes: Sequence[str]
    is_training: bool = True  # or `evaluate` wrote it, and `base_model` is the model under evaluation

    @property
    def is_saved(self) -> bool:
        return self.rejection is None


@dataclass(frozen=True)
class Headline:
    tone: Tone
    title: str
    paragraphs: list[str]
    next_step: str


@dataclass(frozen=True)
class Concern:
    tone: Tone
    sentence: str
    next_step: str


def render_page(template: Path, report: ReportData, **details: object) -> str:
    """`template` lies in a task's folder, and may extend page.html."""
    page = load_template(template)
    return page.render(report=report, version=__version__, date=date.today(), frame=FRAME, **details)


def write_page(path: Path, page: str) -> None:
    path.write_text(page, encoding="utf-8", errors="replace")


@cache
def load_template(path: Path) -> jinja2.Template:
    is_html = path.suffix == ".html"
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([path.parent, Path(__file__).with_name("templates")]),
        autoescape=is_html,
        finalize=None if is_html else _as_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "number": format_number,
        "figure": format_figure,
        "percent": _percent,
        "count": "{:,}".format,
        "value": _value,
    }
    return environment.get_template(path.name)


def learning_curves(
    report: ReportData, title: str, metrics: Mapping[str, str], with_val_loss: bool = True
) -> list[Chart]:
    """The loss, and beside it the validation metrics that `metrics` names."""
    if not (history := report.summary.get("history")):
        return []
    stages = [(0, report.summary["start"]), *((epoch["step"], epoch["val"]) for epoch in history)]

    def validation(key: str) -> list[Point]:
        return [(step, scores[key]) for step, scores in stages if scores.get(key) is not None]

    by_epoch = [(epoch["step"], epoch["train_loss"]) for epoch in history if epoch["train_loss"] is not None]
    losses = {
        "validation": validation("loss") if with_val_loss else [],
        "training": max(by_epoch, list(report.losses), key=len),
    }
    scores = {name: validation(key) for key, name in metrics.items()}
    drawn = (line_chart(name, "update", series, whole_x=True) for name, series in (("Loss", losses), (title, scores)))
    return list(filter(None, drawn))


def format_number(value: float | None) -> str:
    """In the user's own units, which may be of any size."""
    if value is None or not value or 0.1 <= abs(value) < 1000:
        return format_figure(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.3g}"


def format_figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,.3f}"


def _percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def _value(value: object) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)


def _as_markdown(value: object) -> str:
    text = " ".join(str(value).split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*\[\]|~#$]|(?<!\w)_|_(?!\w))", r"\\\1", text)
