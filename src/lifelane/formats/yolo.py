"""The reader for YOLO datasets: one label file per image, and a description file."""

import os
import posixpath
import re
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

from lifelane.common.config import Params
from lifelane.common.documents import read_lines, read_text_prefix
from lifelane.common.errors import LifelaneError
from lifelane.formats import layout
from lifelane.formats.annotations import (
    REASON_MISSING_TEST_IMAGE,
    REASON_NO_LABEL_FILE,
    AnnotatedDataset,
)
from lifelane.formats.class_names import validate_class_lists
from lifelane.formats.directory import DatasetDirectory, get_frame_name
from lifelane.formats.naming import (
    IMAGE_DIRNAMES,
    IMAGE_SUFFIXES,
    get_suffix,
    infer_directory_split,
)
from lifelane.formats.split_lists import find_split_lists
from lifelane.formats.unsupported import identify_format, list_sidecar_files
from lifelane.formats.yolo_description import YoloDescription, find_description, read_description
from lifelane.formats.yolo_labels import read_label_files
from lifelane.shards.images import MISSING_IMAGE_REASON, Frame, raise_image_errors
from lifelane.shards.params import DataParams

EXPECTED_FILES = "YOLO label files with matching images"
SPLIT_PARAMETERS: tuple[str, ...] = ()

# Permissive, so that a malformed row is detected as YOLO and then reported by the parser.
LABEL_ROW_PATTERN = re.compile(r"^\s*\d[\d.e+]*[\s,;]+-?[\d.,e-]+[\s,;]+-?[\d.,]+", re.MULTILINE)
FrameNames = dict[Path, str]  # by image path


def _collect_images(directory: DatasetDirectory, path: Path, base: Path) -> FrameNames:
    """Return the images of `path`, which is a directory, an image or an image list."""
    if path.is_dir():
        return {image: get_frame_name(image, path) for image in directory.list_images(path)}
    if get_suffix(path) in IMAGE_SUFFIXES:
        return {path: get_frame_name(path, base)}
    images = directory.resolve_references(filter(None, read_lines(path)), path, path.parent, base)
    return {image: get_frame_name(image, path.parent) for image in images}


def _group_images_by_directory(directory: DatasetDirectory, base: Path) -> dict[str, FrameNames]:
    """Return the images below `base` by split, inferred from their directory names."""
    paths = directory.list_images(base)
    splits = {path: infer_directory_split(base, path.parent) for path in paths}
    return {
        split: {image: get_frame_name(image, base) for image in images}
        for split, images in layout.group_by_split(splits).items()
    }


def _collect_described_images(
    directory: DatasetDirectory, description: YoloDescription, notes: list[str]
) -> dict[str, FrameNames]:
    """Return the images that `description` assigns to each split, appending to `notes`."""
    images: dict[str, FrameNames] = defaultdict(dict)
    for split, entries in description.entries.items():
        for reference, path in entries.items():
            if path and path.is_dir() and split == "train":  # it may contain val/ and test/
                for nested_split, names in _group_images_by_directory(directory, path).items():
                    images[nested_split] |= names
                    if nested_split != "train":
                        notes.append(f"The {nested_split} directory in {path} is a separate split.")
            elif path:
                images[split] |= _collect_images(directory, path, description.base)
            elif split == "train":
                raise LifelaneError(
                    f"{description.path}: the `train` path {reference} is not in {directory.root}. "
                    "Correct it, or pass a directory that also contains the images to --data."
                )
            else:  # export tools list every split, even an empty one
                notes.append(f"{description.path.name}: {split} path {reference} does not exist.")
    return images


def _list_label_directories(directory: DatasetDirectory, image_directory: Path) -> list[Path]:
    """Return the directories that may have the label files of `image_directory`, by priority.

    As in Ultralytics, the last `images` in the path is replaced by `labels`. The fallbacks are the
    image's directory, then `annotations`.
    """
    parents = list(image_directory.relative_to(directory.root).parts)
    candidates = [parents]
    for dirnames in ({"images", "jpegimages"}, IMAGE_DIRNAMES):
        if indices := [index for index, part in enumerate(parents) if part.lower() in dirnames]:
            head, tail = parents[: indices[-1]], parents[indices[-1] + 1 :]
            candidates = [[*head, "labels", *tail], parents, [*head, "annotations", *tail]]
            break
    return [directory.find_path("/".join(parts), directory.root) for parts in candidates]


def _match_label_files(
    directory: DatasetDirectory, images: FrameNames, split: str, dataset: AnnotatedDataset
) -> dict[Frame, Path]:
    """Return the label file of each frame that has one, and count the rest in `dataset`."""
    label_files, missing_images = {}, []
    list_label_directories = cache(partial(_list_label_directories, directory))
    for image, name in images.items():
        parents = list_label_directories(image.parent)
        if not os.path.exists(image):
            missing_images.append(image)
        elif label_path := directory.find_sidecar(image, ".txt", parents):
            label_files[Frame(image, name).set_subdirectory(posixpath.dirname(name))] = label_path
        else:
            dataset.drop_counts[REASON_NO_LABEL_FILE] += 1
    if split == "test":
        dataset.drop_counts[REASON_MISSING_TEST_IMAGE] += len(missing_images)
        return label_files
    raise_image_errors([f"{image} {MISSING_IMAGE_REASON}" for image in missing_images])
    if images and not label_files:
        image = next(iter(images))
        expected_path = list_label_directories(image.parent)[0] / f"{image.stem}.txt"
        raise LifelaneError(
            f"no {split} image has a label file. Add them, such as {expected_path}."
        )
    return label_files


def read_dataset(
    directory: DatasetDirectory, params: DataParams, scratch_directory: Path
) -> AnnotatedDataset:
    """Read the label files. The splits come from the description, image lists or directories."""
    path = directory.resolve_parameter(params.description or "data.yaml")
    if not path.is_file():
        raise layout.DatasetNotFoundError(
            f"{path} does not exist. Set data.description to the dataset's YAML file."
        )
    description = read_description(directory, path)
    dataset = AnnotatedDataset(class_lists=[list(description.class_names.values())])
    if description.entries:
        images = _collect_described_images(directory, description, dataset.notes)
    elif list_paths := find_split_lists(directory, directory.layout_root):
        images = {
            split: _collect_images(directory, list_path, directory.layout_root)
            for split, list_path in list_paths.items()
        }
    else:
        images = _group_images_by_directory(directory, directory.root)
    label_files = {
        split: _match_label_files(directory, images[split], split, dataset) for split in images
    }
    for split, files in label_files.items():
        dataset.record_frames(split, files)
    label_paths = {label_path for files in label_files.values() for label_path in files.values()}
    validate_class_lists(directory, label_paths, description.class_names, path)
    read_label_files(label_files, description.class_names, description.has_keypoints, dataset, path)
    return dataset


def _has_label_files(directory: DatasetDirectory) -> bool:
    """Return whether a text file named after an image has a label row, unlike a caption file."""
    headers = (read_text_prefix(path, 200) for path in list_sidecar_files(directory, {".txt"}))
    return any(LABEL_ROW_PATTERN.search(text) and not identify_format(text) for text in headers)


def detect_paths(directory: DatasetDirectory, selected_file: Path | None) -> Params | None:
    """Return the description file, which is `selected_file` if that is given."""
    if not selected_file and not _has_label_files(directory):
        return None
    if path := selected_file or find_description(directory):
        return {"description": path}
    raise layout.AmbiguousLayoutError(
        f"{directory.root} has YOLO label files, but no class names. "
        "Add a classes.txt with one class name per line."
    )
