"""Cropped frames, and the table in which a shard directory stores them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.common.files import write_json
from lifelane.formats.annotations import Annotation
from lifelane.shards.format import SPLITS, SampleReference, Split, derive_id, get_restore_remedy
from lifelane.shards.images import Frame

TABLE_FILENAME = "frames.json"
THUMBNAILS_FILENAME = "thumbnails.npy"
THUMBNAIL_SIZE = 16
NO_THUMBNAIL = bytes(THUMBNAIL_SIZE**2)
SCALAR_COLUMNS = ("location", "split", "digest", "key", "group", "increment", "is_chained")


@dataclass(slots=True, eq=False)
class FrameRecord:
    """One version of a frame, with its fingerprint and its cropped annotations.

    Attributes:
        frame: The name, attributes and size. Its path is valid only while its export is read.
        annotations: The boxes, with their crops.
        thumbnail: The gray levels at THUMBNAIL_SIZE, or NO_THUMBNAIL.
        location: The file's path relative to the export's root.
        split: The split, or "" if the frame was dropped to prevent leakage.
        digest: A hash of the pixels, or 0 for shards of format 1.
        key: The identifier that all versions of the frame share.
        group: The group of dependent frames, which lies in one split.
        increment: The increment that added the first version.
        is_chained: Whether the frame resembles most others, so that similarity proves nothing.
        previous: The version that this one replaces.
    """

    frame: Frame
    annotations: list[Annotation] = field(default_factory=list)
    thumbnail: bytes = NO_THUMBNAIL
    location: str = ""
    split: str = ""
    digest: int = 0
    key: int = 0
    group: int = 0
    increment: int = 1
    is_chained: bool = False
    previous: FrameRecord | None = None

    def iter_versions(self) -> Iterator[FrameRecord]:
        """Yield this version and the earlier ones, newest first."""
        version: FrameRecord | None = self
        while version:
            yield version
            version = version.previous


def collect_annotations(records: Iterable[FrameRecord]) -> dict[str, list[Annotation]]:
    """Return the annotations of each split."""
    splits: dict[str, list[Annotation]] = {split: [] for split in SPLITS}
    for record in records:
        if record.split:
            splits[record.split] += record.annotations
    return splits


def has_crop(annotation: Annotation) -> bool:
    """Return whether the crop is stored. A table also lists the samples that its shards omit."""
    return bool(annotation.sample.shard_path)


def stack_thumbnails(records: Iterable[FrameRecord]) -> np.ndarray:
    """Return uint8 of shape (N, THUMBNAIL_SIZE**2)."""
    content = b"".join(record.thumbnail for record in records)
    return np.frombuffer(content, np.uint8).reshape(-1, THUMBNAIL_SIZE**2)


def assign_sample_ids(records: list[FrameRecord], used_ids: set[int]) -> None:
    """Set each sample's id, group and increment. Identical samples are told apart by a counter."""
    counters: dict[tuple[object, ...], int] = defaultdict(int)
    for record in records:
        for annotation in record.annotations:
            content = (record.digest, annotation.box)
            while (sample_id := derive_id(*content, counters[content])) in used_ids:
                counters[content] += 1
            used_ids.add(sample_id)
            sample = annotation.sample
            sample.id, sample.increment = sample_id, record.increment
            sample.group = record.group or sample_id


def write_table(directory: Path, records: list[FrameRecord], header: dict[str, Any]) -> None:
    """Write `records`, with their source labels, next to the shards that contain their crops."""
    annotations = [annotation for record in records for annotation in record.annotations]
    frames = {name: [getattr(record, name) for record in records] for name in SCALAR_COLUMNS}
    for name in ("name", "size", "attributes"):
        frames[name] = [getattr(record.frame, name) for record in records]
    frames["sample_count"] = [len(record.annotations) for record in records]
    samples = {
        "id": [annotation.sample.id for annotation in annotations],
        "box": [annotation.box for annotation in annotations],
        "label": [annotation.source_label for annotation in annotations],
    }
    table = header | {"frames": frames, "samples": samples}
    write_json(directory / TABLE_FILENAME, table, indent=None)
    np.save(directory / THUMBNAILS_FILENAME, stack_thumbnails(records))


def iter_stored_samples(directory: Path) -> Iterator[tuple[Split, list[SampleReference]]]:
    """Yield each split of a shard directory with the samples of all its experiences."""
    for split in (Split(directory / name) for name in SPLITS):
        yield split, split.list_all_samples()


def _parse_table(directory: Path, table: dict[str, Any]) -> list[FrameRecord]:
    frames, samples = table.pop("frames"), table.pop("samples")
    references = {item.id: item for _, items in iter_stored_samples(directory) for item in items}
    sample_rows = zip(samples["id"], samples["box"], samples["label"], strict=True)
    thumbnails = map(bytes, np.load(directory / THUMBNAILS_FILENAME))
    names = ("name", "size", "attributes", "sample_count", *SCALAR_COLUMNS)
    records = []
    for thumbnail, row in zip(thumbnails, zip(*map(frames.get, names), strict=True), strict=True):
        name, size, attributes, sample_count, *scalars = row
        frame = Frame(directory, name, size and tuple(size), attributes)
        record = FrameRecord(frame, [], thumbnail, *scalars)
        for sample_id, box, label in islice(sample_rows, sample_count):
            annotation = Annotation(frame, label, box and tuple(box), source_label=label)
            annotation.sample = references.get(sample_id) or SampleReference(
                "", 0, 0, 0, 0, 0, sample_id, record.group, record.increment
            )
            record.annotations.append(annotation)
        records.append(record)
    return records


def read_table(directory: Path) -> tuple[list[FrameRecord], dict[str, Any]]:
    """Return the records and the header that `write_table` wrote."""
    remedy = get_restore_remedy(directory / TABLE_FILENAME)
    table = read_json(directory / TABLE_FILENAME, remedy)
    try:
        return _parse_table(directory, table), table
    except (KeyError, TypeError, ValueError, EOFError, FileNotFoundError) as error:
        raise LifelaneError(f"{directory} is corrupt ({error!r}). {remedy}") from None
