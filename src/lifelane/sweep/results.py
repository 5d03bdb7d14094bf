"""Aggregation of a sweep's trials per variant, written as tables and plots."""

from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lifelane.common.grouping import group_by_key
from lifelane.common.tables import Row, format_csv, format_latex, format_markdown, print_table
from lifelane.evaluation.summary import round_metrics
from lifelane.report.plots import plot_anytime_accuracy, plot_costs
from lifelane.sweep.dvc_files import build_curve_rows, build_dvc_metrics, write_sweep_directory
from lifelane.sweep.trial import Trial, TrialRuns

METRIC_TITLES = {
    "amca": "AMCA",
    "average_accuracy": "average accuracy",
    "final_accuracy": "final accuracy",
    "anytime_accuracy": "anytime accuracy",
    "worst_dip": "worst dip",
    "worst_class_recall": "worst class",
    "forgetting": "forgetting",
    "backward_transfer": "backward transfer",
}
COST_TITLES = ("seconds", "state, MB", "backbone samples", "rules kept")
COLUMN_ORDER = ("row", "runs", "failed", "collapsed", *METRIC_TITLES.values(), *COST_TITLES)
TRIAL_COLUMNS = ("row", "seed", "order")
type VariantSummary = dict[str, Any]  # one row of table.csv


def write_results(runs: TrialRuns, metadata: dict[str, Any], output_directory: Path) -> None:
    """Write compare/ in `output_directory`, and print the table.

    Args:
        runs: Every trial with its result, including the failed ones.
        metadata: The entries of report.json that describe the sweep.
        output_directory: The results directory.
    """
    runs_by_variant = group_by_key(runs, lambda run: run[0].variant_name)
    summaries = [_summarize_variant(name, group) for name, group in runs_by_variant.items()]
    table = _build_display_table(summaries, metadata["is_challenge"])
    plots = _render_plots(summaries, runs_by_variant)
    finished, summaries = _select_finished(runs), round_metrics(summaries)
    files = {
        "table.csv": _format_summaries_csv(summaries),
        "table.md": format_markdown(table),
        "table.tex": format_latex(table),
        "times.csv": _format_times_csv(finished),
        **plots,
    }
    if "anytime.svg" in plots:
        files["anytime.csv"] = _format_anytime_csv(finished)
    documents = {
        "metrics.json": build_dvc_metrics(summaries),
        "curves.json": _build_curves(runs_by_variant),
        "report.json": metadata | {"table": table, "figures": list(plots)},
    }
    write_sweep_directory(output_directory, documents, files)
    print_table(f"Sweep {metadata['grid']}", table[0], table[1:])
    short_variants = [
        trial.variant_name
        for trial, result in finished
        if trial.evaluation_interval and not result["anytime"]
    ]
    for name in dict.fromkeys(short_variants):
        print(f"{name!r} has no anytime accuracy: its stream is too short. Lower compare.every.")


def _select_finished(runs: TrialRuns) -> TrialRuns:
    return [(trial, result) for trial, result in runs if "error" not in result]


def _summarize_variant(name: str, runs: TrialRuns) -> VariantSummary:
    """Return the trial counts of a variant, and the statistics of its finished trials."""
    finished = _select_finished(runs)
    summary: VariantSummary = {
        "row": name,
        "seeds": len({trial.params["seed"] for trial, _ in finished}),
        "orders": len({trial.order_seed for trial, _ in finished}),
        "runs": len(finished),
        "failed": len(runs) - len(finished),
    }
    if not finished:
        return summary
    trial_metrics = [result["metrics"] for _, result in finished]
    for key in METRIC_TITLES:
        if all(key in metrics for metrics in trial_metrics):
            values = [metrics[key] for metrics in trial_metrics]
            summary[key] = fmean(values)
            summary[f"{key}_std"] = stdev(values) if len(values) > 1 else ""
    summary |= {
        "collapsed": sum(metrics["collapsed"] for metrics in trial_metrics),
        "seconds": round(fmean(metrics["seconds"] for metrics in trial_metrics), 1),
        "state_bytes": round(fmean(metrics["state_bytes"] for metrics in trial_metrics)),
        "backbone_samples": round(fmean(metrics["backbone_samples"] for metrics in trial_metrics)),
        "steps": max(metrics["rules"]["steps"] for metrics in trial_metrics),
        "rules_kept": all(metrics["rules"]["kept"] for metrics in trial_metrics),
    }
    half_amcas = [
        {f"amca_{half}": metrics["amca"] for half, metrics in result["by_half"].items()}
        for _, result in finished
    ]
    summary |= _average_shared_keys(half_amcas)
    recalls = _average_shared_keys([result["recall"] for _, result in finished])
    return summary | {f"recall {class_name}": recall for class_name, recall in recalls.items()}


