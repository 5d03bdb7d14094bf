"""The reader for Pascal VOC: one XML file per image, and optionally an image list per split."""

import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from lifelane.common.config import Params
from lifelane.common.documents import read_lines, read_text_prefix, read_xml
from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name, normalize_name
from lifelane.formats import layout
from lifelane.formats.annotations import (
    REASON_NO_LABEL_FILE,
    AnnotatedDataset,
)
from lifelane.formats.boxes import (
    BoxConvention,
    compute_rotated_bounds,
    parse_coordinate,
    parse_rotation,
    parse_size,
)
from lifelane.formats.directory import DatasetDirectory, get_frame_name
from lifelane.formats.naming import get_suffix, infer_directory_split
from lifelane.formats.shapes import Shape, add_shapes
from lifelane.formats.split_lists import find_class_lists, find_split_lists, match_list_line
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

EXPECTED_FILES = "Pascal VOC annotations"
SPLIT_PARAMETERS: tuple[str, ...] = ("annotations", "images")

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")  # roLabelImg

ImagesByKey = dict[str, list[Path]]


class _XmlFile(NamedTuple):
    split: str
    path: Path
    key: str  # see _compute_key


def _read_attributes(element: Element) -> dict[str, str]:
    """Return CVAT's attributes of an <object>."""
    return {
        casefold_name(attribute.findtext("name", "")): attribute.findtext("value", "")
        for attribute in element.iterfind("attributes/attribute")
    }


def _parse_values(element: Element, tags: tuple[str, ...], xml_path: Path) -> list[float]:
    return [parse_coordinate(element.findtext(tag, ""), f"{xml_path}: <{tag}>") for tag in tags]


def iter_shapes(document: Element, xml_path: Path, frame: Frame) -> Iterator[Shape]:
    """Set `frame.size` and yield a shape per <object>, ignoring its <part> elements."""
    frame.size = parse_size(document.findtext("size/width"), document.findtext("size/height"))
    for index, element in enumerate(document.findall("object"), 1):
        shape = Shape(frame, normalize_name(element.findtext("name", "")), index)
        shape.is_occluded = casefold_name(element.findtext("occluded", "")) in ("1", "true")
        if (box := element.find("robndbox")) is not None and len(box):
            *values, radians = _parse_values(box, ROTATED_BOX_TAGS, xml_path)
            unrotated_box = BoxConvention.CENTER.convert_box(values)
            shape.box = compute_rotated_bounds(unrotated_box, math.degrees(radians))
        elif (box := element.find("bndbox")) is not None and len(box):
            degrees = parse_rotation(_read_attributes(element).get("rotation"))
            shape.set_box(_parse_values(box, CORNER_TAGS, xml_path), BoxConvention.CORNERS, degrees)
        yield shape


def _compute_key(path: Path, base: Path) -> str:
    """Return the casefolded relative path without suffix, which joins images, XML and lists."""
    return casefold_name(posixpath.splitext(get_frame_name(path, base))[0])


def _is_voc_file(path: Path) -> bool:
    return bool(re.search(r"<annotation[\s>]", read_text_prefix(path)))


def _sample_voc_files(directory: DatasetDirectory, base: Path) -> Iterator[Path]:
    return layout.sample_matching_files(directory, base, ".xml", _is_voc_file)


def _find_annotation_directory(directory: DatasetDirectory, list_path: Path) -> Path:
    """Return the directory of XML files that is closest to the image list `list_path`."""
    for parent in list_path.relative_to(directory.root).parents:
        base = directory.root / parent
        if (default := directory.find_path("Annotations", base)).is_dir():
            return default
        if paths := list(_sample_voc_files(directory, base)):
            return layout.find_layout_directory(directory, paths, "data.annotations.train")
    raise layout.DatasetNotFoundError(
        f"{directory.root} has no XML files for the image list {list_path}. Check data.root."
    )


def _iter_listed_files(
    directory: DatasetDirectory, list_paths: dict[str, Path], dataset: AnnotatedDataset
) -> Iterator[_XmlFile]:
    """Yield the XML files in each split's image list, and count mismatches in `dataset`."""
    base = _find_annotation_directory(directory, list_paths["train"])
    xml_paths = {_compute_key(path, base): path for path in directory.list_files({".xml"}, base)}
    unlisted_keys = set(xml_paths)
    for split, list_path in list_paths.items():
        paths = find_class_lists(directory, list_path.parent).get(split, [])
        lines = chain.from_iterable(map(read_lines, paths if list_path in paths else [list_path]))
        keys = (match_list_line(line, xml_paths) for line in lines if line)
        for key in dict.fromkeys(keys):
            unlisted_keys.discard(key)
            if key in xml_paths:
                yield _XmlFile(split, xml_paths[key], key)
            else:
                dataset.drop_counts[REASON_NO_LABEL_FILE] += 1
    unlisted_count = sum(_is_voc_file(xml_paths[key]) for key in unlisted_keys)
    dataset.drop_counts["frame in no list of ImageSets"] = unlisted_count


def _iter_xml_files(
    directory: DatasetDirectory, split_paths: dict[str, Path], dataset: AnnotatedDataset
) -> Iterator[_XmlFile]:
    """Yield the XML files of `split_paths`, which are either image lists or directories."""
    if split_paths["train"].is_file():
        yield from _iter_listed_files(directory, split_paths, dataset)
        return
    assignments = layout.assign_files_to_splits(directory, split_paths, {".xml"})
    for path, (split, base) in assignments.items():
        yield _XmlFile(split, path, _compute_key(path, base))


