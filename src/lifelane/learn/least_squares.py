"""Sufficient statistics of a feature stream, and the ridge solver for least-squares heads."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def quantize_values(values: Tensor, step: float) -> Tensor:
    """Return `values` in float64, rounded to multiples of `step`, which is a power of two.

    Sums and products of such values are exact, so they do not depend on the stream's batching.
    """
    return (values.double() / step).round() * step


class SufficientStatistics:
    """Running float64 sums over feature vectors h of dimension `width`.

    Attributes:
        gram: The sum of h hᵀ, of shape (width, width).
        by_class: The sum of h per class, of shape (classes, width).
        counts: The number of samples per class.
    """

    persistent = ("gram", "by_class", "counts")

    def __init__(self, width: int, device: torch.device) -> None:
        self.gram = torch.zeros(width, width, dtype=torch.float64, device=device)
        self.by_class = self.gram.new_zeros(0, width)
        self.counts = self.gram.new_zeros(0)

    def add_classes(self, count: int) -> None:
        """Append `count` classes without samples."""
        self.by_class = F.pad(self.by_class, (0, 0, 0, count))
        self.counts = F.pad(self.counts, (0, count))

    def add_samples(self, features: Tensor, labels: np.ndarray) -> None:
        """Add float64 `features` of shape (N, width) to the sums."""
        targets = self.encode_one_hot(labels)
        self.gram.addmm_(features.T, features)
        self.by_class.addmm_(targets.T, features)
        self.counts += targets.sum(0)

    def encode_one_hot(self, labels: np.ndarray) -> Tensor:
        """Return `labels` as one-hot rows with the dtype and device of the sums."""
        return F.one_hot(torch.from_numpy(labels), len(self.counts)).to(self.gram)


def solve_ridge(matrix: Tensor, ridge: float, targets: Tensor) -> Tensor:
    """Return (matrix + ridge I)⁻¹ targets, for a positive semidefinite `matrix`."""
    regularized = matrix.clone()
    regularized.diagonal().add_(ridge)
    return torch.cholesky_solve(targets, torch.linalg.cholesky(regularized))
