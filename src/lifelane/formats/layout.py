"""Layout detection and lookup of the layout parameters, shared by all readers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from os.path import commonpath, commonprefix
from pathlib import Path

from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name
from lifelane.formats.directory import DatasetDirectory, split_reference
from lifelane.formats.naming import (
    IMAGE_DIRNAMES,
    find_split_word,
    get_innermost_split,
    infer_directory_split,
    is_layout_name,
)
from lifelane.shards.format import SPLITS
from lifelane.shards.params import DataParams

DETECTION_SAMPLE_SIZE = 200  # enough file names to identify an image directory


class AmbiguousLayoutError(LifelaneError):
    """The files of a format are present, but they do not determine exactly one layout."""


class DatasetNotFoundError(LifelaneError):
    """The files that the parameters refer to are missing; the dataset may have another format."""


def require_single_candidate(candidates: Collection[Path], parameter: str) -> Path:
    """Return the only candidate for `parameter`; raise `AmbiguousLayoutError` if there are more."""
    paths = sorted(candidates)
    if len(paths) > 1:
        raise AmbiguousLayoutError(
            f"{parameter} is ambiguous: the candidates are {' and '.join(map(str, paths[:10]))}. "
            f"Pass the intended one or its directory to --data, or set {parameter} in params.yaml."
        )
    return paths[0]


def select_candidate(
    directory: DatasetDirectory, candidates: Collection[Path], parameter: str, default: Path
) -> Path:
    """Return `default` if it is among `candidates`, and otherwise the only candidate."""
    if default not in candidates:
        return require_single_candidate(candidates, parameter)
    directory.unused_paths += [path for path in candidates if path != default]
    return default


def infer_split(directory: DatasetDirectory, path: Path) -> str | None:
    """Return the innermost split that a component of `path` mentions."""
    parts = split_reference(directory.format_parameter(path))
    return get_innermost_split(map(find_split_word, parts))


def group_by_split(file_splits: Mapping[Path, str | None]) -> dict[str, list[Path]]:
    """Return the files of each split. Files without a split, or in the only one, go to train."""
    groups = defaultdict(list)
    for path, split in file_splits.items():
        groups[split or "train"].append(path)
    if len(groups) == 1:
        return {"train": list(file_splits)}
    if groups and "train" not in groups:
        raise AmbiguousLayoutError(
            f"{groups['val'][0]} and {groups['test'][0]} are both evaluation splits, and there is "
            "no training split. Add the training data, or rename one of them."
        )
    return dict(groups)


def find_layout_directory(
    directory: DatasetDirectory, files: Sequence[Path], parameter: str
) -> Path:
    """Return the one directory with a layout name (or the layout root) that contains `files`.

    Other subdirectories are skipped, because the dataset may gain more of them later.
    """
    ancestors = set()
    for parent in {path.parent for path in files}:
        while parent != directory.layout_root and not is_layout_name(parent.name):
            parent = parent.parent
        ancestors.add(parent)
    outermost = [path for path in ancestors if ancestors.isdisjoint(path.parents)]
    try:
        return require_single_candidate(outermost, parameter)
    except AmbiguousLayoutError as error:
        raise AmbiguousLayoutError(
            f"{error} To use all of them, make them subdirectories of one directory, and do the "
            "same for their images."
        ) from None


def find_common_directory(directory: DatasetDirectory, files: Iterable[Path]) -> Path:
    """Return the innermost directory with a layout name (or the layout root) above all `files`."""
    parents = {path.parent for path in files}
    parent = Path(commonpath(parents or [directory.layout_root]))
    while len(parent.parts) > len(directory.layout_root.parts) and not is_layout_name(parent.name):
        parent = parent.parent
    return parent


def select_split_files(
    directory: DatasetDirectory,
    paths: Collection[Path],
    selected_file: Path | None,
    description: str,
) -> dict[str, Path]:
    """Return the annotation file of each split among `paths`. `selected_file` becomes train.

    `description` names the kind of file in the error for a `selected_file` that is not in `paths`.
    """
    splits = {path: infer_split(directory, path) for path in paths}
    if selected_file:
        if selected_file not in paths:
            raise LifelaneError(f"{selected_file} is not a {description}. Check the path.")
        splits = {path: split for path, split in splits.items() if split in ("val", "test")}
        splits[selected_file] = "train"
    elif "train" in splits.values():  # ignore, for example, the unsplit file next to its splits
        directory.unused_paths += [path for path, split in splits.items() if not split]
        splits = {path: split for path, split in splits.items() if split}
    selected_paths = {}
    for split, candidates in group_by_split(splits).items():
        default = directory.resolve_parameter(split + candidates[0].suffix)
        parameter = f"data.annotations.{split}"
        selected_paths[split] = select_candidate(directory, candidates, parameter, default)
    return selected_paths


def make_missing_images_error(
    directory: DatasetDirectory, path: Path, reference: str
) -> AmbiguousLayoutError:
    return AmbiguousLayoutError(
        f"{path}: none of its images, such as {reference}, is in {directory.root}. "
        "Pass a directory that also contains the images to --data."
    )


def make_shared_label_file_error(label_path: Path, first: Path, second: Path) -> LifelaneError:
    return LifelaneError(
        f"{label_path} could belong to {first} or to {second}. Remove or rename the image that it "
        "does not annotate."
    )


def sample_evenly[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return at most `DETECTION_SAMPLE_SIZE` evenly spaced items."""
    return items[:: len(items) // DETECTION_SAMPLE_SIZE + 1]


def sample_matching_files(
    directory: DatasetDirectory, base: Path, suffix: str, is_match: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield some matching files from each directory below `base`. Opening all takes seconds."""
    paths_by_parent = defaultdict(list)
    for path in directory.list_files({suffix}, base):
        paths_by_parent[path.parent].append(path)
    for paths in paths_by_parent.values():
        sampled_paths = list(filter(is_match, sample_evenly(paths)))
        yield from sampled_paths or filter(is_match, paths)


def find_image_directory(
    directory: DatasetDirectory,
    references: Sequence[str],
    annotation_path: Path,
    split: str,
    get_key: Callable[[Path], str] = lambda image: image.name,
) -> Path | None:
    """Return the directory to which the image `references` are relative, or None if none match.

    Args:
        directory: The dataset.
        references: The image paths as the annotations spell them.
        annotation_path: The annotation file or directory that contains the references.
        split: The split of the annotations.
        get_key: Returns the part of an image's path that a reference's last component must equal.
    """
    images_by_key = defaultdict(list)
    for image in directory.list_images(directory.layout_root):
        images_by_key[casefold_name(get_key(image))].append(image)
    match_counts: Counter[Path] = Counter()  # matching path components, by candidate directory
    for reference in sample_evenly(references):
        key, *reference_parents = map(casefold_name, reversed(split_reference(reference)))
        for image in images_by_key[key]:
            parts = image.parent.relative_to(directory.layout_root).parts
            image_parents = [casefold_name(part) for part in reversed(parts)]
            shared_count = len(commonprefix([reference_parents, image_parents]))
            match_counts[image.parents[shared_count]] += 1 + shared_count

    expected_split = infer_split(directory, annotation_path) or split

    def rank_candidate(candidate: Path) -> tuple[int, ...]:
        candidate_split = infer_split(directory, candidate)
        parts = split_reference(directory.format_parameter(candidate))
        is_adjacent = candidate in (annotation_path, annotation_path.parent)
        is_conventional = is_adjacent or not IMAGE_DIRNAMES.isdisjoint(map(casefold_name, parts))
        shared_depth = len(commonprefix([candidate.parts, annotation_path.parts]))
        # The split has priority, because train and val often reuse the same file names.
        split_rank = (candidate_split == expected_split, candidate_split is None)
        return *split_rank, match_counts[candidate], is_conventional, shared_depth

    if not match_counts:
        return None
    best_rank = max(map(rank_candidate, match_counts))
    candidates = [path for path in match_counts if rank_candidate(path) == best_rank]
    return require_single_candidate(candidates, f"data.images.{split}")


def resolve_split_paths(
    directory: DatasetDirectory, params: DataParams, key: str
) -> dict[str, Path]:
    """Return the existing path of each split in `data.<key>`, "annotations" or "images".

    Raises:
        DatasetNotFoundError: If a path is missing, unless it is val or test with an empty or
            default value.
    """
    values, defaults = getattr(params, key), getattr(DataParams(), key)
    paths = {}
    for split in SPLITS:
        value, default = getattr(values, split), getattr(defaults, split)
        if value and (path := directory.resolve_parameter(value)).exists():
            paths[split] = path
        elif split == "train" or value not in ("", default):
            raise DatasetNotFoundError(
                f"{directory.resolve_parameter(value or default)} does not exist. "
                f"Correct data.{key}.{split}, or run `lifelane use` to detect the layout."
            )
    return paths


def assign_files_to_splits(
    directory: DatasetDirectory, split_directories: Mapping[str, Path], suffixes: Collection[str]
) -> dict[Path, tuple[str, Path]]:
    """Return (split, split directory) for each file with one of `suffixes`.

    If split directories are nested, the innermost applies. Within train, a subdirectory with a
    split name overrides the split.
    """
    assignments: dict[Path, tuple[str, Path]] = {}
    for split, base in sorted(split_directories.items(), key=lambda item: len(item[1].parts)):
        for path in directory.list_files(suffixes, base):
            if path in assignments and assignments[path][1] == base:
                continue  # if two splits share a directory, the first one takes its files
            override = infer_directory_split(base, path.parent) if split == "train" else None
            assignments[path] = (override or split, base)
    return assignments
