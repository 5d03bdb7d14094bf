"""The class-balanced reservoir of features."""

import numpy as np
import pytest
import torch
from numeric_support import make_feature_clusters

from lifelane.learn.feature_memory import FeatureReservoir


@pytest.mark.parametrize("seed", range(3))
def test_feature_reservoir_is_balanced_uniform_and_order_independent(seed):
    features, labels = make_feature_clusters([1000, 30, 4])
    features[:, 0] = torch.arange(1034)  # the position in the stream
    ordered, shuffled = FeatureReservoir(100, seed), FeatureReservoir(100, seed)
    ordered.offer(features, labels)
    for indices in np.array_split(np.random.default_rng(seed).permutation(1034), 7):
        shuffled.offer(features[indices], labels[indices])
    stored_features, stored_labels, _ = ordered.get_sorted_samples()
    assert np.bincount(stored_labels).tolist() == [100, 30, 4]
    assert stored_features.equal(shuffled.get_sorted_samples()[0])
    assert stored_features[:100, 0].float().mean() == pytest.approx(500, abs=90)
