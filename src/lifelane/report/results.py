"""The result files and shards that a report describes."""

from pathlib import Path
from typing import Any

from lifelane.common.documents import read_json
from lifelane.common.project import (
    CURRENT_SET_NAME,
    RETAINED_SETS_DIRECTORY,
    RUN_RECORD_FILENAME,
    SNAPSHOTS_DIRNAME,
)
from lifelane.evaluation.dataset import read_increment_titles
from lifelane.evaluation.records import PredictionRecord
from lifelane.shards.format import MANIFEST_FILENAME, Split

type Metrics = dict[str, Any]


class RunResults:
    """The outputs of the crop, train and evaluate stages.

    Attributes:
        metrics: The content of metrics.json without rounding, and in `by` the final accuracies
            by condition.
        details: The content of details.json.
        records: The content of predictions.json.
        run_metadata: The content of run.json.
        manifest: The content of the shards' manifest.json.
    """

    def __init__(self, shard_directory: Path, directory: Path) -> None:
        self.directory, self.snapshot_directory = directory, directory / SNAPSHOTS_DIRNAME
        self.details: Metrics = read_json(directory / "details" / "details.json")
        self.metrics: Metrics = self.details["unrounded"]
        self.records: list[PredictionRecord] = read_json(directory / "details" / "predictions.json")
        self.run_metadata: Metrics = read_json(self.snapshot_directory / RUN_RECORD_FILENAME)
        self.manifest: Metrics = read_json(shard_directory / MANIFEST_FILENAME)
        self.train_split = Split(shard_directory / "train")
        self.evaluation_split = Split(shard_directory / self.metrics["split"])
        self.set_names = list(dict.fromkeys(record["set"] for record in self.records))
        self.increment_names = read_increment_titles(self.train_split)

    @property
    def has_named_sets(self) -> bool:
        """Whether the evaluation samples belong to increments or retained sets."""
        return self.set_names != [CURRENT_SET_NAME]

    @property
    def is_stale(self) -> bool:
        """Whether the training shards have changed since the model was trained."""
        return bool(self.run_metadata["shards"] != self.train_split.fingerprint)

    def open_evaluation_splits(self) -> list[Split]:
        """Return the retained evaluation sets that the records name, and the current split."""
        directories = [RETAINED_SETS_DIRECTORY / name for name in self.set_names]
        return [*(Split(path) for path in directories if path.is_dir()), self.evaluation_split]
