"""Naming conventions of datasets: image suffixes, split names and standard directory names."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import PurePath

from lifelane.common.names import casefold_name

READABLE_IMAGE_SUFFIXES = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".webp", ".avif")
    + (".gif", ".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm")
    + (".jp2", ".j2k", ".jpx", ".jpeg2000")
)
# Pillow cannot decode these formats, or decodes only the embedded preview of a raw file.
UNREADABLE_IMAGE_SUFFIXES = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm"}
IMAGE_SUFFIXES = READABLE_IMAGE_SUFFIXES | UNREADABLE_IMAGE_SUFFIXES

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# These have lower priority: test-dev is a test set, and `eval` in darknet's obj.data is no split.
WEAK_SPLIT_ALIASES = {"eval": "val", "evaluation": "val", "dev": "val"}
ALL_SPLIT_ALIASES = SPLIT_ALIASES | WEAK_SPLIT_ALIASES
IMAGE_DIRNAMES = {"images", "jpegimages", "imgs", "img", "image", "data", "photos", "pictures"}
LABEL_DIRNAMES = {"annotations", "annotation", "annots", "labels", "label", "xml", "xmls", "masks"}
GENERIC_WORDS = IMAGE_DIRNAMES | LABEL_DIRNAMES | {"set", "dataset", "split", "obj"}


def is_system_file(name: str) -> bool:
    """Return whether `name` is a hidden file or operating system metadata."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def is_unlabeled_name(name: str) -> bool:
    """Return whether an export tool uses `name` as the class of images that have none."""
    return casefold_name(name) in ("no_label", "unlabeled", "unlabelled", "_unlabeled")


def get_suffix(path: PurePath) -> str:
    """Return the suffix of `path` in lower case."""
    return path.suffix.lower()


def extract_words(name: str) -> set[str]:
    """Return the casefolded words of `name`, without digits.

    `instancesTrain2017` gives {instances, train}, and `trainset` gives {train, set}.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    spaced = re.sub(r"set\b", " set", casefold_name(spaced))
    return set(re.findall(r"[^\W\d_]+", spaced))


def find_split_word(name: str) -> str | None:
    """Return the split that `name` mentions, as in `lvis_v1_val.json`; None unless exactly one."""
    words = extract_words(name)
    aliases = words & SPLIT_ALIASES.keys() or words & WEAK_SPLIT_ALIASES.keys()
    splits = {ALL_SPLIT_ALIASES[alias] for alias in aliases}
    return splits.pop() if len(splits) == 1 else None


def parse_split_name(name: str) -> str | None:
    """Return the split if `name` consists only of split aliases and generic words.

    `val2017` and `obj_train_data` are split names; `test tube` is not.
    """
    has_other_words = extract_words(name) - ALL_SPLIT_ALIASES.keys() - GENERIC_WORDS
    return None if has_other_words else find_split_word(name)


def get_innermost_split(splits: Iterable[str | None]) -> str | None:
    """Return the last of `splits`, one per path component, that is not None."""
    return next(filter(None, reversed(list(splits))), None)


@cache
def infer_directory_split(base: PurePath, directory: PurePath) -> str | None:
    """Return the innermost split name on the path from `base` (exclusive) to `directory`."""
    return get_innermost_split(map(parse_split_name, directory.relative_to(base).parts))


@cache
def is_layout_name(name: str) -> bool:
    """Return whether `name` is a standard directory name, such as `images`, `labels` or `val`."""
    return casefold_name(name) in IMAGE_DIRNAMES | LABEL_DIRNAMES or bool(parse_split_name(name))