def _average_shared_keys(mappings: list[dict[str, float]]) -> dict[str, float]:
    shared_keys = [key for key in mappings[0] if all(key in mapping for mapping in mappings)]
    return {key: round(fmean(mapping[key] for mapping in mappings), 2) for key in shared_keys}


def _build_display_table(summaries: list[VariantSummary], is_challenge: bool) -> list[Row]:
    """Return a header and one formatted row per variant, without columns that are all empty."""
    rows = [_format_summary(summary) for summary in summaries]
    header = [title for title in COLUMN_ORDER if any(title in row for row in rows)]
    if not is_challenge:
        header = [title for title in header if title != "rules kept"]
    return [header, *([row.get(title, "") for title in header] for row in rows)]


def _format_summary(summary: VariantSummary) -> dict[str, str]:
    row = {"row": summary["row"], "runs": str(summary["runs"])}
    for key, title in METRIC_TITLES.items():
        if key in summary:
            std = summary[f"{key}_std"]
            row[title] = f"{summary[key]:.1f}" + ("" if std == "" else f" ± {std:.1f}")
    if summary["runs"]:
        row["seconds"] = f"{summary['seconds']:,.1f}"
        row["state, MB"] = f"{summary['state_bytes'] / 1e6:,.1f}"
        row["backbone samples"] = f"{summary['backbone_samples']:,}"
        row["rules kept"] = "yes" if summary["rules_kept"] else "no"
    return row | {key: str(summary[key]) for key in ("collapsed", "failed") if summary.get(key)}


def _render_plots(
    summaries: list[VariantSummary], runs_by_variant: dict[str, TrialRuns]
) -> dict[str, str]:
    """Return SVG documents by filename, for the variants that have a finished trial."""
    finished = [summary for summary in summaries if summary["runs"]]
    plots = {"cost.svg": plot_costs(finished)} if finished else {}
    curves = {
        name: [result["anytime"] for _, result in runs_by_variant[name] if result.get("anytime")]
        for name in (summary["row"] for summary in finished)
    }
    if any(curves.values()):
        plots["anytime.svg"] = plot_anytime_accuracy(curves)
    return plots


def _build_curves(runs_by_variant: dict[str, TrialRuns]) -> list[dict[str, object]]:
    """Return the rows of curves.json: accuracy by experience, and anytime accuracy by samples."""
    rows = []
    for name, runs in runs_by_variant.items():
        results = [result for _, result in _select_finished(runs)]
        by_experience = [
            [(int(number), entry["accuracy"]) for number, entry in experiences.items()]
            for experiences in (result["metrics"]["experiences"] for result in results)
        ]
        rows += build_curve_rows(name, "experience", by_experience)
        rows += build_curve_rows(name, "samples", [result["anytime"] for result in results])
    return rows


def _format_summaries_csv(summaries: list[VariantSummary]) -> str:
    header = list(dict.fromkeys(key for summary in summaries for key in summary))
    rows = [[summary.get(key, "") for key in header] for summary in summaries]
    return format_csv([header, *rows])


def _format_times_csv(runs: TrialRuns) -> str:
    rows: list[Row] = [[*TRIAL_COLUMNS, "seconds", "device"]]
    for trial, result in runs:
        rows.append([*_get_trial_columns(trial), result["metrics"]["seconds"], result["device"]])
    return format_csv(rows)


def _format_anytime_csv(runs: TrialRuns) -> str:
    rows: list[Row] = [[*TRIAL_COLUMNS, "samples", "accuracy"]]
    for trial, result in runs:
        rows += [[*_get_trial_columns(trial), *point] for point in result["anytime"]]
    return format_csv(rows)


def _get_trial_columns(trial: Trial) -> Row:
    return [trial.variant_name, trial.params["seed"], trial.order_seed]
