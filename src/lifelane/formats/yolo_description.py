"""The description file of a YOLO dataset: a YAML file, darknet's obj.data, or a class list."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lifelane.common.documents import read_lines, read_yaml_strings
from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name
from lifelane.formats.class_names import (
    ClassNames,
    find_class_list,
    parse_class_names,
    read_class_names,
)
from lifelane.formats.directory import DatasetDirectory, split_reference
from lifelane.formats.layout import select_candidate
from lifelane.formats.naming import SPLIT_ALIASES, find_split_word, get_suffix
from lifelane.shards.format import SPLITS

DESCRIPTION_SUFFIXES = {".yaml", ".yml", ".data"}
NULL_VALUES = ("", "~", "null", "none")


@dataclass
class YoloDescription:
    """A parsed description file.

    Attributes:
        path: The description file.
        class_names: The class names by index.
        base: The directory to which the paths in the file are relative.
        entries: For each split, the resolved path (None if missing) of each listed reference.
        has_keypoints: Whether the file declares pose labels.
    """

    path: Path
    class_names: ClassNames
    base: Path
    entries: dict[str, dict[str, Path | None]] = field(default_factory=dict)
    has_keypoints: bool = False


def _read_fields(path: Path) -> dict[str, Any]:
    """Return the top-level fields, with casefolded keys and canonical split names."""
    if get_suffix(path) == ".data":
        pairs = (line.partition("=") for line in read_lines(path))
        document = {key: value.strip() for key, _, value in pairs}
    else:
        document = read_yaml_strings(path)
    if not isinstance(document, dict):
        return {}
    fields = {casefold_name(key): value for key, value in document.items()}
    return {SPLIT_ALIASES.get(key, key): value for key, value in fields.items()}


def _get_references(fields: dict[str, Any], key: str, path: Path) -> list[str]:
    """Return the non-null paths in `fields[key]`, which is a string or a list of strings."""
    value = fields.get(key, "")
    references = value if isinstance(value, list) else [value]
    if not all(isinstance(reference, str) for reference in references):
        raise LifelaneError(f"{path}: invalid value for `{key}`. Write a path or a list of paths.")
    return [reference for reference in references if casefold_name(reference) not in NULL_VALUES]


def _resolve_class_names(
    directory: DatasetDirectory, fields: dict[str, Any], path: Path
) -> ClassNames:
    names, class_count = fields.get("names"), fields.get("nc")
    if names and isinstance(names, str):
        list_path = directory.resolve_reference(names, path.parent, directory.layout_root)
        if not os.path.isfile(list_path):
            raise LifelaneError(
                f"{path}: `names` is {names[:60]!r}, which is not a file. Set it to a list of "
                "class names, or to the path of a class list."
            )
        return read_class_names(list_path)
    if names:
        return parse_class_names(names, path)
    if isinstance(class_count, str) and class_count.isdecimal() and len(class_count) <= 6:
        return {index: f"class_{index}" for index in range(int(class_count))}  # as in Ultralytics
    raise LifelaneError(f"{path} has no `names`. Add it, with a list of the class names.")


def _resolve_entry(
    directory: DatasetDirectory, reference: str, base: Path, split: str
) -> Path | None:
    """Return the path for `reference`, or None if missing. `val` and `valid` are equivalent."""
    variants = [re.sub(r"\bval(id)?\b", alias, reference) for alias in ("val", "valid")]
    # A missing ../valid/images must not resolve to the `images` directory of the whole dataset.
    trailing_parts = split_reference(reference)[-2:]
    requires_split_name = split != "train" and split in map(find_split_word, trailing_parts)
    for variant in (reference, *variants):
        path = directory.resolve_reference(variant, base)
        has_split_name = split in map(find_split_word, path.relative_to(directory.root).parts)
        if os.path.exists(path) and (has_split_name or not requires_split_name):
            return path
    return None


def _find_base(directory: DatasetDirectory, fields: dict[str, Any], path: Path) -> Path:
    """Return the directory to which the split paths in `fields` are relative.

    The `path` field has priority, as in Ultralytics, unless it refers to another machine.
    """
    bases = [path.parent, directory.layout_root]
    for reference in _get_references(fields, "path", path):
        declared = directory.resolve_reference(reference, path.parent, directory.layout_root)
        if os.path.isdir(declared):
            bases.insert(0, declared)
        elif declared.parent not in (*bases, directory.root):
            raise LifelaneError(f"{declared} does not exist. Correct `path` in {path}.")
    if train_references := _get_references(fields, "train", path):
        for base in bases:
            if _resolve_entry(directory, train_references[0], base, "train"):
                return base
    return bases[0]


def find_dataset_root(description_path: Path) -> Path:
    """Return the description file's directory, or its parent if the file has `path: ..`."""
    if get_suffix(description_path) in DESCRIPTION_SUFFIXES:
        references = _get_references(_read_fields(description_path), "path", description_path)
        if any(split_reference(reference) == [".."] for reference in references):
            return description_path.parent.parent
    return description_path.parent


def read_description(directory: DatasetDirectory, path: Path) -> YoloDescription:
    """Read the description file `path`, and resolve its paths within `directory`."""
    if get_suffix(path) not in DESCRIPTION_SUFFIXES:
        return YoloDescription(path, read_class_names(path), path.parent)
    fields = _read_fields(path)
    base = _find_base(directory, fields, path)
    entries = {}
    for split in SPLITS:
        if references := _get_references(fields, split, path):
            entries[split] = {
                reference: _resolve_entry(directory, reference, base, split)
                for reference in references
            }
    if len(entries) == 1:  # CVAT exports a task's only subset under its original name
        entries = {"train": entries.popitem()[1]}
    class_names = _resolve_class_names(directory, fields, path)
    return YoloDescription(path, class_names, base, entries, has_keypoints="kpt_shape" in fields)


def find_description(directory: DatasetDirectory) -> Path | None:
    """Return the dataset's description file, or else its class list.

    The directory may also contain model and run settings, or descriptions of other datasets, so a
    description whose training images exist has priority.
    """
    with_images: list[Path] = []
    without_images: list[Path] = []
    errors = []
    for path in directory.list_files(DESCRIPTION_SUFFIXES):
        try:
            fields = _read_fields(path)
            if "names" in fields or {"nc", "train"} <= fields.keys():
                train_entries = read_description(directory, path).entries.get("train", {})
                group = with_images if any(train_entries.values()) else without_images
                group.append(path)
        except LifelaneError as error:
            errors.append(error)
    # An export may include both an Ultralytics YAML file and darknet's obj.data.
    yaml_paths = [path for path in with_images if get_suffix(path) != ".data"]
    if candidates := yaml_paths or with_images or without_images:
        default = directory.resolve_parameter("data.yaml")
        return select_candidate(directory, candidates, "data.description", default)
    if errors:
        raise errors[0]
    return find_class_list(directory)
