"""Grouping of items by a key, and their ranks within a group."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np


def group_by_key[Item, Key](
    items: Iterable[Item], get_key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    """Return `items` by key, preserving the order of both."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def rank_within_groups(sorted_keys: np.ndarray) -> np.ndarray:
    """Return, for each of `sorted_keys`, the number of equal keys before it."""
    return np.arange(len(sorted_keys)) - np.searchsorted(sorted_keys, sorted_keys)
