"""The methods on frozen features, compared with scikit-learn."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numeric_support import make_feature_clusters
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from support import (
    FEATURE_METHODS,
    export_to_bytes,
    get_state,
    get_trainer,
    make_images,
    make_learner,
    train_learner,
)

from lifelane import Learner, LifelaneError


def fit_head(name, options, features, labels):
    """Return the method `name` after it has observed `features`, and its fitted head."""
    trainer = get_trainer(make_learner(name, options))
    trainer._register_classes(map(str, range(labels.max() + 1)))
    trainer.method.observe(features, labels)
    return trainer.method, trainer.method.fit()


@pytest.mark.parametrize("class_counts", [[80, 80, 80], [400, 60, 12, 3]])
def test_feature_replay_matches_logistic_regression_without_class_prior(class_counts):
    features, labels = make_feature_clusters(class_counts)
    _, head = fit_head("feature_replay", {"calibration": False}, features, labels)
    inputs = features.double().numpy() - features.double().numpy().mean(0)
    inputs /= np.sqrt((inputs**2).sum(1).mean())
    reference = LogisticRegression(alpha=0.1, tol=1e-8, max_iter=999).fit(inputs, labels)
    logits = (features.float() @ head.weight.T + head.bias).numpy() + np.log(class_counts)
    assert softmax(logits, 1) == pytest.approx(reference.predict_proba(inputs), abs=5e-3)


def test_slda_matches_linear_discriminant_analysis_with_equal_priors():
    features, labels = make_feature_clusters([90, 90, 90])
    _, head = fit_head("slda", {"shrinkage": 0.2}, features, labels)
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage=0.2).fit(features.double(), labels)
    actual = (features.float() @ head.weight.T + head.bias).softmax(1).numpy()
    assert actual == pytest.approx(reference.predict_proba(features.double()), abs=2e-3)


def test_ranpac_matches_ridge_regression_with_lowest_validation_error():
    features, labels = make_feature_clusters([200, 120, 80])
    method, head = fit_head("ranpac", {}, features, labels)
    inputs, targets = (features.double() @ head.projection.double()).relu(), np.eye(3)[labels]
    validation_rows = {row.numpy().tobytes() for row in method.fifth.get_sorted_samples()[0]}
    is_validation = np.array([row.numpy().tobytes() in validation_rows for row in features])
    assert 60 < is_validation.sum() < 100

    def fit_ridge(alpha, rows):
        return Ridge(alpha, fit_intercept=False).fit(inputs[rows], targets[rows])

    def compute_error(alpha):
        outputs = fit_ridge(alpha, ~is_validation).predict(inputs[is_validation])
        return ((outputs - targets[is_validation]) ** 2).sum()

    best_alpha = min(10.0 ** np.arange(-8, 9), key=compute_error)
    expected = fit_ridge(best_alpha, slice(None)).coef_
    actual = head.weight.numpy() / head.weight.norm().item()
    assert actual == pytest.approx(expected / np.linalg.norm(expected), abs=2e-3)


@pytest.mark.parametrize("method", FEATURE_METHODS)
def test_saved_bytes_are_independent_of_batching_and_reloading(method):
    labels = np.random.default_rng(0).choice([7, 3, 5, 1], 300, p=[0.8, 0.1, 0.07, 0.03])
    pixels, options = make_images(labels), {"per_class": 50} if method == "feature_replay" else {}
    unbatched, batched = make_learner(method, options), make_learner(method, options)
    unbatched.observe(pixels, labels)
    unbatched.save("unbatched")
    for indices in np.split(np.arange(300), [1, 2, 9, 40, 41, 299]):
        batched.observe(pixels[indices], labels[indices])
        assert batched.predict(pixels[:2]).probabilities.sum() == pytest.approx(2)
        batched.save("batched")
        batched = Learner.load("batched", device="cpu")
    assert Path("unbatched").read_bytes() == Path("batched").read_bytes()
    assert export_to_bytes(unbatched) == export_to_bytes(batched)


def test_feature_replay_learns_class_from_three_samples_and_stores_no_pixels():
    learner = make_learner("feature_replay", train={"prior": 0.5})
    train_learner(learner, [0, 1] * 100, [2] * 3)
    assert learner.predict(make_images([2, 0, 1, 2], 9)).labels == list("2012")
    assert get_state(learner).get_run_metadata()["rules"]["samples_held"] == 203
    fields = get_trainer(learner).method.memory.store.fields
    assert {tensor.dtype for tensor in fields.values()} == {torch.float16}


def test_load_accepts_new_head_options_but_rejects_new_memory_size():
    train_learner(make_learner("feature_replay"), [0, 1] * 9).save("learner")
    loaded = Learner.load("learner", methods={"feature_replay": {"c": 1}})
    expected = train_learner(make_learner("feature_replay", {"c": 1}), [0, 1] * 9)
    assert export_to_bytes(loaded) == export_to_bytes(expected)
    with pytest.raises(LifelaneError, match="per_class.*2000.*5"):
        Learner.load("learner", methods={"feature_replay": {"per_class": 5}})
