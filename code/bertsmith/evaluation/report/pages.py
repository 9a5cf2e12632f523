"""Filling the templates. A user's text is escaped by the template engine, never by hand."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from bertsmith import __version__
from bertsmith.evaluation.report import charts
from bertsmith.evaluation.report.charts import Chart, line_chart


@dataclass(frozen=True)
class Story:
    """What there is to say of a job, whatever its task."""

    title: str
    base_model: str
    is_saved: bool
    summary: Mapping[str, Any]  # metrics.json
    losses: Sequence[tuple[int, float]]  # by update
    settings: Mapping[str, Any]
    origins: Mapping[str, str]
    warnings: Sequence[str]


def write_page(path: Path, template: str, story: Story, **details: object) -> None:
    page = templates(template.endswith(".html")).get_template(template)
    text = page.render(story=story, version=__version__, frame=charts, **details)
    path.write_text(text, encoding="utf-8", errors="replace")


@cache
def templates(is_html: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=is_html,
        finalize=None if is_html else _as_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"figure": _figure, "percent": _percent, "count": "{:,}".format, "value": _value}
    return environment


def learning_curves(story: Story, title: str, metrics: Mapping[str, str]) -> list[Chart]:
    """The loss, and beside it the validation metrics that `metrics` names."""
    history = story.summary["history"]
    stages = [(0, story.summary["start"]), *((epoch["step"], epoch["val"]) for epoch in history)]

    def validation(key: str) -> list[charts.Point]:
        return [(step, scores[key]) for step, scores in stages if scores.get(key) is not None]

    by_epoch = [(epoch["step"], epoch["train_loss"]) for epoch in history if epoch["train_loss"] is not None]
    losses = {"validation": validation("loss"), "training": max(by_epoch, list(story.losses), key=len)}
    scores = {name: validation(key) for key, name in metrics.items()}
    drawn = (line_chart(name, "update", series, whole_x=True) for name, series in (("Loss", losses), (title, scores)))
    return list(filter(None, drawn)) if history else []


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,.3f}"


def _percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def _value(value: object) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)


def _as_markdown(value: object) -> str:
    text = " ".join(str(value).split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"([\\`*\[\]|~#$]|(?<!\w)_|_(?!\w))", r"\\\1", text)
