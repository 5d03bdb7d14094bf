"""Sample weights and cross-validation folds for data with groups of correlated samples."""

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.device import copy_to_device
from lifelane.models.ood import compute_group_means

# Distinct objects of one scene are correlated up to about this value, yet each is new evidence.
SCENE_CORRELATION = 0.3


def index_groups(groups: np.ndarray) -> np.ndarray:
    """Number `groups` from 0 in order of first occurrence. Each 0 is a separate group."""
    _, first_rows, inverse = np.unique(groups, return_index=True, return_inverse=True)
    first_row_by_sample = np.where(groups == 0, np.arange(len(groups)), first_rows[inverse])
    return np.unique(first_row_by_sample, return_inverse=True)[1]


def assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each sample's fold, or -1 if holding it out would remove its class from training.

    Args:
        labels: The labels, in ascending order, which stratifies the folds.
        groups: The result of `index_groups`. All samples of a group share one fold.
        fold_count: The number of folds.
    """
    folds = groups % fold_count
    folds_per_class = np.bincount(np.unique(labels * fold_count + folds) // fold_count)
    return np.where(folds_per_class[labels] > 1, folds, -1)


def compute_group_weights(features: Tensor, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the inverse of each sample's design effect, 1 + (m - 1) r (Kish 1965).

    Here m is the number of samples of its class in its group, and r is their correlation above
    SCENE_CORRELATION, rescaled to [0, 1]. So m identical copies weigh as much as one sample, and m
    distinct objects of a frame weigh m.
    """
    _, clusters, sizes = np.unique(
        groups * (labels.max() + 1) + labels, return_inverse=True, return_counts=True
    )
    if len(sizes) == len(labels):
        return np.ones(len(labels))
    class_degrees = len(labels) - len(np.unique(labels))
    class_variance = _compute_squared_deviations(features, labels).sum() / class_degrees
    cluster_sums = np.bincount(clusters, _compute_squared_deviations(features, clusters))
    cluster_variances = cluster_sums / np.maximum(sizes - 1, 1)
    distinct_variance = (1 - SCENE_CORRELATION) * max(class_variance, 1e-12)
    correlations = (1 - cluster_variances / distinct_variance).clip(0, 1)
    return 1 / (1 + (sizes - 1) * correlations)[clusters]


def _compute_squared_deviations(features: Tensor, partition: np.ndarray) -> np.ndarray:
    """Return each row's squared distance to the mean of the rows with its `partition` value."""
    means, _ = compute_group_means(features, copy_to_device(partition, features.device))
    return torch.linalg.vector_norm(means.sub_(features), dim=1).square().double().cpu().numpy()
