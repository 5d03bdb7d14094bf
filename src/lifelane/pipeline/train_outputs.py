"""Writing the train stage's outputs from its finished checkpoint."""

import hashlib
from pathlib import Path

import numpy as np

from lifelane.common.errors import LifelaneError
from lifelane.common.files import link_or_copy, write_file, write_json
from lifelane.common.outputs import TRAIN_OUTPUT
from lifelane.common.project import (
    BACKUP_DIRNAME,
    LEARNER_FILENAME,
    RUN_RECORD_FILENAME,
    SNAPSHOTS_DIRNAME,
    SUSPECTS_FILENAME,
    TRAINING_CURVE_FILENAME,
    UNCACHED_SNAPSHOTS_DIRNAME,
)
from lifelane.curation.audit import audit_labels, format_audit_csv
from lifelane.learn.learner_state import LearnerState, read_trained_hashes
from lifelane.learn.previous_model import select_previous_model
from lifelane.methods.feature_replay import FeatureReplay
from lifelane.models.snapshot_directory import (
    LEARNED_HASHES_FILE,
    PREVIOUS_SNAPSHOT_FILE,
    find_snapshot_paths,
)
from lifelane.pipeline.checkpoint import Checkpoint
from lifelane.shards.format import Split

MAX_SUSPECT_COUNT = 200


def save_previous_model(
    state: LearnerState, split: Split, snapshot_directory: Path, is_history: bool
) -> None:
    """Write the model that the run is compared with while there is no released one."""
    path = snapshot_directory / PREVIOUS_SNAPSHOT_FILE
    path.unlink(missing_ok=True)
    previous = select_previous_model(state.config, split, is_history)
    if isinstance(previous, int):
        link_or_copy(list(find_snapshot_paths(snapshot_directory).values())[previous], path)
    elif previous:
        shares_backbone = bool(previous.frozen_sha256) and state.trainer.engine.has_frozen_backbone
        previous.save(path, with_backbone=not shares_backbone)


def back_up_learner(
    previous_run: Path, output_directory: Path, new_hashes: np.ndarray, is_history: bool
) -> None:
    """Back up the learner in `previous_run` if it was trained on samples outside `new_hashes`.

    Its training data may have been deleted, in which case it cannot be reproduced. A history still
    has the samples that it replaced, so there only a learner of unrelated data is backed up.
    """
    path = previous_run / LEARNER_FILENAME
    if not (path.exists() and path.stat().st_size):
        return
    try:
        hashes = read_trained_hashes(path)
    except LifelaneError:  # corrupt, or in a newer format: a placeholder hash forces a backup
        hashes = np.array([path.stat().st_mtime_ns])
    is_retrained = np.isin(hashes, new_hashes)
    if not (is_retrained.any() if is_history else is_retrained.all()):
        digest = hashlib.sha256(hashes.data).hexdigest()[:8]
        backup_path = output_directory / BACKUP_DIRNAME / f"learner-{digest}.safetensors"
        link_or_copy(path, backup_path)
        print(
            "The previous learner was trained on data that the new one was not, so it is kept as "
            f"{backup_path}. To add data to a learner instead of replacing it, use "
            "`lifelane update`."
        )


def format_suspects(state: LearnerState, split: Split) -> str:
    """Return the audit's first rows with a positive margin, or "" if no features are stored."""
    method = state.trainer.method
    if not (isinstance(method, FeatureReplay) and len(method.memory)):
        return ""
    samples = {sample.id: sample for sample in split.list_all_samples()}
    features, _, keys = method.memory.get_sorted_samples()
    rows = np.flatnonzero(np.isin(keys["id"], list(samples)))  # a continued learner has others
    class_counts = np.bincount([item.label for item in samples.values()])
    stored_samples = [samples[sample_id] for sample_id in keys["id"][rows].tolist()]
    results = audit_labels(
        stored_samples, features[rows.tolist()], class_counts, method.result_cache
    )
    suspects = [result for result in results[:MAX_SUSPECT_COUNT] if result.margin > 0]
    return format_audit_csv(suspects, split.classes)


def publish_results(
    state: LearnerState, split: Split, checkpoint: Checkpoint, output_directory: Path
) -> None:
    """Write the snapshots and the learner to `output_directory`."""
    snapshot_paths = find_snapshot_paths(checkpoint.snapshot_directory)
    other_paths = set(checkpoint.snapshot_directory.glob("*.safetensors"))
    other_paths -= set(snapshot_paths.values())
    curve, sample_count = checkpoint.read_curve()
    run_metadata = state.get_run_metadata() | {
        "shards": split.fingerprint,
        "experience_keys": checkpoint.experience_keys,
        "trained_samples": sample_count,
    }
    suspects = format_suspects(state, split)

    def publish_snapshots(dirname: str, numbers: list[int]) -> None:
        with TRAIN_OUTPUT.replace_directory(output_directory / dirname) as directory:
            for path in (*other_paths, *(snapshot_paths[number] for number in numbers)):
                link_or_copy(path, directory / path.name)
            write_json(directory / RUN_RECORD_FILENAME, run_metadata | {"experiences": numbers})
            write_json(directory / TRAINING_CURVE_FILENAME, curve, indent=None)
            if suspects:
                write_file(directory / SUSPECTS_FILENAME, suspects)
            if state.config.train.continue_from:
                np.save(directory / LEARNED_HASHES_FILE, state.trained_hashes)

    # Without a learner, a run that is killed in between is never mistaken for a complete one.
    learner_path = output_directory / LEARNER_FILENAME
    learner_path.unlink(missing_ok=True)
    if state.config.train.keep == "all":
        publish_snapshots(SNAPSHOTS_DIRNAME, list(snapshot_paths))
        link_or_copy(checkpoint.learner_path, learner_path)
    else:
        publish_snapshots(UNCACHED_SNAPSHOTS_DIRNAME, list(snapshot_paths))
        publish_snapshots(SNAPSHOTS_DIRNAME, [max(snapshot_paths)])
        write_file(learner_path, "")  # DVC requires every output to exist
