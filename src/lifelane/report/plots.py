"""SVG plots of a run and of a sweep. Text is stored as text, not as paths."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import pairwise, product
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, StrMethodFormatter

from lifelane.common.errors import sanitize_text
from lifelane.report.statistics import ThresholdStatistics

RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lifelane",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a94a3",
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "font.size": 9.5,
    "font.sans-serif": ["Arial", "Helvetica", "DejaVu Sans"],
}
MAX_COLORED_CLASSES = 12
MAX_TICK_LABELS = 30
MAX_BOUNDARY_LINES = 30
MAX_VARIANT_NAME_LENGTH = 80
STREAM_AXIS_LABEL = "samples (vertical lines: experience boundaries)"
COST_LABELS = {
    "seconds": "training time, s",
    "state_bytes": "state size, bytes",
    "backbone_samples": "samples through the backbone",
}
VARIANT_STYLES = list(product("os^Dv", range(10)))  # (marker, index in the tab10 colormap)
type AnytimeCurve = list[list[float]]  # points [sample count, accuracy]


def _render_as_svg[**P](plot: Callable[P, Figure]) -> Callable[P, str]:
    """Decorate `plot` to draw with `RC_PARAMS` and return a reproducible SVG document."""

    @wraps(plot)
    def render_svg(*args: P.args, **kwargs: P.kwargs) -> str:
        buffer, metadata = io.StringIO(), {"Date": None, "Creator": None}
        with matplotlib.rc_context(RC_PARAMS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts render the text
            figure = plot(*args, **kwargs)
            figure.savefig(buffer, format="svg", bbox_inches="tight", metadata=metadata)
        return buffer.getvalue()

    return render_svg


@_render_as_svg
def plot_class_distribution(experience_labels: list[np.ndarray], classes: list[str]) -> Figure:
    """Plot each class's share along the stream: as stacked areas, or as a heatmap if many."""
    windows = _split_into_windows(experience_labels)
    edges = np.cumsum([0, *map(len, windows)])
    shares = np.array(
        [100 * np.bincount(window, minlength=len(classes)) / len(window) for window in windows]
    ).T
    names = shorten_labels(classes)
    if len(classes) <= MAX_COLORED_CLASSES:
        figure, axes = _create_figure(8, 2.6)
        palette = matplotlib.colormaps["Paired" if len(classes) > 10 else "tab10"]
        heights = np.c_[shares, shares[:, -1]]  # a step plot needs a value at the last edge too
        areas = axes.stackplot(edges, heights, step="post", colors=palette(range(len(classes))))
        axes.legend(areas[::-1], names[::-1], loc="center left", bbox_to_anchor=(1, 0.5))
        axes.set(ylabel="share, %", ylim=(0, 100))
    else:
        arrival_order = np.argsort((shares > 0).argmax(1), kind="stable")
        tick_rows = np.arange(0, len(classes), math.ceil(len(classes) / MAX_TICK_LABELS))
        figure, axes = _create_figure(8, 1 + 0.17 * len(tick_rows))
        rows = range(len(classes) + 1)
        mesh = axes.pcolormesh(edges, rows, shares[arrival_order], cmap="Blues", rasterized=True)
        figure.colorbar(mesh, label="share, %")
        axes.set_yticks(tick_rows + 0.5, [names[arrival_order[row]] for row in tick_rows], size=8)
    boundaries = np.cumsum([len(labels) for labels in experience_labels])[:-1]
    for boundary in boundaries[:MAX_BOUNDARY_LINES]:
        axes.axvline(boundary, color="black", linewidth=0.8)
    axes.set(xlabel=STREAM_AXIS_LABEL, xlim=(0, edges[-1]))
    return figure


