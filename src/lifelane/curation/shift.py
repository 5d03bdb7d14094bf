"""How far a pool of unlabeled samples is from the training data. It implies no accuracy."""

import torch
from torch import Tensor

from lifelane.curation.selection import (
    compute_mean_feature,
    compute_nearest_cosines,
    normalize_features,
)

EXPECTED_NOVEL_FRACTION = 0.05  # of a pool from the training distribution
MAX_QUERY_COUNT = 2000  # estimates a fraction with a standard error of about one point
MIN_GROUP_COUNT = 20


def draw_query_rows(row_count: int) -> Tensor:
    """Return at most MAX_QUERY_COUNT random rows, the same ones in every run."""
    return torch.randperm(row_count, generator=torch.Generator().manual_seed(0))[:MAX_QUERY_COUNT]


def compute_novel_fraction(
    pool_features: Tensor, training_features: Tensor, groups: Tensor
) -> float | None:
    """Return the fraction of the pool that is unusually far from its nearest training sample.

    The threshold is exceeded by EXPECTED_NOVEL_FRACTION of the training samples, if each one's
    own group is left out.

    Args:
        pool_features: A random sample of the pool's features, of shape (N, width).
        training_features: A random sample of the training features.
        groups: The group of each training sample.

    Returns:
        The fraction, or None if there are too few groups to set the threshold.
    """
    if len(groups.unique()) < MIN_GROUP_COUNT:
        return None
    mean = compute_mean_feature(training_features)
    references, rows = normalize_features(training_features, mean), draw_query_rows(len(groups))
    cosines = references[rows] @ references.T
    held_out_cosines = cosines.masked_fill_(groups[rows, None] == groups, -1).amax(1)
    threshold = held_out_cosines.quantile(EXPECTED_NOVEL_FRACTION)
    pool_cosines = compute_nearest_cosines(normalize_features(pool_features, mean), references)
    return (pool_cosines < threshold).double().mean().item()
