"""Out-of-distribution (OOD) scores: the Mahalanobis distance to the nearest class mean."""

from typing import NamedTuple

import torch
from torch import Tensor

SHRINKAGE = 0.1  # the fraction of the covariance's mean diagonal that is added to its diagonal
OOD_THRESHOLD = 1
THRESHOLD_QUANTILE = 0.95  # of the training samples' held-out scores, scaled to OOD_THRESHOLD
CHUNK_SIZE = 4096  # samples whose groups are left out in one batched operation


class MahalanobisDetector(NamedTuple):
    """An OOD detector with one covariance shared by all classes (Lee et al. 2018)."""

    whitening: Tensor  # (width, width)
    centers: Tensor  # the whitened class means

    def compute_scores(self, features: Tensor) -> Tensor:
        """Return one score per row of `features`. A score above OOD_THRESHOLD indicates OOD."""
        points = features @ self.whitening
        squared_norms = points.square().sum(1, keepdim=True) + self.centers.square().sum(1)
        squared_distances = squared_norms - 2 * points @ self.centers.T
        return squared_distances.amin(1).clamp(min=0).sqrt()


def compute_group_means(rows: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each of `rows`, the mean and the count of the rows with its `groups` value."""
    _, indices, counts = groups.unique(return_inverse=True, return_counts=True)
    sums = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, indices, rows)
    return sums.div_(counts[:, None])[indices], counts[indices]


def fit_ood_detector(
    features: Tensor, labels: Tensor, groups: Tensor | None = None, is_scored: Tensor | None = None
) -> MahalanobisDetector | None:
    """Fit a detector, whose threshold is calibrated by leaving out one group at a time.

    Args:
        features: Float32 features of shape (N, width).
        labels: N class indices.
        groups: N group indices below N. By default each sample is its own group.
        is_scored: A mask of the groups' samples that set the threshold. The default is all.

    Returns:
        The detector, or None if no class has distinct samples in two groups.
    """
    _, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, features)
    means = sums / counts[:, None]
    deviations = features - means[labels]
    scatter = (deviations.T @ deviations).double()
    if scatter.trace() < 1e-6 * len(features):
        return None
    scatter.diagonal().add_(SHRINKAGE * scatter.diagonal().mean())
    whitening = torch.linalg.inv(torch.linalg.cholesky(scatter)).T.float()

    # In-sample distances are biased low, because a sample contributes to the mean and covariance.
    groups = torch.arange(len(labels), device=labels.device) if groups is None else groups
    class_sizes, group_sizes = counts[labels], groups.bincount()[groups]
    if is_scored is not None:
        group_sizes = group_sizes * is_scored
    rows = (group_sizes == 1) & (class_sizes > 1)
    held_out = [_compute_leave_one_out(deviations[rows] @ whitening, class_sizes[rows])]
    order = groups.argsort(stable=True)
    for size in group_sizes[group_sizes > 1].unique().tolist():
        for rows in order[group_sizes[order] == size].split(max(1, CHUNK_SIZE // size) * size):
            clusters = groups[rows] * len(counts) + labels[rows]
            points = (deviations[rows] @ whitening).double()
            held_out.append(_compute_leave_group_out(points, clusters, class_sizes[rows], size))
    squared_distances = torch.cat(held_out)
    if not len(squared_distances):
        return None
    whitening = whitening / squared_distances.quantile(THRESHOLD_QUANTILE).sqrt().clamp(min=1e-6)
    return MahalanobisDetector(whitening.contiguous(), means @ whitening)


def _compute_leave_one_out(points: Tensor, class_sizes: Tensor) -> Tensor:
    """Return the squared leave-one-out distances of whitened deviations, by Sherman-Morrison."""
    squared_distances, factor = points.square().sum(1), class_sizes / (class_sizes - 1)
    return factor**2 * squared_distances / (1 - factor * squared_distances).clamp(min=1e-6)


def _compute_leave_group_out(
    points: Tensor, clusters: Tensor, class_sizes: Tensor, group_size: int
) -> Tensor:
    """Return squared leave-group-out distances, by the Woodbury identity.

    A sample whose group contains its whole class is omitted.

    Args:
        points: Whitened deviations from the class means, in consecutive runs of `group_size`.
        clusters: Per sample, a value that identifies its group and its class.
        class_sizes: Per sample, the size of its class.
        group_size: The number of samples in each group.
    """
    cluster_means, cluster_sizes = compute_group_means(points, clusters)
    ratios = (class_sizes.double() / (class_sizes - cluster_sizes).clamp(min=1))[:, None]
    # Without a group, its deviations become `residuals` and the scatter I - updatesᵀ updates.
    shape = (-1, group_size, points.shape[1])
    residuals = (points + (ratios - 1) * cluster_means).view(shape)
    updates = (points + (ratios.sqrt() - 1) * cluster_means).view(shape)
    if group_size > points.shape[1]:
        updates = torch.linalg.qr(updates, mode="r").R  # fewer rows with the same Gram matrix
    capacitance = torch.eye(updates.shape[1]).to(updates) - updates @ updates.mT
    projections = updates @ residuals.mT
    corrections = (projections * torch.linalg.solve(capacitance, projections)).sum(1)
    return (residuals.square().sum(2) + corrections).flatten()[class_sizes > cluster_sizes].float()
