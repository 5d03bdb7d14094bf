"""The reader for SODA10M's labeled subset, with the challenge's annotation filter."""

from pathlib import Path

from lifelane.common.errors import LifelaneError
from lifelane.common.names import make_natural_sort_key
from lifelane.formats.annotations import REASON_NO_BOX, AnnotatedDataset, Annotation
from lifelane.formats.boxes import round_box
from lifelane.formats.coco import CocoFile, read_coco_file
from lifelane.formats.directory import DatasetDirectory
from lifelane.shards.format import SPLITS

MIN_AREA = 1024


def find_labeled_directory(root: Path) -> Path:
    """Return the `labeled` directory at or below `root`.

    DVC hashes all of `data.root`, so it must exclude the ten million unlabeled images.
    """
    for candidate in (root, root / "labeled", root / "SSLAD-2D" / "labeled"):
        if (candidate / "annotations").is_dir():
            return candidate
    raise LifelaneError(
        f"{root} contains no SSLAD-2D/labeled/annotations. Pass SODA10M's directory to --data."
    )


def make_challenge_source_error(source: str) -> LifelaneError:
    return LifelaneError(
        f"parameter scenario.kind: `challenge` requires data.source `soda10m`, not `{source}`. "
        "Choose increments, attribute, time, chunks or classes."
    )


def _validate_challenge_fields(coco_file: CocoFile) -> None:
    present_keys = {key for frame in coco_file.frames.values() for key in frame.attributes}
    missing_keys = [key for key in ("date", "time", "file_name_old") if key not in present_keys]
    if all(entry.occluded is None for entry in coco_file.entries):
        missing_keys.append("occluded")
    if missing_keys:
        raise LifelaneError(
            f"{coco_file.path} has no {', '.join(missing_keys)}, which the challenge requires: it "
            "appears to have SODA10M's stock annotations. Replace them with annotations.zip from "
            "github.com/VerwimpEli/CLAD, or run `lifelane use soda10m-stock --data PATH` for "
            "experiences by city and period (not the challenge's stream)."
        )


def read_dataset(directory: DatasetDirectory, for_challenge: bool) -> AnnotatedDataset:
    """Read all splits. If `for_challenge`, require the fields that the challenge's stream uses."""
    dataset = AnnotatedDataset()
    for split in SPLITS:
        path = directory.find_path(f"annotations/instance_{split}.json", directory.root)
        if not path.is_file():
            if split == "test":
                continue
            raise LifelaneError(
                f"{path} does not exist. Set data.root to SODA10M's `labeled` directory, "
                "or data.source to the format of your dataset."
            )
        coco_file = read_coco_file(path, directory, directory.find_path(split, directory.root))
        if split == "val":
            categories, info = coco_file.categories, coco_file.info
            category_ids = sorted(categories, key=make_natural_sort_key)
            dataset.classes = [categories[category_id] for category_id in category_ids]
            dataset.is_synthetic = isinstance(info, dict) and info.get("synthetic") is True
            if for_challenge:
                _validate_challenge_fields(coco_file)
        for entry in coco_file.entries:
            if not entry.bbox:
                dataset.drop_counts[REASON_NO_BOX] += 1
                continue
            box = round_box(entry.bbox)
            area = box[2] * box[3] if entry.area is None else entry.area
            if area < MIN_AREA:
                dataset.drop_counts[f"box with area below {MIN_AREA}"] += 1
            elif entry.occluded == 0:  # intentional: the challenge drops these and keeps the rest
                dataset.drop_counts["box whose occluded is 0"] += 1
            else:
                frame = coco_file.frames[entry.image_id]
                dataset.splits[split].append(Annotation(frame, coco_file.get_label(entry), box))
    return dataset
