"""The reader for third-party WebDataset shards.

Only image, `.cls` and `.json` members are decoded; nothing is unpickled.
"""

import gzip
import json
import posixpath
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import Any

from lifelane.common.config import Params
from lifelane.common.errors import LifelaneError
from lifelane.common.names import casefold_name, make_natural_sort_key, normalize_name
from lifelane.formats import layout
from lifelane.formats.annotations import REASON_NO_LABEL, AnnotatedDataset, Annotation
from lifelane.formats.class_names import (
    ClassNames,
    find_class_list,
    read_class_names,
    validate_unique_names,
)
from lifelane.formats.coco import extract_attributes
from lifelane.formats.directory import DatasetDirectory, get_frame_name, validate_utf8_path
from lifelane.formats.naming import IMAGE_SUFFIXES, get_suffix, is_system_file
from lifelane.shards.format import END_OF_TAR
from lifelane.shards.images import Frame
from lifelane.shards.params import DataParams

EXPECTED_FILES = "tar files"
SPLIT_PARAMETERS: tuple[str, ...] = ("images",)

SHARD_SUFFIXES = {".tar", ".tgz", ".gz"}
LABEL_SUFFIXES = {".cls", ".json"}
MEMBER_SUFFIXES = IMAGE_SUFFIXES | LABEL_SUFFIXES
NAME_KEYS = ("class_name", "label_name", "label", "class")
LABEL_KEYS = (*NAME_KEYS, "cls", "class_id", "label_id", "category", "category_id")
LABEL_FIELDS = (".cls", *LABEL_KEYS)  # in order of priority
MAX_MEMBER_MB = 256


@dataclass
class _Sample:
    """The members that share a WebDataset key, by member name."""

    image_paths: dict[str, Path] = field(default_factory=dict)  # the extracted files
    label_members: dict[str, bytes] = field(default_factory=dict)


class _MemberTooLargeError(Exception):
    pass


class _GuardedStream:
    """A stream that limits the member size and records its last bytes.

    webdataset itself accepts members of any size, and truncated shards.
    """

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        self.member_size, self.last_bytes = 0, b""

    def read(self, size: int) -> bytes:
        content = self._file.read(size)
        self.member_size += len(content)
        self.last_bytes = (self.last_bytes + content)[-len(END_OF_TAR) :]
        if self.member_size > MAX_MEMBER_MB * 2**20:
            raise _MemberTooLargeError
        return content


def _iter_members(shard: Path) -> Iterator[tuple[str, bytes]]:
    from webdataset.tariterators import tar_file_iterator  # deferred, because it imports torch

    # Pass an open file: in a path, webdataset would expand braces and execute `pipe:` commands.
    with shard.open("rb") if get_suffix(shard) == ".tar" else gzip.open(shard) as file:
        stream = _GuardedStream(file)
        try:
            for member in tar_file_iterator(stream):
                stream.member_size = 0
                yield posixpath.normpath(member["fname"]), member["data"]
            remainder = stream.read(2**20)  # only padding, unless a corrupt header ended the loop
            is_complete = stream.last_bytes == END_OF_TAR and not remainder.strip(b"\0")
        except tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error:
            is_complete = False
        except _MemberTooLargeError:
            raise LifelaneError(
                f"{shard} has a member over {MAX_MEMBER_MB} MB. Remove that member."
            ) from None
    if not is_complete:
        raise LifelaneError(f"{shard} is truncated or is not a tar file. Copy it again.")


def _extract_samples(shard: Path, output_directory: Path) -> dict[str, _Sample]:
    """Return the samples of `shard` by key. Their members need not be adjacent.

    Images are written to `output_directory`, because the crop workers read files.
    """
    from webdataset.tariterators import base_plus_ext

    samples: dict[str, _Sample] = defaultdict(_Sample)
    output_directory.mkdir()
    for index, (name, content) in enumerate(_iter_members(shard)):
        suffix = get_suffix(PurePosixPath(name))
        if suffix not in MEMBER_SUFFIXES or any(map(is_system_file, name.split("/"))):
            continue
        validate_utf8_path(shard / name)
        sample = samples[base_plus_ext(name)[0] or name]
        if name in sample.image_paths or name in sample.label_members:
            raise LifelaneError(f"{shard}: duplicate member {name}. Sample keys must be unique.")
        if suffix in LABEL_SUFFIXES:
            sample.label_members[name] = content
        else:
            sample.image_paths[name] = output_directory / f"{index}{suffix}"
            sample.image_paths[name].write_bytes(content)
    return samples


def _parse_fields(label_members: dict[str, bytes], shard: Path) -> dict[str, Any]:
    """Return the fields of the JSON members, and the text of the `.cls` member under ".cls"."""
    fields: dict[str, Any] = {}
    for name, content in sorted(label_members.items()):
        try:
            if name.lower().endswith(".cls"):
                fields[".cls"] = content.decode("utf-8-sig")
            elif isinstance(document := json.loads(content), dict):
                fields |= {casefold_name(key): value for key, value in document.items()}
            else:
                fields["label"] = document
        except ValueError, RecursionError:
            raise LifelaneError(
                f"{name} in {shard} is not UTF-8, is not valid JSON, or exceeds the maximum "
                "nesting depth. Correct that member."
            ) from None
    return fields


