"""A project's dataset history: creating it from the current shards, and storing it under DVC."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from lifelane.common.config import Params, section
from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.common.files import lock_path, remove_directory
from lifelane.common.names import casefold_name, format_count
from lifelane.common.project import PARAMS_FILE, SHARDS, validate_project
from lifelane.history.creation import create_history
from lifelane.history.manifest import HISTORY_DIRECTORY, History, has_history, read_history
from lifelane.shards.format import MANIFEST_FILENAME
from lifelane.shards.params import DataParams, ScenarioParams
from lifelane.workspace.dvc_repository import add_to_dvc, remove_from_dvc, stage_in_git
from lifelane.workspace.dvc_status import has_raw_data_changed, is_dataset_cropped
from lifelane.workspace.params_file import load_document, save_document, update_document

MAX_NAME_LENGTH = 40


@contextmanager
def lock_project() -> Iterator[Params]:
    """Yield params.yaml with its comments. Another command that edits the history waits."""
    validate_project()
    with lock_path(PARAMS_FILE):
        yield load_document()


def make_increment_name(data_root: Path) -> str:
    """Return a name such as `february` that is safe in a path."""
    return re.sub(r"\W+", "-", casefold_name(data_root.name)).strip("-")[:MAX_NAME_LENGTH] or "data"


@contextmanager
def open_history(document: Params) -> Iterator[History]:
    """Yield the project's history. If it has none, create one from the shards.

    A new history is committed, and params.yaml switched to it, only if the block succeeds.

    Raises:
        LifelaneError: If there is no history, and the shards do not match `document`.
    """
    data = section(document, "data", DataParams)
    root = Path(data.root)
    if data.source == "history":
        yield read_history(root)
        return
    if not is_dataset_cropped(document):
        raise LifelaneError(
            f"{SHARDS} does not contain the crops of data.root {root}, which would be skipped. "
            "Run `dvc checkout` or `dvc repro` first."
        )
    has_changed = has_raw_data_changed(root)
    history, missing_count = _create_in_unused_directory(data)
    try:
        yield history
    except LifelaneError:
        if not has_history(history.directory):
            remove_directory(history.directory)
        raise
    commit_history(history)
    location = {"source": "history", "root": history.directory.as_posix()}
    scenario = ScenarioParams(kind="increments").model_dump()
    update_document(document, {"data": location, "scenario": scenario})
    save_document(document)

    status = "Once you have committed, the export is no longer needed."
    if missing_count or has_changed:
        excluded = f"The parameters excluded {format_count(missing_count, 'sample')}"
        cause = excluded if missing_count else "It has changed since it was cropped"
        status = f"{cause}; to store all of it, run `lifelane update --data {root}`."
    print(sanitize_text(f"Stored the crops of {root} in {history.directory}/. {status}"))


def commit_history(history: History) -> None:
    """Track the new increments with DVC, and write the manifest.

    The manifest is staged with their .dvc files, so that `git restore` never separates them.
    """
    dvc_files = {path: Path(f"{path}.dvc") for path in history.list_directories()}
    is_saved = has_history(history.directory)
    saved_paths = read_history(history.directory).list_directories() if is_saved else []
    # A killed command may have left the .dvc file of an unsaved increment incomplete.
    tracked_paths = {path for path in saved_paths if path in dvc_files and dvc_files[path].exists()}
    add_to_dvc([path for path in dvc_files if path not in tracked_paths])
    history.save()
    stage_in_git([history.directory / MANIFEST_FILENAME, *dvc_files.values()])


def _create_in_unused_directory(data: DataParams) -> tuple[History, int]:
    """Return `create_history`'s result, without replacing the history of an earlier dataset."""
    name = make_increment_name(Path(data.root))
    for number in count(1):
        directory = HISTORY_DIRECTORY if number == 1 else Path(f"{HISTORY_DIRECTORY}-{number}")
        existing = read_history(directory) if has_history(directory) else None
        # An interrupted call leaves one increment, and has recorded no release yet.
        if existing and (
            existing.releases or [item.name for item in existing.increments] != [name]
        ):
            continue
        history, missing_count = create_history(directory, SHARDS, name, data)
        if not existing or existing.list_directories() == history.list_directories():
            return history, missing_count
        remove_from_dvc(history.list_directories())
    raise AssertionError("unreachable")
