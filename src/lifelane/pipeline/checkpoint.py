"""The state of a training run after its last finished experience, stored in .checkpoints/."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError, format_error
from lifelane.common.files import link_or_copy, lock_path, remove_directory, write_json
from lifelane.common.progress import print_status
from lifelane.common.project import (
    BACKBONE_FILENAME,
    LEARNER_FILENAME,
    RUN_RECORD_FILENAME,
    SNAPSHOTS_DIRNAME,
    TRAINING_CURVE_FILENAME,
    get_checkpoint_directory,
)
from lifelane.learn.config import ResolvedConfig
from lifelane.learn.learner_state import LearnerState
from lifelane.learn.monitor import CurvePoint
from lifelane.models.backbone_file import read_backbone_file, save_backbone
from lifelane.models.checksums import hash_weights
from lifelane.models.serialization import read_tree
from lifelane.models.snapshot_directory import find_snapshot_paths, format_snapshot_name


class Checkpoint:
    """The snapshots and curves of a run's finished experiences, and the learner after the last.

    Args:
        directory: An existing directory.
        experience_keys: For each experience of the run, a hash of everything that the learner
            after it depends on.
        previous_run_directory: The outputs of the previous run, which may not exist.
    """

    def __init__(
        self, directory: Path, experience_keys: list[str], previous_run_directory: Path
    ) -> None:
        self.experience_keys = experience_keys
        self.snapshot_directory = directory / SNAPSHOTS_DIRNAME
        self._directory, self._previous_run_directory = directory, previous_run_directory
        self._backbone_path = self.snapshot_directory / BACKBONE_FILENAME

    @property
    def finished_count(self) -> int:
        paths = self._directory.glob("state_*")
        return max((int(path.stem.removeprefix("state_")) for path in paths), default=0)

    @property
    def learner_path(self) -> Path:
        return self._get_learner_path(self.finished_count)

    def adopt_previous_run(self, config: ResolvedConfig) -> LearnerState | None:
        """Take over the previous run if it is a prefix of this one.

        Returns:
            Its learner, or None if the run is absent, unrelated or corrupt.
        """
        snapshot_directory = self._previous_run_directory / SNAPSHOTS_DIRNAME
        learner_path = self._previous_run_directory / LEARNER_FILENAME
        record_path = snapshot_directory / RUN_RECORD_FILENAME
        if not (record_path.exists() and learner_path.exists() and learner_path.stat().st_size):
            return None
        try:
            record = read_json(record_path)
            keys = record.get("experience_keys")
            if not keys or keys != self.experience_keys[: len(keys)]:
                return None
            state = LearnerState.resume(learner_path, config)
            points = read_json(snapshot_directory / TRAINING_CURVE_FILENAME)
            snapshot_paths = find_snapshot_paths(snapshot_directory).values()
            for path in snapshot_paths:
                read_tree(path, "snapshot")  # verifies the checksum
        except LifelaneError as error:
            print_status(f"Training from the start, because {format_error(error).split('. ')[0]}.")
            return None
        self._save_frozen_backbone(state)
        for path in snapshot_paths:
            link_or_copy(path, self.snapshot_directory / path.name)
        if state.trainer.engine.has_frozen_backbone and not self._backbone_path.exists():
            self._save_snapshot(state, len(keys))  # only the new last snapshot stores the backbone
        self._save_curve(len(keys), points, record["trained_samples"])
        link_or_copy(learner_path, self._get_learner_path(len(keys)))
        return state

    def add_experience(
        self, state: LearnerState, points: list[CurvePoint], sample_count: int
    ) -> None:
        """Store the curve, snapshot and learner of one more experience.

        The learner is written last, so its presence implies that all other files are complete.
        """
        older_path, count = self.learner_path, self.finished_count + 1
        if count == 1:
            self._save_frozen_backbone(state)
        self._save_curve(count, points, sample_count)
        self._save_snapshot(state, count)
        state.save(self._get_learner_path(count), with_backbone=not self._backbone_path.exists())
        older_path.unlink(missing_ok=True)

    def read_curve(self) -> tuple[list[CurvePoint], int]:
        """Return the curve of all experiences, with cumulative `samples`, and their total."""
        points, offset = [], 0
        for curve in map(read_json, sorted(self._directory.glob("curve_*"))):
            points += [point | {"samples": offset + point["samples"]} for point in curve["points"]]
            offset += curve["samples"]
        return points, offset

    def _get_learner_path(self, count: int) -> Path:
        return self._directory / f"state_{count:05d}.safetensors"

    def _save_frozen_backbone(self, state: LearnerState) -> None:
        if not state.can_rebuild_backbone():
            return
        backbone = state.trainer.network.backbone
        previous_path = self._previous_run_directory / SNAPSHOTS_DIRNAME / BACKBONE_FILENAME
        is_deferred = state.trainer.network.is_backbone_deferred
        if is_deferred and read_backbone_file(previous_path, hash_weights(backbone)):
            link_or_copy(previous_path, self._backbone_path)  # saving would build the backbone
        else:
            save_backbone(backbone, self._backbone_path)

    def _save_curve(self, count: int, points: list[CurvePoint], sample_count: int) -> None:
        curve = {"points": points, "samples": sample_count}
        write_json(self._directory / f"curve_{count:05d}.json", curve, indent=None)

    def _save_snapshot(self, state: LearnerState, count: int) -> None:
        snapshot, is_last = state.trainer.create_snapshot(), count == len(self.experience_keys)
        with_backbone = (is_last or not snapshot.frozen_sha256) and not self._backbone_path.exists()
        path = self.snapshot_directory / format_snapshot_name(state.trainer.experience_count)
        snapshot.save(path, with_backbone)


@contextmanager
def open_checkpoint(
    experience_keys: list[str], previous_run_directory: Path
) -> Iterator[Checkpoint]:
    """Yield the checkpoint of a run, and delete it only on success.

    A concurrent run with the same keys blocks until this one ends.
    """
    directory = get_checkpoint_directory() / experience_keys[-1]
    with lock_path(directory):
        directory.mkdir(exist_ok=True)
        yield Checkpoint(directory, experience_keys, previous_run_directory)
        remove_directory(directory)
