"""Reading and writing the directories of increments."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lifelane.common.errors import LifelaneError
from lifelane.common.files import remove_directory
from lifelane.common.garbage_collection import disable_garbage_collection
from lifelane.common.names import casefold_name
from lifelane.data.plan import CropPlan
from lifelane.data.records import (
    FrameRecord,
    collect_annotations,
    has_crop,
    read_table,
    write_table,
)
from lifelane.data.scenarios import split_by_increment
from lifelane.data.writer import write_splits
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.history.manifest import SCRATCH_DIRNAME, History, Increment
from lifelane.shards.params import ScenarioParams

UNSTORED_REASON = "sample that was not in the shards when the history was created"


def read_increment(history: History, increment: Increment) -> list[FrameRecord]:
    directory = history.directory / increment.directory_name
    if not directory.is_dir():
        raise LifelaneError(f"{directory} is missing. Run `dvc pull` or `dvc checkout`.")
    with disable_garbage_collection():  # collections dominate the creation of many live objects
        return read_table(directory)[0]


def read_current_frames(history: History) -> list[FrameRecord]:
    """Return the newest version of each frame, at the position of its first version."""
    records: dict[int, FrameRecord] = {}
    for increment in history.increments:
        for record in read_increment(history, increment):
            record.previous = records.get(record.key)
            records[record.key] = record
    return list(records.values())


def make_dataset(history: History, records: list[FrameRecord]) -> AnnotatedDataset:
    """Return the samples of `records` whose crops are stored."""
    dataset = AnnotatedDataset(
        collect_annotations(records),
        history.classes,
        history.declared_classes,
        is_synthetic=history.synthetic,
        bit_depth=history.bit_depth,
    )
    for split, annotations in dataset.splits.items():
        dataset.splits[split] = dataset.filter_annotations(annotations, has_crop, UNSTORED_REASON)
    return dataset


@contextmanager
def open_scratch_directory(history: History) -> Iterator[Path]:
    """Yield an empty directory on the history's file system, and delete it afterwards."""
    directory = history.directory / SCRATCH_DIRNAME
    shutil.rmtree(directory, ignore_errors=True)  # left by a killed run
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def write_increment(
    history: History, increment: Increment, records: list[FrameRecord], scratch_directory: Path
) -> Increment:
    """Store `records`, and return `increment` with its directory name and sample count.

    Unless labels change, the crop stage assembles identical shards, which DVC stores once.
    """
    directory = scratch_directory / "increment"
    directory.mkdir()
    dataset = make_dataset(history, records)
    dataset.classes = increment.classes
    plan = CropPlan(dataset, split_by_increment(dataset, ScenarioParams()), class_groups=[])
    write_splits(plan, history.crop, history.crop_size, directory)
    write_table(directory, records, {})

    digest = hashlib.sha256()
    for path in sorted([*directory.rglob("*.json"), *directory.glob("*.npy")]):
        digest.update(path.read_bytes())  # each index has the digests of its shards
    slug = re.sub(r"[^a-z0-9]+", "-", casefold_name(increment.name))[:40].strip("-") or "data"
    name = f"{increment.number:02d}-{slug}-{digest.hexdigest()[:12]}"
    remove_directory(history.directory / name)  # a killed `dvc add` may have left it incomplete
    directory.rename(history.directory / name)
    sample_count = sum(map(len, dataset.splits.values()))
    return increment.model_copy(update={"directory_name": name, "sample_count": sample_count})
