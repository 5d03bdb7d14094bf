"""`run_classifier` on crops and on precomputed features."""

from dataclasses import replace

import pytest
import torch
from support import get_trainer, make_images, make_learner, train_learner

from lifelane import LifelaneError
from lifelane.models.classifier import Classifier, run_classifier
from lifelane.models.features import LocalFeatureExtractor
from lifelane.shards.crops import Crops

CROPS = Crops.from_pixels(torch.from_numpy(make_images([0, 1, 2] * 3, seed=5)))


def train_snapshot(method):
    return get_trainer(train_learner(make_learner(method), [0, 1, 2] * 10)).create_snapshot()


def test_crops_and_precomputed_features_give_the_same_output():
    snapshot = train_snapshot("feature_replay")
    head, extractor = Classifier.from_head(snapshot), LocalFeatureExtractor(snapshot)
    expected = run_classifier(head, extractor(CROPS).split(4))
    # Without an extractor, batches are not padded to a fixed size, so the last bits may differ.
    from_crops = run_classifier(Classifier(snapshot), CROPS.split(4))
    torch.testing.assert_close(from_crops, expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("batches", [[], [CROPS[:0]]])
def test_empty_input_gives_empty_output(batches):
    probabilities, ood_scores = run_classifier(
        Classifier(train_snapshot("feature_replay")), batches
    )
    assert (probabilities.shape, ood_scores.shape) == ((0, 3), (0,))


def test_ood_scores_are_none_without_a_detector():
    assert run_classifier(Classifier(train_snapshot("slda")), [CROPS]).ood_scores is None


def test_nan_probabilities_are_rejected():
    snapshot = replace(train_snapshot("slda"), bias=torch.full((3,), torch.nan))
    with pytest.raises(LifelaneError, match="predicts NaN"):
        run_classifier(Classifier(snapshot), [CROPS])
