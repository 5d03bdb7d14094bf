"""Released models: their stored predictions, and the best one on each evaluation set."""

import hashlib
import io
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_file, write_json
from lifelane.common.project import RETAINED_SETS_DIRECTORY
from lifelane.evaluation.check_result import BestRelease, EarlierCheck, ModelReference
from lifelane.evaluation.records import PredictionRecord
from lifelane.history.manifest import History
from lifelane.history.releases import Release

CLASSES_FILENAME, PREDICTIONS_FILENAME = "classes.json", "predictions.npy"
RESTORE_REMEDY = "Run `dvc pull` or `dvc checkout`."
type ClassRenamer = Callable[[list[str]], list[str]]


def make_reference(release: Release) -> ModelReference:
    return ModelReference(release.model_sha256, release.increment, release.number)


def get_released_model_path(history: History | None) -> Path | None:
    """Return the snapshot of the history's current release, or None if there is none."""
    if not (history and history.current_release):
        return None
    path = history.current_release.model_path
    if not path.is_file():
        raise LifelaneError(f"{path}, the released model, does not exist. {RESTORE_REMEDY}")
    return path


def list_earlier_checks(history: History) -> list[EarlierCheck]:
    numbers = {release.model_sha256: release.number for release in history.releases}
    return [
        EarlierCheck(
            ModelReference(check.model_sha256, check.increment, numbers.get(check.model_sha256)),
            check.outcome,
            check.regressed_classes,
        )
        for check in history.checks
    ]


def compute_evaluation_digest(records: list[PredictionRecord]) -> str:
    """Return the SHA-256 of the samples' ids, groups and labels."""
    rows = [(record["id"], record["group"], record["label"]) for record in records]
    return hashlib.sha256(ascii(rows).encode()).hexdigest()


def write_predictions(directory: Path, classes: list[str], predictions: Mapping[str, str]) -> None:
    """Store `predictions`, a class name by sample id, as rows of (id, index into `classes`).

    Predictions are stored instead of accuracies, so that a later label correction applies to them.
    """
    labels = {name: label for label, name in enumerate(classes)}
    rows = [(int(key, 16), labels[name]) for key, name in sorted(predictions.items())]
    np.save(buffer := io.BytesIO(), np.array(rows, np.uint64))
    write_file(directory / PREDICTIONS_FILENAME, buffer.getvalue())
    write_json(directory / CLASSES_FILENAME, classes, indent=None)


def add_stored_predictions(
    records: list[PredictionRecord], release: Release, rename_classes: ClassRenamer
) -> tuple[ModelReference, list[str]]:
    """Add an erased release's predictions to the `records` it covers, as `previous_prediction`.

    Returns:
        The reference to the release, and the current names of its classes.
    """
    classes, predicted, is_covered = _read_predictions(release, _parse_ids(records))
    classes = rename_classes(classes)
    for index in np.flatnonzero(is_covered):
        records[index]["previous_prediction"] = classes[predicted[index]]
    return replace(make_reference(release), kind="erased"), classes


def add_best_predictions(
    records: list[PredictionRecord], history: History, rename_classes: ClassRenamer
) -> dict[str, BestRelease]:
    """Find each set's best release, and add its predictions to `records` as `best_prediction`.

    Releases before a forced one are ignored, since that accepted a lower accuracy.

    Args:
        records: The current predictions, with those of the baseline.
        history: The history that lists the releases.
        rename_classes: Returns the current names of an earlier model's classes.

    Returns:
        The best release by set name, for the sets on which one is more accurate than the baseline.
    """
    candidates = [
        item for item in _list_stored_releases(history) if item != history.baseline_release
    ]
    if not candidates:
        return {}
    ids = _parse_ids(records)
    has_baseline = np.array(["previous_prediction" in item for item in records])
    class_names, labels = np.unique([record["label"] for record in records], return_inverse=True)
    set_names, set_indices = np.unique([record["set"] for record in records], return_inverse=True)
    is_baseline_correct = np.array(
        [item.get("previous_prediction") == item["label"] for item in records]
    )

    best_predictions = np.full(len(records), None)
    best_releases: dict[int, Release] = {}
    best_gains, candidate_counts = np.zeros(len(set_names)), Counter[int]()
    for release in candidates:
        classes, predicted, is_covered = _read_predictions(release, ids)
        classes = rename_classes(classes)
        is_covered &= has_baseline & np.isin(class_names, classes)[labels]
        predictions = np.array(classes, object)[predicted]
        predictions[~is_covered] = None
        is_correct = predictions == class_names.astype(object)[labels]
        sample_gains = is_covered * (is_correct.astype(int) - is_baseline_correct)
        gains = np.bincount(set_indices, sample_gains)
        candidate_counts.update(np.unique(set_indices[is_covered]).tolist())
        is_better = gains > best_gains
        best_releases |= dict.fromkeys(np.flatnonzero(is_better).tolist(), release)
        best_gains = np.maximum(gains, best_gains)
        is_replaced = is_better[set_indices]
        best_predictions[is_replaced] = predictions[is_replaced]
    if best_releases:
        for record, prediction in zip(records, best_predictions, strict=True):
            record["best_prediction"] = prediction
    return {
        str(set_names[index]): BestRelease(make_reference(release), candidate_counts[index])
        for index, release in sorted(best_releases.items())
    }


def compute_release_coverage(records: list[PredictionRecord], history: History) -> dict[int, float]:
    """Return `CheckContext.release_coverage` for the releases whose predictions the check uses."""
    ids = _parse_ids(records)
    coverage = {
        release.number: 100 * float(np.isin(_load_prediction_rows(release)[0], ids).mean())
        for release in _list_stored_releases(history)
        if release != history.current_release
    }
    return {number: percentage for number, percentage in coverage.items() if percentage < 100}


def _list_stored_releases(history: History) -> list[Release]:
    """Return the releases with stored predictions, from the last forced one."""
    start = max((item.number - 1 for item in history.releases if item.is_forced), default=0)
    return [release for release in history.releases[start:] if release.predictions_directory]


def _load_prediction_rows(release: Release) -> tuple[np.ndarray, np.ndarray]:
    """Return the release's sorted sample ids, and its predicted label for each."""
    path = RETAINED_SETS_DIRECTORY / release.predictions_directory / PREDICTIONS_FILENAME
    try:
        stored_ids, predicted = np.load(path).T
    except FileNotFoundError, ValueError, EOFError:
        raise LifelaneError(f"{path} is missing or corrupt. {RESTORE_REMEDY}") from None
    return stored_ids, predicted


def _parse_ids(records: list[PredictionRecord]) -> np.ndarray:
    return np.array([int(record["id"], 16) for record in records], np.uint64)


def _read_predictions(
    release: Release, ids: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the release's classes, its prediction for each of `ids`, and a mask of known ids."""
    directory = RETAINED_SETS_DIRECTORY / release.predictions_directory
    classes = read_json(directory / CLASSES_FILENAME, RESTORE_REMEDY)
    stored_ids, predicted = _load_prediction_rows(release)
    rows = stored_ids.searchsorted(ids).clip(max=len(stored_ids) - 1)
    return classes, predicted[rows].astype(int), stored_ids[rows] == ids
