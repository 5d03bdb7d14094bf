"""The permutation test, and the error rates of the regression check on simulated models."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from check_support import MODEL, make_records, run_check

from lifelane.evaluation.significance import find_significant_drops, run_permutation_test


@pytest.mark.parametrize("seed", range(5))
def test_p_value_equals_enumeration_of_all_signs(seed):
    losses = np.random.default_rng(seed).integers(-3, 7, 9)
    sums = np.array(list(product((-1, 1), repeat=9))) @ losses
    expected = np.mean(sums >= losses.sum())
    assert run_permutation_test(losses, 0).p_value == pytest.approx(expected, abs=1e-12)


def test_correction_counts_only_attainable_p_values():
    def is_first_significant(other_losses, tolerated_loss=0, multiplicity=1):
        tests = [run_permutation_test(np.ones(6, int), 0)]  # p = 1/64
        tests += [run_permutation_test(np.array(other_losses), tolerated_loss)] * 2
        return find_significant_drops(tests, [multiplicity, 1, 1], 0.035)[0]

    assert is_first_significant([1, -1, 1, -1, 1])  # their p-value is at least 1/32
    assert not is_first_significant([1, -1] * 3)  # 3/64
    assert is_first_significant([1, -1] * 3, tolerated_loss=6)
    assert not is_first_significant([0], multiplicity=3)


def simulate_equal_models(rng, groups_per_class, mean_group_size):
    """Return records in which each model is right or wrong on a whole group, with 3% noise."""
    group_labels = np.repeat(np.arange(len(groups_per_class)), groups_per_class)
    sizes = rng.geometric(1 / mean_group_size, len(group_labels))
    groups = np.repeat(np.arange(len(group_labels)), sizes)
    success_probabilities = rng.beta(0.85, 0.15, len(group_labels))  # 13% of the groups differ
    is_correct = (rng.random((2, len(group_labels))) < success_probabilities)[:, groups]
    is_correct ^= (rng.random(is_correct.shape) < 0.03) & (sizes[groups] > 1)
    set_names = np.array(["first", "second", MODEL.increment])[groups % 3]
    return make_records(group_labels[groups], *is_correct, groups, set_names)


def count_outcomes(groups_per_class, mean_group_size, run_count):
    rng = np.random.default_rng(0)
    return Counter(
        run_check(simulate_equal_models(rng, groups_per_class, mean_group_size)).outcome
        for _ in range(run_count)
    )


def test_equal_models_with_correlated_groups_fail_at_most_one_time_in_twenty():
    assert count_outcomes([15] * 20, 4, run_count=200)["pass"] >= 190


def test_equal_models_with_many_small_classes_are_rarely_inconclusive():
    assert count_outcomes(np.geomspace(1, 10, 100).astype(int), 1, run_count=50)["pass"] >= 47


def simulate_class_drop(rng, other_class_size):
    """Return records in which class 0 of 20 has 30 samples, and an expected drop from 90 to 60."""
    labels = np.repeat(np.arange(20), [30] + [other_class_size] * 19)
    difficulty = rng.random(len(labels))
    was_correct = difficulty < 0.9
    is_redrawn = rng.random(len(labels)) < 0.25  # so that 4.5% of the other samples differ
    difficulty[is_redrawn] = rng.random(is_redrawn.sum())
    return make_records(labels, was_correct, difficulty < np.where(labels == 0, 0.6, 0.9))


@pytest.mark.parametrize("other_class_size", [30, 100])
def test_drop_of_30_points_in_30_samples_is_detected(other_class_size):
    rng = np.random.default_rng(0)
    results = [run_check(simulate_class_drop(rng, other_class_size)) for _ in range(100)]
    assert sum("0" in result.regressed_classes for result in results) >= 80
