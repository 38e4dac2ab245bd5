"""SVG figures of a comparison. Text is kept as text, not converted to paths."""

import io
import math
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from jaxrec.experiments.report.results import Comparison, ModelResult

STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxrec",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
WIDTH, MAX_PANELS_PER_ROW = 10, 5
ACCENT, MUTED = "#1f6fb2", "#8a949e"
MIN_SECONDS = 0.01  # A logarithmic axis has no 0.


@matplotlib.rc_context(STYLE)
def plot_accuracy_against_time(comparison: Comparison) -> str:
    """Plots the test metric against training time, with a line through the Pareto front."""
    figure, results = Figure((WIDTH, 5)), comparison.ranked
    axes = figure.subplots()
    points = np.array([(max(x.train_seconds, MIN_SECONDS), x.test[comparison.metric]) for x in results])
    is_pareto_optimal = points[:, 0] <= np.minimum.accumulate(points[:, 0])
    axes.plot(*points[is_pareto_optimal].T, color=ACCENT, linewidth=3, alpha=0.15)
    axes.scatter(points[:, 0], points[:, 1], color=np.where(is_pareto_optimal, ACCENT, MUTED), s=22, zorder=3)
    axes.set(xscale="log", xlabel="seconds of training, without compiling")
    axes.set_ylabel(f"test {comparison.metric}")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.margins(0.08)
    _annotate_points(figure, axes, points, [result.label for result in results])
    return _render_svg(figure)


@matplotlib.rc_context(STYLE)
def plot_learning_curves(comparison: Comparison) -> str | None:
    """Plots one panel per model that was validated more than once, on a shared scale; None if there is none."""
    results = [result for result in comparison.ranked if len(_get_validation_curve(result)) > 1]
    if not results:
        return None
    column_count = min(MAX_PANELS_PER_ROW, len(results))
    row_count = math.ceil(len(results) / column_count)
    figure = Figure((WIDTH, 0.4 + 1.8 * row_count))
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for axes in panels[len(results) :]:
        axes.set_visible(False)
    for axes, result in zip(panels, results, strict=False):
        axes.plot(*_get_validation_curve(result).T, color=ACCENT, linewidth=1.3)
        axes.plot(result.best_epoch, result.validation, "o", color=ACCENT, markersize=4)
        axes.set_title(result.label, fontsize=9)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(axis="y", linewidth=0.4, alpha=0.5)
    figure.supxlabel("epoch", fontsize=9)
    figure.supylabel(f"validation {comparison.metric}", fontsize=9)
    return _render_svg(figure)


@matplotlib.rc_context(STYLE)
def plot_experiment(parts: Mapping[str, Comparison]) -> str:
    """Plots one row per part: the models' confidence intervals and their learning curves."""
    heights = [0.9 + 0.2 * max(len(part.ranked), 4) for part in parts.values()]
    figure = Figure((WIDTH, sum(heights)))
    rows = figure.subplots(len(parts), 2, squeeze=False, height_ratios=heights)
    for (interval_axes, curve_axes), (name, part) in zip(rows, parts.items(), strict=True):
        results = [result for result in part.results if not result.error]
        for index, result in enumerate(results):
            line_style = "-" if index < 10 else "--"
            style: Any = {"color": f"C{index % 10}", "linewidth": 1.3, "linestyle": line_style}
            if bounds := result.intervals[part.metric]:
                interval_axes.plot(bounds, [index, index], **style)
            interval_axes.plot(result.test[part.metric], index, "o", markersize=4, **style)
            if len(curve := _get_validation_curve(result)) > 1:
                curve_axes.plot(*curve.T, **style)
        interval_axes.set_yticks(range(len(results)), [result.label for result in results])
        interval_axes.set(xlabel=f"test {part.metric}", ylim=(len(results) - 0.5, -0.5))
        interval_axes.set_title(name, loc="left", fontsize=10)
        curve_axes.set(xlabel="epoch", ylabel=f"validation {part.metric}")
        curve_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _render_svg(figure)


def _get_validation_curve(result: ModelResult) -> np.ndarray:
    return np.array([(x["epoch"], x["validation"]) for x in result.curve if "validation" in x])


def _annotate_points(figure: Figure, axes: Axes, points: np.ndarray, labels: list[str]) -> None:
    """Places each label at the nearest offset from its point that overlaps the fewest other labels."""
    figure.draw_without_rendering()
    positions = axes.transData.transform(points) * 72 / figure.dpi
    occupied_boxes = [(x - 3, y - 3, 6.0, 6.0) for x, y in positions]
    for point, (x, y), label in zip(points, positions, labels, strict=True):
        width, height = 4.8 * len(label), 9
        offsets = [(dx, dy) for dy in (0, 8, -8, 16, -16, 25, -25, 34, -34) for dx in (5, -5 - width)]
        boxes = [(x + dx, y + dy - height / 2, width, height) for dx, dy in offsets]
        best = int(np.argmin([sum(_boxes_overlap(box, other) for other in occupied_boxes) for box in boxes]))
        occupied_boxes.append(boxes[best])
        dx, dy = offsets[best]
        line = {"arrowstyle": "-", "color": MUTED, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
        style: Any = {"ha": "left" if dx > 0 else "right", "va": "center", "textcoords": "offset points"}
        style |= {"fontsize": 8, "arrowprops": line if abs(dy) > 8 else None}
        axes.annotate(label, point, (math.copysign(5, dx), dy), **style).set_in_layout(False)


def _boxes_overlap(a: tuple, b: tuple) -> bool:
    return all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1))


def _render_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
