"""The reader for COCO detection files."""

import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from lifelane.common.config import Params
from lifelane.common.documents import EXPORT_REMEDY, read_json, read_json_model
from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name, normalize_name
from lifelane.formats import layout
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.boxes import (
    BoxConvention,
    Coordinate,
    Coordinates,
    compute_bounds,
    parse_rotation,
    parse_score,
)
from lifelane.formats.class_names import validate_unique_names
from lifelane.formats.directory import DatasetDirectory, get_frame_name
from lifelane.formats.naming import SPLIT_ALIASES, extract_words
from lifelane.formats.shapes import Shape, add_image_labels, add_shapes
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

EXPECTED_FILES = "COCO file with boxes or image labels"
SPLIT_PARAMETERS: tuple[str, ...] = ("annotations", "images")

IGNORED_ATTRIBUTES = {"license", "flickr_url"}
OTHER_TASK_WORDS = {"captions", "keypoints", "panoptic", "stuff"}  # shipped next to `instances`
COCO_PATH_WORDS = {"annotations", "instances", "coco", "result"} | SPLIT_ALIASES.keys()


def _normalize_category_name(value: object) -> object:
    """Return a scalar as a string. Lists and dicts pass through, so that validation fails."""
    if value is None:
        return ""
    return value if isinstance(value, list | dict) else normalize_name(value)


def _normalize_id(value: object) -> object:
    return value if isinstance(value, list | dict) else str(value).strip().removesuffix(".0")


def _convert_empty_to_none(value: object) -> object:
    return None if value in ([], "") else value


CocoId = Annotated[str, BeforeValidator(_normalize_id)]
CocoBox = tuple[Coordinate, Coordinate, Coordinate, Coordinate]
CocoScore = Annotated[float | None, BeforeValidator(parse_score)]
POLYGONS_ADAPTER = TypeAdapter(list[list[Coordinate]])


