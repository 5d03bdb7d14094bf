"""`lifelane erase`: remove frames from the history and from every file derived from it."""

from pathlib import Path

from lifelane.common.config import Params, section
from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.common.files import remove_directory, remove_partial_entries
from lifelane.common.names import format_count
from lifelane.common.outputs import CROP_OUTPUT, EVALUATE_OUTPUT, TRAIN_OUTPUT
from lifelane.common.project import (
    BACKUP_DIRNAME,
    INPUTS_DIRECTORY,
    LEARNER_FILENAME,
    PREVIOUS_RUN_DIRNAME,
    REPORT_FILENAME,
    RESULTS,
    RETAINED_SETS_DIRECTORY,
    UNCACHED_SNAPSHOTS_DIRNAME,
    get_checkpoint_directory,
    get_feature_cache_directory,
)
from lifelane.data.corrections import CORRECTIONS_FILE, remove_corrections
from lifelane.history.erasure import prepare_erasure
from lifelane.history.manifest import HISTORY_DIRECTORY
from lifelane.history.releases import PREDICTIONS_PREFIX
from lifelane.learn.params import TrainParams
from lifelane.models.feature_store import erase_cached_features
from lifelane.shards.evaluation_split import EvaluateParams
from lifelane.workspace.dvc_repository import exclude_stages, remove_from_dvc
from lifelane.workspace.project_history import commit_history, lock_project, open_history
from lifelane.workspace.release import erase_released_models

DERIVED_OUTPUTS = (CROP_OUTPUT, TRAIN_OUTPUT, EVALUATE_OUTPUT)
UNREACHABLE_COPIES = """\
First run a complete `dvc repro` to train without them, and commit. Then delete these copies:
  experiments:  dvc exp remove --all && dvc queue remove --all
  DVC's cache:  dvc gc --workspace --force
  DVC remotes:  dvc push && dvc gc --workspace --cloud --force --remote NAME
                (both also delete the data of other commits and of projects that share the storage)
  git:          no images, but old versions of corrections.csv may name the frames. List those names
                in a file, and run: git filter-repo --replace-text FILE
  elsewhere:    the raw exports, other clones, exported models and reports, and the output files of
                audit, select and predict"""


def erase_frames(queries: list[str], increment: str = "") -> None:
    """Erase the frames that `queries` name, and print the copies that are out of reach.

    The history changes last, so an interrupted call can be repeated.

    Args:
        queries: Frame names or sample ids.
        increment: The number or name of the increment that the frames are in, or "" for any.
    """
    with lock_project() as document, exclude_stages():
        with open_history(document) as history:
            try:
                erasure = prepare_erasure(history, queries, increment)
            except LifelaneError as error:
                raise LifelaneError(f"{error}{_describe_unstored_data(document)}") from None
        if erasure.frame_names:
            for output in DERIVED_OUTPUTS:
                output.validate_contents(output.default_path)
            crops = (sample.read_pixels() for sample in erasure.samples)
            erase_cached_features(get_feature_cache_directory(), crops)
            _delete_derived_files()
            history = erase_released_models(erasure.history)
            # Its rows would match nothing in the new history.
            remove_corrections(CORRECTIONS_FILE, erasure.corrections)
        commit_history(history)
        remove_from_dvc(history.list_obsolete_directories())
        for directory in (history.directory, RETAINED_SETS_DIRECTORY):
            remove_partial_entries(directory)
    if erasure.frame_names:
        frames = format_count(len(erasure.frame_names), "frame")
        print(f"Erased {frames} and their features, and deleted the shards, models and reports.")
    else:
        print("These frames have already been erased.")
    print(UNREACHABLE_COPIES)
    for path in _list_independent_copies(history.directory):
        print(sanitize_text(f"  may contain them: {path}"))


def _describe_unstored_data(params: Params) -> str:
    """Return a sentence about data that was learned before the history began, if there is any."""
    learner_path = section(params, "train", TrainParams).continue_from
    if not (learner_path or section(params, "evaluate", EvaluateParams).kept):
        return ""
    return (
        " Data from before the first increment is not in the history: to erase it, clear "
        "train.continue_from and evaluate.kept, and delete the files that they name."
    )


def _delete_derived_files() -> None:
    """Delete the shards, models, predictions, report and checkpoints. Features are kept."""
    for name in (LEARNER_FILENAME, REPORT_FILENAME):
        (RESULTS / name).unlink(missing_ok=True)
    checkpoints = set(get_checkpoint_directory().absolute().glob("*/"))
    directories = [
        *(output.default_path for output in DERIVED_OUTPUTS),
        RESULTS / PREVIOUS_RUN_DIRNAME,
        RESULTS / UNCACHED_SNAPSHOTS_DIRNAME,
        *(checkpoints - {get_feature_cache_directory()}),
    ]
    for directory in filter(Path.is_dir, directories):
        remove_directory(directory.resolve())
    for parent in {directory.resolve().parent for directory in directories}:
        remove_partial_entries(parent)


def _list_independent_copies(history_directory: Path) -> list[Path]:
    """Return the learners, evaluation sets and histories that the history cannot reproduce."""
    patterns = (
        f"{INPUTS_DIRECTORY}/*.safetensors",
        f"{RESULTS / BACKUP_DIRNAME}/*",
        f"{RETAINED_SETS_DIRECTORY}/*",
        f"{HISTORY_DIRECTORY}*",
    )
    paths = {path for pattern in patterns for path in Path().glob(pattern)} - {history_directory}
    paths -= set(RETAINED_SETS_DIRECTORY.glob(f"{PREDICTIONS_PREFIX}*"))  # ids and classes only
    return sorted(path for path in paths if path.suffix != ".dvc" and path.name[0] != ".")
