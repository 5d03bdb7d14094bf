"""`lifelane update`: add an export to the dataset history, and report what it changed."""

from pathlib import Path

import numpy as np
from safetensors import safe_open

from lifelane.common.config import Params, RuntimeParams, merge_params, section
from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.common.names import format_class_list
from lifelane.common.outputs import protect_raw_data
from lifelane.common.project import SHARDS
from lifelane.common.tables import print_table
from lifelane.data.records import iter_stored_samples
from lifelane.evaluation.dataset import format_increment_title
from lifelane.formats.registry import detect_export_layout
from lifelane.history.ingestion import UpdateSummary, add_export
from lifelane.history.manifest import History, read_history
from lifelane.learn.params import MAX_REPEATED_FRACTION, TrainParams
from lifelane.shards.format import INDEX_FILENAME, Split, compute_crop_hashes
from lifelane.shards.params import DataParams
from lifelane.workspace.dvc_repository import remove_from_dvc
from lifelane.workspace.dvc_status import is_dataset_cropped, is_increment_pending
from lifelane.workspace.evaluation_results import (
    SNAPSHOT_DIRECTORY,
    EvaluationResults,
    find_current_snapshot,
)
from lifelane.workspace.params_file import save_document, update_document
from lifelane.workspace.project_history import (
    lock_project,
    make_increment_name,
    open_history,
)
from lifelane.workspace.release import commit_releases, load_trusted_results, record_results
from lifelane.workspace.use import print_layout, require_existing_path

MAX_PRINTED_TAKEOVERS = 20


def add_increment(data_path: Path | None, replace_pending: bool = False) -> None:
    """Add the export at `data_path` to the history, which is created if the project has none.

    Every step ends with one atomic write, so an interrupted call can be repeated.

    Args:
        data_path: The export, or None to only create the history.
        replace_pending: Whether the export replaces the last one, which has not been learned yet.
    """
    with lock_project() as document:
        data = section(document, "data", DataParams)
        layout = _detect_layout(data_path, data) if data_path else None
        results = load_trusted_results(document)
        if replace_pending:
            _validate_replacement(document, layout, results)
            if data.source != "history":
                update_document(document, {"data": layout})
                save_document(document)
                return
        if layout and not results and find_current_snapshot():
            raise LifelaneError(
                f"the model in {SNAPSHOT_DIRECTORY} has not been evaluated, so its check result "
                "is unknown. Run `dvc repro`, or `dvc checkout` after a `git checkout`, and "
                "repeat this command."
            )
        with open_history(document) as stored_history:
            history, summary = stored_history, None
            if layout:
                base = stored_history.drop_newest() if replace_pending else stored_history
                history, summary = _add_export(base, merge_params(document, {"data": layout}))
        if not results:
            print("There is no evaluated model, so none is released.")
        # Otherwise a repeated call would make the new model its own baseline.
        elif not summary or summary.has_changes or data.source != "history":
            history = record_results(history, results)
        commit_releases(history)
        for directory in history.list_obsolete_directories() if replace_pending else []:
            remove_from_dvc([directory])
            print(f"Removed the increment {directory.name}.")
    if layout and summary:
        _print_summary(summary, Path(layout["root"]))


def _add_export(history: History, params: Params) -> tuple[History, UpdateSummary]:
    """Return the unsaved history with the export in `params`, and what it changes."""
    export, root = section(params, "data", DataParams), Path(params["data"]["root"])
    worker_count = section(params, "runtime", RuntimeParams).workers
    new_history, summary = add_export(history, export, make_increment_name(root), worker_count)
    learner_path = Path(section(params, "train", TrainParams).continue_from)
    if summary.has_changes and learner_path.is_file():
        directory = new_history.list_directories()[-1]
        samples = [sample for _, items in iter_stored_samples(directory) for sample in items]
        with safe_open(learner_path, "numpy") as file:
            is_format_1 = "learned" not in file.keys()  # noqa: SIM118
            trained_hashes = [] if is_format_1 else file.get_tensor("learned")
        repeated_count = np.isin(compute_crop_hashes(samples), trained_hashes).sum()
        if repeated_count > MAX_REPEATED_FRACTION * len(samples):
            remove_from_dvc([directory])
            raise LifelaneError(
                f"{root} repeats {repeated_count} samples that {learner_path} learned before the "
                "history began, so they cannot be replaced. Pass only the new frames, or start "
                "again from this export with `lifelane use`."
            )
    return new_history, summary


