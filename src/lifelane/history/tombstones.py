"""Recognizing erased frames in later exports, from hashes alone."""

import numpy as np
from PIL import Image

from lifelane.common.grouping import group_by_key
from lifelane.data.frame_names import get_name_key
from lifelane.data.records import NO_THUMBNAIL, THUMBNAIL_SIZE, FrameRecord, has_crop
from lifelane.history.content import read_object
from lifelane.history.manifest import History, Tombstone
from lifelane.shards.format import derive_id
from lifelane.shards.params import CropRule

HASH_SIZE = 8  # an average hash has HASH_SIZE**2 bits
MAX_DIFFERENT_BITS = 10


def hash_frame_name(name: str) -> int:
    return derive_id(get_name_key(name)[-1])


def _compute_average_hash(image: Image.Image) -> str:
    levels = np.asarray(image.convert("L").resize((HASH_SIZE, HASH_SIZE), Image.Resampling.BOX))
    return np.packbits(levels > levels.mean()).tobytes().hex()


def _are_hashes_close(first: str, second: str) -> bool:
    return (int(first, 16) ^ int(second, 16)).bit_count() <= MAX_DIFFERENT_BITS


def make_tombstone(record: FrameRecord, rule: CropRule) -> Tombstone:
    thumbnail = Image.frombytes("L", (THUMBNAIL_SIZE, THUMBNAIL_SIZE), record.thumbnail)
    objects = (read_object(item, rule, HASH_SIZE) for item in record.annotations if has_crop(item))
    return Tombstone(
        name_hash=hash_frame_name(record.frame.name),
        digest=record.digest,
        sample_ids=[annotation.sample.id for annotation in record.annotations],
        frame_hash="" if record.thumbnail == NO_THUMBNAIL else _compute_average_hash(thumbnail),
        crop_hashes=list(map(_compute_average_hash, objects)),
    )


def _is_copy(new: Tombstone, erased: Tombstone) -> bool:
    """Return whether the frame and one of its objects are similar, as far as both hashes exist."""
    if not (erased.crop_hashes and new.crop_hashes):
        return False
    if erased.frame_hash and not _are_hashes_close(erased.frame_hash, new.frame_hash or "0"):
        return False
    return any(_are_hashes_close(a, b) for a in new.crop_hashes for b in erased.crop_hashes)


def find_erased_frames(records: list[FrameRecord], history: History) -> set[FrameRecord]:
    """Return the records with an erased frame's pixels, or with its stem and similar content."""
    tombstones = history.tombstones
    digests = {tombstone.digest for tombstone in tombstones}
    by_name = group_by_key(tombstones, lambda tombstone: tombstone.name_hash)
    erased = {record for record in records if record.digest in digests}
    for record in records if tombstones else ():
        if candidates := by_name.get(hash_frame_name(record.frame.name)):
            hashes = make_tombstone(record, history.crop)
            if any(_is_copy(hashes, candidate) for candidate in candidates):
                erased.add(record)
    return erased