@_render_as_svg
def plot_accuracy_curves(title: str, curves: dict[str, dict[int, float]]) -> Figure:
    """Plot `curves`, which maps each legend label to accuracies by experience number."""
    figure, axes = _create_figure(4.6, 2.8)
    lines = [
        axes.plot(list(curve), list(curve.values()), marker="o", markersize=4)[0]
        for curve in curves.values()
    ]
    axes.legend(lines, shorten_labels(curves), fontsize="small", ncols=1 + len(curves) // 5)
    axes.set_title(shorten_labels([title])[0])
    axes.set(xlabel="after experience", ylabel="%", ylim=(0, 102))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y", alpha=0.3)
    return figure


@_render_as_svg
def plot_training_curve(points: list[dict[str, float]], key: str, axis_label: str) -> Figure:
    """Plot the value `key` of the `points` in training.json against the sample count."""
    figure, axes = _create_figure(4.6, 2.8)
    samples = [point["samples"] for point in points]
    axes.plot(samples, [point[key] for point in points], marker="." if len(points) < 30 else "")
    boundaries = [
        point["samples"]
        for point, next_point in pairwise(points)
        if point["experience"] != next_point["experience"]
    ]
    for boundary in boundaries[:MAX_BOUNDARY_LINES]:
        axes.axvline(boundary, color="gray", linewidth=0.6)
    axes.set(xlabel=STREAM_AXIS_LABEL, ylabel=axis_label, xlim=(0, None))
    if key == "accuracy":
        axes.set_ylim(0, 102)
    axes.grid(axis="y", alpha=0.3)
    return figure


@_render_as_svg
def plot_thresholds(rows: list[ThresholdStatistics]) -> Figure:
    """Plot the coverage and the accuracy of the accepted samples against the threshold."""
    figure, axes = _create_figure(4.6, 2.8)
    thresholds = [row.threshold for row in rows]
    axes.plot(thresholds, np.array([row.accuracy for row in rows], float), label="accuracy")
    axes.plot(thresholds, [row.coverage for row in rows], label="coverage")
    axes.set(xlabel="threshold", ylabel="%", xlim=(0, 1), ylim=(0, 102))
    axes.legend(loc="lower left")
    axes.grid(axis="y", alpha=0.3)
    return figure


@_render_as_svg
def plot_reliability_diagram(bins: list[dict[str, float]]) -> Figure:
    """Plot accuracy against confidence for the calibration `bins` in details.json."""
    figure, axes = _create_figure(4.6, 2.8)
    confidences, accuracies, sizes = (
        np.array([entry[key] for entry in bins]) for key in ("confidence", "accuracy", "size")
    )
    axes.plot([0, 100], [0, 100], color="gray", linestyle="--", linewidth=1)
    axes.plot(confidences, accuracies, linewidth=1)
    axes.scatter(confidences, accuracies, 6 + 200 * sizes / sizes.max(), clip_on=False)
    axes.set_title("Marker area shows the sample count", pad=12)
    axes.set(xlabel="confidence, %", ylabel="accuracy, %", xlim=(0, 100), ylim=(0, 100))
    return figure


@_render_as_svg
def plot_costs(rows: list[dict[str, Any]]) -> Figure:
    """Plot AMCA against each cost in `COST_LABELS`, for the `rows` of a sweep's table.csv."""
    figure = Figure((9, 3))
    panels = figure.subplots(1, len(COST_LABELS), sharey=True)
    for axes, (key, axis_label) in zip(panels, COST_LABELS.items(), strict=True):
        markers = []
        for index, row in enumerate(rows):
            std, style = row["amca_std"] or None, _get_variant_style(index)
            markers.append(axes.errorbar(row[key], row["amca"], std, ls="", **style))
        costs = [row[key] for row in rows]
        if min(costs) > 0 and max(costs) > 30 * min(costs):
            axes.set_xscale("log")
        else:
            axes.set_xlim(0, 1.1 * max(costs) or 1)
        # EngFormatter would format 0.5 seconds as "500m".
        formatter = StrMethodFormatter("{x:,g}") if key == "seconds" else EngFormatter(sep="")
        axes.xaxis.set(major_formatter=formatter, minor_formatter=NullFormatter())
        axes.set_xlabel(axis_label)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("AMCA, %")
    names = shorten_labels((row["row"] for row in rows), MAX_VARIANT_NAME_LENGTH)
    panels[-1].legend(markers, names, loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    return figure


@_render_as_svg
def plot_anytime_accuracy(curves_by_variant: dict[str, list[AnytimeCurve]]) -> Figure:
    """Plot each variant's mean accuracy over its trials, in a band from minimum to maximum."""
    figure, axes = _create_figure(7, 3.2)
    lines, names = [], []
    for index, (name, curves) in enumerate(curves_by_variant.items()):
        if curves:
            # Class orders change the batch boundaries, so interpolate at common sample counts.
            samples = [point[0] for point in min(curves, key=len)]
            trials = np.array([np.interp(samples, *np.transpose(curve)) for curve in curves])
            style = _get_variant_style(index)
            lines += axes.plot(samples, trials.mean(0), markersize=3, **style)
            names.append(name)
            lower, upper = trials.min(0), trials.max(0)
            axes.fill_between(samples, lower, upper, color=style["color"], alpha=0.15)
    labels = shorten_labels(names, MAX_VARIANT_NAME_LENGTH)
    axes.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.set(xlabel="samples", ylabel="accuracy, %", xlim=(0, None), ylim=(0, None))
    axes.grid(axis="y", alpha=0.3)
    return figure


def _create_figure(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height))
    return figure, figure.subplots()


def shorten_labels(names: Iterable[str], max_length: int = 28) -> list[str]:
    """Return printable `names` with long ones elided in the middle, unless that makes two equal."""
    texts, half = list(map(sanitize_text, names)), max_length // 2
    labels = [
        text if len(text) <= max_length else f"{text[:half]}…{text[-half:]}" for text in texts
    ]
    counts = Counter(labels)
    return [
        label if counts[label] == 1 else text for label, text in zip(labels, texts, strict=True)
    ]


def _get_variant_style(index: int) -> dict[str, Any]:
    """Return the marker and color of variant `index`, which are the same in all sweep plots."""
    marker, color_index = VARIANT_STYLES[index % len(VARIANT_STYLES)]
    return {"marker": marker, "color": matplotlib.colormaps["tab10"](color_index)}


def _split_into_windows(experience_labels: list[np.ndarray]) -> list[np.ndarray]:
    """Split the stream's labels into about 80 windows, of at least 40 samples where possible.

    No window spans two experiences, so a class's share drops to zero exactly at a boundary.
    """
    total_count, windows = sum(map(len, experience_labels)), []
    for labels in experience_labels:
        window_count = min(len(labels) // 40, 80 * len(labels) // total_count)
        windows += np.array_split(labels, max(1, window_count))
    return windows
