"""Migration of the parameter `evaluate.baseline` of earlier versions to a release."""

from pathlib import Path

from lifelane.common.config import Params, section
from lifelane.common.errors import LifelaneError
from lifelane.common.files import compute_file_digest
from lifelane.common.project import SHARDS
from lifelane.shards.params import DataParams
from lifelane.workspace.dvc_status import is_dataset_cropped
from lifelane.workspace.params_file import save_document
from lifelane.workspace.project_history import lock_project, open_history
from lifelane.workspace.release import add_release, commit_releases
from lifelane.workspace.release_storage import store_model


def find_baseline(params: Params) -> Path | None:
    """Return the path in `evaluate.baseline`, or None if the parameter is absent or empty.

    Raises:
        LifelaneError: If the file is missing, or no history can be created to record it.
    """
    if not (baseline := params.get("evaluate", {}).get("baseline")):
        return None
    if not Path(baseline).is_file():
        raise LifelaneError(
            f"parameter evaluate.baseline: {baseline} does not exist. Run `dvc pull` or "
            "`dvc checkout`, or clear the parameter."
        )
    if section(params, "data", DataParams).source != "history" and not is_dataset_cropped(params):
        raise LifelaneError(
            f"parameter evaluate.baseline moves to a history, but {SHARDS} does not contain the "
            "crops of data.root. Run `dvc checkout`, or `dvc repro` with the pinned version."
        )
    return Path(baseline)


def migrate_baseline(baseline_path: Path | None) -> list[str]:
    """Record `baseline_path` as the released model, remove the parameter, and return messages."""
    messages = []
    with lock_project() as document:
        if baseline_path:
            with open_history(document) as history:
                if not history.releases:  # an interrupted call may have added it
                    digest = compute_file_digest(baseline_path)
                    history = add_release(history, digest, store_model(baseline_path))
            commit_releases(history)
            messages.append(f"Recorded evaluate.baseline as release 1 in {history.directory}/.")
        if document["evaluate"].pop("baseline", None) is not None:
            save_document(document)
    return messages
