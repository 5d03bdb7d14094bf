"""The Mahalanobis out-of-distribution (OOD) score."""

import numpy as np
import pytest
import torch
from numeric_support import make_feature_clusters
from support import make_images, make_learner, train_learner

from lifelane import Predictor
from lifelane.models.ood import fit_ood_detector

STRIPED_IMAGES = np.resize(np.array([255, 0, 0, 0, 0, 255], np.uint8), (10, 8, 8, 3))


@pytest.mark.parametrize(
    "groups",
    [np.arange(40), np.arange(40) // 3, np.arange(40) % 7, np.arange(40) % 3],
    ids=["single_samples", "copies", "frames_with_both_classes", "larger_than_width"],
)
def test_ood_score_is_mahalanobis_distance_relative_to_leave_group_out_quantile(groups):
    features, labels = make_feature_clusters([25, 15], width=12)
    points = features.double().numpy()
    queries = make_feature_clusters([3, 3], seed=1, width=12)[0].float()

    def compute_statistics(mask):
        means = np.stack([points[mask & (labels == label)].mean(0) for label in (0, 1)])
        deviations = points[mask] - means[labels[mask]]
        return means, deviations.T @ deviations

    all_samples = np.ones(40, bool)
    ridge = 0.1 * compute_statistics(all_samples)[1].diagonal().mean()

    def compute_squared_distances(mask, rows):
        means, scatter = compute_statistics(mask)
        differences, precision = rows[:, None] - means, np.linalg.inv(scatter + ridge * np.eye(12))
        return np.einsum("nci,ij,ncj->nc", differences, precision, differences)

    leave_group_out = [
        compute_squared_distances(groups != groups[index], points[[index]])[0, labels[index]]
        for index in range(40)
    ]
    nearest = compute_squared_distances(all_samples, queries.numpy()).min(1)
    expected = np.sqrt(nearest / np.quantile(leave_group_out, 0.95))
    detector = fit_ood_detector(features.float(), torch.tensor(labels), torch.tensor(groups))
    assert detector.compute_scores(queries).numpy() == pytest.approx(expected, rel=1e-3)


def test_no_detector_is_fitted_if_each_class_is_one_group():
    features, labels = make_feature_clusters([9, 9])
    assert fit_ood_detector(features.float(), torch.tensor(labels), torch.tensor(labels)) is None


def test_learner_and_exported_snapshot_flag_ood_images():
    learner = train_learner(make_learner("feature_replay"), [0, 1] * 100)
    learner.export("snapshot")
    for model in (learner, Predictor.load("snapshot")):
        assert model.predict(STRIPED_IMAGES).unfamiliar.all()
        assert model.predict(make_images([0, 1] * 100, 5)).unfamiliar.mean() < 0.12


@pytest.mark.parametrize("method", ["feature_replay", "replay"], ids=["two_samples", "no_detector"])
def test_ood_score_is_none_when_unavailable(method):
    prediction = train_learner(make_learner(method), [0, 1]).predict(STRIPED_IMAGES)
    assert prediction.unfamiliarity is None and prediction.unfamiliar is None
