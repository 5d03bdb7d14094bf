"""Concept drift in feature_replay."""

import numpy as np
import pytest
import torch
from numeric_support import make_feature_clusters
from support import get_trainer, make_learner

from lifelane.learn import drift
from lifelane.learn.drift import NO_DECAY, AgedSamples
from lifelane.shards.samples import make_unknown_keys


def make_rotated_clusters(degrees, class_counts, seed):
    """Return classes 0 and 1 on opposite sides of a circle; any further class is stationary."""
    features, labels = make_feature_clusters(class_counts, seed, center_std=0)
    angles = np.radians(degrees + 180 * labels)
    features[:, :2] += torch.tensor(
        2 * np.c_[np.cos(angles), np.sin(angles)] * (labels < 2)[:, None]
    )
    features[np.flatnonzero(labels > 1), labels[labels > 1]] += 5
    return features, labels


def create_trainer(class_count, **options):
    trainer = get_trainer(make_learner("feature_replay", options))
    trainer._register_classes(map(str, range(class_count)))
    return trainer


def train_on_features(trainer, features, labels):
    trainer.begin_experience([])
    trainer.method.batch_keys = make_unknown_keys(len(labels))
    trainer.method.batch_keys["experience"] = trainer.experience_count
    trainer.method.observe(features, labels)
    trainer.end_experience()


def measure_recalls(trainer, features, labels):
    head = trainer.method.fit()
    predictions = (features.float() @ head.weight.T + head.bias).argmax(1).numpy()
    return np.bincount(labels, predictions == labels) / np.bincount(labels)


@pytest.mark.parametrize("per_class", [2000, 200])
def test_rotating_classes_are_tracked_and_absent_class_is_retained(per_class):
    trainer = create_trainer(3, per_class=per_class)
    for index in range(12):
        class_counts = [100, 100, 0 if index else 100]
        train_on_features(trainer, *make_rotated_clusters(15 * index, class_counts, index))
    test_set = make_rotated_clusters(165, [500] * 3, seed=99)
    assert measure_recalls(trainer, *test_set).min() >= 0.9
    experiences = trainer.method.memory.get_sorted_samples()[2]["experience"]
    assert (experiences == 12).sum() > 100

    for class_counts in ([2, 1, 0], [0, 0, 200]):  # no evidence about the rotating classes
        train_on_features(trainer, *make_rotated_clusters(165, class_counts, seed=50))
        assert measure_recalls(trainer, *test_set).min() >= 0.9


def test_one_changed_class_among_many_is_not_outvoted():
    def make_experience(seed, has_changed):
        features, labels = make_feature_clusters([60] * 20, seed, center_std=0.5)
        if has_changed:  # class 0 now resembles class 1
            features[:60] = make_feature_clusters([0, 60], 50 + seed, center_std=0.5)[0] + 0.4
        return features, labels

    trainer = create_trainer(20)
    for index in range(8):
        train_on_features(trainer, *make_experience(index, has_changed=index == 7))
    test_set = make_experience(20, has_changed=True)
    recalls = measure_recalls(trainer, *test_set)
    trainer.method.half_life = NO_DECAY
    assert recalls[0] > 0.7 > measure_recalls(trainer, *test_set)[0]


@pytest.mark.parametrize("domain_shift", [0, 1])
@pytest.mark.parametrize("seed", range(3))
def test_stationary_stream_and_domain_shift_give_undecayed_head(seed, domain_shift):
    trainer, reference = create_trainer(4, per_class=200), create_trainer(4, per_class=200)
    for index in range(6):
        features, labels = make_feature_clusters([150, 60, 30, 4], seed=10 * seed + index)
        features += domain_shift * (index % 2)
        train_on_features(trainer, features, labels)
        reference.method.observe(features, labels)
    assert trainer.method.fit().weight.equal(reference.method.fit().weight)


def test_screening_rejects_stationary_data_without_logistic_regression(monkeypatch):
    monkeypatch.setattr(drift, "_fit_logistic", None)
    features, labels = make_feature_clusters([300] * 5)
    rows = np.arange(len(labels))
    assert AgedSamples(features.float(), labels, rows, rows % 3).select_half_life() == NO_DECAY


def test_weights_halve_per_half_life_and_sum_to_effective_sample_size():
    labels, experiences = np.repeat([0, 0, 1], 20), np.repeat([1, 5, 1], 20)
    history = AgedSamples(torch.zeros(60, 2), labels, np.arange(60), experiences)
    # Class 0 has the decays 1/2 and 1, whose effective sample size is 30² / 25 = 36.
    assert history.compute_weights(1) == pytest.approx(np.repeat([0.6, 1.2, 1], 20))
