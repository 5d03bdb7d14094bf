"""Inference of the directory level that names the class, as in `2024-01/car` or `car/track_01`.

Levels count from 1 at the outermost directory.
"""

import calendar
import re
from collections.abc import Collection
from os.path import commonprefix

from lifelane.common.names import casefold_name
from lifelane.formats.naming import extract_words

PathParts = tuple[str, ...]  # the directory names above an image, without layout names

SEQUENCE_WORDS = {"track", "seq", "sequence", "clip", "video", "ride", "batch", "run", "cam"}
DATE_PATTERN = re.compile(
    r"(?<!\d)(19|20)\d\d(\d\d){0,2}(?!\d)|(day|week|month|year)[\W_]?\d", re.IGNORECASE
)


def get_level_names(paths: Collection[PathParts], level: int) -> set[str]:
    return {parts[level - 1] for parts in paths if len(parts) >= level}


def _compute_penalty(names: set[str], is_innermost: bool) -> int:
    """Return how unlikely `names` are to be classes: 2 for dates, 1 for numbered names, else 0."""
    if all(map(DATE_PATTERN.search, names)):
        return 2
    # Classes are often named 0 or class_0, so at the innermost level a number is not sufficient.
    if is_innermost and not all(extract_words(name) & SEQUENCE_WORDS for name in names):
        return 0
    return int(all(re.search(r"\d", name) for name in names))


def _are_month_names(names: set[str]) -> bool:
    return all(name.upper() in calendar.Month.__members__ for name in names)


def find_candidate_levels(
    train_paths: set[PathParts], val_paths: set[PathParts], known_classes: set[str]
) -> list[int]:
    """Return the levels that may name the class, in ascending order.

    If only one level has any of the casefolded `known_classes`, it is the class level.
    """
    paths = train_paths | val_paths
    depth = max(map(len, paths), default=0)
    if depth < 2:
        return [depth]
    deepest_paths = {parts for parts in paths if len(parts) == depth}
    names = {level: get_level_names(deepest_paths, level) for level in range(1, depth + 1)}
    known_levels = [
        level for level in names if not known_classes.isdisjoint(map(casefold_name, names[level]))
    ]
    if len(known_levels) == 1:
        return known_levels
    # Leading directories that all training images share cannot distinguish classes.
    first_level = min(len(commonprefix(list(train_paths))) + 1, depth)
    penalties = {
        level: _compute_penalty(names[level], is_innermost=level == depth)
        for level in range(first_level, depth + 1)
    }
    likely_levels = {level for level in penalties if penalties[level] == min(penalties.values())}

    # A less nested directory with images is a class: car/ next to car/thumbnails/, or val/car/.
    shallow_classes = {parts[-1] for parts in paths - deepest_paths}
    if matching_levels := {level for level in names if shallow_classes & names[level]}:
        agreed_levels = matching_levels & likely_levels
        return sorted(agreed_levels or matching_levels | likely_levels)
    varying_levels = {level for level in likely_levels if len(get_level_names(paths, level)) > 1}
    if all(_are_month_names(names[level]) for level in varying_levels or likely_levels):
        return sorted(penalties)  # n01/january has the same form as batch1/car, so do not guess
    return sorted(varying_levels or likely_levels)


def is_class_innermost(paths: set[PathParts], levels: list[int]) -> bool:
    """Return whether all of `levels` select each image's parent directory as its class."""
    return all(len(parts) <= min(levels) for parts in paths)
