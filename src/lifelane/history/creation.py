"""Creating a history from the shards of a single export."""

from pathlib import Path
from typing import Any

from lifelane.common.documents import read_json
from lifelane.common.errors import LifelaneError
from lifelane.data.classes import UNSELECTED_REASON, list_source_names
from lifelane.data.plan import NO_CLASS_GROUP_REASON, SKIPPED_REASON
from lifelane.data.records import FrameRecord, iter_stored_samples, read_table
from lifelane.data.scenarios import UNLISTED_REASON
from lifelane.formats.annotations import Annotation
from lifelane.history.manifest import History, make_increment
from lifelane.history.storage import open_scratch_directory, write_increment
from lifelane.shards.format import MANIFEST_FILENAME, METADATA_KEYS, derive_id
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

# The drop reasons of usable samples that the parameters excluded.
EXCLUSION_REASONS = {UNSELECTED_REASON, UNLISTED_REASON, SKIPPED_REASON, NO_CLASS_GROUP_REASON}
FORMAT_1_EXCLUSION_REASONS = {
    "not in data.classes",
    "not in scenario.order",
    "not in scenario.only",
    "in no class group",
}


def _read_format_1(directory: Path, data: DataParams) -> tuple[list[FrameRecord], dict[str, Any]]:
    """Return records without fingerprints, and a table header, for shards that have no table."""
    records: dict[tuple[str, str], FrameRecord] = {}
    group_splits: dict[int, str] = {}
    for split, samples in iter_stored_samples(directory):
        split_name = split.directory.name
        classes = list_source_names(split.classes, data.rename)
        for sample in samples:
            metadata = sample.read_metadata()
            name, box, label = metadata["frame"], metadata["box"], classes[sample.label]
            if group_splits.setdefault(sample.group, split_name) != split_name:
                sample.group = derive_id(split_name, name)  # another image with the same name
                sample.id = derive_id(split_name, sample.id)
            if (record := records.get((split_name, name))) is None:
                attributes = {key: metadata[key] for key in metadata if key not in METADATA_KEYS}
                record = records[split_name, name] = FrameRecord(
                    Frame(directory, name, attributes=attributes),
                    location=name,
                    split=split_name,
                    key=sample.group,
                    group=sample.group,
                )
            annotation = Annotation(record.frame, label, box and tuple(box), source_label=label)
            annotation.sample = sample
            record.annotations.append(annotation)
    header = {"classes": classes, "declared_classes": list(data.rename), "notes": []}
    return list(records.values()), header


def _read_format_2(directory: Path) -> tuple[list[FrameRecord], dict[str, Any]]:
    """Read the table, and complete it for published splits, which are not grouped."""
    records, header = read_table(directory)
    for record in records:
        samples = [annotation.sample for annotation in record.annotations]
        if path := max(sample.shard_path for sample in samples):
            record.split = Path(path).parent.name
        record.group = record.group or samples[0].id
    return records, header


def create_history(
    directory: Path, shards_directory: Path, name: str, data: DataParams
) -> tuple[History, int]:
    """Store the samples of `shards_directory` as the first increment of an unsaved history.

    Args:
        directory: The directory of the history.
        shards_directory: The output of the crop stage for a single export.
        name: The name of the increment.
        data: The `data` section with which the shards were written.

    Returns:
        The history, and the number of the export's samples that it lacks because of
        `data.classes` or the scenario.
    """
    manifest = read_json(shards_directory / MANIFEST_FILENAME)
    if manifest.get("increments"):
        raise LifelaneError(
            f"{shards_directory} was assembled from a history. Run `dvc repro crop` first."
        )
    if manifest["format"] == 1:
        records, header = _read_format_1(shards_directory, data)
    else:
        records, header = _read_format_2(shards_directory)
    history = History(
        directory=directory,
        crop=manifest.get("crop", "square"),
        crop_size=manifest["crop_size"],
        bit_depth=manifest.get("bit_depth", 0),
        synthetic=manifest["synthetic"],
    )
    dropped = manifest["dropped"]
    reasons = FORMAT_1_EXCLUSION_REASONS if manifest["format"] == 1 else EXCLUSION_REASONS
    excluded_count = sum(dropped.pop(reason, 0) for reason in reasons)
    increment = make_increment(history, name, data, dropped=dropped, **header)
    with open_scratch_directory(history) as scratch_directory:
        increment = write_increment(history, increment, records, scratch_directory)
    return history.replace_increments([increment]), excluded_count
