"""Grouping frames that are not independent: copies, sequences and near-duplicates."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from lifelane.common.grouping import group_by_key
from lifelane.common.names import make_natural_sort_key
from lifelane.data.frame_names import NameKey, find_sequence_key, get_name_key, is_augmented_copy
from lifelane.data.records import FrameRecord, stack_thumbnails
from lifelane.data.similarity import find_near_duplicates, merge_labels, merge_near_duplicates
from lifelane.shards.format import SPLITS

RUN_COUNT = 10  # the number of contiguous runs into which an oversized group is split
MIN_OVERSIZED_COUNT = 4

Keys = Sequence[Hashable | None]  # one per frame; frames with equal keys other than None are linked


def _find_components(*key_lists: Keys) -> np.ndarray:
    """Return the label of each frame's connected component."""
    labels = np.arange(len(key_lists[0]))
    for keys in key_lists:
        first_indices: dict[Hashable, int] = {}
        targets = [
            index if key is None else first_indices.setdefault(key, index)
            for index, key in enumerate(keys)
        ]
        labels = merge_labels(labels, np.arange(len(labels)), np.array(targets, int))
    return labels


def count_classes(records: Iterable[FrameRecord]) -> Counter[str]:
    """Return the number of frames in which each class occurs."""
    return Counter(
        label for record in records for label in {item.label for item in record.annotations}
    )


def _list_augmentation_keys(records: list[FrameRecord], names: list[NameKey]) -> Keys:
    """Link the frames of one name if one is an augmented copy, and if they share a class.

    Unrelated files can share a name, for example if the numbering restarts for each class.
    """
    keys: list[Hashable | None] = [None] * len(records)
    for name, indices in group_by_key(range(len(records)), names.__getitem__).items():
        if not any(is_augmented_copy(records[index].frame.name) for index in indices):
            continue
        class_sets = [{item.label for item in records[index].annotations} for index in indices]
        linked_classes: dict[str, set[str]] = {}
        for classes in class_sets:
            union = classes.union(*(linked_classes.get(label, ()) for label in classes))
            linked_classes |= dict.fromkeys(union, union)
        for index, classes in zip(indices, class_sets, strict=True):
            keys[index] = (name, min(linked_classes[min(classes)]) if classes else "")
    return keys


def _list_sequence_keys(records: list[FrameRecord], names: list[NameKey], origins: Keys) -> Keys:
    """Return the sequence keys, qualified by origin (split or export) if the numbering restarts.

    It does if a sequence has two different images of one name from different origins.
    """
    keys = list(map(find_sequence_key, records, names, strict=True))
    first_seen: dict[tuple[NameKey, str], tuple[Hashable, int]] = {}
    restarted_keys = set()
    for key, record, origin in zip(keys, records, origins, strict=True):
        if key:
            seen = first_seen.setdefault((key, record.frame.name), (origin, record.digest))
            if seen[0] != origin and seen[1] != record.digest:
                restarted_keys.add(key)
    return [
        (key, origin) if key in restarted_keys else key
        for key, origin in zip(keys, origins, strict=True)
    ]


def _list_dominated_classes(members: list[FrameRecord], class_counts: Counter[str]) -> list[str]:
    """Return the classes that most of `members` have, and that occur mostly in `members`."""
    return [
        label
        for label, count in count_classes(members).items()
        if count >= MIN_OVERSIZED_COUNT and 2 * count > max(class_counts[label], len(members))
    ]


def _find_oversized(
    records: list[FrameRecord], labels: np.ndarray, total_count: int, min_class_count: int
) -> np.ndarray:
    """Return which frames are in a component that has most of `total_count` frames.

    Components that dominate a class count too, if at least `min_class_count` classes are dominated.
    """
    sizes, class_counts = np.bincount(labels), count_classes(records)
    is_oversized = (2 * sizes > total_count) & (sizes >= MIN_OVERSIZED_COUNT)
    indices = np.flatnonzero(sizes[labels] >= MIN_OVERSIZED_COUNT)
    dominated_classes = {
        label: _list_dominated_classes([records[index] for index in members], class_counts)
        for label, members in group_by_key(indices, labels.__getitem__).items()
    }
    if sum(map(len, dominated_classes.values())) >= min_class_count:
        is_oversized[[label for label, names in dominated_classes.items() if names]] = True
    return np.asarray(is_oversized[labels])


