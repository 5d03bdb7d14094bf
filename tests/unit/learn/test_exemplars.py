"""Exemplar selection by herding."""

import numpy as np
import pytest
from numeric_support import normalize_rows
from support import get_trainer, make_images, make_learner, train_learner

from lifelane.learn.exemplars import rank_by_herding


@pytest.mark.parametrize("seed", range(5))
def test_herding_matches_greedy_algorithm_of_icarl(seed):
    features, expected = normalize_rows(np.random.default_rng(seed).normal(size=(30, 8))), []

    def compute_distance(index):
        return np.linalg.norm(features.mean(0) - features[[*expected, index]].mean(0))

    for _ in range(12):
        candidates = [index for index in range(30) if index not in expected]
        expected.append(min(candidates, key=compute_distance))
    assert rank_by_herding(features, 12).tolist() == expected
    assert rank_by_herding(features, 12).tolist() == expected  # `features` was not modified


def test_class_below_quota_stores_each_sample_once():
    labels = [0] * 3 + [1] * 25
    learner = train_learner(make_learner("icarl", {"per_class": 20}), labels)
    small_class, large_class = get_trainer(learner).method.exemplars
    assert sorted(small_class.tolist()) == sorted(make_images(labels)[:3].tolist())
    assert len(large_class) == 20


def test_smaller_quota_drops_lowest_ranked_exemplars():
    learner = train_learner(make_learner("icarl", {"memory": 22}), [0, 1, 2] * 8)
    before = get_trainer(learner).method.exemplars
    after = get_trainer(train_learner(learner, [3, 4] * 12)).method.exemplars
    assert [len(pixels) for pixels in before] == [7] * 3
    assert [len(pixels) for pixels in after] == [4] * 5
    assert all(old[:4].equal(new) for old, new in zip(before, after, strict=False))
