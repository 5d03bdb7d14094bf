"""Assigning whole groups of frames to splits, and holding out a validation set."""

from collections import Counter

from lifelane.common.grouping import group_by_key
from lifelane.data.frame_names import get_original_name
from lifelane.data.groups import count_classes, find_stored_links, group_frames
from lifelane.data.records import FrameRecord
from lifelane.formats.annotations import AnnotatedDataset, hash_file_name
from lifelane.shards.format import SPLITS, derive_id
from lifelane.shards.params import DataParams

EVALUATION_SPLITS = ("val", "test")
LEAKAGE_REASON = "sample whose group of related frames is in another split"

Group = list[FrameRecord]


def _resolve_split(group: Group, links: dict[FrameRecord, list[FrameRecord]]) -> bool:
    """Give `group` one id and one split, and return whether it joins a stored group.

    Train has priority over val, and val over test. Frames that would leak get no split.
    """
    targets = [target for record in group for target in links.get(record, [])]
    target = min(targets or group, key=lambda item: (SPLITS.index(item.split), item.location))
    split = target.split
    group_id = target.group if targets else derive_id("group", target.digest)
    for record in group:
        related_frames = links.get(record, []) if targets else [record]
        is_leaking = any(item.split != split for item in related_frames)
        record.split, record.group = "" if is_leaking else split, group_id
    return bool(targets)


def _select_held_out(groups: list[Group], params: DataParams) -> list[Group]:
    """Return the groups whose name hash is below `params.val_fraction`, with two exceptions.

    Every class keeps a frame in train, and no group with most of a class is selected. If the hashes
    select none at all, or none of a class with enough groups, the lowest hash is selected.
    """
    names = [min(get_original_name(record.frame.name) for record in group) for group in groups]
    hashes = [hash_file_name(name, params.val_seed) for name in names]
    counts = list(map(count_classes, groups))
    totals = Counter(label for count in counts for label in count.elements())
    group_counts = Counter(label for count in counts for label in count)
    remaining = totals.copy()
    selected: list[Group] = []
    order = sorted(range(len(groups)), key=hashes.__getitem__)
    for index in order:
        count = counts[index]
        is_eligible = all(
            n < remaining[label] and 2 * n <= totals[label] for label, n in count.items()
        )
        is_needed = not selected or any(
            remaining[label] == totals[label] and group_counts[label] * params.val_fraction >= 1
            for label in count
        )
        if is_eligible and (is_needed or hashes[index] <= params.val_fraction):
            selected.append(groups[index])
            remaining.subtract(count)
    if selected:
        return selected
    # Every group has most of some class, so a class that remains in train must suffice.
    order = [i for i in order if any(n < totals[label] for label, n in counts[i].items())]
    return [groups[index] for index in order[:1]]


def _hold_out_groups(groups: list[Group], params: DataParams) -> str:
    """Move about `params.val_fraction` of `groups` to val, and return a note."""
    held_out = _select_held_out(groups, params)
    for group in held_out:
        for record in group:
            record.split = "val"
    return (
        f"The dataset has no validation set, so {len(held_out)} of {len(groups)} groups of related "
        f"frames are held out ({sum(map(len, held_out))} of {sum(map(len, groups))} frames)."
    )


def assign_splits(
    records: list[FrameRecord],
    params: DataParams,
    stored: list[FrameRecord],
    has_stored_val: bool = False,
) -> list[str]:
    """Set the group and the split of `records`, and return notes on the validation set.

    Args:
        records: The new frames, in the splits of their export.
        params: The `data` section.
        stored: The frames of earlier increments, whose groups and splits never change.
        has_stored_val: Whether the export's validation set has frames that are in `stored`.
    """
    groups = group_frames(records, len(stored))
    links = find_stored_links(records, stored)
    val_records = [record for record in records if record.split == "val"]
    new_groups = [group for group in groups if not _resolve_split(group, links)]
    notes = []
    if chained_count := sum(record.is_chained for record in records):
        notes.append(
            f"{chained_count} similar frames would form a group with most of the data or of a "
            "class, so they are split into their sequences or into contiguous runs. The "
            "validation accuracy may be optimistic."
        )
    if has_stored_val or any(record.split == "val" for record in val_records):
        notes.append(
            "The validation set is the dataset's own, without the copies, near-duplicates and "
            "sequences of training frames."
        )
    elif params.val_fraction:
        candidates = [[item for item in group if item.split == "train"] for group in new_groups]
        if any(candidates):
            notes.append(_hold_out_groups(list(filter(None, candidates)), params))
    return notes


def count_leaking_samples(records: list[FrameRecord]) -> int:
    return sum(len(record.annotations) for record in records if not record.split)


def hold_out_published_frames(dataset: AnnotatedDataset, params: DataParams) -> None:
    """Move about `params.val_fraction` of the training frames to val, by a hash of their names.

    Published splits are not grouped, which keeps their results comparable with papers.
    """
    frames = group_by_key(dataset.splits["train"], lambda annotation: annotation.frame)
    hashes = {
        frame: hash_file_name(get_original_name(frame.name), params.val_seed) for frame in frames
    }
    # The lowest hash always goes to val and the highest to train, so that neither is empty.
    threshold, max_hash = max(params.val_fraction, min(hashes.values())), max(hashes.values())
    held_out = {frame for frame, value in hashes.items() if value <= threshold and value < max_hash}
    annotations = dataset.splits["train"]
    dataset.splits["train"] = [item for item in annotations if item.frame not in held_out]
    dataset.splits["val"] = [item for item in annotations if item.frame in held_out]
    dataset.notes.append(
        f"The dataset has no validation set, so {len(held_out)} of its {len(hashes)} frames "
        "are held out."
    )
