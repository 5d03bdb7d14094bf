"""Shards for variants that override the `data` or `scenario` parameters."""

import hashlib
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path

from lifelane.common.dependencies import compute_cache_key
from lifelane.common.project import get_checkpoint_directory
from lifelane.data.corrections import CORRECTIONS_FILE
from lifelane.history.assembly import write_shards
from lifelane.shards.format import Split
from lifelane.shards.params import DataParams, ScenarioParams


class ShardCache:
    """Creates shards once for each distinct combination of `data` and `scenario`.

    Args:
        data: The `data` section of params.yaml.
        scenario: Its `scenario` section.
        directory: The shards that the crop stage wrote for those two.
        worker_count: The value of `runtime.workers`.
    """

    def __init__(
        self, data: DataParams, scenario: ScenarioParams, directory: Path, worker_count: int
    ) -> None:
        self._base_data, self._base_scenario, self._base_directory = data, scenario, directory
        self._worker_count = worker_count

    def get_directory(self, data: DataParams, scenario: ScenarioParams) -> Path:
        """Return the directory of a variant's shards, cropping the dataset if necessary."""
        if data == self._base_data and scenario == self._base_scenario:
            return self._base_directory
        key = compute_cache_key("crop", data.model_dump(), scenario.model_dump(), self._data_digest)
        directory = get_checkpoint_directory() / "shards" / key
        if not directory.exists():  # it is created atomically
            print(f"Cropping into {directory}.", flush=True)
            with redirect_stdout(None):
                write_shards(data, scenario, directory, self._worker_count)
        return directory

    @cached_property
    def _data_digest(self) -> str:
        """A digest of the size and mtime of every raw file, including those the base omits."""
        digest = hashlib.sha256(Split(self._base_directory / "train").fingerprint.encode())
        paths = (CORRECTIONS_FILE, *sorted(Path(self._base_data.root).rglob("*")))
        for path in filter(Path.is_file, paths):
            stat = path.stat()
            digest.update(ascii((str(path), stat.st_size, stat.st_mtime_ns)).encode())
        return digest.hexdigest()
