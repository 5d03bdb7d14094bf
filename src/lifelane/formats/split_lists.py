"""Text files that list the images of a split, such as train.txt."""

import posixpath
from collections import defaultdict
from collections.abc import Container
from pathlib import Path

from lifelane.common.names import casefold_name
from lifelane.formats.directory import DatasetDirectory, split_reference
from lifelane.formats.layout import AmbiguousLayoutError, select_candidate
from lifelane.formats.naming import ALL_SPLIT_ALIASES, IMAGE_SUFFIXES, SPLIT_ALIASES


def find_split_lists(directory: DatasetDirectory, parent: Path) -> dict[str, Path]:
    """Return the image lists in `parent`, such as val.txt, by split; {} if train has none."""
    text_files = directory.list_files({".txt"}, parent)
    if not text_files:
        return {}
    image_stems = {casefold_name(image.stem) for image in directory.list_images()}
    candidates: dict[str, list[Path]] = defaultdict(list)
    combined_lists = {}
    for path in text_files:
        stem = casefold_name(path.stem)
        if path.parent != parent or stem in image_stems:  # train.txt may be train.jpg's label file
            continue
        if split := ALL_SPLIT_ALIASES.get(stem.removesuffix("_list")):
            candidates[split].append(path)
        elif stem in ("trainval", "default"):
            combined_lists[stem] = path
    if "train" not in candidates and combined_lists:
        candidates["train"] = [combined_lists.get("trainval") or combined_lists["default"]]
    if "train" not in candidates:
        directory.unused_paths += [path for paths in candidates.values() for path in paths]
        return {}
    return {split: _select_list(directory, paths, split) for split, paths in candidates.items()}


def _select_list(directory: DatasetDirectory, candidates: list[Path], split: str) -> Path:
    default = directory.find_path(f"{split}.txt", candidates[0].parent)
    if len(candidates) > 1 and default not in candidates:
        raise AmbiguousLayoutError(
            f"the image list for {split} is ambiguous: the candidates are {candidates[0]} and "
            f"{candidates[1]}. Rename the intended one to {split}.txt."
        )
    return select_candidate(directory, candidates, split, default)


def find_class_lists(directory: DatasetDirectory, parent: Path) -> dict[str, list[Path]]:
    """Return the lists named <class>_<split>.txt by split, if `parent` has no other split lists."""
    paths = defaultdict(list)
    if parent.name.lower() == "main" and not directory.find_path("train.txt", parent).exists():
        for path in directory.list_files({".txt"}, parent):
            class_name, _, suffix = casefold_name(path.stem).rpartition("_")
            if class_name and suffix in SPLIT_ALIASES:
                paths[SPLIT_ALIASES[suffix]].append(path)
    return paths if "train" in paths else {}


def match_list_line(line: str, keys: Container[str]) -> str:
    """Return the key that a `line` of an image list refers to, or `line` if none matches.

    The line is a name or a path, which may contain spaces and be followed by more columns.
    """
    for reference in (line, line.rsplit(maxsplit=1)[0], line.split()[0]):
        parts = split_reference(casefold_name(reference))
        for start in range(len(parts)):
            name = "/".join(parts[start:])
            stem, suffix = posixpath.splitext(name)
            key = stem if suffix in IMAGE_SUFFIXES else name
            if key in keys:
                return key
    return line
