"""Training on frozen features: default backbones, refitting, run metadata and the class prior."""

import numpy as np
import pytest
import torch
from support import (
    export_to_bytes,
    get_state,
    get_trainer,
    make_images,
    make_learner,
    train_learner,
)

from lifelane.learn.config import ResolvedConfig
from lifelane.methods.registry import METHODS
from lifelane.models.features import LocalFeatureExtractor
from lifelane.shards.samples import Samples


@pytest.mark.parametrize(
    ("method", "model", "expected"),
    [
        ("feature_replay", {}, ("vit_small_patch14_dinov2.lvd142m", 112)),
        ("finetune", {}, ("resnet18.tv_in1k", 64)),
        ("slda", {"backbone": "resnet50", "input_size": 96}, ("resnet50", 96)),
    ],
)
def test_default_backbone_depends_on_method(method, model, expected):
    config = ResolvedConfig.from_params({"method": method, "model": model}, METHODS)
    assert (config.model.backbone, config.model.input_size) == expected


@pytest.mark.parametrize(("label", "max_count"), [(0, 105), (1, 10)], ids=["common", "rare"])
def test_head_is_refitted_after_sufficient_growth_and_for_every_export(label, max_count):
    """105 is just under 5% of the 2,105 samples, and 10 is a third of the rare class's 30."""
    learner, labels = make_learner("slda"), [0] * 1980 + [1] * 20
    trainer = get_trainer(learner)
    learner.observe(make_images(labels), labels)
    initial_classifier, initial_export = trainer.get_classifier(), export_to_bytes(learner)

    learner.observe(make_images([label] * max_count, 1), [label] * max_count)
    assert trainer.get_classifier() is initial_classifier
    assert export_to_bytes(learner) != initial_export

    learner.observe(make_images([label], 2), [label])
    assert trainer.get_classifier() is not initial_classifier
    learner.observe(make_images([2]), [2])
    assert learner.predict(make_images([0])).classes == list("012")


def test_run_metadata_includes_environment_of_remote_extractor():
    def make_remote_extractor(snapshot):
        extractor = LocalFeatureExtractor(snapshot)
        extractor.environment = extractor.environment | {"device": "worker GPU"}
        return extractor

    state = get_state(make_learner("slda"))
    state.trainer.engine.set_extractor_factory(LocalFeatureExtractor)
    assert "environment_of_features" not in state.get_run_metadata()
    state.trainer.engine.set_extractor_factory(make_remote_extractor)
    assert state.get_run_metadata()["environment_of_features"]["device"] == "worker GPU"


@pytest.mark.parametrize(
    ("method", "is_balanced"),
    [
        ("feature_replay", True),
        ("slda", True),
        ("adjusted_replay", True),
        ("icarl", True),
        ("replay", False),
        ("ranpac", False),
    ],
)
def test_prior_adds_log_class_counts_to_bias_of_balanced_methods(method, is_balanced):
    def compute_bias(prior):
        learner = make_learner(method, train={"prior": prior})
        train_learner(learner, [0] * 27 + [1] * 3, [0] * 9 + [1])
        return get_trainer(learner).create_snapshot().bias

    expected = 0.5 * np.log([36, 4]) if is_balanced else [0, 0]
    assert (compute_bias(0.5) - compute_bias(0)).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("class_quota", [1, 4])
def test_skipping_samples_that_are_not_kept_gives_the_same_model(class_quota):
    skipping, reference = (
        make_learner("feature_replay", {"per_class": class_quota}, train={"prior": 1}) for _ in "ab"
    )
    get_trainer(reference).method.select_samples = lambda samples: np.arange(len(samples))
    trainer, rng = get_trainer(skipping), np.random.default_rng(0)
    for seed, sample_count in enumerate((60, 60, 2, 2)):
        labels = rng.choice(3, sample_count, p=[0.7, 0.2, 0.1])
        images, image_count = make_images(labels, seed), trainer.network.processed_image_count
        trainer.train_experience(Samples.from_pixels(torch.from_numpy(images), labels), "012")
        assert trainer.network.processed_image_count - image_count <= 3 * class_quota
        with reference.experience(labels):
            reference.observe(images, labels)
    assert export_to_bytes(skipping) == export_to_bytes(reference)


def test_observe_computes_only_the_features_that_are_stored():
    labels = [0, 1] * 20
    images = make_images(labels)
    whole, incremental = (make_learner("feature_replay", {"per_class": 3}) for _ in range(2))
    whole.observe(images, labels)
    for image, label in zip(images, labels, strict=True):
        incremental.observe([image], [label])
    assert get_trainer(whole).network.processed_image_count == 2 * 3
    assert get_trainer(incremental).network.processed_image_count < len(labels)
    assert (whole.predict(images).probabilities == incremental.predict(images).probabilities).all()
