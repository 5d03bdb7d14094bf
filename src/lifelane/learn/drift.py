"""Detection of concept drift, and the decay of old samples' weights that corrects it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.device import copy_to_device
from lifelane.learn.groups import assign_folds, compute_group_weights
from lifelane.learn.logistic import LogisticHead

NO_DECAY = 0.0
HALF_LIVES = (3.0, 1.0, 1 / 3)  # in experiences; the longer one wins a tie
FULL_EXPERIENCE_SIZE = 20  # with fewer samples of a class, it ages that class proportionally less
FOLD_COUNT = 2
VALIDATION_C = 10.0  # fixed, because the option `c` may change after training
MIN_Z_SCORE = 3
# Decay also helps a little after a mere domain shift, so a significant gain is not sufficient.
MIN_MEAN_RECALL_GAIN = 0.05
MIN_ERROR_REDUCTION = 1 / 3
MIN_CLASS_RECALL_GAIN = 0.15  # the lower confidence bound that suffices for a single class
SCREENING_Z_SCORE = 2
SCREENING_THRESHOLD_SCALE = 0.25

# Maps training features, labels and weights to the weight and bias of a linear head.
type HeadFitter = Callable[[Tensor, np.ndarray, np.ndarray], tuple[Tensor, Tensor]]


class RecallGain(NamedTuple):
    """The paired difference in recall between two models, with group-clustered standard errors."""

    mean: float
    mean_error: float
    by_class: np.ndarray
    class_errors: np.ndarray
    baseline_error_rate: float

    def is_significant_and_large(
        self, min_z_score: float = MIN_Z_SCORE, threshold_scale: float = 1
    ) -> bool:
        """Return whether the gain is significant and large, on average or for one class."""
        min_gain = max(MIN_MEAN_RECALL_GAIN, MIN_ERROR_REDUCTION * self.baseline_error_rate)
        if self.mean > max(threshold_scale * min_gain, min_z_score * self.mean_error):
            return True
        lower_bound = (self.by_class - MIN_Z_SCORE * self.class_errors).max()
        return bool(self.mean > 0 and lower_bound > threshold_scale * MIN_CLASS_RECALL_GAIN)


class AgedSamples:
    """Stored features with their ages, from which a half-life and sample weights are computed.

    A sample's age is the number of later experiences that contain its class, so a class does not
    age while it is absent.

    Args:
        features: Float32 features of shape (N, width).
        labels: N labels, in ascending order.
        groups: N indices from `index_groups`.
        experiences: N experience numbers.
    """

    def __init__(
        self, features: Tensor, labels: np.ndarray, groups: np.ndarray, experiences: np.ndarray
    ) -> None:
        self.features, self.labels, self.groups = features, labels, groups
        self._group_weights = compute_group_weights(features, labels, groups)
        columns = np.unique(experiences, return_inverse=True)[1]
        counts = np.zeros((labels.max() + 1, columns.max() + 1))
        np.add.at(counts, (labels, columns), self._group_weights)
        durations = np.minimum(counts / FULL_EXPERIENCE_SIZE, 1)
        self._ages = (durations[:, ::-1].cumsum(1)[:, ::-1] - durations)[labels, columns].round(9)

    def compute_weights(self, half_life: float) -> np.ndarray:
        """Return the sample weights. Those of a class sum to its effective sample size."""
        if half_life == NO_DECAY:
            return self._group_weights
        decay = 0.5 ** (self._ages / half_life)
        weights = self._group_weights * decay
        sums, squares = (np.bincount(self.labels, row) for row in (weights, weights * decay))
        return weights * sums[self.labels] / squares[self.labels]

    def select_half_life(self, current_half_life: float = NO_DECAY) -> float:
        """Return the half-life with the best held-out recall, or NO_DECAY without a clear gain.

        The groups of each class's newest samples are cross-validated. A nearest-mean classifier
        screens the half-lives first, so stationary data costs no logistic regression.
        If `current_half_life` shows that drift is established, any gain suffices to continue.
        """
        folds = assign_folds(self.labels, self.groups, FOLD_COUNT)
        is_scored = (self._ages < 1) & (folds >= 0)
        if not (self._ages.any() and is_scored.any()):
            return NO_DECAY
        # The older samples of a scored group are held out too, but not scored.
        folds = np.where(np.isin(self.groups, self.groups[is_scored]), folds, -1)

        def create_evaluator(fit_head: HeadFitter) -> Callable[[float], RecallGain]:
            def validate_half_life(half_life: float) -> np.ndarray:
                return self._score_held_out(fit_head, half_life, folds, is_scored)

            baseline = validate_half_life(NO_DECAY)
            return lambda value: self._compute_gain(baseline, validate_half_life(value), is_scored)

        is_established = current_half_life != NO_DECAY
        screen_half_life = create_evaluator(_fit_nearest_mean)
        half_lives = [
            value
            for value in HALF_LIVES
            if is_established
            or screen_half_life(value).is_significant_and_large(
                SCREENING_Z_SCORE, SCREENING_THRESHOLD_SCALE
            )
        ]
        if not half_lives:
            return NO_DECAY
        evaluate_half_life = create_evaluator(_fit_logistic)
        gains = {value: evaluate_half_life(value) for value in half_lives}
        candidates = [
            value
            for value, gain in gains.items()
            if (gain.mean > 0 if is_established else gain.is_significant_and_large())
        ]
        return max(candidates, key=lambda value: gains[value].mean, default=NO_DECAY)

    def _score_held_out(
        self, fit_head: HeadFitter, half_life: float, folds: np.ndarray, is_scored: np.ndarray
    ) -> np.ndarray:
        """Return 1 for each scored sample that is classified correctly, and 0 for the others."""
        weights, is_correct = self.compute_weights(half_life), np.zeros(len(folds))
        for fold in np.unique(folds[is_scored]):
            weight, bias = fit_head(self.features, self.labels, weights * (folds != fold))
            rows = np.flatnonzero(is_scored & (folds == fold))
            features = self.features[copy_to_device(rows, weight.device)]
            predictions = torch.addmm(bias, features, weight.T).argmax(1).cpu().numpy()
            is_correct[rows] = predictions == self.labels[rows]
        return is_correct

    def _compute_gain(
        self, baseline: np.ndarray, candidate: np.ndarray, is_scored: np.ndarray
    ) -> RecallGain:
        classes, labels = np.unique(self.labels[is_scored], return_inverse=True)
        groups, weights = self.groups[is_scored], self._group_weights[is_scored]
        weights = weights / np.bincount(labels, weights)[labels]
        differences = weights * (candidate - baseline)[is_scored]
        cluster_keys, clusters = np.unique(groups * len(classes) + labels, return_inverse=True)
        cluster_squares = np.bincount(clusters, differences) ** 2
        return RecallGain(
            mean=differences.sum() / len(classes),
            mean_error=float(np.linalg.norm(np.bincount(groups, differences))) / len(classes),
            by_class=np.bincount(labels, differences),
            class_errors=np.sqrt(np.bincount(cluster_keys % len(classes), cluster_squares)),
            baseline_error_rate=1 - weights @ baseline[is_scored] / len(classes),
        )


def _fit_nearest_mean(
    features: Tensor, labels: np.ndarray, weights: np.ndarray
) -> tuple[Tensor, Tensor]:
    fractions = weights / np.maximum(np.bincount(labels, weights), 1e-30)[labels]
    class_rows = features.split(np.bincount(labels).tolist())
    class_fractions = features.new_tensor(fractions).split(np.bincount(labels).tolist())
    means = torch.stack(list(map(torch.matmul, class_fractions, class_rows, strict=True)))
    return means, -means.square().sum(1) / 2


def _fit_logistic(
    features: Tensor, labels: np.ndarray, weights: np.ndarray
) -> tuple[Tensor, Tensor]:
    rows = np.flatnonzero(weights > 1e-3 * np.minimum(np.bincount(labels, weights), 1)[labels])
    indices, targets = (copy_to_device(array, features.device) for array in (rows, labels[rows]))
    class_count = int(labels.max()) + 1
    head = LogisticHead(features[indices], targets, class_count, VALIDATION_C, weights[rows])
    return head.fit(calibrate=False)
