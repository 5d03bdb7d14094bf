"""The report's account of training: plots along the stream, and tables by experience."""

from collections import Counter
from dataclasses import dataclass

from lifelane.common.documents import read_json
from lifelane.common.project import TRAINING_CURVE_FILENAME
from lifelane.report import plots
from lifelane.report.results import Metrics, RunResults
from lifelane.report.selection import subsample_evenly
from lifelane.report.statistics import compute_percentage

OVERALL_KEYS = ("accuracy", "mean_class_accuracy", "old_classes_accuracy", "new_classes_accuracy")
TRAINING_TITLES = {"loss": "training loss", "accuracy": "prequential accuracy, %"}
POSITION_KEYS = ("experience", "samples")  # of a point of the training curve
MAX_HEATMAP_COLUMNS = 6
MAX_CURVES_PER_PLOT = 10
type HeatmapRows = dict[str, list[float | None]]  # by row name, one percentage per column


@dataclass(frozen=True)
class TrainingView:
    """SVG documents by title, and heatmaps whose columns are `experience_numbers`."""

    distribution_plot: str
    training_plots: dict[str, str]
    accuracy_plots: dict[str, str]
    experience_numbers: list[int]
    class_rows: HeatmapRows
    group_rows: HeatmapRows


def build_training_view(results: RunResults) -> TrainingView:
    experiences = {int(number): entry for number, entry in results.details["experiences"].items()}
    numbers = subsample_evenly(list(experiences), MAX_HEATMAP_COLUMNS)
    confusions = [experiences[number]["confusion"] for number in numbers]
    split, classes = results.train_split, results.details["classes"]
    stream_labels = [split.get_labels(number) for number in split.experiences]
    groups = results.evaluation_split.class_groups
    group_names = {name: str(number) for number, group in enumerate(groups, 1) for name in group}
    points = read_json(results.snapshot_directory / TRAINING_CURVE_FILENAME)
    return TrainingView(
        distribution_plot=plots.plot_class_distribution(stream_labels, split.classes),
        training_plots=_plot_training(points),
        accuracy_plots=_plot_accuracies(experiences) if len(experiences) > 1 else {},
        experience_numbers=numbers,
        class_rows=_build_heatmap_rows(confusions, classes),
        group_rows=_build_heatmap_rows(confusions, list(map(group_names.get, classes))),
    )


def _build_heatmap_rows(
    confusions: list[list[list[int]]], row_names: list[str | None]
) -> HeatmapRows:
    """Return the accuracy of each row's labels in each of the sparse matrices `confusions`.

    `row_names` gives the row of each label, or None.
    """
    rows: HeatmapRows = {name: [] for name in row_names if name is not None}
    for entries in confusions:
        sample_counts: Counter[str | None] = Counter()
        correct_counts: Counter[str | None] = Counter()
        for label, prediction, count in entries:
            sample_counts[row_names[label]] += count
            correct_counts[row_names[label]] += count if label == prediction else 0
        for name, values in rows.items():
            values.append(compute_percentage(correct_counts[name], sample_counts[name]))
    return {name: values for name, values in rows.items() if values[-1] is not None}


def _plot_accuracies(experiences: dict[int, Metrics]) -> dict[str, str]:
    """Return SVG documents by title: the overall accuracies, and one plot per condition."""
    curves_by_title: dict[str, dict[str, dict[int, float]]] = {"overall": {}}
    for number, entry in experiences.items():
        for key in OVERALL_KEYS:
            if key in entry:
                curve = curves_by_title["overall"].setdefault(key.replace("_", " "), {})
                curve[number] = entry[key]
        for condition, subsets in entry["by"].items():
            for value, subset in subsets.items():
                curve = curves_by_title.setdefault(f"by {condition}", {}).setdefault(value, {})
                curve[number] = subset["mean_class_accuracy"]
    return {
        title: plots.plot_accuracy_curves(title, curves)
        for title, curves in curves_by_title.items()
        if title != "by half" and 1 < len(curves) <= MAX_CURVES_PER_PLOT
    }


def _plot_training(points: list[dict[str, float]]) -> dict[str, str]:
    """Return SVG documents by title: the loss, the accuracy and each scalar that a method logs."""
    keys = dict.fromkeys(key for point in points for key in point if key not in POSITION_KEYS)
    titles = {key: TRAINING_TITLES.get(key, key) for key in keys}
    return {
        title: plots.plot_training_curve([point for point in points if key in point], key, title)
        for key, title in titles.items()
    }
