"""Writing a plan as shards, by copying the encoded crops or by reusing unchanged shards."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.common.files import compute_file_digest, link_or_copy, write_json
from lifelane.common.grouping import group_by_key
from lifelane.common.tables import print_table
from lifelane.data.plan import CropPlan
from lifelane.data.splits import EVALUATION_SPLITS
from lifelane.formats.annotations import Annotation
from lifelane.shards.format import (
    FORMAT_VERSION,
    INDEX_FILENAME,
    MANIFEST_FILENAME,
    METADATA_KEYS,
    SPLITS,
    write_shard,
)
from lifelane.shards.params import CropRule

SHARD_SIZE = 5000  # the maximum number of samples per shard
IndexEntry = dict[str, Any]


class ReusableShards:
    """The shards in `directory` that an earlier run assembled from the same history samples."""

    def __init__(self, directory: Path) -> None:
        self._entries: dict[str, tuple[Path, IndexEntry]] = {}
        for path in (directory / split / INDEX_FILENAME for split in SPLITS):
            with suppress(LifelaneError, KeyError, TypeError):  # such shards are written again
                for entry in read_json(path)["shards"]:
                    self._entries[entry["source_digest"]] = (path, entry)

    def link_shard(self, source_digest: str, target: Path) -> IndexEntry | None:
        """Link an intact shard to `target` and return its entry. DVC does not hash it again."""
        if source_digest not in self._entries:
            return None
        index_path, entry = self._entries[source_digest]
        path = index_path.with_name(entry["file"])
        if not path.is_file() or path.stat().st_size != entry["bytes"]:
            return None
        is_modified = path.stat().st_mtime_ns >= index_path.stat().st_mtime_ns
        if is_modified and compute_file_digest(path) != entry["sha256"]:
            return None
        link_or_copy(path.resolve(), target)
        return entry | {"file": target.name}


def _compute_source_digest(annotations: tuple[Annotation, ...], experience: int) -> str:
    """Hash what determines a shard. The name of a history's directory determines its content."""
    paths = {item.sample.shard_path for item in annotations}
    sources = {path: "/".join(Path(path).parts[-3:]) for path in paths}
    rows = [
        f"{sources[item.sample.shard_path]} {item.sample.offset} {item.sample.label} "
        f"{item.label == item.source_label}"
        for item in annotations
    ]
    return hashlib.sha256(
        f"{METADATA_KEYS} {FORMAT_VERSION} {experience} {' '.join(rows)}".encode()
    ).hexdigest()


def _make_metadata(annotation: Annotation, experience: int) -> dict[str, Any]:
    frame = annotation.frame
    metadata: dict[str, Any] = {**frame.attributes, "frame": frame.name, "box": annotation.box}
    metadata["frame_size"] = frame.size
    if experience:
        metadata["experience"] = experience
    if annotation.label != annotation.source_label:
        metadata["source_label"] = annotation.source_label
    return metadata


def _iter_shard_contents(
    plan: CropPlan, split: str
) -> Iterator[tuple[int, int, tuple[Annotation, ...]]]:
    """Yield the experience, index and samples of each shard of `split`.

    In val and test each increment starts a shard, so that a new one changes no earlier shard.
    """
    if split == "train":
        partitions = {item.number: [item.annotations] for item in plan.experiences}
    else:
        increments = group_by_key(plan.dataset.splits[split], lambda item: item.sample.increment)
        partitions = {0: [increments[number] for number in sorted(increments)]}
    for experience, lists in partitions.items():
        shards = (shard for items in lists for shard in batched(items, SHARD_SIZE, strict=False))
        for index, annotations in enumerate(shards):
            yield experience, index, annotations


def write_splits(
    plan: CropPlan,
    crop: CropRule,
    crop_size: int,
    directory: Path,
    reusable: ReusableShards | None = None,
) -> dict[str, Any]:
    """Write the shards and the index of each split, and return the header that they share."""
    header = {
        "format": FORMAT_VERSION,
        "classes": plan.dataset.classes,
        "class_groups": plan.class_groups,
        "crop": crop,
        "crop_size": crop_size,
        "bit_depth": plan.dataset.bit_depth,
        "synthetic": plan.dataset.is_synthetic,
    }
    class_indices = {name: index for index, name in enumerate(plan.dataset.classes)}
    for split in SPLITS:
        (directory / split).mkdir()
        entries = []
        for experience, index, annotations in _iter_shard_contents(plan, split):
            path = directory / split / f"{experience:05d}-{index:05d}.tar"
            for annotation in annotations:
                annotation.sample.label = class_indices[annotation.label]
            entry: IndexEntry = {"experience": experience}
            if reusable:
                entry["source_digest"] = _compute_source_digest(annotations, experience)
                entry |= reusable.link_shard(entry["source_digest"], path) or {}
            if "file" not in entry:
                items = ((item.sample, _make_metadata(item, experience)) for item in annotations)
                entry |= write_shard(path, items)
            entries.append(entry)
        write_json(directory / split / INDEX_FILENAME, header | {"shards": entries}, indent=None)
    return header


def write_manifest(plan: CropPlan, directory: Path, fields: dict[str, Any]) -> None:
    write_json(directory / MANIFEST_FILENAME, fields | plan.summarize_counts())


def print_summary(plan: CropPlan) -> None:
    dataset, counts = plan.dataset, plan.summarize_counts()
    columns = counts["experiences"] + [counts[name] | {"name": name} for name in EVALUATION_SPLITS]
    header = ["class"] + [column["name"] for column in columns]
    rows = [[name] + [column["per_class"][name] for column in columns] for name in dataset.classes]
    rows.append(["all"] + [column["size"] for column in columns])
    suffix = " (synthetic data)" if dataset.is_synthetic else ""
    print_table(f"Samples by class and experience{suffix}", header, rows)
    if counts["dropped"]:
        print_table("Dropped", ["item", "count"], counts["dropped"].items())
    for note in dataset.notes:
        print(sanitize_text(note))
    for split in EVALUATION_SPLITS:
        if dataset.splits[split] and (names := plan.list_unscored_classes(split)):
            print(sanitize_text(f"Not scored (no samples in {split}): {', '.join(names)}."))
