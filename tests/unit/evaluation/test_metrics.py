"""Metrics against independently computed values."""

from collections import Counter

import numpy as np
import pytest

from lifelane.evaluation.metrics import (
    AnytimeAccuracy,
    LabeledPredictions,
    SnapshotScores,
    compute_accuracy_metrics,
    compute_backward_transfer,
    compute_forgetting,
    is_at_chance_level,
)


def make_predictions(labels, predicted, confidence=1.0):
    confidence = np.resize(confidence, len(labels))
    return LabeledPredictions(np.array(labels), np.array(predicted), confidence)


def make_scores(is_correct):
    predictions = make_predictions([1] * len(is_correct), is_correct)
    return SnapshotScores(np.arange(len(is_correct)), predictions, np.arange(2), 100.0, None)


@pytest.mark.parametrize("seed", range(10))
def test_metrics_match_confusion_counts(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([0, 1, 3, 4], 200, p=[0.7, 0.2, 0.05, 0.05])
    predicted = rng.integers(4, size=200)
    predictions = make_predictions(labels, predicted)
    counts = Counter(zip(labels, predicted, strict=True))
    correct = {label: counts[label, label] for label in (0, 1, 3, 4)}
    label_counts, predicted_counts = Counter(labels), Counter(predicted)

    assert predictions.accuracy == pytest.approx(100 * sum(correct.values()) / len(labels))
    assert predictions.per_class.recall == pytest.approx(
        {label: 100 * correct[label] / label_counts[label] for label in correct}
    )
    # Class 4 is never predicted, so it has no precision and an F1 score of 0.
    assert predictions.per_class.precision == pytest.approx(
        {label: 100 * correct[label] / predicted_counts[label] for label in (0, 1, 3)}
    )
    totals = label_counts + predicted_counts
    assert predictions.per_class.f1 == pytest.approx(
        {label: 200 * correct[label] / totals[label] for label in correct}
    )
    assert {(row, column): count for row, column, count in predictions.count_confusions()} == counts


def test_mean_class_accuracy_weights_imbalanced_classes_equally():
    predictions = make_predictions([0] * 90 + [1] * 10, [0] * 100)
    assert (predictions.accuracy, predictions.mean_class_accuracy) == (90, 50)
    assert predictions.count_confusions() == [[0, 0, 90], [1, 0, 10]]


def test_calibration_error_weights_bins_by_size():
    # One bin has 4 samples at 90% confidence and 75% accuracy; the other 2 at 51% and 50%.
    predictions = make_predictions([0] * 6, [0, 0, 0, 1, 0, 1], [0.9] * 4 + [0.5, 0.52])
    assert predictions.calibration_error == pytest.approx((4 * 15 + 2 * 1) / 6)


def test_forgetting_and_average_accuracies():
    history = [
        make_predictions([0, 0], [0, 0]),
        make_predictions([0, 0, 1, 1], [0, 1, 1, 0]),
        make_predictions([0, 0, 1, 1, 2], [1, 1, 1, 1, 2]),
    ]
    assert compute_forgetting(history) == (100 - 50) / 2  # class 2 has no earlier recall
    assert compute_forgetting(history[:1]) is None
    metrics = compute_accuracy_metrics(history)
    assert metrics["amca"] == pytest.approx((100 + 50 + 200 / 3) / 3)
    assert metrics["average_accuracy"] == pytest.approx((100 + 50 + 60) / 3)


def test_backward_transfer_compares_final_with_first_group_accuracy():
    accuracies = [{"1": 90}, {"1": 70, "2": 80}, {"1": 50, "2": 84, "3": 10}]
    assert compute_backward_transfer(accuracies) == (-40 + 4) / 2
    assert compute_backward_transfer(accuracies[:1]) is None


def test_worst_dip_uses_only_samples_scored_at_the_boundary():
    anytime = AnytimeAccuracy()
    anytime.add_point(10, make_scores([0, 0, 1, 1]))
    assert anytime.compute_metrics() == {"anytime_accuracy": 50, "worst_dip": None}
    anytime.boundary_scores = make_scores([1, 1, 1, 0])
    anytime.add_point(20, make_scores([1, 0, 0, 0, 1, 1, 1, 1]))
    anytime.add_point(30, make_scores([1, 1, 1, 1, 0, 0, 0, 0]))
    expected = {"anytime_accuracy": (50 + 62.5 + 50) / 3, "worst_dip": 75 - 25}
    assert anytime.compute_metrics() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mean_recall", "class_count", "expected"),
    [(0.1, 10, True), (0.109, 10, True), (0.111, 10, False), (0.5, 2, True), (1.0, 1, False)],
)
def test_collapse_threshold_depends_on_class_count(mean_recall, class_count, expected):
    assert is_at_chance_level(mean_recall, class_count) == expected