def _list_run_keys(records: list[FrameRecord], labels: np.ndarray, is_cut: np.ndarray) -> Keys:
    """Cut components into runs in name order, separately for each split and class directory."""

    def get_bucket(index: int) -> Hashable:
        record = records[index]
        classes = tuple(item.label for item in record.annotations if item.box is None)
        return labels[index], record.split, classes

    keys: list[Hashable | None] = [None] * len(records)
    for bucket, indices in group_by_key(np.flatnonzero(is_cut).tolist(), get_bucket).items():
        units = [records[index].frame.name for index in indices]
        directories = list(map(posixpath.dirname, units))
        if len(set(directories)) >= RUN_COUNT // 2:  # each may be a recording, so none is cut
            units = directories
        ranks = {unit: i for i, unit in enumerate(sorted(set(units), key=make_natural_sort_key))}
        for index, unit in zip(indices, units, strict=True):
            keys[index] = (bucket, ranks[unit] * RUN_COUNT // len(ranks))
    return keys


def _list_conversion_keys(records: list[FrameRecord], names: list[NameKey], labels: Keys) -> Keys:
    """Link similar frames whose names differ only in the suffix, such as a.png and a.jpg."""
    keys, suffixes = list(zip(labels, names, strict=True)), defaultdict(set)
    for key, record in zip(keys, records, strict=True):
        suffixes[key].add(posixpath.splitext(record.frame.name)[1].lower())
    return [key if len(suffixes[key]) > 1 else None for key in keys]


def _mask_keys(keys: Keys, is_masked: np.ndarray) -> Keys:
    return [None if masked else key for key, masked in zip(keys, is_masked, strict=True)]


def group_frames(records: list[FrameRecord], stored_count: int = 0) -> list[list[FrameRecord]]:
    """Return the groups of `records`, which join `stored_count` frames of earlier increments.

    A group with most of the data or of a class would leave nothing to hold out. It is split into
    its sequences, or else into contiguous runs, and its frames are marked `is_chained`.
    """
    if not records:
        return []
    names = [get_name_key(record.frame.name) for record in records]
    copies = ([record.digest for record in records], _list_augmentation_keys(records, names))
    sequences = _list_sequence_keys(records, names, [record.split for record in records])
    declared = _find_components(*copies, sequences)
    is_long = _find_oversized(
        records, declared, len(records) + stored_count, len(count_classes(records))
    )
    is_long &= np.array([key is not None for key in sequences])

    similar = merge_near_duplicates(declared, stack_thumbnails(records))
    declared_counts = np.bincount(similar[np.unique(declared, return_index=True)[1]])
    is_chained = _find_oversized(records, similar, len(records), 1)
    is_chained &= declared_counts[similar] >= MIN_OVERSIZED_COUNT
    is_chained |= np.isin(similar, similar[is_long])
    for record, value in zip(records, is_chained.tolist(), strict=True):
        record.is_chained = value

    sequences = _mask_keys(sequences, is_long)
    is_cut = is_chained & np.array([key is None for key in sequences])
    labels = _find_components(
        *copies,
        sequences,
        _mask_keys(similar.tolist(), is_chained),
        _list_conversion_keys(records, names, similar.tolist()),
        _list_run_keys(records, similar, is_cut),
    )
    groups = group_by_key(range(len(records)), labels.tolist().__getitem__)
    return [[records[index] for index in indices] for indices in groups.values()]


def find_stored_links(
    records: list[FrameRecord], stored: list[FrameRecord]
) -> dict[FrameRecord, list[FrameRecord]]:
    """Return, for each of `records` that has any, the `stored` frames whose group it belongs to."""
    links: dict[FrameRecord, list[FrameRecord]] = defaultdict(list)
    if not (records and stored):
        return links
    frames = records + stored
    names = [get_name_key(record.frame.name) for record in frames]
    origins = [0] * len(records) + [1] * len(stored)
    sequences = _list_sequence_keys(frames, names, origins)
    digests = [record.digest for record in frames]
    for keys in (digests, _list_augmentation_keys(frames, names), sequences):
        new_keys = set(keys[: len(records)]) - {None}
        targets: dict[Hashable, dict[str, FrameRecord]] = defaultdict(dict)
        for key, record in zip(keys[len(records) :], stored, strict=True):
            if key in new_keys:
                targets[key].setdefault(record.split, record)
        for key, record in zip(keys[: len(records)], records, strict=True):
            related = list(targets.get(key, {}).values())
            # A sequence that is stored in several splits was cut into runs, or its key was reused.
            if related and (keys is not sequences or len(related) == 1):
                links[record] += related
    thumbnails = stack_thumbnails(records)
    for split in SPLITS:
        candidates = [item for item in stored if item.split == split and not item.is_chained]
        indices = find_near_duplicates(thumbnails, stack_thumbnails(candidates))
        for index in np.flatnonzero(indices >= 0):
            links[records[index]].append(candidates[indices[index]])
    return links
