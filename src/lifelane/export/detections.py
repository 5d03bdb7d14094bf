"""The reader for a detector's COCO results: a list of boxes that name their images only by id."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import RootModel

from lifelane.common.documents import read_json_model, read_text_prefix
from lifelane.common.errors import LifelaneError
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.boxes import BoxConvention
from lifelane.formats.coco import CocoBox, CocoId, CocoScore, read_coco_file
from lifelane.formats.directory import DatasetDirectory
from lifelane.formats.image_index import ImageIndex
from lifelane.formats.naming import get_suffix
from lifelane.formats.shapes import Shape, add_shapes
from lifelane.shards.images import Frame

FramesById = dict[str, Frame]


@dataclass(slots=True)
class _Detection:
    image_id: CocoId
    bbox: CocoBox
    score: CocoScore = None
    file_name: str | None = None  # Ultralytics adds it


def is_results_list(path: Path) -> bool:
    return get_suffix(path) == ".json" and read_text_prefix(path).lstrip().startswith("[")


def read_results_list(
    path: Path, directory: DatasetDirectory, coco_path: Path | None
) -> AnnotatedDataset:
    """Read the detections in `path`. Each one's id is its 1-based index in the list.

    Args:
        path: The results file.
        directory: The image directory.
        coco_path: The COCO file that defines the image ids, or None to find their meaning.
    """
    detections = read_json_model(path, RootModel[list[_Detection]], "COCO results list").root
    names = {item.image_id: item.file_name for item in detections}
    if coco_path:
        frames = read_coco_file(coco_path, directory, directory.root).frames
    else:
        frames = _infer_frames(path, directory, names)
    if missing_ids := [image_id for image_id in names if image_id not in frames]:
        raise LifelaneError(
            f"{path}: image_id {missing_ids[0]!r} names no image in {coco_path or directory.root}. "
            "Pass the COCO file that defines the image ids after the image directory."
        )
    shapes = []
    for number, detection in enumerate(detections, 1):
        shapes.append(shape := Shape(frames[detection.image_id], "", number, score=detection.score))
        shape.set_box(detection.bbox, BoxConvention.ORIGIN)
    dataset = AnnotatedDataset()
    add_shapes(dataset, {"train": shapes}, BoxConvention.ORIGIN, path)
    return dataset


def _infer_frames(
    path: Path, directory: DatasetDirectory, names: dict[str, str | None]
) -> FramesById:
    """Return the frames by their names, or by a nearby COCO file if the ids are only numbers."""
    named_frames = _match_file_names(path, directory, names)
    if all(name or not image_id.isdecimal() for image_id, name in names.items()):
        return named_frames
    readings = {"the images' names": named_frames}
    for candidate in _list_nearby_json_files(path, directory.root):
        with suppress(LifelaneError):
            readings[str(candidate)] = read_coco_file(candidate, directory, directory.root).frames
    sources = {
        tuple(frames[image_id].path for image_id in names): source
        for source, frames in readings.items()
        if _has_all_images(frames, names)
    }
    if len(sources) > 1:
        raise LifelaneError(
            f"{path}: the image ids mean different images in {' and in '.join(sources.values())}. "
            "Pass the COCO file that defines them after the image directory."
        )
    return readings[sources.popitem()[1]] if sources else named_frames


def _has_all_images(frames: FramesById, image_ids: Collection[str]) -> bool:
    return all(image_id in frames and frames[image_id].path.is_file() for image_id in image_ids)


def _match_file_names(
    path: Path, directory: DatasetDirectory, names: dict[str, str | None]
) -> FramesById:
    """Return the frames whose name or stem is the id. Leading zeros of a number are ignored."""
    images, frames = ImageIndex(directory, directory.root), {}
    padded_stems = {
        image.stem.lstrip("0") or "0": image.stem
        for image in directory.list_images()
        if image.stem.isdecimal()
    }
    for image_id, name in names.items():
        for reference in filter(None, (name or image_id, padded_stems.get(image_id))):
            if image := images.find_image(reference, path, "train"):
                frames[image_id] = images.get_frame(image)
                break
    return frames


def _list_nearby_json_files(results_path: Path, image_directory: Path) -> list[Path]:
    parent = image_directory.resolve().parent
    directories = {image_directory, parent, parent / "annotations", results_path.parent}
    paths = {path.resolve() for item in directories for path in item.glob("*.[jJ][sS][oO][nN]")}
    return sorted(path for path in paths if path.is_file() and not is_results_list(path))
