"""The reader for labelme: one JSON file per image, which may embed the image."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel, Field

from lifelane.common.config import Params, Text
from lifelane.common.documents import read_json_model, read_text_prefix
from lifelane.common.errors import LifelaneError
from lifelane.common.names import normalize_name
from lifelane.formats import layout
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.boxes import (
    BoxConvention,
    Coordinate,
    Coordinates,
    compute_bounds,
    parse_size,
)
from lifelane.formats.directory import DatasetDirectory
from lifelane.formats.image_index import ImageIndex, build_split_indices
from lifelane.formats.naming import get_suffix, infer_directory_split
from lifelane.formats.shapes import Shape, add_shapes_or_tags
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

EXPECTED_FILES = "labelme JSON files"
SPLIT_PARAMETERS: tuple[str, ...] = ("annotations", "images")

RESERVED_LABELS = ("__ignore__", "_background_")


class LabelmeShape(BaseModel):
    label: Text
    points: list[tuple[Coordinate, Coordinate]]
    shape_type: str | None = None  # early versions have only polygons
    group_id: int | str | None = None

    def compute_box(self) -> Coordinates | None:
        if self.shape_type == "circle" and len(self.points) == 2:
            diameter = 2 * math.dist(*self.points)
            return BoxConvention.CENTER.convert_box((*self.points[0], diameter, diameter))
        box = compute_bounds([value for point in self.points for value in point])
        if box and self.shape_type == "mask":  # its points are the first and the last pixel
            return box[0], box[1], box[2] + 1, box[3] + 1
        return box


class LabelmeDocument(BaseModel):
    shapes: list[LabelmeShape]
    flags: dict[str, Any] | None = None
    image_path: str | None = Field(None, alias="imagePath")
    image_data: str | None = Field(None, alias="imageData")
    image_width: Any = Field(None, alias="imageWidth")
    image_height: Any = Field(None, alias="imageHeight")


def is_labelme_file(path: Path) -> bool:
    header = read_text_prefix(path)
    return '"shapes"' in header or '"imageData"' in header or '"flags"' in header[:100]


def _extract_image(
    document: LabelmeDocument, path: Path, images: ImageIndex, output_path: Path
) -> Frame:
    """Write the embedded image, and name its frame as if the image were beside `path`."""
    try:
        output_path.write_bytes(base64.b64decode(document.image_data or ""))
    except ValueError:
        raise LifelaneError(f"{path}: imageData is not valid Base64. Add the image file.") from None
    name = path.stem + get_suffix(PurePath(document.image_path or ""))
    return replace(images.get_frame(path.with_name(name)), path=output_path, archive=path)


def _list_shapes(document: LabelmeDocument, frame: Frame, dataset: AnnotatedDataset) -> list[Shape]:
    shapes = []
    object_groups = {item.group_id for item in document.shapes if len(item.points) > 1} - {None}
    for index, item in enumerate(document.shapes, 1):
        label = normalize_name(item.label)
        if label in RESERVED_LABELS:
            dataset.drop_counts[f"shape labeled {label}"] += 1
        elif len(item.points) == 1 and item.group_id in object_groups:
            dataset.drop_counts["keypoint of another shape"] += 1
        else:
            group = item.group_id if item.shape_type in (None, "polygon", "mask") else None
            shapes.append(Shape(frame, label, index, item.compute_box(), group=group))
    return shapes


def read_files(
    files: Iterable[tuple[Path, str, ImageIndex]], source: Path, scratch_directory: Path
) -> AnnotatedDataset:
    """Return the annotations in `files`, each a JSON file with its split and its images.

    A file belongs to the image at imagePath if that has its stem, or else to the image that it
    embeds, which is written to `scratch_directory`. Otherwise the images are searched for its stem
    first, since renaming leaves imagePath stale.
    """
    dataset = AnnotatedDataset()
    shapes: dict[str, list[Shape]] = defaultdict(list)
    tags: dict[str, list[Shape]] = defaultdict(list)
    paths_by_frame: dict[Frame, Path] = {}
    for index, (path, split, images) in enumerate(files):
        if not is_labelme_file(path):
            dataset.drop_counts["JSON file that is not labelme's"] += 1
            continue
        document = read_json_model(path, LabelmeDocument, "labelme file")
        reference = document.image_path or path.stem
        image = images.find_adjacent_image(path, reference)
        if not image and document.image_data:
            frame = _extract_image(document, path, images, scratch_directory / str(index))
        else:
            image = image or images.find_paired_image(path, reference, split)
            frame = images.get_frame(image or images.make_missing_path(path, reference))
        if (first_path := paths_by_frame.setdefault(frame, path)) != path:
            raise LifelaneError(
                f"{first_path} and {path} both annotate {frame}. Correct the stale imagePath, or "
                "remove the JSON file whose image was deleted."
            )
        frame.size = parse_size(document.image_width, document.image_height)
        dataset.record_frames(split, [frame])
        shapes[split] += _list_shapes(document, frame, dataset)
        flags = [normalize_name(name) for name, value in (document.flags or {}).items() if value]
        tags[split] += (Shape(frame, name, None) for name in flags if name not in RESERVED_LABELS)
    add_shapes_or_tags(dataset, shapes, tags, source)
    return dataset


def read_dataset(
    directory: DatasetDirectory, params: DataParams, scratch_directory: Path
) -> AnnotatedDataset:
    """Read the JSON files of each split."""
    split_paths = layout.resolve_split_paths(directory, params, "annotations")
    indices = build_split_indices(directory, params, split_paths)
    assignments = layout.assign_files_to_splits(directory, split_paths, {".json"})
    files = (
        (path, split, indices.get(split, indices["train"]))
        for path, (split, _) in assignments.items()
    )
    return read_files(files, directory.root, scratch_directory)


def detect_paths(directory: DatasetDirectory, selected_file: Path | None) -> Params | None:
    """Return the JSON directory and the image directory of each split."""
    base = directory.layout_root
    sampled_paths = layout.sample_matching_files(directory, base, ".json", is_labelme_file)
    splits = {path: infer_directory_split(base, path.parent) for path in sampled_paths}
    if not splits:
        return None
    index = ImageIndex(directory, base)
    detected: Params = {"annotations": {}, "images": {}}
    for split, paths in layout.group_by_split(splits).items():
        images = [index.list_matches(str(path.with_suffix(""))) for path in paths]
        detected["annotations"][split] = layout.find_common_directory(directory, paths)
        detected["images"][split] = (
            layout.find_common_directory(directory, chain(*images)) if all(images) else base
        )
    return detected
