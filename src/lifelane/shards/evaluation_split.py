"""The `evaluate` section of params.yaml, and an early test that it selects any samples."""

from pathlib import Path
from typing import Literal

from lifelane.common.config import Section, Text
from lifelane.common.errors import LifelaneError
from lifelane.shards.format import Split

OTHER_SPLITS = {"val": "test", "test": "val"}


class EvaluateParams(Section):
    """The samples that the evaluate stage scores."""

    split: Literal["val", "test"] = "val"
    kept: list[Text] = []


def validate_evaluation_split(params: EvaluateParams, shard_directory: Path) -> None:
    """Raise LifelaneError if there is nothing to evaluate, so that no training run is wasted."""
    name = params.split
    if params.kept or Split(shard_directory / name).experiences:
        return
    remedy = "Add one, or set data.val_fraction above 0 and evaluate.split to val."
    if Split(shard_directory / OTHER_SPLITS[name]).experiences:
        remedy = f"Set it to {OTHER_SPLITS[name]}."
    raise LifelaneError(
        f"parameter evaluate.split is {name!r}, but the dataset has no such split. {remedy}"
    )
