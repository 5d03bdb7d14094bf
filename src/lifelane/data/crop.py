"""The crop stage for a single export: crop it, group and split its frames, and write shards."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from lifelane.common.outputs import CROP_OUTPUT
from lifelane.data.challenge import extract_challenge_stream
from lifelane.data.classes import UNSELECTED_REASON, ClassSelection
from lifelane.data.corrections import Correction, apply_corrections
from lifelane.data.extraction import crop_records, list_records, require_unchanged_files
from lifelane.data.label_conflicts import describe_label_conflicts
from lifelane.data.plan import make_plan, validate_shared_classes
from lifelane.data.records import assign_sample_ids, collect_annotations, write_table
from lifelane.data.scenarios import SCENARIO_DESCRIPTIONS, resolve_attribute_keys
from lifelane.data.splits import LEAKAGE_REASON, assign_splits, count_leaking_samples
from lifelane.data.writer import print_summary, write_manifest, write_splits
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.cleaning import clean_dataset
from lifelane.formats.registry import read_dataset
from lifelane.shards.params import DataParams, ScenarioParams

SPOOL_FILENAME = "crops.bin"


def _compute_annotations_digest(dataset: AnnotatedDataset) -> str:
    digest = hashlib.sha256(ascii(sorted((+dataset.drop_counts).items())).encode())
    for split, annotations in dataset.splits.items():
        for item in annotations:
            row = (split, item.frame.name, item.box, item.label, item.is_crowd, item.is_occluded)
            digest.update(ascii(row).encode())
    return digest.hexdigest()


def prepare_dataset(dataset: AnnotatedDataset, data: DataParams, for_challenge: bool) -> None:
    """Clean `dataset`, and merge the splits of SODA10M, which are different recordings."""
    clean_dataset(dataset, data)
    if data.source == "soda10m" and not for_challenge:
        splits = dataset.splits
        splits["train"], splits["val"] = splits["train"] + splits["val"], []


def _drop_unselected_frames(dataset: AnnotatedDataset, data: DataParams) -> None:
    """Drop the frames that have none of `data.classes`, so that they are not decoded."""
    selection = ClassSelection(dataset, data)
    frames = {
        item.frame for item in dataset.iter_annotations() if selection.is_selected(item.label)
    }
    dataset.drop_annotations(lambda item: item.frame not in frames, UNSELECTED_REASON)


def crop(
    data: DataParams,
    scenario: ScenarioParams,
    out: Path,
    workers: int = 0,
    *,
    corrections: Sequence[Correction] = (),
) -> None:
    """Convert a dataset to shards, and print the sample counts.

    Args:
        data: The dataset's location and format, and the filters and crop settings.
        scenario: How the training samples are partitioned into experiences.
        out: The output directory. It is replaced only if the stage succeeds.
        workers: The number of worker processes, or 0 for one per CPU.
        corrections: The rows of corrections.csv.

    Raises:
        LifelaneError: If the dataset is invalid or changes meanwhile, or if `out` contains a file
            of the user's.
    """
    for_challenge, root = scenario.kind == "challenge", Path(data.root)
    is_grouped = not (for_challenge or data.published_splits)
    with (
        CROP_OUTPUT.replace_directory(out) as directory,
        TemporaryDirectory(dir=directory) as scratch_directory,
        require_unchanged_files(root),
    ):
        dataset = read_dataset(data, Path(scratch_directory), for_challenge)
        annotations_digest = _compute_annotations_digest(dataset)
        prepare_dataset(dataset, data, for_challenge)
        stream = extract_challenge_stream(dataset) if for_challenge else None
        if stream:
            dataset.splits["train"] = [item for part in stream for item in part.annotations]
        elif not corrections:
            _drop_unselected_frames(dataset, data)
            # Grouping may drop all of val as copies, which would hide other class names there.
            validate_shared_classes(dataset, data.root, ClassSelection(dataset, data).rename_class)
        if dataset.splits["train"] and "by" in SCENARIO_DESCRIPTIONS[scenario.kind][1]:
            resolve_attribute_keys(dataset, scenario)  # reports a typo before the slow part

        records = list_records(dataset, root)
        spool_path = Path(scratch_directory, SPOOL_FILENAME)
        dataset.bit_depth = crop_records(records, data, workers, spool_path, is_grouped)
        split_notes = assign_splits(records, data, stored=[]) if is_grouped else []
        assign_sample_ids(records, set())
        if is_grouped:
            dataset.splits = collect_annotations(records)
            dataset.drop_counts[LEAKAGE_REASON] += count_leaking_samples(records)
            dataset.notes += split_notes
        table_header = {
            "classes": list(dataset.classes),
            "declared_classes": dataset.declared_classes,
            "notes": split_notes,
        }
        apply_corrections(corrections, records, dataset, data.rename)
        dataset.notes += describe_label_conflicts(records, data)
        plan = make_plan(dataset, data, scenario, stream)

        header = write_splits(plan, data.crop, data.crop_size, directory)
        write_table(directory, records, table_header)
        fields = header | {"annotations_digest": annotations_digest, "increments": []}
        write_manifest(plan, directory, fields)
    print_summary(plan)