def _index_images(directory: DatasetDirectory, base: Path) -> ImagesByKey:
    """Return the images below `base` by the keys of a.xml and of a.jpg.xml."""
    images = defaultdict(list)
    for image in directory.list_images(base):
        key = _compute_key(image, base)
        images[key].append(image)
        images[key + get_suffix(image)].append(image)
    return images


def _find_image(
    directory: DatasetDirectory, file: _XmlFile, filename: str, base: Path, images: ImagesByKey
) -> Path:
    """Return the entry of `images` with the key of `file`, or else the image at `filename`.

    The key has priority, because <filename> is stale after both files have been renamed.
    """
    parent = directory.find_path(posixpath.dirname(file.key), base)
    reference = filename.strip() or f"{file.path.stem}.jpg"
    declared_path = directory.resolve_reference(reference, parent, base)
    if _compute_key(declared_path, base) == file.key and os.path.isfile(declared_path):
        return declared_path
    if len(matches := images.get(file.key, [declared_path])) > 1:
        raise layout.make_shared_label_file_error(file.path, *matches[:2])
    return matches[0]


def _read_document(path: Path, has_image: bool) -> Element | None:
    """Return the <annotation> element, or None for an unrelated XML file, even an invalid one."""
    try:
        root = read_xml(path)
    except LifelaneError:
        if has_image or _is_voc_file(path):
            raise
        return None
    return root if root.tag == "annotation" else None


def read_dataset(
    directory: DatasetDirectory, params: DataParams, scratch_directory: Path
) -> AnnotatedDataset:
    """Read the XML files of each split."""
    dataset = AnnotatedDataset()
    split_paths = layout.resolve_split_paths(directory, params, "annotations")
    bases = {
        split: directory.resolve_parameter(getattr(params.images, split)) for split in split_paths
    }
    images_by_base = {base: _index_images(directory, base) for base in set(bases.values())}
    shapes: dict[str, list[Shape]] = defaultdict(list)
    xml_files_by_image: dict[Path, _XmlFile] = {}
    for xml_file in _iter_xml_files(directory, split_paths, dataset):
        base = bases.get(xml_file.split, bases["train"])
        images = images_by_base[base]
        document = _read_document(xml_file.path, has_image=xml_file.key in images)
        if document is None:
            dataset.drop_counts["XML file that is not Pascal VOC"] += 1
            continue
        image = _find_image(directory, xml_file, document.findtext("filename", ""), base, images)
        first_file = xml_files_by_image.setdefault(image, xml_file)
        if first_file.key != xml_file.key and os.path.isfile(image):
            raise LifelaneError(
                f"{first_file.path} and {xml_file.path} both annotate {image}. Correct the stale "
                "<filename>, or remove the XML file whose image was deleted."
            )
        name = get_frame_name(image, directory.get_naming_base(base))
        frame = Frame(image, name).set_subdirectory(posixpath.dirname(name))
        dataset.record_frames(xml_file.split, [frame])
        shapes[xml_file.split] += iter_shapes(document, xml_file.path, frame)
    add_shapes(dataset, shapes, BoxConvention.CORNERS, directory.root)
    return dataset


def _find_image_sets(directory: DatasetDirectory, xml_directory: Path) -> dict[str, Path]:
    """Return the image list of each split, from ImageSets or the parent of `xml_directory`."""
    base = xml_directory if xml_directory == directory.layout_root else xml_directory.parent
    for name in ("ImageSets/Main", "ImageSets", "."):
        if list_paths := find_split_lists(directory, directory.find_path(name, base)):
            return list_paths
    class_lists = find_class_lists(directory, directory.find_path("ImageSets/Main", base))
    return {split: paths[0] for split, paths in class_lists.items()}


def detect_paths(directory: DatasetDirectory, selected_file: Path | None) -> Params | None:
    """Return the XML directory or image list, and the image directory, of each split."""
    voc_paths = _sample_voc_files(directory, directory.layout_root)
    splits = {path: infer_directory_split(directory.layout_root, path.parent) for path in voc_paths}
    if not splits:
        return None
    annotations, images = {}, {}
    for split, paths in layout.group_by_split(splits).items():
        xml_directory = layout.find_layout_directory(directory, paths, f"data.annotations.{split}")
        sampled_paths = layout.sample_evenly(paths)
        keys = [_compute_key(path, xml_directory) for path in sampled_paths]
        image_directory = layout.find_image_directory(
            directory, keys, xml_directory, split, get_key=lambda image: image.stem
        ) or layout.find_image_directory(directory, keys, xml_directory, split)
        if image_directory is None:
            names = [read_xml(path).findtext("filename", "") for path in sampled_paths]
            image_directory = layout.find_image_directory(directory, names, xml_directory, split)
        if image_directory is None and split != "test":
            raise layout.AmbiguousLayoutError(
                f"{directory.root} has no image for {paths[0]}. "
                "Pass a directory that also contains the images to --data."
            )
        annotations[split], images[split] = xml_directory, image_directory or xml_directory
    if len(annotations) == 1 and (list_paths := _find_image_sets(directory, annotations["train"])):
        annotations, images = list_paths, dict.fromkeys(list_paths, images["train"])
    return {"annotations": annotations, "images": images}
