"""Tests of whether the results on disk match the current parameters and data."""

from pathlib import Path

from lifelane.common.config import Params, read_yaml
from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.outputs import EVALUATE_OUTPUT, TRAIN_OUTPUT
from lifelane.common.project import (
    CUSTOM_METHODS_DIRECTORY,
    PARAMS_FILE,
    SHARDS,
)
from lifelane.data.corrections import CORRECTIONS_FILE
from lifelane.history.manifest import History
from lifelane.shards.format import MANIFEST_FILENAME
from lifelane.shards.params import cropping
from lifelane.workspace.dvc_repository import get_stage_changes

LOCK_FILE = Path("dvc.lock")
MODEL_STAGES = ("train", "evaluate")  # their status does not hash the raw data
RESULT_STAGES = ("validate", "crop", *MODEL_STAGES)
MISSING_STATUSES = ("deleted", "not in cache")


def validate_results_are_current(stages: tuple[str, ...] = RESULT_STAGES) -> None:
    """Raise LifelaneError if one of `stages` is out of date.

    Missing raw data is accepted, since it may be deleted after training and is absent in a clone.
    """
    if not LOCK_FILE.is_file():
        raise LifelaneError(f"{LOCK_FILE} does not exist, so no stage has run. Run `dvc repro`.")
    stage_changes = get_stage_changes(*stages)
    for stage, changes in stage_changes.items():
        for name, status in changes.items():
            is_raw_data = (
                stage == "crop"
                and status == "deleted"
                and Path(name) not in (SHARDS, CORRECTIONS_FILE)
            )
            is_irrelevant = stage == "validate" and Path(name) != CUSTOM_METHODS_DIRECTORY
            if is_raw_data or is_irrelevant:
                continue
            cause, remedy = "has changed", "Run `dvc repro`."
            if status in MISSING_STATUSES:
                cause, remedy = "is missing", "Run `dvc repro`, or `dvc pull` in a new clone."
                if Path(name) == CORRECTIONS_FILE:
                    remedy = f"Run `git restore {name}`, or create an empty file."
            raise LifelaneError(f"the {stage} stage is out of date ({name} {cause}). {remedy}")


def has_raw_data_changed(data_root: Path) -> bool:
    """Return whether `data_root` exists and has changed since the crop stage last ran."""
    if not (LOCK_FILE.is_file() and data_root.exists()):
        return False
    changes = get_stage_changes("crop").get("crop", {})
    return any(Path(name).resolve() == data_root.resolve() for name in changes)


def is_dataset_cropped(params: Params) -> bool:
    """Return whether the shards on disk were cropped from the single export in `params`.

    The stage's status is not enough, as it also reports a changed version pin or missing raw data.
    """
    stages = read_yaml(LOCK_FILE)["stages"] if LOCK_FILE.is_file() else {}
    if "crop" not in stages or not _matches_lock_file("crop", SHARDS):
        return False
    locked_data, _ = cropping(stages["crop"]["params"][PARAMS_FILE.name])
    data, _ = cropping(params)
    # data.class_level may have been set since, to resolve the next export's layout.
    return locked_data.model_copy(update={"class_level": data.class_level}) == data


def is_increment_pending(history: History) -> bool:
    """Return whether the shards on disk show that the newest increment has never been used."""
    has_shards = (SHARDS / MANIFEST_FILENAME).is_file()
    return has_shards and count_cropped_increments() < len(history.increments)


def count_cropped_increments() -> int:
    """Return the number of increments in the shards. A single export becomes the first one."""
    return max(1, len(read_json(SHARDS / MANIFEST_FILENAME).get("increments", [])))


def is_model_evaluated() -> bool:
    """Return whether the snapshots and details match the evaluate stage's hashes in dvc.lock."""
    directories = (TRAIN_OUTPUT.default_path, EVALUATE_OUTPUT.default_path)
    return LOCK_FILE.is_file() and _matches_lock_file("evaluate", *directories)


def _matches_lock_file(stage: str, *directories: Path) -> bool:
    changes = get_stage_changes(stage).get(stage, {})
    statuses = [changes.get(str(directory)) for directory in directories]
    return all(map(Path.is_dir, directories)) and set(statuses) <= {None, "not in cache"}
