"""The evaluate stage: score every snapshot, and write the metrics and predictions."""

from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from lifelane import __version__
from lifelane.accel.cpu.threads import set_thread_count
from lifelane.accel.device import NUMERIC_LIBRARIES, select_device
from lifelane.accel.params import DeviceParams
from lifelane.common.config import Params, RuntimeParams, section
from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.files import compute_file_digest, write_file, write_json
from lifelane.common.outputs import EVALUATE_OUTPUT
from lifelane.common.progress import ignore_progress, scale_progress, show_progress
from lifelane.common.project import (
    RUN_RECORD_FILENAME,
    SNAPSHOTS_DIRNAME,
    UNCACHED_SNAPSHOTS_DIRNAME,
)
from lifelane.common.tables import escape_plot_label
from lifelane.evaluation.check_result import CheckContext, ModelReference
from lifelane.evaluation.dataset import EvaluationSet, load_retained_splits, read_increment_titles
from lifelane.evaluation.evaluator import Evaluator
from lifelane.evaluation.records import PredictionRecord, format_records_csv
from lifelane.evaluation.releases import (
    add_best_predictions,
    add_stored_predictions,
    compute_evaluation_digest,
    compute_release_coverage,
    get_released_model_path,
    list_earlier_checks,
    make_reference,
)
from lifelane.evaluation.summary import Metrics, RunSummary
from lifelane.history.manifest import History, find_history
from lifelane.models.extractors import open_extractor_factory
from lifelane.models.snapshot_directory import (
    LEARNED_HASHES_FILE,
    PREVIOUS_SNAPSHOT_FILE,
    SNAPSHOTS_REMEDY,
    find_last_snapshot_path,
    find_snapshot_paths,
    iter_snapshots,
    load_deferred_snapshot,
)
from lifelane.shards.evaluation_split import EvaluateParams
from lifelane.shards.format import Split
from lifelane.shards.params import DataParams

# The metrics that `dvc exp show` and `dvc metrics` display. Each is a column of the former.
DVC_METRICS = (
    "amca",
    "average_accuracy",
    "final_accuracy",
    "final_mean_class_accuracy",
    "final_top5_accuracy",
    "forgetting",
    "backward_transfer",
    "calibration_error",
    "unfamiliar",
)


def evaluate(params: Params, shards: Path, out: Path) -> None:
    """Score the train stage's snapshots, and write the metrics files and details/.

    Args:
        params: The content of params.yaml.
        shards: The directory that contains the shards of every split.
        out: The results directory, which contains the snapshots.
    """
    snapshot_directory = _find_complete_snapshots(out)
    data = section(params, "data", DataParams)
    history = find_history(data)
    baseline_path: Path | None = snapshot_directory / PREVIOUS_SNAPSHOT_FILE
    if history and history.baseline_release:
        baseline_path = get_released_model_path(history)  # None after an erasure
    summary = _score_snapshots(params, shards, snapshot_directory, baseline_path, data.rename)
    metrics, details, records = summary.to_metrics(), summary.to_details(), summary.to_records()
    context = _build_check_context(
        summary, records, details, snapshot_directory, history, data.rename
    )
    details["check"] = asdict(context)
    with EVALUATE_OUTPUT.replace_directory(out / "details") as directory:
        write_json(directory / "details.json", details, indent=None)
        write_json(directory / "predictions.json", records, indent=None)
        write_file(directory / "predictions.csv", format_records_csv(records))
        _write_dvc_plots(metrics, records, directory)
    write_json(out / "metrics.json", metrics)
    write_json(out / "summary.json", {key: metrics[key] for key in DVC_METRICS if key in metrics})
    # As an output of the train stage, this uncached file would disable DVC's run cache.
    write_json(out / "environment.json", _summarize_environment(summary.run_metadata))


def _summarize_environment(run_metadata: Params) -> dict[str, str]:
    """Return the content of environment.json, in few keys, as each is a column of DVC's tables."""
    environment = run_metadata["environment"]
    versions = {"lifelane": __version__} | {name: environment[name] for name in NUMERIC_LIBRARIES}
    if "onnxruntime" in environment:
        versions["onnxruntime"] = environment["onnxruntime"]
    if environment["kernels"] == "triton":
        versions["triton"] = version("triton")
    summary = {"device": f"{environment['device']}, {environment['precision']}"}
    summary["libraries"] = ", ".join(map(" ".join, versions.items()))
    if workers := run_metadata.get("environment_of_features"):
        summary["feature_device"] = f"{workers['device']}, {workers['precision']}"
    return {f"used_{key}": value for key, value in summary.items()}


