"""Benchmarks of the regression check on simulated predictions: its time and its error rates."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
from harness import BenchmarkConfig, Measurement

from lifelane.common.files import compute_file_digest, write_file, write_json
from lifelane.common.project import RETAINED_SETS_DIRECTORY
from lifelane.evaluation.check import check_regressions
from lifelane.evaluation.check_result import CheckContext, CheckResult, ModelReference
from lifelane.evaluation.params import CheckParams
from lifelane.evaluation.records import PredictionRecord
from lifelane.evaluation.releases import add_best_predictions, write_predictions
from lifelane.history.manifest import History
from lifelane.workspace.evaluation_results import (
    DETAILS_DIRECTORY,
    SNAPSHOT_DIRECTORY,
    load_evaluation_results,
)
from lifelane.workspace.release import add_release

RELEASE_COUNT, RUN_COUNT = 12, 500
BASELINE = ModelReference("baseline")
# Description: (the number of groups of each class, the mean group size, the number of sets).
EQUAL_MODEL_CASES = {
    "20 classes of 15 groups of 4": (np.full(20, 15), 4, 3),
    "20 classes of 5 to 100 samples": (np.geomspace(5, 100, 20).astype(int), 1, 3),
    "20 classes of 1 to 50 groups of 4": (np.geomspace(1, 50, 20).astype(int), 4, 3),
    "100 classes of 1 to 10 samples": (np.geomspace(1, 10, 100).astype(int), 1, 3),
    "12 sets of 5 groups of 4, in 3 classes": (np.full(3, 20), 4, 12),
    "4 sets of 3 groups of 20, in 2 classes": (np.full(2, 6), 20, 4),
}


def _make_records(
    labels: np.ndarray, groups: np.ndarray, is_correct: np.ndarray, set_count: int = 3
) -> list[PredictionRecord]:
    """Return records of two models. The first row of `is_correct` is the baseline's."""
    rows = zip(labels.astype(str).tolist(), groups.tolist(), is_correct.T.tolist(), strict=True)
    return [
        {
            "set": str(group % set_count),
            "sample": index,
            "id": f"{index:016x}",
            "group": f"{group:016x}",
            "frame": f"{group}.jpg",
            "box": [0, 0, 64, 64],
            "attributes": {},
            "label": label,
            "prediction": label if current else "other",
            "probability": 0.9,
            "previous_prediction": label if previous else "other",
        }
        for index, (label, group, (previous, current)) in enumerate(rows)
    ]


def _simulate_equal_models(
    rng: np.random.Generator, groups_per_class: np.ndarray, mean_group_size: int, set_count: int = 3
) -> list[PredictionRecord]:
    """Return records of two 85% accurate models, which differ on 13% of the groups."""
    group_labels = np.repeat(np.arange(len(groups_per_class)), groups_per_class)
    sizes = rng.geometric(1 / mean_group_size, len(group_labels))
    groups = np.repeat(np.arange(len(group_labels)), sizes)
    is_correct = (rng.random((2, len(sizes))) < rng.beta(0.85, 0.15, len(sizes)))[:, groups]
    is_correct ^= (rng.random(is_correct.shape) < 0.03) & (sizes[groups] > 1)
    return _make_records(group_labels[groups], groups, is_correct, set_count)


def _simulate_class_drop(rng: np.random.Generator, other_size: int) -> list[PredictionRecord]:
    """Return records in which class 0 of 20 has 30 samples, and an expected drop from 90 to 60."""
    labels = np.repeat(np.arange(20), [30] + [other_size] * 19)
    difficulty, redrawn = rng.random((2, len(labels)))
    new_difficulty = np.where(rng.random(len(labels)) < 0.25, redrawn, difficulty)
    is_correct = np.array([difficulty < 0.9, new_difficulty < np.where(labels == 0, 0.6, 0.9)])
    return _make_records(labels, np.arange(len(labels)), is_correct)


def _check_records(records: list[PredictionRecord]) -> CheckResult:
    classes = sorted({record["label"] for record in records})
    context = CheckContext(ModelReference("current", increment="2"), classes, BASELINE, "")
    details = {"check": asdict(context), "previous": {"classes": classes}}
    return check_regressions(records, details, CheckParams())


def benchmark_error_rates(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Measure how often equal models do not pass, and how often a small class's drop fails."""
    rng = np.random.default_rng(0)
    for description, case in EQUAL_MODEL_CASES.items():
        runs = (_check_records(_simulate_equal_models(rng, *case)) for _ in range(RUN_COUNT))
        outcomes = Counter(result.outcome for result in runs)
        for outcome in ("regression", "inconclusive"):
            rate = 100 * outcomes[outcome] / RUN_COUNT
            yield Measurement(f"equal models, {description}: {outcome}", "%", rate)
    for other_size in (30, 100):
        runs = (_check_records(_simulate_class_drop(rng, other_size)) for _ in range(RUN_COUNT))
        rate = 100 * sum("0" in result.regressed_classes for result in runs) / RUN_COUNT
        yield Measurement(f"30-point drop detected, beside 19 classes of {other_size}", "%", rate)


def benchmark_check(_: BenchmarkConfig) -> Iterator[Measurement]:
    """Time the selection of the best releases, and reading and checking the results."""
    rng, snapshot_path = np.random.default_rng(0), SNAPSHOT_DIRECTORY / "experience_1.safetensors"
    write_file(snapshot_path, "")
    for class_count in (250, 1000):
        records = _simulate_equal_models(rng, np.full(class_count, 50), 4, RELEASE_COUNT)
        classes, history = [*map(str, range(class_count)), "other"], History.model_construct()
        for number in range(RELEASE_COUNT):
            is_correct, name = rng.random(len(records)) < 0.85, f"predictions-{number}"
            predictions = {
                record["id"]: record["label"] if flag else "other"
                for record, flag in zip(records, is_correct, strict=True)
            }
            write_predictions(RETAINED_SETS_DIRECTORY / name, classes, predictions)
            history = add_release(history, name, "model-0", name)
        size = f"{class_count} classes, {len(records)} samples, {RELEASE_COUNT} releases"

        start_time = time.process_time()
        best_releases = add_best_predictions(records, history, list)
        yield Measurement(f"best releases, {size}", "CPU s", time.process_time() - start_time)

        model = ModelReference(compute_file_digest(snapshot_path))
        context = CheckContext(model, classes, BASELINE, "", best_releases)
        details = {"check": asdict(context), "previous": {"classes": classes}}
        write_json(DETAILS_DIRECTORY / "details.json", details)
        write_json(DETAILS_DIRECTORY / "predictions.json", records, indent=None)
        start_time = time.process_time()
        load_evaluation_results({})
        yield Measurement(f"check, {size}", "CPU s", time.process_time() - start_time)
