"""The base class of methods that fit a head to the features of a frozen backbone."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from lifelane.common.config import Section
from lifelane.learn.algorithm import Algorithm
from lifelane.models.ood import MahalanobisDetector
from lifelane.models.params import ResolvedModelConfig
from lifelane.models.result_cache import NO_CACHE
from lifelane.shards.crops import Crops
from lifelane.shards.samples import Samples

MIN_CALIBRATION_COUNT = 20  # fewer samples determine no 95% quantile


class Head(NamedTuple):
    """The fields of a `Snapshot` that are applied to the backbone's features.

    Attributes:
        weight: The linear layer's weight, with one row per class.
        bias: The linear layer's bias, with one value per class.
        projection: An optional matrix that is applied, with a ReLU, before the linear layer.
        familiarity: An optional out-of-distribution detector.
    """

    weight: Tensor
    bias: Tensor
    projection: Tensor | None = None
    familiarity: MahalanobisDetector | None = None


class FeatureMethod[Options: Section](Algorithm[Options]):
    """A method that takes no gradient steps. Subclasses implement `observe` and `fit`.

    Attributes:
        batch_keys: The batch's rows of `Samples.keys` while the engine calls `observe`.
        batch_crops: The batch's crops at that time.
        adapted_groups: The groups of the samples that the backbone was adapted on.
        result_cache: Memoizes the built-in methods' fits in the stages.
    """

    batch_keys: np.ndarray | None = None
    batch_crops: Crops | None = None
    adapted_groups = np.empty(0, np.int64)
    result_cache = NO_CACHE
    default_model = ResolvedModelConfig(
        backbone="vit_small_patch14_dinov2.lvd142m",
        input_size=112,
        resize="bicubic",
        features="normalized",
    )

    def find_unadapted_samples(self, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the samples that resemble new data, for use in calibration.

        Those that the backbone was adapted on look easier. They count only if the others are few.
        """
        is_unadapted = ~np.isin(keys["group"], self.adapted_groups)
        return is_unadapted | (is_unadapted.sum() < MIN_CALIBRATION_COUNT)

    def select_samples(self, samples: Samples) -> np.ndarray:
        """Choose the samples whose features `observe` needs.

        Args:
            samples: A whole experience, or the samples of one call of `Learner.observe`.

        Returns:
            Row indices in ascending order, by default all. The others must not affect the result.
        """
        return np.arange(len(samples))

    def observe(self, features: Tensor, labels: np.ndarray) -> None:
        """Update the method's state with a batch. The result must not depend on the batching.

        Args:
            features: A float16 tensor of shape (N, width), on the device.
            labels: N class indices.
        """
        raise NotImplementedError

    def fit(self) -> Head:
        """Fit a head. This may be called at any time, and must not change the method's state.

        Returns:
            A head with one row for each of the `class_count` classes.
        """
        raise NotImplementedError
