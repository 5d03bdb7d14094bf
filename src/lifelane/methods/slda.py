"""Streaming linear discriminant analysis (Hayes and Kanan 2020)."""

import numpy as np
from torch import Tensor

from lifelane.learn.feature_method import FeatureMethod, Head
from lifelane.learn.least_squares import SufficientStatistics, quantize_values, solve_ridge
from lifelane.methods.params import SldaParams

MIN_VARIANCE = 1e-3  # the variance is 0 while each class has only one sample


class Slda(FeatureMethod[SldaParams]):
    """A Gaussian classifier on frozen features, with class means and one shared covariance."""

    Params = SldaParams
    persistent = ("sums",)
    refitted = ("shrinkage",)

    def setup(self) -> None:
        self.sums = SufficientStatistics(self.network.width, self.network.device)

    @property
    def is_balanced(self) -> bool:
        return True

    def classes_added(self, names: list[str]) -> None:
        self.sums.add_classes(len(names))

    def observe(self, features: Tensor, labels: np.ndarray) -> None:
        self.sums.add_samples(quantize_values(features, 2**-10), labels)

    def fit(self) -> Head:
        """Return the head hᵀS⁻¹m - mᵀS⁻¹m / 2 for features h, class mean m and covariance S."""
        sums, shrinkage = self.sums, self.params.shrinkage
        means = sums.by_class / sums.counts.clamp(min=1)[:, None]
        covariance = (sums.gram - sums.by_class.T @ means) / sums.counts.sum()
        variance = max(covariance.diagonal().mean().item(), MIN_VARIANCE)
        weight = solve_ridge((1 - shrinkage) * covariance, shrinkage * variance, means.T).T
        bias = -(weight * means).sum(1) / 2
        # Centering over the classes leaves the softmax unchanged, and preserves float32 precision.
        return Head((weight - weight.mean(0)).float(), (bias - bias.mean()).float())

    def weights_held(self) -> int:
        return self.sums.gram.numel()