def _validate_class_name(
    fields: dict[str, Any], names: ClassNames, index: int, frame: Frame
) -> None:
    """Raise if `fields` names a class other than `names[index]`.

    A name that is not in `names` is accepted, because it may be a synonym.
    """
    for key in LABEL_KEYS:
        name = fields.get(key)
        if not isinstance(name, str) or name.isdecimal():
            continue
        is_expected = casefold_name(name) == casefold_name(names[index])
        if not is_expected and casefold_name(name) in map(casefold_name, names.values()):
            raise LifelaneError(
                f"{frame} has {key} {name!r}, but its class index {index} is {names[index]!r} in "
                "data.description. Correct that file; its first name has index 0."
            )


def _resolve_label(fields: dict[str, Any], names: ClassNames, frame: Frame) -> str | int | None:
    """Return an index into `names`, or else the class name in `fields`; None if unlabeled."""
    value = next((fields[key] for key in LABEL_FIELDS if fields.get(key) is not None), None)
    if value is None:
        return None
    if isinstance(value, list | dict):
        raise LifelaneError(f"{frame} has multiple labels. Use a single class name or index.")
    if not (match := re.fullmatch(r"(-?[0-9]{1,9})(\.0)?", normalize_name(value))):
        return normalize_name(value)
    index = int(match[1])
    if index < 0:  # the convention of unlabeled test sets
        return None
    if not names:
        text_labels = (fields[key] for key in NAME_KEYS if isinstance(fields.get(key), str))
        return normalize_name(next(text_labels, match[1]))
    if index not in names:
        raise LifelaneError(
            f"{frame}: class index {index} is not in data.description. Add its name."
        )
    _validate_class_name(fields, names, index, frame)
    return index


def _match_label_members(sample: _Sample) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Yield the name of each image in `sample` with the label members that apply to it.

    A WebDataset key ends at the first dot, so a.1.jpg and a.2.jpg belong to one sample.
    """
    members_by_stem: dict[str, dict[str, bytes]] = defaultdict(dict)
    for name, content in sample.label_members.items():
        members_by_stem[posixpath.splitext(name)[0]][name] = content
    for name in sorted(sample.image_paths, key=make_natural_sort_key):
        stem = posixpath.splitext(name)[0]
        # a.input.png takes the sample's label, and a.depth.png does not.
        is_primary = len(sample.image_paths) == 1 or stem.endswith(".input")
        yield name, members_by_stem.get(stem, sample.label_members if is_primary else {})


def _iter_annotations(
    shard: Path,
    output_directory: Path,
    names: ClassNames,
    used_indices: set[int],
    dataset: AnnotatedDataset,
) -> Iterator[Annotation]:
    """Yield the labeled images of `shard` in key order, and count the rest in `dataset`.

    The class indices that the shard uses are added to `used_indices`.
    """
    samples = _extract_samples(shard, output_directory)
    for sample_key in sorted(samples, key=make_natural_sort_key):
        sample = samples[sample_key]
        dataset.drop_counts["sample without an image"] += not sample.image_paths
        for name, label_members in _match_label_members(sample):
            frame = Frame(sample.image_paths[name], name, archive=shard)
            fields = _parse_fields(label_members, shard)
            if (label := _resolve_label(fields, names, frame)) is None:
                dataset.drop_counts[REASON_NO_LABEL] += 1
                continue
            if isinstance(label, int):
                used_indices.add(label)
                label = names[label]
            metadata = {key: value for key, value in fields.items() if key not in LABEL_FIELDS}
            frame.attributes = {"shard": shard.name} | extract_attributes(metadata)
            yield Annotation(frame, label)


def _is_shard(path: Path) -> bool:
    return path.name.lower().endswith((".tar", ".tgz", ".tar.gz"))


def read_dataset(
    directory: DatasetDirectory, params: DataParams, scratch_directory: Path
) -> AnnotatedDataset:
    """Read the shards of each split, extracting their images to `scratch_directory`."""
    names = {}
    if params.description:
        names = read_class_names(directory.resolve_parameter(params.description))
    dataset = AnnotatedDataset(class_lists=[list(names.values())])
    split_directories = layout.resolve_split_paths(directory, params, "images")
    assignments = layout.assign_files_to_splits(directory, split_directories, SHARD_SUFFIXES)
    shard_splits = {  # one directory may contain both train-0.tar and val-0.tar
        shard: layout.infer_split(directory, shard) if split == "train" else split
        for shard, (split, _) in assignments.items()
        if _is_shard(shard)
    }
    used_indices: set[int] = set()
    for split, shards in layout.group_by_split(shard_splits).items():
        for index, shard in enumerate(shards):
            _, base = assignments[shard]
            subdirectory = posixpath.dirname(get_frame_name(shard, base))
            output_directory = scratch_directory / f"{split}-{index}"
            for annotation in _iter_annotations(
                shard, output_directory, names, used_indices, dataset
            ):
                annotation.frame.set_subdirectory(subdirectory)
                dataset.splits[split].append(annotation)
    validate_unique_names(names, used_indices, directory.resolve_parameter(params.description))
    if not dataset.splits["train"]:
        raise layout.DatasetNotFoundError(
            f"{directory.root} has no training shard with a labeled image. Add a `cls` member to "
            f"each sample, or a JSON member with one of the keys {', '.join(LABEL_KEYS)}."
        )
    return dataset


def detect_paths(directory: DatasetDirectory, selected_file: Path | None) -> Params | None:
    """Return the shard directory of each split, and the class list."""
    shards = filter(_is_shard, directory.list_files(SHARD_SUFFIXES, directory.layout_root))
    shard_splits = {shard: layout.infer_split(directory, shard) for shard in shards}
    if not shard_splits:
        return None
    images = {
        split: layout.find_layout_directory(directory, paths, f"data.images.{split}")
        for split, paths in layout.group_by_split(shard_splits).items()
    }
    return {"images": images, "description": find_class_list(directory)}