class CocoImage(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: CocoId
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has no file_name
    width: int | None = None
    height: int | None = None


class CocoCategory(BaseModel):
    id: CocoId
    name: Annotated[str, BeforeValidator(_normalize_category_name)]


@dataclass(slots=True)  # a BaseModel would use several times the memory
class CocoEntry:
    """An element of a COCO file's `annotations` list."""

    image_id: CocoId
    id: int | str | float | None = None
    category_id: CocoId = ""  # absent in the input of `lifelane predict`
    bbox: Annotated[CocoBox | None, BeforeValidator(lambda box: box or None)] = None
    area: Annotated[float | None, BeforeValidator(_convert_empty_to_none)] = None
    iscrowd: Annotated[bool | None, BeforeValidator(_convert_empty_to_none)] = None
    occluded: float | None = None
    score: CocoScore = None
    segmentation: Any = None
    attributes: Any = None  # CVAT stores `occluded` and `rotation` here

    def _get_attribute(self, name: str) -> object:
        return self.attributes.get(name) if isinstance(self.attributes, dict) else None

    def is_occluded(self) -> bool:
        return bool(self.occluded) or self._get_attribute("occluded") in (True, "true", "True", "1")

    def is_crowd(self) -> bool:
        """Return whether the entry covers many objects. CVAT sets `iscrowd` on every mask."""
        is_cvat_mask = isinstance(self.segmentation, dict) and isinstance(self.attributes, dict)
        return bool(self.iscrowd) and not is_cvat_mask

    def compute_polygon_bounds(self) -> Coordinates | None:
        try:
            polygons = POLYGONS_ADAPTER.validate_python(self.segmentation)
        except ValidationError:  # a run-length encoded mask, or no segmentation
            return None
        return compute_bounds(list(chain.from_iterable(polygons)))

    def get_rotation(self) -> float:
        return parse_rotation(self._get_attribute("rotation"))


class CocoDocument(BaseModel):
    images: list[CocoImage]
    categories: list[CocoCategory] = []
    annotations: list[CocoEntry] = []
    info: Any = None


@dataclass
class CocoFile:
    """A validated COCO file whose image paths are resolved."""

    path: Path
    frames: dict[str, Frame]  # by image id
    categories: dict[str, str]  # names by category id
    entries: list[CocoEntry]
    info: Any

    def get_label(self, entry: CocoEntry) -> str:
        if entry.category_id not in self.categories:
            raise LifelaneError(
                f'{self.path}: category_id {entry.category_id!r} is not in "categories". '
                "Add the category."
            )
        return self.categories[entry.category_id]

    def add_annotations(self, dataset: AnnotatedDataset, split: str, with_labels: bool) -> None:
        """Append the entries to `dataset`. Their labels are "" unless `with_labels`.

        If no entry has a box or a segmentation, each labels its whole image.
        """
        shapes = []
        for entry in self.entries:
            label = self.get_label(entry) if with_labels else ""
            shape = Shape(self.frames[entry.image_id], label, entry.id, score=entry.score)
            shape.is_crowd, shape.is_occluded = entry.is_crowd(), entry.is_occluded()
            if entry.bbox:
                shape.set_box(entry.bbox, BoxConvention.ORIGIN, entry.get_rotation())
            else:
                shape.box = entry.compute_polygon_bounds()
            shapes.append(shape)
        if any(entry.bbox or entry.segmentation for entry in self.entries):
            add_shapes(dataset, {split: shapes}, BoxConvention.ORIGIN, self.path)
        else:
            add_image_labels(dataset, {split: shapes})


def extract_attributes(fields: Mapping[str, object]) -> dict[str, str]:
    """Return the non-empty scalar `fields` of a JSON object as attributes for `scenario.by`."""
    return {
        casefold_name(key): normalize_name(value)
        for key, value in sorted(fields.items())
        if key not in IGNORED_ATTRIBUTES and isinstance(value, str | int | float)
        if normalize_name(value)
    }


def _validate_unique_ids(path: Path, key: str, ids_and_names: Iterable[tuple[str, str]]) -> None:
    names: dict[str, str] = {}
    for entry_id, name in ids_and_names:
        if entry_id in names:
            raise LifelaneError(
                f'{path}: duplicate id {entry_id} in "{key}" ({names[entry_id]}, {name}). '
                "Ids must be unique."
            )
        names[entry_id] = name


def _build_frames(
    images: list[CocoImage], coco_path: Path, directory: DatasetDirectory, base: Path
) -> dict[str, Frame]:
    """Return the frames by image id. Entries with equal paths and attributes share one frame."""
    references = [image.file_name or image.coco_url or "" for image in images]
    if "" in references:
        image_id = images[references.index("")].id
        raise LifelaneError(f'{coco_path}: id {image_id} in "images" has no file_name. Add it.')
    image_ids = [image.id for image in images]
    _validate_unique_ids(coco_path, "images", zip(image_ids, references, strict=True))
    paths = directory.resolve_references(references, coco_path, base, directory.layout_root)
    unique_frames: dict[tuple[Path, str], Frame] = {}
    frames = {}
    for image, path in zip(images, paths, strict=True):
        name = get_frame_name(path, base)
        size = (image.width, image.height) if image.width and image.height else None
        frame = Frame(path, name, size, extract_attributes(image.model_extra or {}))
        frame.set_subdirectory(posixpath.dirname(name))
        frames[image.id] = unique_frames.setdefault((path, str(frame.attributes)), frame)
    return frames


def read_coco_file(path: Path, directory: DatasetDirectory, image_directory: Path) -> CocoFile:
    """Read and validate the COCO file `path`, resolving its images against `image_directory`."""
    document = read_json_model(path, CocoDocument, "COCO detection file")
    frames = _build_frames(document.images, path, directory, image_directory)
    categories = [(category.id, category.name) for category in document.categories]
    _validate_unique_ids(path, "categories", categories)
    for entry in document.annotations:
        if entry.image_id not in frames:
            raise LifelaneError(
                f'{path}: image_id {entry.image_id!r} is not in "images". '
                "Add the image, or remove its annotations."
            )
    return CocoFile(path, frames, dict(categories), document.annotations, document.info)


def read_dataset(
    directory: DatasetDirectory, params: DataParams, scratch_directory: Path
) -> AnnotatedDataset:
    """Read the COCO file of each split, sorting the annotations by frame name."""
    dataset = AnnotatedDataset()
    for split, path in layout.resolve_split_paths(directory, params, "annotations").items():
        image_directory = directory.resolve_parameter(getattr(params.images, split))
        coco_file = read_coco_file(path, directory, image_directory)
        used_ids = {entry.category_id for entry in coco_file.entries}
        validate_unique_names(coco_file.categories, used_ids, path)
        coco_file.add_annotations(dataset, split, with_labels=bool(coco_file.categories))
        dataset.record_frames(split, coco_file.frames.values())
        dataset.class_lists.append(list(coco_file.categories.values()))
    dataset.sort_by_frame_name()
    return dataset


def _read_image_names(directory: DatasetDirectory, path: Path) -> tuple[list[str], bool]:
    """Return the image paths in `path` if it is a labeled COCO file, and whether it has shapes.

    Invalid JSON is an error only if `path` is named like a COCO file.
    """
    try:
        document = read_json(path, EXPORT_REMEDY)
    except LifelaneError:
        if extract_words(directory.format_parameter(path)) & COCO_PATH_WORDS:
            raise
        return [], False
    try:
        entries = document["annotations"]
        has_shapes = any(entry.get("bbox") or entry.get("segmentation") for entry in entries)
        is_labeled = has_shapes or any("category_id" in entry for entry in entries)
        names = [image.get("file_name") or image.get("coco_url") for image in document["images"]]
    except KeyError, TypeError, AttributeError:
        return [], False
    return [name for name in names if is_labeled and isinstance(name, str)], has_shapes


def detect_paths(directory: DatasetDirectory, selected_file: Path | None) -> Params | None:
    """Return the COCO file and image directory of each split. `selected_file` becomes train."""
    paths = directory.list_files({".json"})
    if any("instances" in extract_words(path.name) for path in paths):
        other_tasks = {path for path in paths if extract_words(path.name) & OTHER_TASK_WORDS}
        paths = [path for path in paths if path == selected_file or path not in other_tasks]
    contents = {path: _read_image_names(directory, path) for path in paths}
    # Boxes have priority over image labels, and the two kinds of file are not mixed.
    use_shapes = any(has_shapes for _, has_shapes in contents.values())
    if selected_file in contents:
        use_shapes = contents[selected_file][1]
    references = {
        path: names
        for path, (names, has_shapes) in contents.items()
        if names and has_shapes == use_shapes
    }
    split_files = layout.select_split_files(directory, references, selected_file, EXPECTED_FILES)
    images = {}
    for split, path in split_files.items():
        if image_directory := layout.find_image_directory(directory, references[path], path, split):
            images[split] = image_directory
        elif split != "test":
            raise layout.make_missing_images_error(directory, path, references[path][0])
    return {"annotations": split_files, "images": images} if references else None
