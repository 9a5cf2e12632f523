"""The geometry of the report's line charts. The template draws them as SVG."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10

WIDTH, HEIGHT = 440, 250
LEFT, RIGHT, TOP, BOTTOM = 44, 16, 10, 40
MOST_POINTS = 300

Point = tuple[float, float]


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


def line_chart(title: str, x_title: str, series: Mapping[str, Sequence[Point]], whole_x: bool = False) -> Chart | None:
    """None if there is nothing to draw."""
    series = {name: points[:: ceil(len(points) / MOST_POINTS)] for name, points in series.items() if points}
    if not series:
        return None
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    x_ticks, y_ticks = _ticks(min(xs), max(xs), 1 if whole_x else 0), _ticks(min(ys), max(ys), 0)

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


def _ticks(low: float, high: float, least_step: float) -> list[float]:
    """About five round numbers that span the range."""
    rough = max((high - low) / 5, least_step, abs(high) / 200, 1e-4)
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10.0 ** floor(log10(rough))) >= rough * 0.999)
    first, last = floor(low / step + 1e-9), ceil(high / step - 1e-9)
    if first == last:
        first, last = (first - 1, last) if first > 0 else (first, last + 1)
    return [index * step for index in range(first, last + 1)]
