"""The reader for CVAT for images 1.1: one XML file per task, job or project."""

import math
import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from lifelane.common.config import Params
from lifelane.common.documents import MAX_DATASET_XML_MB, read_text_prefix, read_xml
from lifelane.common.errors import LifelaneError
from lifelane.common.names import normalize_name
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.boxes import (
    BoxConvention,
    compute_bounds,
    parse_coordinate,
    parse_size,
)
from lifelane.formats.directory import DatasetDirectory
from lifelane.formats.image_index import ImageIndex, detect_split_files, read_split_files
from lifelane.formats.naming import find_split_word
from lifelane.formats.shapes import Shape, add_shapes_or_tags
from lifelane.shards.params import DataParams

EXPECTED_FILES = "CVAT for images XML file"
SPLIT_PARAMETERS: tuple[str, ...] = ("annotations", "images")

CUBOID_ATTRIBUTES = [
    axis + corner + face for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"
]


def _parse_points(element: Element, location: str) -> list[float]:
    """Return the coordinates of a shape's points, or of a skeleton's visible points."""
    texts = (item.get("points", "") for item in element.iter() if item.get("outside") != "1")
    numbers = (number for text in texts for number in re.findall(r"[^,;]+", text))
    return [parse_coordinate(number, f"{location}, points") for number in numbers]


def _set_geometry(shape: Shape, element: Element, location: str) -> None:
    def parse_values(*names: str) -> list[float]:
        return [parse_coordinate(element.get(name, ""), f"{location}, {name}") for name in names]

    degrees = parse_values("rotation")[0] if "rotation" in element.attrib else 0
    if element.tag == "box":
        shape.set_box(parse_values("xtl", "ytl", "xbr", "ybr"), BoxConvention.CORNERS, degrees)
    elif element.tag == "ellipse":
        x, y, x_radius, y_radius = parse_values("cx", "cy", "rx", "ry")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        width = 2 * math.hypot(x_radius * cos, y_radius * sin)
        height = 2 * math.hypot(x_radius * sin, y_radius * cos)
        shape.box = BoxConvention.CENTER.convert_box((x, y, width, height))
    elif element.tag == "mask":
        shape.box = parse_values("left", "top", "width", "height")
    elif element.tag == "cuboid":
        shape.box = compute_bounds(parse_values(*CUBOID_ATTRIBUTES))
    else:
        shape.box = compute_bounds(_parse_points(element, location))
    if element.tag in ("polygon", "mask") and element.get("group_id", "0") != "0":
        shape.group = element.get("group_id")


def _read_document(path: Path) -> Element:
    document = read_xml(path, MAX_DATASET_XML_MB)
    if document.find("track") is not None:
        raise LifelaneError(
            f"{path} has the unsupported format CVAT for video. Export the task as CVAT for images."
        )
    return document


def read_file(path: Path, images: ImageIndex, split: str, dataset: AnnotatedDataset) -> None:
    """Append the annotations in `path` to `dataset`. An image's subset overrides `split`."""
    document = _read_document(path)
    names = document.iterfind("meta//labels/label/name")
    dataset.class_lists.append([normalize_name(name.text or "") for name in names])
    shapes, tags = defaultdict(list), defaultdict(list)
    for image in document.iterfind("image"):
        name, subset = image.get("name", ""), image.get("subset", "")
        if not name:
            raise LifelaneError(
                f"{path}: the <image> with id {image.get('id')} has no name. Add it."
            )
        image_split = find_split_word(subset) or split
        frame = images.find_frame(name, path, image_split, subset)
        frame.size = parse_size(image.get("width"), image.get("height"))
        frame.attributes |= {
            key: image.attrib[key] for key in ("subset", "task_id") if image.get(key)
        }
        dataset.record_frames(image_split, [frame])
        for index, element in enumerate(image, 1):
            if "label" not in element.attrib or element.get("outside") == "1":
                continue
            label, is_occluded = (
                normalize_name(element.get("label")),
                element.get("occluded") == "1",
            )
            shape = Shape(frame, label, index, is_occluded=is_occluded)
            if element.tag == "tag":
                tags[image_split].append(shape)
            else:
                _set_geometry(shape, element, f"{path}: {name}, <{element.tag}>")
                shapes[image_split].append(shape)
    add_shapes_or_tags(dataset, shapes, tags, path)


def read_dataset(
    directory: DatasetDirectory, params: DataParams, scratch_directory: Path
) -> AnnotatedDataset:
    """Read the XML file of each split."""
    return read_split_files(directory, params, read_file)


def _is_cvat_file(path: Path) -> bool:
    return bool(re.search(r"<annotations>\s*<(version|meta|image)\b", read_text_prefix(path)))


def detect_paths(directory: DatasetDirectory, selected_file: Path | None) -> Params | None:
    """Return the XML file and image directory of each split. `selected_file` becomes train."""
    paths = filter(_is_cvat_file, directory.list_files({".xml"}))
    references = {
        path: [image.get("name", "") for image in _read_document(path).iterfind("image")]
        for path in paths
    }
    return detect_split_files(directory, references, selected_file, EXPECTED_FILES)
