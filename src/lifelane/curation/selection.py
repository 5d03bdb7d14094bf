"""Selecting samples to label by covering the uncertain ones (Bae et al.'s uncertainty herding)."""

import heapq

import torch
from torch import Tensor
from torch.nn import functional as F

KERNEL_WIDTH = 0.5  # in squared distance between centered unit features
SHORTLIST_SIZE = 6000  # the samples of the pool that one round covers and selects from
ROUND_SIZE = 1000
CHUNK_SIZE = 2048  # rows per matrix product
UNCERTAINTY_EXPONENT = 3  # keeps the many easy samples of a frequent class from dominating
MIN_UNCERTAINTY = 1e-9  # so that samples without any are still selected by their coverage


def compute_uncertainty(probabilities: Tensor) -> Tensor:
    """Return (1 - m) ** UNCERTAINTY_EXPONENT, where m separates the two highest probabilities."""
    highest, second = F.pad(probabilities, (0, 1)).topk(2).values.T
    return (1 - (highest - second)) ** UNCERTAINTY_EXPONENT


def compute_mean_feature(*feature_sets: Tensor) -> Tensor:
    """Return the float32 mean of all rows, without converting a whole set at once."""
    chunks = [chunk for features in feature_sets for chunk in features.split(CHUNK_SIZE)]
    sums = torch.stack([chunk.float().sum(0) for chunk in chunks])
    return sums.sum(0) / sum(map(len, feature_sets))


def normalize_features(features: Tensor, mean: Tensor) -> Tensor:
    """Return `features` centered on `mean` and at unit length, in float32."""
    return F.normalize(features.float() - mean)


def compute_nearest_cosines(points: Tensor, references: Tensor) -> Tensor:
    """Return each point's highest cosine with one of `references`, or -inf if there is none."""
    if not len(references):
        return points.new_full((len(points),), -torch.inf)
    return torch.cat([(chunk @ references.T).amax(1) for chunk in points.split(CHUNK_SIZE)])


def select_samples(
    features: Tensor, uncertainty: Tensor, labeled_features: Tensor, count: int, seed: int
) -> list[int]:
    """Return the rows of `count` samples of the pool, the most useful one first.

    With a Gaussian kernel k, and c(n) the highest k between sample n and a labeled or selected
    sample, each step selects the x that maximizes the sum of u(n) max(0, k(n, x) - c(n)).

    Args:
        features: The pool's features on the CPU, of shape (N, width) and any float dtype.
        uncertainty: The N values u. A sample with a negative one is never selected.
        labeled_features: The features of the labeled samples. There may be none.
        count: The number of samples to select. All are returned if the pool has fewer.
        seed: Seeds the shortlists, which are drawn only from a pool above SHORTLIST_SIZE.
    """
    generator = torch.Generator().manual_seed(seed)
    mean = compute_mean_feature(features, labeled_features)
    references = normalize_features(labeled_features, mean)
    is_available, selected = uncertainty >= 0, list[int]()
    while len(selected) < count and is_available.any():
        rows = is_available.nonzero().flatten()
        indices, weights = draw_shortlist(uncertainty[rows].clamp(min=MIN_UNCERTAINTY), generator)
        rows = rows[indices]
        points = normalize_features(features[rows], mean)
        coverage = _apply_kernel(compute_nearest_cosines(points, references))
        round_size = min(ROUND_SIZE, count - len(selected), len(rows))
        selected_indices = maximize_coverage(
            _apply_kernel(points @ points.T), weights, coverage, round_size
        )
        selected += rows[selected_indices].tolist()
        is_available[rows[selected_indices]] = False
        references = torch.cat([references, points[selected_indices]])
    return selected


def draw_shortlist(weights: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return up to SHORTLIST_SIZE indices, and weights that keep any sum over them unbiased.

    This is priority sampling (Duffield et al. 2007), which favors high `weights`.
    """
    if len(weights) <= SHORTLIST_SIZE:
        return torch.arange(len(weights)), weights
    priorities = weights / (1 - torch.rand(len(weights), generator=generator))
    top_priorities, indices = priorities.topk(SHORTLIST_SIZE + 1)
    return indices[:-1], weights[indices[:-1]].clamp(min=top_priorities[-1])


def maximize_coverage(kernel: Tensor, weights: Tensor, coverage: Tensor, count: int) -> list[int]:
    """Return `count` rows of `kernel`, each with the highest weighted gain over `coverage` so far.

    A gain can only decrease, so it is recomputed only when its old value is the highest.
    """
    heap = [(-torch.inf, row) for row in range(len(kernel))]
    selected_indices: list[int] = []
    while len(selected_indices) < count:
        _, row = heapq.heappop(heap)
        entry = (-float((kernel[row] - coverage).relu_() @ weights), row)
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            selected_indices.append(row)
            coverage = torch.maximum(coverage, kernel[row])
    return selected_indices


def _apply_kernel(cosines: Tensor) -> Tensor:
    """Convert the `cosines` of unit vectors to kernel values, in place."""
    return cosines.sub_(1).mul_(2 / KERNEL_WIDTH).exp_()
