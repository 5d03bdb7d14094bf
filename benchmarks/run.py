"""Time lifelane's operations, and compare them with plain PyTorch, Avalanche and a lower bound.

    python benchmarks/run.py [JOB ...] [--data DIRECTORY] [--weights FILE]

DIRECTORY contains road-frames and road-stream. Without it, `crop` and `scale` use generated frames,
and `stream`, `frozen`, `robustness`, `race`, `export`, `matching`, `curation` and `months` are
skipped. A measurement that requires avalanche-lib is omitted if that is not installed.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import lifelane  # noqa: F401  (configures OpenMP before torch is imported, as in a stage)

# isort: split
import accuracy_jobs
import check_jobs
import curation_jobs
import data_jobs
import default_learner_jobs
import export_jobs
import feature_jobs
import format_jobs
import history_jobs
import increment_jobs
import matching_jobs
import model_jobs
import pipeline_jobs
import report_jobs
from harness import BenchmarkConfig, Measurement

from lifelane.accel.device import describe_environment, select_device
from lifelane.common.parallel import get_cpu_count
from lifelane.common.tables import print_table

DEFAULT_JOBS = {
    "startup": pipeline_jobs.benchmark_startup,
    "crop": data_jobs.benchmark_cropping,
    "sources": format_jobs.benchmark_formats,
    "load": data_jobs.benchmark_loading,
    "recipe": model_jobs.benchmark_cwr_replay_step,
    "methods": model_jobs.benchmark_method_steps,
    "evaluate": model_jobs.benchmark_evaluation,
    "predict": model_jobs.benchmark_prediction,
    "api": model_jobs.benchmark_api,
    "features": feature_jobs.benchmark_extraction,
    "adaptation": default_learner_jobs.benchmark_adaptation,
    "online": feature_jobs.benchmark_online_learning,
    "growth": increment_jobs.benchmark_buffer_scaling,
    "busy": pipeline_jobs.benchmark_concurrent_training,
    "repro": pipeline_jobs.benchmark_repro,
}
LONG_JOBS = {
    "stream": pipeline_jobs.benchmark_road_stream,
    "scale": pipeline_jobs.benchmark_dataset_scaling,
    "frozen": feature_jobs.benchmark_road_stream,
    "feature-scale": feature_jobs.benchmark_dataset_scaling,
    "robustness": default_learner_jobs.benchmark_robustness,
    "race": accuracy_jobs.benchmark_time_to_accuracy,
    "export": export_jobs.benchmark_export,
    "months": increment_jobs.benchmark_increments,
    "large-months": increment_jobs.benchmark_large_increments,
    "classes": increment_jobs.benchmark_class_scaling,
    "check": check_jobs.benchmark_check,
    "check-rates": check_jobs.benchmark_error_rates,
    "history": history_jobs.benchmark_history,
    "matching": matching_jobs.benchmark_matching,
    "curation": curation_jobs.benchmark_quality,
    "curation-scale": curation_jobs.benchmark_scale,
    "report": report_jobs.benchmark_report,
}
ALL_JOBS = DEFAULT_JOBS | LONG_JOBS
BASELINE_COLUMNS = {
    "plain": "plain",
    "autocast": "plain, autocast",
    "avalanche": "Avalanche",
    "lower_bound": "lower bound",
}


def format_number(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def format_row(measurement: Measurement) -> list[str]:
    """Return the table cells of `measurement`, with each baseline's ratio to lifelane's value."""
    cells = [measurement.description, measurement.unit, format_number(measurement.value)]
    for baseline in (getattr(measurement, field) for field in BASELINE_COLUMNS):
        if baseline is None:
            cells.append("")
        else:
            cells.append(f"{format_number(baseline)} ({baseline / measurement.value:.2f}x)")
    return cells


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    job_help = f"default: {', '.join(DEFAULT_JOBS)}\nonly if named: {', '.join(LONG_JOBS)}"
    parser.add_argument("jobs", nargs="*", choices=ALL_JOBS, metavar="JOB", help=job_help)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("LIFELANE_DATA"),
        metavar="DIRECTORY",
        help="default: $LIFELANE_DATA",
    )
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="ResNet-50 weights, for use without the hub"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    config = BenchmarkConfig(
        device=select_device("auto"),
        data_directory=arguments.data and arguments.data.absolute(),
        weights_path=arguments.weights and arguments.weights.absolute(),
    )
    rows = []
    for job in arguments.jobs or DEFAULT_JOBS:
        with (
            tempfile.TemporaryDirectory() as directory,
            contextlib.chdir(directory),
            contextlib.redirect_stdout(None),
        ):
            for measurement in ALL_JOBS[job](config):
                rows.append(format_row(measurement))
                print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    environment = describe_environment(config.device, "auto")
    summary = ", ".join(f"{key} {value}" for key, value in environment.items())
    title = f"{summary}, {get_cpu_count()} cores. In parentheses: the ratio to lifelane's time."
    print_table(title, ["job", "unit", "lifelane", *BASELINE_COLUMNS.values()], rows)


if __name__ == "__main__":
    main()
