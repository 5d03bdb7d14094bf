"""Finding images by name, for formats that do not say which directory a name is relative to."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from os.path import commonprefix
from pathlib import Path, PurePosixPath

from lifelane.common.config import Params
from lifelane.common.names import casefold_name
from lifelane.formats import layout
from lifelane.formats.annotations import AnnotatedDataset
from lifelane.formats.directory import (
    DatasetDirectory,
    get_frame_name,
    split_reference,
    validate_same_image,
)
from lifelane.formats.naming import (
    IMAGE_DIRNAMES,
    IMAGE_SUFFIXES,
    LABEL_DIRNAMES,
    get_suffix,
    infer_directory_split,
    is_layout_name,
)
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

PathKey = tuple[str, ...]  # the casefolded trailing components of a path


class ImageIndex:
    """The images below `base`, by every trailing part of their paths, with and without suffix."""

    def __init__(self, directory: DatasetDirectory, base: Path) -> None:
        self._directory = directory
        self._base = base
        self._images: dict[PathKey, list[Path]] = defaultdict(list)
        self._directory_keys: set[PathKey] = set()
        self._first_references: dict[Path, str] = {}
        self._frames: dict[Path, Frame] = {}
        for image in directory.list_images(base):
            *parents, name = map(casefold_name, image.parts[len(directory.root.parts) :])
            for start in range(len(parents) + 1):
                self._directory_keys.add(tuple(parents[start:]))
                for last_part in (name, name.rpartition(".")[0]):
                    self._images[*parents[start:], last_part].append(image)

    def list_matches(self, reference: str) -> list[Path]:
        """Return the images that share the longest trailing part with the path `reference`."""
        parts = tuple(map(casefold_name, split_reference(reference)))
        for start in range(len(parts)):
            if parts[start:] in self._images:
                return self._images[parts[start:]]
            if parts[start:-1] in self._directory_keys:  # a shorter match is a different file
                break
        return []

    def find_image(self, reference: str, source: Path, split: str, subset: str = "") -> Path | None:
        """Return the image that `reference` in the annotation file `source` names, if it exists.

        Among several matches, prefer one in the directory of `subset` or `split`, and then one
        whose path is exactly `reference`, relative to `source` or to an image directory.
        """
        matches = self.list_matches(reference)
        if len(matches) < 2:
            return matches[0] if matches else None
        parts = split_reference(reference)

        def rank_image(image: Path) -> tuple[int, ...]:
            parents = list(map(casefold_name, image.parent.relative_to(self._directory.root).parts))
            base = Path(*image.parts[: -len(parts)])
            image_split = infer_directory_split(self._directory.root, image.parent)
            return (
                LABEL_DIRNAMES.isdisjoint(parents),
                casefold_name(subset) in parents,
                image_split == split,
                image_split is None,
                base == source.parent or casefold_name(base.name) in IMAGE_DIRNAMES,
                len(commonprefix([image.parts, source.parts])),
                parts[-1] in (image.name, image.stem),
            )

        first, second, *_ = sorted(matches, key=rank_image, reverse=True)
        if rank_image(first) == rank_image(second):
            raise layout.AmbiguousLayoutError(
                f"{source}: {reference} could be {first} or {second}. Write the image's path with "
                "its directory and suffix, or remove one of the images."
            )
        return first

    def find_adjacent_image(self, source: Path, reference: str) -> Path | None:
        """Return the image at `reference`, relative to `source`, if both have the same stem."""
        path = self._directory.find_path(reference, source.parent)
        is_paired = casefold_name(path.stem) == casefold_name(source.stem)
        is_image = get_suffix(path) in IMAGE_SUFFIXES and os.path.isfile(path)
        return path if is_paired and is_image else None

    def find_paired_image(self, source: Path, reference: str, split: str) -> Path | None:
        """Return the image with the stem of the annotation file `source`, or else `reference`."""
        # The directories of the images mirror those of the annotation files, up to a layout name.
        parents = takewhile(lambda name: not is_layout_name(name), reversed(source.parent.parts))
        parent = PurePosixPath(*reversed(list(parents)))
        names = (parent / source.stem, parent / "/".join(split_reference(reference)))
        return next(
            filter(None, (self.find_image(str(name), source, split) for name in names)), None
        )

    def make_missing_path(self, source: Path, reference: str) -> Path:
        """Return the path next to `source` by which cropping reports a missing image."""
        return self._directory.find_path(split_reference(reference)[-1], source.parent)

    def find_frame(self, reference: str, source: Path, split: str, subset: str = "") -> Frame:
        """Return the frame of `find_image`. If the image is missing, cropping reports it."""
        path = self.find_image(reference, source, split, subset)
        if path is None:
            return self.get_frame(self._directory.find_path(reference.lstrip("/"), self._base))
        validate_same_image(
            self._first_references.setdefault(path, reference), reference, path, source
        )
        return self.get_frame(path)

    def get_frame(self, path: Path) -> Frame:
        """Return the same frame for each call with `path`."""
        if path not in self._frames:
            name = get_frame_name(path, self._directory.get_naming_base(self._base))
            self._frames[path] = Frame(path, name).set_subdirectory(os.path.dirname(name))
        return self._frames[path]


def build_split_indices(
    directory: DatasetDirectory, params: DataParams, splits: Iterable[str]
) -> dict[str, ImageIndex]:
    """Return the index of `data.images` for each of `splits`."""
    bases = {split: directory.resolve_parameter(getattr(params.images, split)) for split in splits}
    indices = {base: ImageIndex(directory, base) for base in set(bases.values())}
    return {split: indices[base] for split, base in bases.items()}


def read_split_files(
    directory: DatasetDirectory,
    params: DataParams,
    read_file: Callable[[Path, ImageIndex, str, AnnotatedDataset], None],
) -> AnnotatedDataset:
    """Call `read_file(path, images, split, dataset)` for each file in `data.annotations`."""
    dataset = AnnotatedDataset()
    paths = layout.resolve_split_paths(directory, params, "annotations")
    indices = build_split_indices(directory, params, paths)
    for split, path in paths.items():
        read_file(path, indices[split], split, dataset)
    dataset.sort_by_frame_name()
    used_splits = [split for split, annotations in dataset.splits.items() if annotations]
    if len(used_splits) == 1:  # a single subset is the training data, whatever its name
        annotations, dataset.splits[used_splits[0]] = dataset.splits[used_splits[0]], []
        dataset.splits["train"] = annotations
        dataset.declared_split = used_splits[0]
        if used_splits == list(paths) == ["train"]:
            dataset.declared_split = layout.infer_split(directory, paths["train"]) or "train"
    return dataset


def detect_split_files(
    directory: DatasetDirectory,
    references: Mapping[Path, Sequence[str]],
    selected_file: Path | None,
    description: str,
) -> Params | None:
    """Return each split's annotation file, and a directory that contains its images.

    Args:
        directory: The dataset.
        references: The image names in each candidate file.
        selected_file: The file that the user passed, which becomes train.
        description: The kind of file, for error messages.
    """
    candidates = [path for path, names in references.items() if names]
    paths = layout.select_split_files(directory, candidates, selected_file, description)
    if not paths:
        return None
    index = ImageIndex(directory, directory.layout_root)
    bases = {}
    for split, path in paths.items():
        # Equal names share one list, so each list is visited once however often a name repeats.
        matches = {id(images): images for images in map(index.list_matches, set(references[path]))}
        images = [image for match in matches.values() for image in match]
        if not images and split != "test":
            raise layout.make_missing_images_error(directory, path, references[path][0])
        bases[split] = layout.find_common_directory(directory, images)
    return {"annotations": paths, "images": bases}
