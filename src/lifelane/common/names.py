"""Comparing user-supplied names regardless of case, Unicode normal form and whitespace."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from lifelane.common.errors import LifelaneError, format_suggestion

MAX_LISTED_NAMES = 30
ZERO_WIDTH_PATTERN = re.compile("[\u200b\ufeff]")
DIGITS_PATTERN = re.compile("([0-9]{1,100})")


def normalize_name(name: object) -> str:
    """Return `name` in NFC form, without zero-width characters and with whitespace collapsed."""
    text = ZERO_WIDTH_PATTERN.sub("", str(name).encode(errors="replace").decode())
    return " ".join(unicodedata.normalize("NFC", text).split())


def casefold_name(name: object) -> str:
    """Return the key by which names are compared case-insensitively."""
    return normalize_name(name).casefold()


class ClassSpellings:
    """Maps each class name to the first spelling that differs from it at most in case.

    Case is significant for a single letter, and for names that one of `name_lists` lists apart.
    """

    def __init__(self, *name_lists: Iterable[str]) -> None:
        unique_lists = [dict.fromkeys(map(normalize_name, names)) for names in name_lists]
        self._case_sensitive_keys = {
            key
            for names in unique_lists
            for key, count in Counter(map(str.casefold, names)).items()
            if count > 1
        }
        self._spellings: dict[str, str] = {}
        for names in unique_lists:
            for name in names:
                self.resolve_name(name)

    def resolve_name(self, name: object) -> str:
        """Return the spelling of `name`. An unknown name is registered as a new class."""
        spelling = normalize_name(name)
        key = spelling.casefold()
        is_case_sensitive = len(spelling) == 1 or key in self._case_sensitive_keys
        return self._spellings.setdefault(spelling if is_case_sensitive else key, spelling)


def make_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that compares digit sequences numerically: day2 precedes day10."""
    parts = DIGITS_PATTERN.split(casefold_name(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as `1 thread` or `2,000 samples`. `noun` has a regular plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_class_list(adjective: str, names: list[str]) -> str:
    """Return a line such as `New classes (2): 'bus', 'car'.`, with at most MAX_LISTED_NAMES."""
    return f"{adjective} classes ({len(names)}): {', '.join(map(repr, names[:MAX_LISTED_NAMES]))}."


def resolve_renames(rename: Mapping[str, str], class_names: Sequence[str]) -> dict[str, str]:
    """Return the new name of each of `class_names` under `rename`, the value of `data.rename`.

    Names match exactly, or else in any case. A target that matches a class is merged into it.
    """
    existing_names = set(class_names)
    retained = {name: name for name in class_names if name not in rename}
    spellings = {casefold_name(name): name for name in retained}
    targets = {
        old: retained.get(new) or spellings.setdefault(casefold_name(new), new)
        for old, new in rename.items()
    }
    inexact = {casefold_name(old): targets[old] for old in rename if old not in existing_names}
    return {name: targets.get(name, inexact.get(casefold_name(name), name)) for name in class_names}


def resolve_names(
    requested_names: Iterable[str], available_names: Iterable[str], parameter: str
) -> list[str]:
    """Return `requested_names`, the value of `parameter`, as spelled in `available_names`.

    Raises:
        LifelaneError: If a requested name is unavailable or repeated.
    """
    exact_spellings = {name: name for name in available_names}
    spellings = {casefold_name(name): name for name in exact_spellings}
    resolved_names: dict[str, None] = {}
    for name in requested_names:
        spelling = exact_spellings.get(name, spellings.get(casefold_name(name)))
        if spelling is None:
            raise LifelaneError(
                f"parameter {parameter}: the dataset has no {name!r}; "
                f"{format_suggestion(name, spellings.values())}."
            )
        if spelling in resolved_names:
            raise LifelaneError(
                f"parameter {parameter} lists {name!r} more than once. Remove the duplicate."
            )
        resolved_names[spelling] = None
    return list(resolved_names)
