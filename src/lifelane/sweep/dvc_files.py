"""The compare stage's output directory, with the metrics and plot data that DVC displays.

Importing this module does not import torch.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lifelane.common.files import write_file, write_json
from lifelane.common.outputs import COMPARE_OUTPUT
from lifelane.common.tables import escape_plot_label

DVC_METRICS = ("amca", "average_accuracy", "final_accuracy", "anytime_accuracy", "forgetting")
EMPTY_DOCUMENTS: Mapping[str, object] = {"metrics.json": {}, "curves.json": []}

type Curve = Sequence[Sequence[float]]  # (x, accuracy) points


def write_sweep_directory(
    output_directory: Path,
    documents: Mapping[str, object] = EMPTY_DOCUMENTS,
    texts: Mapping[str, str] | None = None,
) -> None:
    """Replace compare/ in `output_directory` with JSON `documents` and `texts`, by filename."""
    with COMPARE_OUTPUT.replace_directory(output_directory / "compare") as directory:
        for filename, document in documents.items():
            write_json(directory / filename, document)
        for filename, text in (texts or {}).items():
            write_file(directory / filename, text)


def build_dvc_metrics(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """Return each variant's means and standard deviations, which DVC names `sweep.VARIANT.KEY`."""
    keys = [key for metric in DVC_METRICS for key in (metric, f"{metric}_std")]
    return {
        "sweep": {
            summary["row"]: {key: summary[key] for key in keys if summary.get(key, "") != ""}
            for summary in summaries
        }
    }


def build_curve_rows(variant: str, x_name: str, curves: Sequence[Curve]) -> list[dict[str, object]]:
    """Return the mean and standard deviation of the trials' `curves` at each x value."""
    accuracies_by_x: dict[float, list[float]] = {}
    for curve in curves:
        for x, accuracy in curve:
            accuracies_by_x.setdefault(x, []).append(accuracy)
    return [
        {"variant": escape_plot_label(variant), "axis": x_name, "x": x}
        | {"accuracy": round(fmean(values), 2)}
        | ({"std": round(stdev(values), 2)} if len(values) > 1 else {})
        for x, values in sorted(accuracies_by_x.items())
    ]
