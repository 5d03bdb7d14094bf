"""Logistic regression on a class-balanced reservoir of frozen backbone features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.device import copy_to_device
from lifelane.learn.drift import NO_DECAY, AgedSamples
from lifelane.learn.feature_memory import FeatureReservoir
from lifelane.learn.feature_method import FeatureMethod, Head
from lifelane.learn.groups import index_groups
from lifelane.learn.logistic import LogisticHead
from lifelane.methods.params import FeatureReplayParams
from lifelane.models.ood import MahalanobisDetector, fit_ood_detector
from lifelane.shards.samples import Samples


class FeatureReplay(FeatureMethod[FeatureReplayParams]):
    """A linear probe and an OOD detector, both refitted to the stored features on demand."""

    Params = FeatureReplayParams
    persistent = ("memory", "half_life")
    refitted = ("c", "calibration")

    def setup(self) -> None:
        self.memory = FeatureReservoir(self.params.per_class, self.network.seed)
        self.half_life = NO_DECAY  # of the sample weights, in experiences

    @property
    def is_balanced(self) -> bool:
        return True

    def select_samples(self, samples: Samples) -> np.ndarray:
        if self._is_observe_overridden():
            return super().select_samples(samples)
        return self.memory.find_admitted_rows(samples.labels, samples.compute_content_hashes())

    def observe(self, features: Tensor, labels: np.ndarray) -> None:
        crops = None if self._is_observe_overridden() else self.batch_crops
        priorities = (
            self.memory.compute_hash_priorities(crops.compute_content_hashes()) if crops else None
        )
        self.memory.offer(features, labels, self.batch_keys, priorities)

    def end(self) -> None:
        """Test for concept drift, and if there is any, let new samples displace old ones faster."""
        if self.progress.experience and len(self.memory):
            self.half_life = self._select_half_life(*self.memory.get_sorted_samples())
        if self.half_life != NO_DECAY:
            self.memory.rescale_priorities()

    def fit(self) -> Head:
        stored_samples = self.memory.get_sorted_samples()
        features, labels, keys = stored_samples
        is_scored, cache = self.find_unadapted_samples(keys), self.result_cache

        def fit_linear_layer() -> tuple[Tensor, Tensor]:
            samples = _make_aged_samples(*stored_samples)
            weights = samples.compute_weights(self.half_life)
            targets = copy_to_device(labels, features.device)
            head = LogisticHead(samples.features, targets, self.class_count, self.params.c, weights)
            return head.fit(self.params.calibration, samples.groups, is_scored)

        def fit_detector() -> Sequence[Tensor]:
            arrays = (labels, index_groups(keys["group"]), is_scored)
            tensors = (copy_to_device(array, features.device) for array in arrays)
            return fit_ood_detector(features.float(), *tensors) or ()

        options = (self.class_count, self.half_life, self.params.c, self.params.calibration)
        weight, bias = cache.memoize_result(fit_linear_layer, *stored_samples, is_scored, options)
        detector = cache.memoize_result(fit_detector, *stored_samples, is_scored)
        return Head(weight, bias, familiarity=MahalanobisDetector(*detector) if detector else None)

    def _select_half_life(self, features: Tensor, labels: np.ndarray, keys: np.ndarray) -> float:
        def select_half_life() -> list[Tensor]:
            half_life = _make_aged_samples(features, labels, keys).select_half_life(self.half_life)
            return [torch.tensor(half_life, dtype=torch.float64)]

        (half_life,) = self.result_cache.memoize_result(
            select_half_life, features, labels, keys, self.half_life
        )
        return half_life.item()

    def _is_observe_overridden(self) -> bool:
        """Return whether a subclass may use every feature, or pass on only some of a batch."""
        return type(self).observe is not FeatureReplay.observe

    def samples_held(self) -> int:
        return len(self.memory)


def _make_aged_samples(features: Tensor, labels: np.ndarray, keys: np.ndarray) -> AgedSamples:
    return AgedSamples(features.float(), labels, index_groups(keys["group"]), keys["experience"])
