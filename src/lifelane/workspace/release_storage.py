"""The files of releases in data/kept/, each in a directory that is named by its content."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from lifelane.common.files import atomic_directory, compute_file_digest, copy_file
from lifelane.common.project import BACKBONE_FILENAME, RETAINED_SETS_DIRECTORY
from lifelane.evaluation.check_result import SHORT_DIGEST_LENGTH
from lifelane.evaluation.releases import make_reference, write_predictions
from lifelane.history.manifest import History
from lifelane.history.releases import MODEL_FILENAME, MODEL_PREFIX, PREDICTIONS_PREFIX
from lifelane.workspace.dvc_repository import add_to_dvc, remove_from_dvc


def describe_newest_release(history: History) -> str:
    return make_reference(history.releases[-1]).description


def store_model(snapshot_path: Path) -> str:
    """Copy a snapshot and its backbone file under DVC, and return the directory's name."""
    name = MODEL_PREFIX + compute_file_digest(snapshot_path)[:SHORT_DIGEST_LENGTH]
    with atomic_directory(RETAINED_SETS_DIRECTORY / name) as directory:
        copy_file(snapshot_path, directory / MODEL_FILENAME)
        for path in snapshot_path.parent.glob(BACKBONE_FILENAME):
            copy_file(path, directory / path.name)
    add_to_dvc([RETAINED_SETS_DIRECTORY / name])
    return name


def store_previous_model(snapshot_directory: Path) -> tuple[str, str]:
    """Store previous.safetensors with its backbone, which another snapshot may contain.

    Returns:
        The SHA-256 of the original file, and the name of the directory.
    """
    import torch  # imported lazily, because it takes seconds

    from lifelane.models.snapshot_directory import PREVIOUS_SNAPSHOT_FILE, load_snapshot

    path = snapshot_directory / PREVIOUS_SNAPSHOT_FILE
    with TemporaryDirectory() as directory:
        load_snapshot(path, torch.device("cpu")).save(Path(directory, MODEL_FILENAME))
        return compute_file_digest(path), store_model(Path(directory, MODEL_FILENAME))


def store_predictions(classes: list[str], predictions: Mapping[str, str]) -> str:
    """Store a class name per sample id under DVC. Return the directory's name, or "" for none."""
    if not predictions:
        return ""
    digest = hashlib.sha256(ascii((classes, predictions)).encode()).hexdigest()
    name = PREDICTIONS_PREFIX + digest[:SHORT_DIGEST_LENGTH]
    with atomic_directory(RETAINED_SETS_DIRECTORY / name) as directory:
        write_predictions(directory, classes, predictions)
    add_to_dvc([RETAINED_SETS_DIRECTORY / name])
    return name


def delete_models(directory_names: Iterable[str]) -> None:
    remove_from_dvc(RETAINED_SETS_DIRECTORY / name for name in directory_names if name)
