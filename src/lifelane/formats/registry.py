"""The registry of dataset readers, and the entry points for detecting and reading a dataset."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from lifelane.common.config import Params
from lifelane.common.errors import LifelaneError, sanitize_text
from lifelane.formats import (
    class_directories,
    coco,
    csv_labels,
    cvat,
    labelme,
    soda10m,
    tar_shards,
    voc,
    yolo,
)
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.directory import DatasetDirectory
from lifelane.formats.layout import AmbiguousLayoutError, DatasetNotFoundError
from lifelane.formats.naming import get_suffix, parse_split_name
from lifelane.formats.unsupported import describe_unsupported_annotations
from lifelane.formats.yolo_description import find_dataset_root
from lifelane.shards.params import DataParams

LAYOUT_PARAMETERS = {"annotations", "images", "description"}


class DatasetReader(Protocol):
    """The interface that the module of each format implements.

    Attributes:
        EXPECTED_FILES: What `detect_paths` searches for, as a phrase for error messages.
        SPLIT_PARAMETERS: The keys of `data` that give this format one path per split.
    """

    EXPECTED_FILES: str
    SPLIT_PARAMETERS: tuple[str, ...]

    def detect_paths(
        self, directory: DatasetDirectory, selected_file: Path | None
    ) -> Params | None:
        """Detect the layout of a dataset.

        Args:
            directory: The dataset.
            selected_file: The annotation or description file that the user passed, if any.

        Returns:
            The paths for some of `LAYOUT_PARAMETERS`, or None if no file has this format.

        Raises:
            AmbiguousLayoutError: If the files do not determine exactly one layout.
        """

    def read_dataset(
        self, directory: DatasetDirectory, params: DataParams, scratch_directory: Path
    ) -> AnnotatedDataset:
        """Read the annotations at the paths in `params`.

        Args:
            directory: The dataset.
            params: The `data` section, with the layout parameters set.
            scratch_directory: An empty directory for images that must be extracted.

        Raises:
            DatasetNotFoundError: If the files that `params` refers to are missing.
            LifelaneError: If a file is invalid.
        """


# Keyed by `data.source`. SODA10M has a fixed layout, so it takes no part in detection.
READERS: dict[str, DatasetReader] = {
    "coco": coco,
    "yolo": yolo,
    "voc": voc,
    "cvat": cvat,
    "labelme": labelme,
    "csv": csv_labels,
    "folders": class_directories,
    "webdataset": tar_shards,
}
# These have priority in detection: any dataset has directories of images, and may sit next to a
# table of metadata or the tar archive it was extracted from.
ANNOTATION_FORMATS = ("coco", "yolo", "voc", "cvat", "labelme")
FORMAT_BY_SUFFIX = {".json": "coco", ".xml": "cvat"} | dict.fromkeys(csv_labels.SUFFIXES, "csv")


def detect_formats(directory: DatasetDirectory) -> list[str]:
    """Return the matching formats of the highest priority."""
    if matches := [name for name in ANNOTATION_FORMATS if _contains_format(directory, name)]:
        return matches
    has_boxes, has_new_labels = csv_labels.inspect_label_tables(directory)
    if has_new_labels:
        return ["csv"]
    matches = ["csv"] if has_boxes else []
    if _contains_format(directory, "folders"):
        matches.append("folders")
    return matches or (["webdataset"] if _contains_format(directory, "webdataset") else [])


def infer_file_format(path: Path) -> str:
    """Return the format of a dataset that is given by its annotation or description file."""
    return FORMAT_BY_SUFFIX.get(get_suffix(path), "yolo")


def detect_layout(
    format_name: str, data_path: Path, class_level: int = 0, known_classes: Sequence[str] = ()
) -> Params:
    """Return the `data` parameters of a dataset, and print rejected candidates to stderr.

    Args:
        format_name: The value of `data.source`.
        data_path: The dataset's directory, its annotation file or its YOLO description file.
        class_level: The directory level of the classes, used if the layout is ambiguous.
        known_classes: The class names of earlier exports. A directory with such a name is a class.

    Raises:
        LifelaneError: If the dataset is missing, has another format or is ambiguous.
    """
    if format_name == "soda10m":
        return {"source": format_name, "root": str(soda10m.find_labeled_directory(data_path))}
    root, selected_file = data_path, None
    if data_path.is_file() and format_name == "yolo":
        root, selected_file = find_dataset_root(data_path), data_path
    elif data_path.is_file() and format_name in FORMAT_BY_SUFFIX.values():
        root, selected_file = data_path.parent, data_path
        if root.name.lower() == "annotations" or parse_split_name(root.name):
            root = root.parent
    if not root.is_dir():
        raise LifelaneError(f"{data_path} is not a directory. Pass the dataset's root to --data.")
    directory = DatasetDirectory(root, known_classes)
    layout = _detect_layout_params(directory, format_name, selected_file)
    for note in _describe_unused_paths(directory):
        print(note, file=sys.stderr)
    if format_name == "folders":
        _validate_no_annotation_files(directory)
        params = DataParams(**layout, class_level=class_level)
        layout["class_level"] = class_directories.detect_class_level(directory, params)
    return {"source": format_name, "root": str(root)} | layout


def detect_export_layout(
    data_path: Path, previous_format: str, known_classes: Sequence[str], class_level: int = 0
) -> Params:
    """Detect the format of an export, preferring `previous_format`, and call `detect_layout`."""
    if data_path.is_file():
        matches = [infer_file_format(data_path)]
    elif not data_path.is_dir():
        matches = []
    else:
        if previous_format == "soda10m":
            with suppress(LifelaneError):
                return detect_layout(previous_format, data_path)
        directory = DatasetDirectory(data_path, known_classes)
        matches = detect_formats(directory)
        if matches == ["folders"] and previous_format != "folders":
            has_table = previous_format == "csv" and _contains_format(directory, "csv")
            if has_table or describe_unsupported_annotations(directory):
                matches = []
    if len(matches) > 1 and previous_format not in matches:
        raise LifelaneError(
            f"{data_path} has annotations in the formats {' and '.join(matches)}. "
            "Remove all but one, or pass the annotation or description file to --data."
        )
    format_name = matches[0] if len(matches) == 1 else previous_format
    return detect_layout(format_name, data_path, class_level, known_classes)


def has_explicit_layout(params: DataParams) -> bool:
    """Return whether any of `LAYOUT_PARAMETERS` differs from its default."""
    return any(getattr(params, key) != getattr(DataParams(), key) for key in LAYOUT_PARAMETERS)


def read_dataset(
    params: DataParams,
    scratch_directory: Path,
    for_challenge: bool = False,
    known_classes: Sequence[str] = (),
) -> AnnotatedDataset:
    """Return the annotations of the dataset in `params`, before cleaning.

    Args:
        params: The `data` section.
        scratch_directory: An empty directory for extracted frames. It must outlive the result.
        for_challenge: Whether the annotations must support `scenario.kind: challenge`.
        known_classes: The class names of earlier exports, as passed to `detect_layout`.

    Raises:
        LifelaneError: If the dataset is missing or invalid.
    """
    if params.source == "history":
        raise LifelaneError(
            f"{params.root} is a dataset history, but an export is required here. "
            "Set data.source and data.root to those of an export."
        )
    directory = DatasetDirectory(Path(params.root), known_classes)
    if params.source == "soda10m":
        return soda10m.read_dataset(directory, for_challenge)
    if for_challenge:
        raise soda10m.make_challenge_source_error(params.source)
    if _needs_detection(directory, params):
        params = DataParams(**params.model_dump() | _detect_layout_params(directory, params.source))
    try:
        dataset = READERS[params.source].read_dataset(directory, params, scratch_directory)
    except DatasetNotFoundError as error:
        raise LifelaneError(
            f"{error} {_suggest_format(directory, params.source)}".strip()
        ) from None
    dataset.notes += _describe_unused_paths(directory)
    if params.source == "folders" and len({item.label for item in dataset.iter_annotations()}) == 1:
        _validate_no_annotation_files(directory)
    return dataset


def _needs_detection(directory: DatasetDirectory, params: DataParams) -> bool:
    """Return whether the layout parameters are unset, and the format's default file is missing."""
    if has_explicit_layout(params):
        return False
    default_file = {"coco": "train.json", "yolo": "data.yaml"}.get(params.source)
    return not (default_file and directory.resolve_parameter(default_file).exists())


