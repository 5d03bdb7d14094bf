"""The inputs of `predict` and `select`: whole images, or boxes in any supported dataset format."""

import posixpath
import sys
from collections.abc import Iterator
from itertools import batched, chain
from pathlib import Path

from lifelane.common.documents import read_xml
from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.common.grouping import group_by_key
from lifelane.common.parallel import get_cpu_count, map_in_threads
from lifelane.data.extraction import compute_image_digest
from lifelane.export.detections import is_results_list, read_results_list
from lifelane.formats import coco, csv_labels, cvat, labelme, voc
from lifelane.formats.annotations import (
    REASON_NO_LABEL_FILE,
    AnnotatedDataset,
    Annotation,
)
from lifelane.formats.boxes import BoxConvention, is_empty_box
from lifelane.formats.cleaning import drop_unreadable_images, reject_mixed_image_labels
from lifelane.formats.directory import DatasetDirectory, get_frame_name, validate_utf8_path
from lifelane.formats.image_index import ImageIndex
from lifelane.formats.naming import get_suffix
from lifelane.formats.registry import detect_formats, detect_layout, infer_file_format, read_dataset
from lifelane.formats.shapes import Shape, add_shapes
from lifelane.formats.yolo_description import DESCRIPTION_SUFFIXES
from lifelane.formats.yolo_labels import read_label_files
from lifelane.models.architecture import Architecture
from lifelane.shards.crops import Crop, Crops, iter_image_crops
from lifelane.shards.images import Frame, InvalidImageError, decode_frame, iter_valid_results
from lifelane.shards.params import CropRule, DataParams

AnnotationsByFrame = dict[Frame, list[Annotation]]

SMALL_FILE_BYTES = 20_000  # decoding a smaller file mostly holds the GIL, so threads do not help


def read_inputs(
    paths: list[Path], boxes_path: Path | None, scratch_directory: Path
) -> AnnotationsByFrame:
    """Return the annotations to classify, and print the number of skipped ones to stderr.

    The returned frames may refer to files in `scratch_directory`, which must start empty.
    """
    if boxes_path is None:
        dataset = _read_whole_images(paths)
    else:
        dataset = _read_boxes(boxes_path, paths, scratch_directory)
    drop_unreadable_images(dataset)
    reject_mixed_image_labels(dataset)
    dataset.drop_annotations(lambda annotation: is_empty_box(annotation.box), "empty box")
    for reason, count in dataset.drop_counts.items():
        if count > 0:
            print(sanitize_text(f"Skipped ({reason}): {count:,}."), file=sys.stderr)
    return group_by_key(dataset.iter_annotations(), lambda annotation: annotation.frame)


def iter_crop_batches(
    inputs: AnnotationsByFrame,
    architecture: Architecture,
    batch_size: int,
    digests: dict[Frame, int] | None = None,
) -> Iterator[Crops]:
    """Return the result of `iter_crops` in batches, as a model of `architecture` expects it."""
    for frame in inputs:
        frame.bit_depth = architecture.bit_depth
    crops = iter_crops(inputs, architecture.crop_size, architecture.crop, digests)
    return map(Crops.stack, batched(crops, batch_size, strict=False))


def iter_crops(
    annotations_by_frame: AnnotationsByFrame,
    crop_size: int,
    rule: CropRule,
    digests: dict[Frame, int] | None = None,
) -> Iterator[Crop]:
    """Yield the crop of each annotation in order. Threads decode the frames in advance.

    If `digests` is given, it receives the hash of each frame's pixels.
    """

    def crop_frame(frame: Frame) -> list[Crop] | InvalidImageError:
        boxes = [annotation.box for annotation in annotations_by_frame[frame]]
        try:
            image = decode_frame(frame)
        except InvalidImageError as error:
            return error
        if digests is not None:
            digests[frame] = compute_image_digest(image)
        return list(iter_image_crops(image, boxes, crop_size, rule))

    frames = list(annotations_by_frame)
    if frames and frames[0].path.is_file() and frames[0].path.stat().st_size < SMALL_FILE_BYTES:
        chunk_size, thread_count = 64, 1
    else:
        chunk_size, thread_count = 4, min(get_cpu_count(), 16)
    chunks = batched(frames, chunk_size, strict=False)
    chunk_results = map_in_threads(lambda chunk: list(map(crop_frame, chunk)), chunks, thread_count)
    for crops in iter_valid_results(chain.from_iterable(chunk_results)):
        yield from crops


def _read_whole_images(paths: list[Path]) -> AnnotatedDataset:
    if not paths:
        raise LifelaneError("no input was given. Pass image files or directories, or --boxes.")
    dataset = AnnotatedDataset()
    for path in paths:
        validate_utf8_path(path)
        files = DatasetDirectory(path).list_images() if path.is_dir() else [path]
        if not files or not path.exists():
            raise LifelaneError(
                f"{path} is neither an image nor a directory that contains images. Check the path."
            )
        dataset.splits["train"] += [Annotation(Frame(file, str(file)), "") for file in files]
    return dataset


