"""Adding an export to a history."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lifelane.common.names import ClassSpellings, resolve_renames
from lifelane.data.corrections import find_successor
from lifelane.data.crop import SPOOL_FILENAME, prepare_dataset
from lifelane.data.extraction import (
    crop_records,
    list_records,
    make_record,
    require_unchanged_files,
)
from lifelane.data.label_conflicts import describe_label_conflicts
from lifelane.data.records import FrameRecord, assign_sample_ids, has_crop
from lifelane.data.splits import LEAKAGE_REASON, assign_splits, count_leaking_samples
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.cleaning import canonicalize_attributes
from lifelane.formats.naming import infer_directory_split
from lifelane.formats.registry import read_dataset
from lifelane.history.manifest import History, make_increment
from lifelane.history.matching import Matches, match_frames
from lifelane.history.storage import open_scratch_directory, read_current_frames, write_increment
from lifelane.history.tombstones import find_erased_frames
from lifelane.shards.format import derive_id
from lifelane.shards.params import DataParams

ERASED_REASON = "sample in a frame that was erased"

RenameFunction = Callable[[str], str]


@dataclass
class UpdateSummary:
    """How an export differs from the history. Class names are those after `data.rename`.

    Attributes:
        changed_labels: The number of objects that a replaced frame labels differently.
        absent_classes: The classes of the history that the export lacks.
        takeovers: The number of objects by (old class, new class), for new classes only.
    """

    added_frames: int = 0
    added_samples: int = 0
    replaced_frames: int = 0
    replaced_samples: int = 0
    unchanged_frames: int = 0
    unchanged_samples: int = 0
    changed_labels: int = 0
    new_classes: list[str] = field(default_factory=list)
    absent_classes: list[str] = field(default_factory=list)
    takeovers: dict[tuple[str, str], int] = field(default_factory=dict)
    drop_counts: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def has_changes(self) -> bool:
        return bool(self.added_frames or self.replaced_frames)


def _count_samples(records: list[FrameRecord]) -> int:
    return sum(len(record.annotations) for record in records)


def _collect_classes(records: list[FrameRecord], rename: RenameFunction) -> set[str]:
    """Return the classes in train and val. Test sets often have a placeholder label."""
    records = [record for record in records if record.split in ("train", "val")]
    return set(map(rename, {item.label for record in records for item in record.annotations}))


def _is_validation_only(dataset: AnnotatedDataset, records: list[FrameRecord]) -> bool:
    """Return whether the export's only split is val, which the readers return as train."""
    if dataset.declared_split:
        return dataset.declared_split == "val"
    splits = {infer_directory_split(Path(), Path(item.location).parent) for item in records}
    return splits == {"val"} and all(record.split == "train" for record in records)


def _crop_export(
    history: History, data: DataParams, worker_count: int, scratch_directory: Path
) -> tuple[AnnotatedDataset, list[FrameRecord]]:
    """Return the export, with the history's spelling of classes, and its readable frames."""
    root = Path(data.root)
    dataset = read_dataset(data, scratch_directory, known_classes=history.classes)
    prepare_dataset(dataset, data, for_challenge=False)
    spellings = ClassSpellings(history.classes, dataset.declared_classes + dataset.classes)
    labels = {name: spellings.resolve_name(name) for name in dataset.classes}
    dataset.classes = list(dict.fromkeys([*history.classes, *labels.values()]))
    dataset.declared_classes = list(map(spellings.resolve_name, dataset.declared_classes))
    for annotation in dataset.iter_annotations():
        annotation.label = labels[annotation.label]
    records = list_records(dataset, root)
    # A frame without boxes matters only if it replaces a stored one.
    annotated_paths = {record.frame.path for record in records}
    empty_frames = {frame.path: frame for frame in dataset.listed_frames}
    records += [
        make_record(frame, "train", root)
        for path, frame in empty_frames.items()
        if path not in annotated_paths
    ]
    if history.increments and _is_validation_only(dataset, records):
        for record in records:
            record.split = "val"
    spool_path = scratch_directory / SPOOL_FILENAME
    dataset.bit_depth = crop_records(
        records, data, worker_count, spool_path, bit_depth=history.bit_depth
    )
    return dataset, [record for record in records if record.digest]


def _is_unchanged(record: FrameRecord, stored: FrameRecord, rename: RenameFunction) -> bool:
    def count_boxes(version: FrameRecord) -> Counter[object]:
        # The labels of format 1, which has no digests, were stored after renaming.
        return Counter(
            (item.box, item.label if stored.digest else rename(item.label))
            for item in version.annotations
        )

    return (
        stored.frame.size in (None, record.frame.size)
        and all(map(has_crop, stored.annotations))
        and count_boxes(record) == count_boxes(stored)
    )