def _detect_layout_params(
    directory: DatasetDirectory, format_name: str, selected_file: Path | None = None
) -> Params:
    """Detect the layout, and return it as values for `LAYOUT_PARAMETERS`."""
    reader = READERS[format_name]
    paths = reader.detect_paths(directory, selected_file)
    if paths is None:
        remedy = _suggest_format(directory, format_name) or "Check the path."
        raise LifelaneError(f"{directory.root} contains no {reader.EXPECTED_FILES}. {remedy}")
    layout = DataParams().model_dump(include=LAYOUT_PARAMETERS)
    if description := paths.pop("description", None):
        layout["description"] = directory.format_parameter(description)
    has_default_paths = format_name in ("coco", "folders", "webdataset")
    for key, split_paths in paths.items():
        for split, default in layout[key].items():
            # An undetected split keeps its default if that path is free, so it can be added later.
            if split in split_paths:
                layout[key][split] = directory.format_parameter(split_paths[split])
            elif not has_default_paths or directory.resolve_parameter(default).exists():
                layout[key][split] = ""
    return layout


def _contains_format(directory: DatasetDirectory, format_name: str) -> bool:
    try:
        return READERS[format_name].detect_paths(directory, None) is not None
    except LifelaneError as error:
        return isinstance(error, AmbiguousLayoutError)


def _suggest_format(directory: DatasetDirectory, format_name: str) -> str:
    """Return a hint if the dataset has a format other than `format_name`, and otherwise ""."""
    matches = detect_formats(directory)
    if format_name in matches:
        return ""
    if matches in ([], ["folders"]) and (hint := describe_unsupported_annotations(directory)):
        return hint
    if matches == ["folders"]:
        names = sorted({image.parent.name for image in directory.list_images()})[:3]
        return f"If directories such as {', '.join(names)} are classes, run `lifelane use folders`."
    return _describe_matches(matches)


def _describe_matches(matches: list[str]) -> str:
    if not matches:
        return ""
    return f"The detected format is {' or '.join(matches)}: run `lifelane use {matches[0]}`."


def _validate_no_annotation_files(directory: DatasetDirectory) -> None:
    """Prevent directories of annotated frames, such as batch1, from being read as classes."""
    matches = detect_formats(directory)
    if matches and "folders" not in matches:
        raise LifelaneError(
            f"{directory.root} has annotation files, which data.source `folders` ignores. "
            f"{_describe_matches(matches)}"
        )


def _describe_unused_paths(directory: DatasetDirectory) -> list[str]:
    paths = ", ".join(map(str, sorted(set(directory.unused_paths))))
    return [sanitize_text(f"Not used: {paths}.")] if paths else []
