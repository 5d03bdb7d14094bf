"""RanPAC (McDonnell et al. 2023). Its backbone adaptation is `model.adapt_samples`."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.device import copy_to_device
from lifelane.learn.feature_memory import PRIORITY_RANGE, FeatureReservoir
from lifelane.learn.feature_method import FeatureMethod, Head
from lifelane.learn.least_squares import SufficientStatistics, quantize_values, solve_ridge
from lifelane.learn.logistic import fit_logit_scale
from lifelane.methods.params import RanpacParams
from lifelane.shards.samples import make_unknown_keys

MAX_VALIDATION_PER_CLASS = 200
DEFAULT_RIDGE = 0.1  # relative to the mean diagonal of the Gram matrix; the search starts here
MAX_SEARCH_STEPS = 3  # powers of ten, in either direction
DEFAULT_SCALE = 8.0  # converts least-squares outputs to logits, and does not affect the argmax


class Ranpac(FeatureMethod[RanpacParams]):
    """Ridge regression on random ReLU projections of frozen features."""

    Params = RanpacParams
    persistent = ("sums", "projection", "fifth")

    def setup(self) -> None:
        projection = self.rng.standard_normal((self.network.width, self.params.width))
        device = self.network.device
        self.projection = quantize_values(copy_to_device(projection, device), 2**-6).half()
        self.sums = SufficientStatistics(self.params.width, device)
        self.begin([])

    def classes_added(self, names: list[str]) -> None:
        self.sums.add_classes(len(names))

    def begin(self, classes: list[int]) -> None:
        """Reset `fifth`, the 20% of the experience's groups whose samples select the ridge."""
        self.fifth = FeatureReservoir(MAX_VALIDATION_PER_CLASS, self.network.seed)

    def observe(self, features: Tensor, labels: np.ndarray) -> None:
        self.sums.add_samples(self._project_features(features), labels)
        keys = make_unknown_keys(len(labels)) if self.batch_keys is None else self.batch_keys
        priorities = self.fifth.compute_group_priorities(features, keys)
        indices = np.flatnonzero(priorities < PRIORITY_RANGE // 5)
        self.fifth.offer(
            features[indices.tolist()], labels[indices], keys[indices], priorities[indices].tolist()
        )

    def fit(self) -> Head:
        default_ridge = DEFAULT_RIDGE * max(self.sums.gram.diagonal().mean().item(), 1)
        exponent, scale = round(math.log10(default_ridge)), DEFAULT_SCALE
        if len(self.fifth):
            exponent, scale = self._select_hyperparameters(exponent)
        weight = scale * solve_ridge(self.sums.gram, 10.0**exponent, self.sums.by_class.T).T
        return Head(weight.float(), weight.new_zeros(len(weight)).float(), self.projection)

    def _select_hyperparameters(self, initial_exponent: int) -> tuple[int, float]:
        """Return log10 of the ridge with the lowest validation error, and its logit scale."""
        features, labels = self._get_validation_samples()
        if not len(labels):
            return initial_exponent, DEFAULT_SCALE
        inputs, targets = self._project_features(features), self.sums.encode_one_hot(labels)
        train_gram = self.sums.gram - inputs.T @ inputs
        train_class_sums = self.sums.by_class - targets.T @ inputs

        @cache
        def compute_outputs(exponent: int) -> Tensor:
            return inputs @ solve_ridge(train_gram, 10.0**exponent, train_class_sums.T)

        def compute_error(exponent: int) -> float:
            return (compute_outputs(exponent) - targets).square().sum().item()

        exponent = initial_exponent
        for direction in (1, -1):
            while abs(exponent - initial_exponent) < MAX_SEARCH_STEPS and (
                compute_error(exponent + direction) < compute_error(exponent)
            ):
                exponent += direction
        outputs = compute_outputs(exponent)
        return exponent, fit_logit_scale(outputs, targets.argmax(1), default_scale=DEFAULT_SCALE)

    def _get_validation_samples(self) -> tuple[Tensor, np.ndarray]:
        """Return `fifth` without adapted samples, and without each full class's last group.

        That group may be incomplete.
        """
        features, labels, keys = self.fifth.get_sorted_samples()
        counts = np.bincount(labels)
        last_groups = keys["group"][counts.cumsum()[labels] - 1]
        is_full = counts[labels] == self.fifth.class_quota
        is_partial = is_full & (keys["group"] == last_groups) & (keys["group_size"] > 1)
        rows = np.flatnonzero(~is_partial & self.find_unadapted_samples(keys))
        return features[rows.tolist()], labels[rows]

    def _project_features(self, features: Tensor) -> Tensor:
        projected = quantize_values(features, 2**-10) @ self.projection.double()
        return quantize_values(torch.relu(projected), 2**-4)

    def samples_held(self) -> int:
        return len(self.fifth)

    def weights_held(self) -> int:
        return self.sums.gram.numel() + self.projection.numel()
