"""Recognizing the stored frames that an export contains again."""

from collections.abc import Callable, Hashable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from lifelane.common.grouping import group_by_key
from lifelane.common.parallel import map_in_processes
from lifelane.data.frame_names import NameKey, get_name_key
from lifelane.data.records import (
    NO_THUMBNAIL,
    THUMBNAIL_SIZE,
    FrameRecord,
    has_crop,
    stack_thumbnails,
)
from lifelane.formats.annotations import Annotation
from lifelane.history.content import Agreement, are_gray_levels_close, compare_samples
from lifelane.shards.images import Frame, decode_frame
from lifelane.shards.params import CropRule

MAX_NAME_CANDIDATES = 256  # beyond this, directories must match too
VERIFIED_CANDIDATE_COUNT = 2
MIN_MOVED_BOX_FRACTION = 0.5  # of a re-exported frame whose directory has changed
MAX_THUMBNAIL_DISTANCE = 24  # the mean difference in gray levels

Matches = dict[FrameRecord, FrameRecord]  # the stored frame of each exported one


def _verify_candidates(
    rule: CropRule, task: tuple[Frame, list[list[Annotation]]]
) -> list[list[Agreement]]:
    """Return, for each candidate, how the frame agrees with each of its samples."""
    frame, candidates = task
    image = decode_frame(frame)
    return [compare_samples(image, samples, rule) for samples in candidates]


def _list_stored_samples(record: FrameRecord) -> list[Annotation]:
    """Return the samples of the newest version that has any."""
    lists = (list(filter(has_crop, version.annotations)) for version in record.iter_versions())
    return next(filter(None, lists), [])


def _trim_thumbnail(thumbnail: np.ndarray) -> np.ndarray:
    """Omit the last row and column, where a partial block of Pillow's `reduce` weighs too much."""
    return thumbnail.reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE)[:-1, :-1]


def _rank_candidates(
    record: FrameRecord, candidates: list[FrameRecord], thumbnails: np.ndarray
) -> list[tuple[float, FrameRecord]]:
    """Return (distance, candidate) for the nearest `candidates` with a matching thumbnail."""
    thumbnail = np.frombuffer(record.thumbnail, np.uint8).astype(np.int16)
    distances = np.abs(thumbnails - thumbnail).mean(1)
    ranked = [
        (float(distances[index]), candidates[index])
        for index in np.argsort(distances, kind="stable")[:VERIFIED_CANDIDATE_COUNT]
        if distances[index] <= MAX_THUMBNAIL_DISTANCE
        and are_gray_levels_close(_trim_thumbnail(thumbnail), _trim_thumbnail(thumbnails[index]))
    ]
    # Shards of format 1 have no thumbnails, so only their crops can tell.
    return ranked + [(0, item) for item in candidates if item.thumbnail == NO_THUMBNAIL]


def _find_name_candidates(
    records: list[FrameRecord], stored: list[FrameRecord]
) -> dict[FrameRecord, list[tuple[float, FrameRecord]]]:
    """Return the similar stored frames with each record's stem, in any directory if few."""
    names = {record: get_name_key(record.frame.name) for record in records + stored}
    results = {}
    for length in (1, 2, 0):  # the stem, then with its directory, then the whole name

        def get_key(record: FrameRecord, length: int = length) -> NameKey:
            return names[record][-length:]

        stored_by_key, pending, pending_stored = group_by_key(stored, get_key), [], []
        for key, members in group_by_key(records, get_key).items():
            candidates = stored_by_key.get(key, [])
            if length and len(candidates) > MAX_NAME_CANDIDATES:
                pending += members
                pending_stored += candidates
            elif candidates:
                thumbnails = stack_thumbnails(candidates)
                for record in members:
                    results[record] = _rank_candidates(record, candidates, thumbnails)
        records, stored = pending, pending_stored
    return {record: ranked for record, ranked in results.items() if ranked}


