"""The reader for whole images in one directory per class (`data.source: folders`)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from lifelane.common.config import Params
from lifelane.common.names import casefold_name, normalize_name
from lifelane.formats.annotations import (
    REASON_NO_LABEL,
    AnnotatedDataset,
    Annotation,
    hash_file_name,
)
from lifelane.formats.class_level import (
    PathParts,
    find_candidate_levels,
    get_level_names,
    is_class_innermost,
)
from lifelane.formats.directory import DatasetDirectory, get_frame_name, normalize_path
from lifelane.formats.layout import (
    AmbiguousLayoutError,
    DatasetNotFoundError,
    resolve_split_paths,
    select_candidate,
)
from lifelane.formats.naming import (
    ALL_SPLIT_ALIASES,
    LABEL_DIRNAMES,
    SPLIT_ALIASES,
    extract_words,
    find_split_word,
    get_innermost_split,
    is_layout_name,
    is_unlabeled_name,
    parse_split_name,
)
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

EXPECTED_FILES = "class directories"
SPLIT_PARAMETERS: tuple[str, ...] = ("images",)

RESERVED_NAMES = {"images", "jpegimages", "annotations", "val", "validation", "test", "testing"}


class _ClassPath(NamedTuple):
    """The parsed directory path of an image."""

    wrappers: PathParts
    parts: PathParts  # the directories below the wrappers, without layout names
    split: str | None

    def extract_label(self, level: int) -> tuple[str, str]:
        """Return the class name at `level` (0 is innermost), and the path of the other names."""
        names = [*self.wrappers, *self.parts]
        is_outer_level = 0 < level < len(self.parts)
        label = names.pop(len(self.wrappers) + level - 1 if is_outer_level else -1)
        return label, "/".join(names)


class _ImageFile(NamedTuple):
    path: Path
    name: str
    split: str
    class_path: _ClassPath | None


def _is_layout_directory(directory: DatasetDirectory, path: Path) -> bool:
    """Return whether `path` is part of the layout rather than a class, judging by its siblings.

    `train` is a class next to `bus` and `car`, but not alone or next to `val`. `labels` is a class
    next to any ordinary class, unless `images` is present too.
    """
    if not is_layout_name(path.name):
        return False
    if casefold_name(path.name) in RESERVED_NAMES:
        return True
    siblings = directory.list_subdirectories(path.parent)
    layout_count = sum(map(is_layout_name, siblings))
    if layout_count == len(siblings) or (layout_count > 1 and directory.list_subdirectories(path)):
        return True
    has_reserved_sibling = not RESERVED_NAMES.isdisjoint(map(casefold_name, siblings))
    # `training` and `dev` may be classes, but `training` and `valid` are splits.
    split_count = sum(not extract_words(name).isdisjoint(SPLIT_ALIASES) for name in siblings)
    is_split = bool(parse_split_name(path.name)) and split_count > 1
    return layout_count > len(siblings) / 2 and (has_reserved_sibling or is_split)


def _parse_class_path(directory: DatasetDirectory, base: Path, parent: Path) -> _ClassPath | None:
    """Parse the path from `base` to `parent`. Return None if it has no class or contains masks."""
    layout_names: list[str] = []
    other_names: list[str] = []
    path = base
    for name in parent.relative_to(base).parts:
        path /= name
        if _is_layout_directory(directory, path):
            layout_names.append(name)
        else:
            other_names.append(normalize_name(name))
    wrapper_count = len(directory.wrappers) - 1 if base == directory.root else 0
    has_only_wrappers = layout_names and len(other_names) <= wrapper_count
    is_label_directory = any(casefold_name(name) in LABEL_DIRNAMES for name in layout_names)
    if not other_names or has_only_wrappers or is_label_directory:
        return None
    split = get_innermost_split(map(parse_split_name, layout_names))
    return _ClassPath(tuple(other_names[:wrapper_count]), tuple(other_names[wrapper_count:]), split)


def _iter_images(directory: DatasetDirectory, params: DataParams) -> Iterator[_ImageFile]:
    split_paths = resolve_split_paths(directory, params, "images")
    for split, split_path in split_paths.items():
        base = directory.get_naming_base(split_path)
        parse_parent = cache(partial(_parse_class_path, directory, base))
        nested_splits = [other for other in split_paths.values() if split_path in other.parents]
        for path in directory.list_images(base):
            if any(map(path.is_relative_to, nested_splits)):
                continue
            class_path = parse_parent(path.parent)
            # Within train, a nested split name takes priority, as in cat/val/.
            override = class_path.split if class_path and split == "train" else None
            name = "/".join(map(normalize_path, path.parts[len(base.parts) :]))
            yield _ImageFile(path, name, override or split, class_path)


def _collect_paths(images: Iterable[_ImageFile]) -> tuple[set[PathParts], set[PathParts]]:
    """Return the distinct class paths of train and of val. Test images are often unlabeled."""
    paths: dict[str, set[PathParts]] = defaultdict(set)
    for image in images:
        if image.class_path and image.class_path.parts:
            paths[image.split].add(image.class_path.parts)
    return paths["train"], paths["val"]


def detect_class_level(directory: DatasetDirectory, params: DataParams) -> int:
    """Return the class level that the layout implies, or `params.class_level` if it allows several.

    Raises:
        AmbiguousLayoutError: If several levels are possible, and `params.class_level` is not one.
    """
    train_paths, val_paths = _collect_paths(_iter_images(directory, params))
    paths = train_paths | val_paths
    levels = find_candidate_levels(train_paths, val_paths, directory.known_classes)
    if len(levels) == 1:
        return 0 if is_class_innermost(paths, levels) else levels[0]
    if params.class_level in levels:
        return params.class_level
    options = []
    for level in levels:
        examples = sorted(get_level_names(paths, level))[:3]
        options.append(f"{', '.join(examples)} (level {level})")
    raise AmbiguousLayoutError(
        f"{directory.root}: the classes could be {' or '.join(options)}. "
        "Set data.class_level in params.yaml to the intended level, and run the command again."
    )


def read_dataset(
    directory: DatasetDirectory, params: DataParams, scratch_directory: Path
) -> AnnotatedDataset:
    """Label each image with its directory name at `params.class_level`."""
    dataset = AnnotatedDataset()
    images = list(_iter_images(directory, params))
    train_paths, val_paths = _collect_paths(images)
    levels = find_candidate_levels(train_paths, val_paths, directory.known_classes)
    if not params.class_level and not is_class_innermost(train_paths | val_paths, levels):
        dataset.notes.append(
            "Each image's class is its parent directory. Set data.class_level to use another level."
        )
    for split_path in resolve_split_paths(directory, params, "images").values():
        base = directory.get_naming_base(split_path)
        other_file_count = len(directory.list_all_files(base)) - len(directory.list_images(base))
        dataset.drop_counts["file that is not an image"] += other_file_count
    skipped_directories = set()
    labels_by_parent: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for path, name, split, class_path in images:
        if class_path:
            label, subdirectory = class_path.extract_label(params.class_level)
            if is_unlabeled_name(label):
                dataset.drop_counts[REASON_NO_LABEL] += 1
                continue
            labels_by_parent[split, subdirectory][label] = None
            frame = Frame(path, name).set_subdirectory(subdirectory)
            dataset.splits[split].append(Annotation(frame, label))
        else:
            dataset.drop_counts["image outside the class directories"] += 1
            skipped_directories.add(get_frame_name(path.parent, directory.root))
    dataset.class_lists = list(map(list, labels_by_parent.values()))
    if skipped_directories:
        examples = ", ".join(sorted(skipped_directories)[:10])
        labels = set().union(*dataset.class_lists)
        if len(labels) == 1 and not directory.known_classes:
            raise DatasetNotFoundError(
                f"{directory.root}: only {labels.pop()!r} is read as a class, and {examples} as "
                "part of the layout. Rename the directories that are classes, and remove the rest."
            )
        dataset.notes.append(f"Skipped the images in directories that are not classes: {examples}.")
    if not dataset.splits["train"]:
        raise DatasetNotFoundError(
            f"{directory.root} has no training image in a class directory. "
            "Move each image to a directory named after its class."
        )
    for annotations in dataset.splits.values():
        # Shuffle: in name order, a single pass would see the classes one after another.
        annotations.sort(key=lambda item: hash_file_name(item.frame.name, "order"))
    return dataset


def _compute_image_depth(directory: DatasetDirectory, path: Path) -> int:
    """Return the number of directories between `path` and its least nested image."""
    depths = (len(image.parent.parts) - len(path.parts) for image in directory.list_images(path))
    return min(depths, default=0)


def _is_train_split(
    directory: DatasetDirectory, path: Path, eval_paths: list[Path], other_paths: list[Path]
) -> bool:
    """Return whether `path`, whose name contains `train`, is a split rather than a class."""
    child_names = {casefold_name(name) for name in directory.list_subdirectories(path)}
    depth = _compute_image_depth(directory, path)
    if child_names <= RESERVED_NAMES | LABEL_DIRNAMES and depth < 2:
        return False
    qualifiers = extract_words(path.name) - ALL_SPLIT_ALIASES.keys()  # pairs seg_train and seg_test
    for eval_path in eval_paths:
        if extract_words(eval_path.name) - ALL_SPLIT_ALIASES.keys() == qualifiers:
            return True
    other_depths = [_compute_image_depth(directory, other) for other in other_paths]
    # A single sibling of train/<class>/ is more often a hold-out set than a second class.
    return other_depths.count(depth) <= (1 if depth and parse_split_name(path.name) else 0)


def detect_paths(directory: DatasetDirectory, selected_file: Path | None) -> Params | None:
    """Return the split directories that contain class directories, or else the root as train."""
    for base in directory.wrappers:
        candidates, other_paths = defaultdict(list), []
        for name in directory.list_subdirectories(base):
            path = directory.find_path(name, base)
            if split := find_split_word(name):
                candidates[split].append(path)
            elif directory.list_images(path):
                other_paths.append(path)
        train_paths = candidates.get("train", [])
        eval_paths = candidates.get("val", []) + candidates.get("test", [])
        if any(_is_train_split(directory, path, eval_paths, other_paths) for path in train_paths):
            directory.unused_paths += other_paths
            images = {}
            for split, paths in candidates.items():
                default = directory.resolve_parameter(split)
                images[split] = select_candidate(directory, paths, f"data.images.{split}", default)
            return {"images": images}
    parents = {image.parent for image in directory.list_images()}
    has_classes = any(_parse_class_path(directory, directory.root, parent) for parent in parents)
    return {"images": {"train": directory.root}} if has_classes else None
