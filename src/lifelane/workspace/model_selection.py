"""Selection of the model for `export` and `predict`, and whether it is releasable."""

import os
import sys
from contextlib import chdir
from pathlib import Path

from lifelane.common.config import read_params, section
from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError, format_error, sanitize_text
from lifelane.common.files import compute_file_digest
from lifelane.common.project import PARAMS_FILE, RUN_RECORD_FILENAME, SHARDS, validate_project
from lifelane.evaluation.releases import get_released_model_path
from lifelane.history.manifest import History, find_history
from lifelane.shards.context import covers_frame
from lifelane.shards.format import Split
from lifelane.shards.params import DataParams
from lifelane.workspace.dvc_status import MODEL_STAGES, RESULT_STAGES, validate_results_are_current
from lifelane.workspace.evaluation_results import (
    SNAPSHOT_DIRECTORY,
    find_current_snapshot,
    load_evaluation_results,
)
from lifelane.workspace.release_storage import describe_newest_release


def select_export_model(model_path: Path, use_released: bool, force: bool) -> Path:
    """Return the model to export: the released one, or `model_path`.

    Raises:
        LifelaneError: Unless `force` is set, if the model is stale or has not passed the check.
    """
    if use_released:
        return _locate_released_model(model_path)
    reason = _find_rejection_reason(model_path, RESULT_STAGES)
    if reason and force:
        message = f"warning: --force exports {model_path}, which is not releasable. {reason}"
        print(sanitize_text(message), file=sys.stderr)
    elif reason:
        raise LifelaneError(
            f"{model_path} was not exported. {reason} Add --released to export the released "
            "model, or --force to export this one."
        )
    if model_path == SNAPSHOT_DIRECTORY and PARAMS_FILE.is_file() and not force:
        _print_release_reminder()
    return model_path


def select_prediction_model(model_path: Path, use_released: bool) -> Path:
    """Return the model to predict with, and warn if it is stale or has not passed the check."""
    if use_released:
        return _locate_released_model(model_path)
    if reason := _find_rejection_reason(model_path, MODEL_STAGES):
        message = f"warning: {model_path} is not releasable. {reason}"
        print(sanitize_text(message), file=sys.stderr)
    return model_path


def warn_if_trained_on_boxes(model_path: Path, use_released: bool) -> None:
    """Print a warning for whole images if the model's training shards are present and have boxes.

    A snapshot does not record its kind of samples, so nothing is known about any other model.
    """
    if use_released:
        current_path = find_current_snapshot()
        if not (current_path and _is_current_release(current_path)):
            return
        model_path = current_path
    project_directory = _find_project_directory(model_path)
    if project_directory and _is_trained_on_boxes(project_directory):
        print(
            "warning: the model was trained on boxes, but each image is classified as a whole. "
            "To classify the objects in frames, pass --boxes.",
            file=sys.stderr,
        )


def _is_trained_on_boxes(project_directory: Path) -> bool:
    """Return whether the last run's shards start each experience with a box inside its frame."""
    try:
        run_metadata = read_json(project_directory / SNAPSHOT_DIRECTORY / RUN_RECORD_FILENAME)
        split = Split(project_directory / SHARDS / "train")
        if run_metadata.get("shards") != split.fingerprint:
            return False
        entries = [split.list_samples(number)[0].read_metadata() for number in split.experiences]
    except LifelaneError, OSError:  # prediction requires neither the run record nor the shards
        return False
    return all(
        entry["box"] and not covers_frame(entry["box"], entry.get("frame_size") or (0, 0))
        for entry in entries
    )


def _print_release_reminder() -> None:
    if (snapshot_path := find_current_snapshot()) and not _is_current_release(snapshot_path):
        print(
            "note: this model is not released. If you deploy it, run `lifelane release`, so that "
            "`lifelane check` compares retrained models with it. That stores the crops in the "
            "history.",
            file=sys.stderr,
        )


def _locate_released_model(model_path: Path) -> Path:
    if model_path != SNAPSHOT_DIRECTORY:
        raise LifelaneError("--released and --model both select a model. Omit one of them.")
    validate_project()
    history = _find_project_history()
    if not (history and (path := get_released_model_path(history))):
        raise LifelaneError(
            "--released: the project has no released model. Omit the flag to use the current "
            "model, or release that with `lifelane release`."
        )
    print(sanitize_text(f"Using {describe_newest_release(history)}."), file=sys.stderr)
    return path


def _find_project_directory(model_path: Path) -> Path | None:
    """Return the project whose snapshot directory is or contains `model_path`, if there is one."""
    path = Path(os.path.abspath(model_path))
    directory = path if path.is_dir() else path.parent
    if not (path.exists() and directory.match(str(SNAPSHOT_DIRECTORY))):
        return None
    return directory.parents[len(SNAPSHOT_DIRECTORY.parts) - 1]


def _find_rejection_reason(model_path: Path, stages: tuple[str, ...]) -> str:
    """Return why the model at `model_path` should not be deployed, or "" if nothing says so.

    Only a project's own snapshots have a check result; any other file is accepted.

    Args:
        model_path: A snapshot, or a directory of snapshots.
        stages: The pipeline stages that must be up to date.
    """
    path = Path(os.path.abspath(model_path))
    if not (project_directory := _find_project_directory(path)):
        return ""
    with chdir(project_directory):
        current_path = find_current_snapshot()
        if not (current_path and PARAMS_FILE.is_file() and Path(".dvc").is_dir()):
            return ""
        try:
            validate_project()
            if path.is_file() and path.name != current_path.name:
                return _find_earlier_snapshot_reason(path, _find_project_history())
            if _is_current_release(current_path):
                # Its release made the evaluate stage stale, but needs no further check.
                validate_results_are_current(tuple(name for name in stages if name != "evaluate"))
                return ""
            validate_results_are_current(stages)
            check = load_evaluation_results(read_params(PARAMS_FILE)).check
        except (LifelaneError, OSError) as error:
            return f"The check result is unknown: {format_error(error)}"
    return "" if check.is_releasable else check.summary


def _find_earlier_snapshot_reason(path: Path, history: History | None) -> str:
    if not (history and history.releases):
        return ""
    if compute_file_digest(path) in {release.model_sha256 for release in history.releases}:
        return ""
    return f"{path.name} was never released, so it may have failed the check."


def _is_current_release(snapshot_path: Path) -> bool:
    history = _find_project_history()
    return history is not None and history.is_current_release(compute_file_digest(snapshot_path))


def _find_project_history() -> History | None:
    return find_history(section(read_params(PARAMS_FILE), "data", DataParams))