def _find_complete_snapshots(output_directory: Path) -> Path:
    """Return the directory with the snapshots of all experiences, which `train.keep` determines."""
    directory = output_directory / SNAPSHOTS_DIRNAME
    train_params = read_json(directory / RUN_RECORD_FILENAME, SNAPSHOTS_REMEDY)["params"]["train"]
    if train_params.get("keep", "all") == "all":
        return directory
    last_path = find_last_snapshot_path(directory)
    copy_path = output_directory / UNCACHED_SNAPSHOTS_DIRNAME / last_path.name
    if not copy_path.exists() or compute_file_digest(copy_path) != compute_file_digest(last_path):
        raise LifelaneError(
            f"{directory} lacks the earlier snapshots, because train.keep is last_snapshot. "
            "Run `dvc repro --force --single-item train`, then `dvc repro`."
        )
    return copy_path.parent


def _score_snapshots(
    params: Params,
    shard_directory: Path,
    snapshot_directory: Path,
    baseline_path: Path | None,
    rename: dict[str, str],
) -> RunSummary:
    run_metadata = read_json(snapshot_directory / RUN_RECORD_FILENAME, SNAPSHOTS_REMEDY)
    settings = section(params, "evaluate", EvaluateParams)
    runtime = section(params, "runtime", RuntimeParams)
    device_name = DeviceParams.from_params(params).device
    device = select_device(device_name)
    set_thread_count(run_metadata["params"]["train"].get("threads", "auto"))
    hashes_path = snapshot_directory / LEARNED_HASHES_FILE
    trained_hashes = np.load(hashes_path) if hashes_path.exists() else None
    split = Split(shard_directory / settings.split)
    evaluation_set = EvaluationSet(split, load_retained_splits(settings), trained_hashes)
    with (
        open_extractor_factory(runtime, device_name) as extractor_factory,
        show_progress("evaluate") as on_progress,
    ):
        evaluator = Evaluator(evaluation_set, device, runtime.resident_mb, extractor_factory)
        step = 1 / len(find_snapshot_paths(snapshot_directory))
        for index, (number, snapshot) in enumerate(iter_snapshots(snapshot_directory, device)):
            # Reusable features are computed once, which is nearly all of the work.
            end = 1 if snapshot.has_reusable_features else (index + 1) * step
            evaluator.on_progress = scale_progress(on_progress, index * step, end)
            evaluator.add_experience(number, snapshot)
        evaluator.on_progress = ignore_progress
        if baseline_path and baseline_path.exists():
            evaluator.set_previous_model(load_deferred_snapshot(baseline_path, device), rename)
    return evaluator.summarize_run(run_metadata)


def _build_check_context(
    summary: RunSummary,
    records: list[PredictionRecord],
    details: Metrics,
    snapshot_directory: Path,
    history: History | None,
    rename: dict[str, str],
) -> CheckContext:
    """Return what the regression check compares, and complete `records` and `details` for it."""
    evaluation_set = summary.evaluation_set
    model_path = find_last_snapshot_path(snapshot_directory)
    *_, increment = "", *read_increment_titles(evaluation_set.split).values()
    *_, final_scores = summary.experiences.values()
    baseline, best_releases = None, {}
    rename_classes = partial(evaluation_set.rename_earlier_classes, rename=rename)
    if history and history.current_release:
        baseline = make_reference(history.current_release)
    elif history and history.baseline_release:
        baseline, classes = add_stored_predictions(
            records, history.baseline_release, rename_classes
        )
        details["previous"] = {"classes": classes}
    elif summary.previous:
        digest = compute_file_digest(snapshot_directory / PREVIOUS_SNAPSHOT_FILE)
        is_intermediate = history and len(summary.experiences) > 1
        baseline = ModelReference(digest, kind="intermediate" if is_intermediate else "model")
    if history and baseline:
        best_releases = add_best_predictions(records, history, rename_classes)
    return CheckContext(
        model=ModelReference(compute_file_digest(model_path), increment),
        classes=[evaluation_set.classes[label] for label in final_scores.known_labels],
        baseline=baseline,
        evaluation_sha256=compute_evaluation_digest(records),
        best_releases=best_releases,
        earlier_checks=list_earlier_checks(history) if history else [],
        release_coverage=compute_release_coverage(records, history) if history else {},
    )


def _write_dvc_plots(metrics: Metrics, records: list[PredictionRecord], directory: Path) -> None:
    accuracy_rows = [
        {"experience": int(number), **accuracies}
        for number, accuracies in metrics["experiences"].items()
    ]
    confusion_rows = [
        {
            "actual": escape_plot_label(record["label"]),
            "predicted": escape_plot_label(record["prediction"]),
        }
        for record in records
    ]
    write_json(directory / "accuracy.json", accuracy_rows, indent=None)
    write_json(directory / "confusion.json", confusion_rows, indent=None)