def _has_known_labels(record: FrameRecord, rename: RenameFunction, classes: set[str]) -> bool:
    return all(rename(annotation.label) in classes for annotation in record.annotations)


def _count_label_changes(replacements: Matches, rename: RenameFunction) -> Counter[tuple[str, str]]:
    pairs = (
        (rename(annotation.label), rename(successor.label))
        for record, stored in replacements.items()
        for annotation in stored.annotations
        if (successor := find_successor(annotation, record))
    )
    return Counter((old, new) for old, new in pairs if old != new)


def add_export(
    history: History, data: DataParams, name: str, workers: int = 0
) -> tuple[History, UpdateSummary]:
    """Store the new and changed frames of an export as an increment.

    Args:
        history: The history to extend.
        data: The export's location and layout, and the filters and crop settings.
        name: The name of the increment.
        workers: The number of worker processes, or 0 for one per CPU.

    Returns:
        The unsaved history, which is `history` if the export changes nothing, and a summary.

    Raises:
        LifelaneError: If the export is invalid or changes meanwhile.
    """
    history.validate_crop_params(data)
    with (
        open_scratch_directory(history) as scratch_directory,
        require_unchanged_files(Path(data.root)),
    ):
        dataset, records = _crop_export(history, data, workers, scratch_directory)
        stored = read_current_frames(history)
        canonicalize_attributes(record.frame for record in stored + records)
        rename = resolve_renames(data.rename, dataset.classes).__getitem__
        old_classes, classes = _collect_classes(stored, rename), _collect_classes(records, rename)

        matches = match_frames(records, stored, history.crop, workers)
        # A frame that was dropped to prevent leakage is reconsidered once it is in train.
        candidates = [
            record
            for record in records
            if record not in matches or (not matches[record].split and record.split == "train")
            if record.annotations
        ]
        erased = find_erased_frames(candidates, history)
        added = [record for record in candidates if record not in erased]
        number = len(history.increments) + 1
        for record in added:
            record.increment = number
            record.key = matches[record].key if record in matches else derive_id(record.key, number)
        matches = {record: item for record, item in matches.items() if item.split}
        has_stored_val = any(record.split == "val" for record in matches)
        replacements = {
            record: item
            for record, item in matches.items()
            if not _is_unchanged(record, item, rename)
            # A test frame may have a placeholder label, which must not replace a real one.
            if item.split == "test" or _has_known_labels(record, rename, old_classes | classes)
        }
        for record, item in replacements.items():
            record.key, record.group, record.split = item.key, item.group, item.split
            record.increment, record.is_chained = item.increment, item.is_chained

        replaced = set(replacements.values())
        retained = [item for item in stored if item not in replaced]
        anchors = [item for item in (*retained, *replacements) if item.split]
        split_notes = assign_splits(added, data, anchors, has_stored_val)
        changed = [*replacements, *added]
        assign_sample_ids(changed, {item.sample.id for old in retained for item in old.annotations})

        dataset.drop_counts[ERASED_REASON] += _count_samples(list(erased))
        dataset.drop_counts[LEAKAGE_REASON] += count_leaking_samples(added)
        added = [record for record in added if record.split]
        unchanged = [record for record in matches if record not in replacements]
        label_changes = _count_label_changes(replacements, rename)
        summary = UpdateSummary(
            added_frames=len(added),
            added_samples=_count_samples(added),
            replaced_frames=len(replacements),
            replaced_samples=_count_samples(list(replacements)),
            unchanged_frames=len(unchanged),
            unchanged_samples=_count_samples(unchanged),
            changed_labels=label_changes.total(),
            new_classes=sorted(_collect_classes([*replacements, *added], rename) - old_classes),
            absent_classes=sorted(old_classes - classes),
            takeovers={pair: n for pair, n in label_changes.items() if pair[1] not in old_classes},
            drop_counts=dict(sorted((+dataset.drop_counts).items())),
            notes=dataset.notes + describe_label_conflicts(records, data) + split_notes,
        )
        if not summary.has_changes:
            return history, summary
        history = history.model_copy(update={"bit_depth": dataset.bit_depth})
        increment = make_increment(
            history,
            name,
            data,
            classes=dataset.classes,
            declared_classes=sorted(set(dataset.declared_classes) - set(dataset.classes)),
            dropped=summary.drop_counts,
            notes=split_notes,
        )
        increment = write_increment(history, increment, changed, scratch_directory)
    return history.replace_increments([*history.increments, increment]), summary
