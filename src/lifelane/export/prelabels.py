"""Predictions as pre-labels for an annotation tool: a COCO file, or a YOLO dataset."""

import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from lifelane.common.errors import LifelaneError
from lifelane.common.files import atomic_directory, write_file
from lifelane.common.grouping import group_by_key
from lifelane.common.names import casefold_name
from lifelane.formats.boxes import get_frame_size
from lifelane.formats.naming import IMAGE_DIRNAMES
from lifelane.shards.images import Box, Frame, Size, decode_frame

JPEG_QUALITY = 95


class Prelabel(NamedTuple):
    """A labeled box or whole image. `fields` are additional keys of its COCO annotation."""

    frame: Frame
    box: Box | None
    label: str
    fields: dict[str, Any]


def _index_classes(prelabels: Iterable[Prelabel], classes: Sequence[str]) -> dict[str, int]:
    """Return the index of each of `classes`, and of any other label after them."""
    names = dict.fromkeys([*classes, *(item.label for item in prelabels)])
    return {name: index for index, name in enumerate(names)}


def _read_size(frame: Frame) -> Size:
    return get_frame_size(frame) or decode_frame(frame).size  # decoding raises the cause


def format_coco(prelabels: Sequence[Prelabel], classes: Sequence[str]) -> str:
    """Return a COCO file. Its ids start at 1, since CVAT reads category 0 as no label."""
    indices = _index_classes(prelabels, classes)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for frame, items in group_by_key(prelabels, lambda item: item.frame).items():
        image_id, (width, height) = len(images) + 1, _read_size(frame)
        image = {"id": image_id, "file_name": frame.name, "width": width, "height": height}
        attributes = frame.attributes.items()
        images.append(image | {key: value for key, value in attributes if key not in image})
        for _, box, label, fields in items:
            entry: dict[str, Any] = {"id": len(annotations) + 1, "image_id": image_id}
            entry["category_id"] = indices[label] + 1
            if box:
                entry.update(bbox=box, area=box[2] * box[3], iscrowd=0, segmentation=[])
            annotations.append(entry | fields)
    document = {
        "info": {"description": "Pre-labels predicted by lifelane"},
        "licenses": [],
        "categories": [
            {"id": index + 1, "name": name, "supercategory": ""} for name, index in indices.items()
        ],
        "images": images,
        "annotations": annotations,
    }
    return json.dumps(document, ensure_ascii=False) + "\n"


def assign_yolo_paths(frames: Iterable[Frame]) -> dict[Frame, PurePosixPath]:
    """Return each frame's path below images/train.

    Directories such as `images` are omitted, since readers replace the last one with `labels`.

    Raises:
        LifelaneError: If two frames would have the same label file.
    """
    paths: dict[Frame, PurePosixPath] = {}
    owners: dict[str, Frame] = {}
    for frame in frames:
        *parents, name = frame.name.split("/")
        parents = [part for part in parents if part.lower() not in {"..", *IMAGE_DIRNAMES}]
        paths[frame] = path = PurePosixPath(*parents, name)
        owner = owners.setdefault(casefold_name(str(path.with_suffix(""))), frame)
        if owner is not frame:
            raise LifelaneError(
                f"--format yolo: {owner} and {frame} would have the same label file. Rename one "
                "of them, or use --format coco."
            )
    return paths


def write_yolo_dataset(
    prelabels: Sequence[Prelabel], classes: Sequence[str], output_directory: Path
) -> None:
    """Write a dataset in the Ultralytics layout, with copies of the images. All must have boxes."""
    indices = _index_classes(prelabels, classes)
    items_by_frame = group_by_key(prelabels, lambda item: item.frame)
    paths = assign_yolo_paths(items_by_frame)
    with atomic_directory(output_directory.resolve()) as directory:
        for frame, items in items_by_frame.items():
            size, label_path = _read_size(frame), paths[frame].with_suffix(".txt")
            rows = (_format_row(indices[label], box, size) for _, box, label, _ in items if box)
            write_file(directory / "labels/train" / label_path, "".join(rows))
            _copy_image(frame, directory / "images/train" / paths[frame])
        image_list = "".join(f"images/train/{path}\n" for path in paths.values())
        write_file(directory / "train.txt", image_list)
        write_file(directory / "classes.txt", "".join(f"{name}\n" for name in indices))
        description = {"path": ".", "train": "train.txt", "names": dict(enumerate(indices))}
        write_file(directory / "data.yaml", yaml.safe_dump(description, allow_unicode=True))
        if output_directory.exists():
            output_directory.resolve().rmdir()  # fails if a file has been added meanwhile


def _format_row(class_index: int, box: Box, frame_size: Size) -> str:
    """Return five columns. Tools would read a sixth as a track id, or reject it."""
    (x, y, width, height), (frame_width, frame_height) = box, frame_size
    center = ((x + width / 2) / frame_width, (y + height / 2) / frame_height)
    values = (*center, width / frame_width, height / frame_height)
    return f"{class_index} {' '.join(f'{value:.7f}' for value in values)}\n"


def _copy_image(frame: Frame, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if frame.ignores_orientation:  # YOLO declares no size, so readers would apply the EXIF tag
        decode_frame(frame).save(target, quality=JPEG_QUALITY, exif=b"")
    else:
        shutil.copyfile(frame.path, target)
