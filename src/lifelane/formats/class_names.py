"""Files that map class indices to class names, such as classes.txt."""

import reprlib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from lifelane.common.documents import read_json, read_lines
from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name, normalize_name
from lifelane.formats.directory import DatasetDirectory
from lifelane.formats.layout import require_single_candidate
from lifelane.formats.naming import get_suffix

ClassNames = dict[int, str]
CLASS_LIST_STEMS = {"classes", "classnames", "class_names", "labels", "names"}


def parse_class_names(value: Any, path: Path) -> ClassNames:
    """Parse a list of names, or an index-to-name or name-to-index mapping, read from `path`."""
    names = dict(enumerate(value)) if isinstance(value, list) else value
    if isinstance(names, dict) and not all(normalize_name(key).isdecimal() for key in names):
        inverted = {str(index): name for name, index in names.items()}
        names = inverted if len(inverted) == len(names) else None
    if not isinstance(names, dict) or not all(
        normalize_name(index).isdecimal() and isinstance(name, str | int)
        for index, name in names.items()
    ):
        raise LifelaneError(
            f"{path}: invalid class names {reprlib.repr(value)}. Write a list, or a mapping of "
            "unique indices to names."
        )
    return {int(index): normalize_name(name) for index, name in names.items()}


def read_class_names(path: Path) -> ClassNames:
    """Read a JSON file, or a text file with one class name per line."""
    if get_suffix(path) == ".json":
        return parse_class_names(read_json(path, "Correct the class list."), path)
    if not (text := "\n".join(read_lines(path)).strip()):
        raise LifelaneError(f"{path} is empty. Write one class name per line.")
    return parse_class_names(text.split("\n"), path)


def validate_unique_names[Id](
    names: Mapping[Id, str], used_ids: Container[Id], source: object
) -> None:
    """Raise if two of `used_ids` have the same name in `names`, which would merge their classes."""
    first_ids: dict[str, Id] = {}
    for class_id, name in names.items():
        if name and class_id in used_ids and first_ids.setdefault(name, class_id) != class_id:
            raise LifelaneError(
                f"{source}: class ids {first_ids[name]} and {class_id} are both named {name!r}. "
                "Give each its own name; data.rename can merge them."
            )


def _has_class_list_stem(path: Path) -> bool:
    return casefold_name(path.stem) in CLASS_LIST_STEMS


def validate_class_lists(
    directory: DatasetDirectory, label_paths: set[Path], names: ClassNames, description_path: Path
) -> None:
    """Raise if a class list in a parent directory of `label_paths` contradicts `names`.

    Such a list records the indices that the label files were written with.
    """
    label_directories = {path.parent for path in label_paths}
    ancestors = label_directories.union(*(path.parents for path in label_directories))
    casefolded_names = {casefold_name(name) for name in names.values()}
    for path in directory.list_files({".txt", ".labels"}):
        is_class_list = get_suffix(path) == ".labels" or _has_class_list_stem(path)
        if not is_class_list or path.parent not in ancestors or path in label_paths:
            continue
        for index, name in read_class_names(path).items():
            key = casefold_name(name)
            if key in casefolded_names and key != casefold_name(names.get(index, "")):
                raise LifelaneError(
                    f"{path}: class {name!r} has index {index}, which conflicts with "
                    f"{description_path}. Remove the outdated list, or renumber the label files."
                )


def find_class_list(directory: DatasetDirectory) -> Path | None:
    """Return the dataset's class list, if any.

    Some tools write a copy per split, so files with equal names count as one candidate.
    """
    paths = directory.list_files({".names", ".labels"})
    paths += filter(_has_class_list_stem, directory.list_files({".txt", ".json"}))
    if not paths:
        return None
    paths_by_content: dict[tuple[tuple[int, str], ...], Path] = {}
    for path in sorted(paths, key=lambda path: len(path.parts)):
        paths_by_content.setdefault(tuple(read_class_names(path).items()), path)
    return require_single_candidate(paths_by_content.values(), "data.description")
