"""The out-of-fold margins of labels."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from lifelane.curation import audit
from lifelane.curation.audit import audit_labels, compute_margins, subsample_classes
from lifelane.shards.format import SampleReference


def make_samples(labels, groups=None):
    groups = range(1, len(labels) + 1) if groups is None else groups
    return [
        SampleReference("", int(label), 0, 0, 0, 0, index, int(group))
        for index, (label, group) in enumerate(zip(labels, groups, strict=True))
    ]


def make_features(labels, noise=0.3):
    rng = np.random.default_rng(0)
    return torch.tensor(np.eye(8)[labels] + rng.normal(0, noise, (len(labels), 8))).float()


def run_audit(labels, features, groups=None):
    return audit_labels(make_samples(labels, groups), features, np.bincount(labels))


def test_margin_is_the_normalized_difference_of_probabilities():
    logits = np.log([[0.6, 0.2, 0.2], [0.1, 0.3, 0.6]])
    assert compute_margins(logits, np.array([1, 2])) == pytest.approx([0.5, -1 / 3])


def test_margins_match_cross_validated_scikit_learn():
    labels = np.repeat([0, 1, 2], [50, 25, 10])
    features, folds = make_features(labels, noise=0.6), np.arange(85) % 5
    inputs = (features - features.mean(0)).numpy()
    inputs /= np.sqrt((inputs**2).sum(1).mean())
    expected = np.zeros(85)
    for fold in range(5):
        probe = LogisticRegression().fit(inputs[folds != fold], labels[folds != fold])
        for row in np.flatnonzero(folds == fold):
            probabilities = probe.predict_proba(inputs[[row]])[0]
            own, other = probabilities[labels[row]], np.delete(probabilities, labels[row]).max()
            expected[row] = (other - own) / (other + own)
    margins = {result.sample.id: result.margin for result in run_audit(labels, features)}
    assert [margins[row] for row in range(85)] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("max_probe_samples", [60, 20_000])
def test_changed_labels_come_first_with_their_true_class(max_probe_samples, monkeypatch):
    monkeypatch.setattr(audit, "MAX_PROBE_SAMPLES", max_probe_samples)
    true_labels = np.arange(150) % 3
    labels, changed_rows = true_labels.copy(), [4, 50, 99]
    labels[changed_rows] = (labels[changed_rows] + 1) % 3
    results = run_audit(labels, make_features(true_labels, noise=0.1))
    assert len(results) == 150
    suggestions = {result.sample.id: result.suggested_label for result in results[:3]}
    assert suggestions == {row: true_labels[row] for row in changed_rows}
    assert results[3].margin < 0


def test_copies_in_one_group_do_not_confirm_their_label():
    true_labels = np.array([0] * 30 + [1] * 30 + [0] * 20)
    labels, groups = np.r_[true_labels[:60], [1] * 20], np.r_[1:61, [61] * 20]
    features = make_features(true_labels, noise=0.1)
    features[60:, 5] = 2  # identifies the group
    assert sum(result.margin > 0 for result in run_audit(labels, features, groups)) == 20
    assert sum(result.margin > 0 for result in run_audit(labels, features)) == 0


def test_result_does_not_depend_on_sample_order():
    labels = np.arange(40) % 2
    samples, features, counts = make_samples(labels), make_features(labels), np.bincount(labels)
    expected = audit_labels(samples, features, counts)
    assert audit_labels(samples[::-1], features.flip(0), counts) == expected


def test_labels_that_cannot_be_cross_validated_are_omitted():
    labels = np.array([0] * 10 + [2] * 10 + [3])  # class 1 has no sample
    results = run_audit(labels, make_features(labels))
    assert {result.sample.label for result in results} == {0, 2}
    assert all(np.isfinite(result.margin) for result in results)
    assert run_audit(labels[:10], make_features(labels[:10])) == []
    assert audit_labels([], torch.empty(0, 8), np.zeros(0)) == []


def test_subsampling_thins_only_the_largest_classes():
    labels = np.repeat([0, 1, 2], [10, 2, 7])
    assert np.bincount(labels[subsample_classes(labels, 12)]).tolist() == [5, 2, 5]
