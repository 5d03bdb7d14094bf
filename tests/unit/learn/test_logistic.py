"""Calibration of the logistic head."""

import numpy as np
import pytest
import torch
from numeric_support import make_feature_clusters

from lifelane.learn.logistic import LogisticHead, fit_logit_scale


@pytest.mark.parametrize("scale", [0.5, 1, 3])
def test_fit_logit_scale_recovers_generating_scale(scale):
    torch.manual_seed(0)
    logits = torch.randn(4000, 5)
    labels = torch.multinomial((scale * logits).softmax(1), 1)[:, 0]
    assert fit_logit_scale(logits, labels) == pytest.approx(scale, rel=0.08)


def test_calibration_corrects_underconfident_head():
    features, labels = make_feature_clusters([15] * 20, seed=0, center_std=0.5)
    test_features, test_labels = make_feature_clusters([15] * 20, seed=1, center_std=0.5)

    def compute_calibration_gap(calibrate):
        weight, bias = LogisticHead(features.float(), torch.tensor(labels), 20, 3).fit(calibrate)
        confidences, predictions = (test_features.float() @ weight.T + bias).softmax(1).max(1)
        return abs(confidences.mean().item() - np.mean(predictions.numpy() == test_labels))

    assert compute_calibration_gap(calibrate=True) < 0.06
    assert compute_calibration_gap(calibrate=False) > 0.3
