"""Cropping and fingerprinting frames in parallel, decoding each frame once."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from lifelane.common.errors import LifelaneError
from lifelane.common.grouping import group_by_key
from lifelane.common.parallel import map_in_processes
from lifelane.common.progress import iter_with_progress, show_progress
from lifelane.data.records import NO_THUMBNAIL, THUMBNAIL_SIZE, FrameRecord
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.directory import get_frame_name
from lifelane.formats.naming import is_system_file
from lifelane.shards.format import IMAGE_ENCODERS, SampleReference, derive_id
from lifelane.shards.images import (
    Box,
    Frame,
    InvalidImageError,
    Size,
    crop_image,
    decode_frame,
    get_bit_depth,
    iter_valid_results,
)
from lifelane.shards.params import DataParams

DIGEST_GRID_SIZE = 256


class _CroppedFrame(NamedTuple):
    size: Size
    digest: int
    thumbnail: bytes
    crops: dict[Box | None, bytes]
    bit_depth: int


def compute_image_digest(image: Image.Image) -> int:
    """Return a hash that is equal for equal pixels, whatever the file format.

    Only a grid of pixels is hashed, since hashing all would take as long as decoding them.
    """
    grid_size = (min(image.width, DIGEST_GRID_SIZE), min(image.height, DIGEST_GRID_SIZE))
    pixels = image.resize(grid_size, Image.Resampling.NEAREST).tobytes()
    return derive_id(image.size, hashlib.sha256(pixels).digest())


def compute_thumbnail(image: Image.Image) -> bytes:
    size = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=4).convert("L").tobytes()


def _crop_frame(
    params: DataParams, with_thumbnail: bool, task: tuple[Frame, list[Box | None]]
) -> _CroppedFrame | InvalidImageError | None:
    """Return the encoded crops, or the decoding error. A frame without boxes gives no error."""
    frame, boxes = task
    try:
        image = decode_frame(frame)
    except InvalidImageError as error:
        return error if boxes else None
    encode = IMAGE_ENCODERS[params.image_format]
    crops = {box: encode(crop_image(image, box, params.crop_size, params.crop)) for box in boxes}
    thumbnail = compute_thumbnail(image) if with_thumbnail else NO_THUMBNAIL
    return _CroppedFrame(
        image.size, compute_image_digest(image), thumbnail, crops, get_bit_depth(image)
    )


def make_record(frame: Frame, split: str, root: Path) -> FrameRecord:
    location = get_frame_name(frame.archive / frame.name if frame.archive else frame.path, root)
    return FrameRecord(frame, location=location, split=split)


def list_records(dataset: AnnotatedDataset, root: Path) -> list[FrameRecord]:
    """Return a record, not yet cropped, for each annotated frame of each split."""
    records = []
    for split, annotations in dataset.splits.items():
        for frame, members in group_by_key(annotations, lambda item: item.frame).items():
            records.append(make_record(frame, split, root))
            records[-1].annotations = members
    return records


def crop_records(
    records: list[FrameRecord],
    params: DataParams,
    worker_count: int,
    spool_path: Path,
    with_thumbnails: bool = True,
    bit_depth: int = 0,
) -> int:
    """Fingerprint `records`, and write their crops to `spool_path`, to which they then refer.

    Returns:
        The scale of all images with more than 8 bits: `bit_depth`, or if that is 0 the largest
        depth that any of them needs. It is 0 if there is no such image.

    Raises:
        LifelaneError: If annotated frames cannot be decoded.
    """
    append_crops = partial(_append_crops, params, worker_count, spool_path, with_thumbnails)
    for record in records:
        record.frame.bit_depth = bit_depth
    depths = append_crops(records)
    bit_depth = max([bit_depth, *depths.values()])
    for record in records:
        record.frame.bit_depth = bit_depth
    if darker_records := [record for record, depth in depths.items() if depth < bit_depth]:
        append_crops(darker_records)
    return bit_depth


def _append_crops(
    params: DataParams,
    worker_count: int,
    spool_path: Path,
    with_thumbnails: bool,
    records: list[FrameRecord],
) -> dict[FrameRecord, int]:
    """Crop `records`, and return the bit depth of each one that has more than 8 bits."""
    depths = {}
    files = group_by_key(records, lambda record: (record.frame.path, record.frame.size)).values()
    tasks = [
        (members[0].frame, [item.box for record in members for item in record.annotations])
        for members in files
    ]
    crop_frame, shard_path = partial(_crop_frame, params, with_thumbnails), str(spool_path)
    with (
        spool_path.open("ab") as spool,
        closing(map_in_processes(crop_frame, tasks, worker_count)) as outputs,
        show_progress("crop") as on_progress,
    ):
        progress = iter_with_progress(outputs, len(tasks), on_progress)
        for result, members in zip(iter_valid_results(progress), files, strict=True):
            if not isinstance(result, _CroppedFrame):
                continue
            for record in members:
                record.frame.size, record.digest, record.thumbnail, crops, bit_depth = result
                if bit_depth:
                    depths[record] = bit_depth
                record.key = derive_id(record.digest, record.location, record.split)
                for annotation in record.annotations:
                    content, offset = crops[annotation.box], spool.tell()
                    location = (offset, spool.write(content), 0, zlib.crc32(content))
                    annotation.sample = SampleReference(shard_path, 0, *location, 0, 0)
                    annotation.source_label = annotation.label
    return depths


def _read_file_states(root: Path) -> dict[str, tuple[int, int]]:
    """Return the size and modification time of `root`, or of each visible file under it."""
    paths = [str(root)] if root.is_file() else []
    for parent, directories, names in os.walk(root):
        directories[:] = filterfalse(is_system_file, directories)
        paths += (os.path.join(parent, name) for name in filterfalse(is_system_file, names))
    states = {}
    for path in paths:
        with suppress(OSError):  # a broken link, which matters only if it is annotated
            status = os.stat(path)
            states[path] = (status.st_size, status.st_mtime_ns)
    return states


@contextmanager
def require_unchanged_files(root: Path) -> Iterator[None]:
    """Raise if files under `root` change during the block: DVC would record them as used."""
    initial_states = _read_file_states(root)
    yield
    if changes := initial_states.items() ^ _read_file_states(root).items():
        raise LifelaneError(
            f"{min(changes)[0]} was added, changed or deleted while the data was being read. "
            "Wait until the files are complete, and run the command again."
        )