def _detect_layout(data_path: Path, data: DataParams) -> Params:
    """Return the export's `data` parameters. The known format and classes resolve ambiguities."""
    previous_format: str = data.source
    known_classes: list[str] = []
    if data.source == "history":
        history = read_history(Path(data.root))
        previous_format, known_classes = history.increments[-1].source, list(history.classes)
    elif (SHARDS / "train" / INDEX_FILENAME).exists():
        known_classes = [*Split(SHARDS / "train").classes, *data.rename]
    path = require_existing_path(data_path)
    layout = detect_export_layout(path, previous_format, known_classes, data.class_level)
    protect_raw_data(Path(layout["root"]))
    print_layout(layout)
    return layout


def _validate_replacement(
    document: Params, layout: Params | None, results: EvaluationResults | None
) -> None:
    if layout is None:
        raise LifelaneError("--instead requires the replacement. Add --data PATH.")
    data = section(document, "data", DataParams)
    if data.source != "history":
        if is_dataset_cropped(document):
            raise LifelaneError(
                f"{data.root} was not added by `update`, so it cannot be replaced. Omit --instead "
                "to add the export as an increment, or start from it with `lifelane use`."
            )
        return
    history = read_history(Path(data.root))
    if not (is_increment_pending(history) or (results and _is_model_outdated(history, results))):
        raise LifelaneError(
            f"the increment {history.increments[-1].name} may have been learned, so it cannot be "
            "replaced. To discard it, check out the commit before its `update` and run "
            "`dvc checkout`. To keep it and add the export, omit --instead."
        )


def _is_model_outdated(history: History, results: EvaluationResults) -> bool:
    """Return whether the evaluated model was trained before the newest increment was added."""
    context = results.check.context
    titles = [format_increment_title(item.number, item.name) for item in history.increments[:-1]]
    if not context.model.increment:  # a single export, unless an earlier version evaluated it
        return bool(titles and context.evaluation_sha256)
    return context.model.increment in titles


def _print_summary(summary: UpdateSummary, root: Path) -> None:
    rows = [
        ["added", summary.added_frames, summary.added_samples],
        ["replaced", summary.replaced_frames, summary.replaced_samples],
        ["unchanged", summary.unchanged_frames, summary.unchanged_samples],
    ]
    print_table(f"Compared with the history, {root} has", ["", "frames", "samples"], rows)
    if summary.drop_counts:
        print_table("Dropped", ["reason", "count"], summary.drop_counts.items())
    lines = list(summary.notes)
    if summary.replaced_frames:
        lines.append("The replaced frames keep their earlier split.")
    if summary.changed_labels:
        lines.append(f"Changed labels: {summary.changed_labels:,}.")
    for title, names in (("New", summary.new_classes), ("Absent", summary.absent_classes)):
        if names:
            lines.append(format_class_list(title, names))
    for (old_name, new_name), count in list(summary.takeovers.items())[:MAX_PRINTED_TAKEOVERS]:
        lines.append(f"Samples of {old_name!r} that are now {new_name!r}: {count:,}.")
    if summary.new_classes and (summary.absent_classes or summary.takeovers):
        lines.append(
            "If a class was renamed or merged, add `OLD: NEW` under data.rename in params.yaml. "
            "Otherwise the old and the new name are learned as two classes."
        )
    if not summary.has_changes:
        lines.append("The history already has all of this data.")
    lines.append("Later edits to the export take effect only with another `lifelane update`.")
    print(*map(sanitize_text, lines), sep="\n")