class _Pair(NamedTuple):
    """An exported frame, and a stored one with an equivalent name and a similar thumbnail."""

    record: FrameRecord
    stored: FrameRecord
    distance: float
    agreements: list[Agreement]

    @property
    def is_moved(self) -> bool:
        return get_name_key(self.record.frame.name) != get_name_key(self.stored.frame.name)

    def compute_fraction(self, min_agreement: Agreement) -> float:
        """Return the fraction of the stored samples that agree at least by `min_agreement`."""
        count = sum(agreement >= min_agreement for agreement in self.agreements)
        return count / len(self.agreements) if self.agreements else 1

    def get_rank(self) -> tuple[float, float, bool, float, bool]:
        equal, aliased = map(self.compute_fraction, (Agreement.EQUAL, Agreement.ALIASED))
        return -equal, -aliased, self.is_moved, self.distance, not self.stored.split

    def is_match(self, is_reexport: bool) -> bool:
        if not is_reexport or self.stored.thumbnail == NO_THUMBNAIL:  # only the boxes are evidence
            return self.compute_fraction(Agreement.EQUAL) == 1
        fraction = self.compute_fraction(Agreement.ALIASED)
        return not self.is_moved or fraction >= MIN_MOVED_BOX_FRACTION


def _list_pairs(
    records: list[FrameRecord], stored: list[FrameRecord], rule: CropRule, worker_count: int
) -> list[_Pair]:
    candidates = _find_name_candidates(records, stored)
    tasks = [
        (record.frame, [_list_stored_samples(item) for _, item in ranked])
        for record, ranked in candidates.items()
    ]
    verify_candidates = partial(_verify_candidates, rule)
    with closing(map_in_processes(verify_candidates, tasks, worker_count)) as results:
        return [
            _Pair(record, item, distance, agreements)
            for (record, ranked), result in zip(candidates.items(), results, strict=True)
            for (distance, item), agreements in zip(ranked, result, strict=True)
            # A dropped frame has no crops, and matching it replaces no sample.
            if agreements or not item.split
        ]


def _match_by_content(pairs: list[_Pair]) -> Matches:
    """Match frames of equivalent names if all stored boxes show the same content in the new one.

    If most candidates match, the export is a re-export rather than a fixed camera's new frames.
    The name and thumbnail then suffice, because resizing and compression distort small boxes.
    The tolerance for aliasing admits some different objects, so it counts only for that majority.
    """
    candidates = [pair for pair in pairs if pair.stored.split]
    verified = {pair.stored for pair in candidates if pair.compute_fraction(Agreement.ALIASED) == 1}
    is_reexport = 2 * len(verified) > len({pair.stored for pair in candidates})
    matches, used = {}, set()
    for pair in sorted(pairs, key=_Pair.get_rank):
        if pair.is_match(is_reexport) and pair.record not in matches and pair.stored not in used:
            matches[pair.record] = pair.stored
            used.add(pair.stored)
    return matches


def match_frames(
    records: list[FrameRecord], stored: list[FrameRecord], rule: CropRule, worker_count: int
) -> Matches:
    """Return the earlier version of each of `records` that has one. No frame is matched twice."""
    key_functions: list[Callable[[FrameRecord], Hashable]] = [
        lambda record: (record.digest, record.location),
        lambda record: (record.digest, get_name_key(record.frame.name)),
        lambda record: record.digest,
    ]
    digests = {record.digest for record in records}
    candidates = [item for item in stored if item.digest in digests]
    candidates.sort(key=lambda item: not item.split)  # a dropped copy is the last choice
    matches: Matches = {}
    for get_key in key_functions:
        available = group_by_key(reversed(candidates), get_key)
        for record in records:
            if record not in matches and (items := available.get(get_key(record))):
                matches[record] = items.pop()
        used = set(matches.values())
        candidates = [item for item in candidates if item not in used]
    records = [record for record in records if record not in matches]
    if records:
        stored = [item for item in stored if item not in used]
        matches |= _match_by_content(_list_pairs(records, stored, rule, worker_count))
    return matches