def _read_boxes(boxes_path: Path, paths: list[Path], scratch_directory: Path) -> AnnotatedDataset:
    """Read `boxes_path` as an annotation file, a directory of label files, or a dataset."""
    if not boxes_path.exists():
        raise LifelaneError(f"--boxes {boxes_path} does not exist. Check the path.")
    if boxes_path.is_file() and is_results_list(boxes_path):
        coco_path = next((path for path in paths if get_suffix(path) == ".json"), None)
        directory = _open_image_directory([path for path in paths if path != coco_path], boxes_path)
        return read_results_list(boxes_path, directory, coco_path)
    if boxes_path.is_file() and get_suffix(boxes_path) not in DESCRIPTION_SUFFIXES:
        return _read_annotation_file(boxes_path, _open_image_directory(paths, boxes_path))
    if paths and boxes_path.is_dir():
        directory = DatasetDirectory(boxes_path)
        if not directory.list_images() and detect_formats(directory) != ["webdataset"]:
            return _read_label_directory(
                directory, _open_image_directory(paths, boxes_path), scratch_directory
            )
    return _read_dataset_boxes(boxes_path, paths, scratch_directory)


def _open_image_directory(paths: list[Path], boxes_path: Path) -> DatasetDirectory:
    if len(paths) != 1 or not paths[0].is_dir():
        raise LifelaneError(
            f"--boxes {boxes_path} contains only annotations. Also pass a single image directory."
        )
    return DatasetDirectory(paths[0])


def _read_annotation_file(path: Path, image_directory: DatasetDirectory) -> AnnotatedDataset:
    """Read a CSV, CVAT or COCO file. The boxes need no labels."""
    dataset, format_name = AnnotatedDataset(), infer_file_format(path)
    if format_name == "csv":
        images = ImageIndex(image_directory, image_directory.root)
        csv_labels.read_file(path, images, "train", dataset, with_labels=False)
    elif format_name == "cvat":
        cvat.read_file(path, ImageIndex(image_directory, image_directory.root), "train", dataset)
    else:
        coco_file = coco.read_coco_file(path, image_directory, image_directory.root)
        coco_file.add_annotations(dataset, "train", with_labels=False)
    return dataset


def _read_label_directory(
    label_directory: DatasetDirectory, image_directory: DatasetDirectory, scratch_directory: Path
) -> AnnotatedDataset:
    """Read labelme, YOLO or VOC files that have the stems of their images."""
    label_root = label_directory.root
    if detect_formats(label_directory) == ["labelme"]:
        images = ImageIndex(image_directory, image_directory.root)
        files = ((path, "train", images) for path in label_directory.list_files({".json"}))
        return labelme.read_files(files, label_root, scratch_directory)
    dataset = AnnotatedDataset()
    yolo_paths: dict[Frame, Path] = {}
    voc_shapes: list[Shape] = []
    for image_path in image_directory.list_images():
        frame = Frame(image_path, get_frame_name(image_path, image_directory.root))
        parent = label_directory.find_path(posixpath.dirname(frame.name), label_root)
        if yolo_path := label_directory.find_sidecar(image_path, ".txt", [parent]):
            yolo_paths[frame] = yolo_path
        elif voc_path := label_directory.find_sidecar(image_path, ".xml", [parent]):
            voc_shapes += voc.iter_shapes(read_xml(voc_path), voc_path, frame)
        else:
            dataset.drop_counts[REASON_NO_LABEL_FILE] += 1
    if not yolo_paths and not voc_shapes:
        raise LifelaneError(
            f"{label_root} has no label file for any image in {image_directory.root}. "
            "Check both paths."
        )
    add_shapes(dataset, {"train": voc_shapes}, BoxConvention.CORNERS, label_root)
    read_label_files({"train": yolo_paths}, None, False, dataset, label_root)
    return dataset


def _read_dataset_boxes(
    dataset_path: Path, selected_paths: list[Path], scratch_directory: Path
) -> AnnotatedDataset:
    """Read all splits of a dataset, restricted to the frames under `selected_paths` if any."""
    formats = ["yolo"] if dataset_path.is_file() else detect_formats(DatasetDirectory(dataset_path))
    if len(formats) != 1:
        contents = f"both {' and '.join(formats)} data" if formats else "no dataset"
        raise LifelaneError(
            f"--boxes {dataset_path} contains {contents}. Pass the directory or the annotation "
            "file of one dataset."
        )
    params = DataParams(**detect_layout(formats[0], dataset_path))
    dataset = read_dataset(params, scratch_directory)
    selected_paths = [
        path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        for path in selected_paths
    ]
    excluded_frames = set()
    for frame in {annotation.frame for annotation in dataset.iter_annotations()}:
        file = frame.archive or frame.path
        location = file.parent.resolve() / file.name  # the file may be a link into DVC's cache
        if selected_paths and not any(map(location.is_relative_to, selected_paths)):
            excluded_frames.add(frame)
        # Frames of different splits may share a name, so use the path relative to the root.
        relative_path = file.relative_to(params.root)
        frame.name = (relative_path / frame.name if frame.archive else relative_path).as_posix()
    dataset.drop_annotations(
        lambda annotation: annotation.frame in excluded_frames, "outside the selected paths"
    )
    return dataset
