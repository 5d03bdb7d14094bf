"""LoRA adaptation on the first experience."""

import copy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from support import (
    export_to_bytes,
    get_trainer,
    make_images,
    make_learner,
    make_tiny_params,
    read_directory_files,
    train_learner,
)

from lifelane import Learner, LifelaneError, Predictor
from lifelane.learn import adaptation
from lifelane.learn.adaptation import split_samples
from lifelane.learn.logistic import LogisticHead
from lifelane.learn.lora_training import LEARNING_RATE, LoraTrainer, compute_learning_rate
from lifelane.models.feature_store import erase_cached_features
from lifelane.models.lora import attach_lora, merge_lora, pack_factors
from lifelane.models.ood import fit_ood_detector
from lifelane.pipeline.train import train
from lifelane.shards.samples import Samples

MODEL = {"backbone": "test_vit", "input_size": 32, "features": "multilayer", "adapt_samples": 100}
LABELS = [0, 1, 2] * 20


def make_adapting_learner(**model):
    return make_learner("feature_replay", model=MODEL | model)


def is_adapted(learner):
    return "lora" in get_trainer(learner).network.backbone_origin


@pytest.fixture
def training_calls(monkeypatch):
    """A list that receives the sample count of each LoRA training."""
    calls, train_epoch = [], LoraTrainer.train_epoch

    def count_and_train(trainer, samples, on_progress):
        calls.append(len(samples))
        return train_epoch(trainer, samples, on_progress)

    monkeypatch.setattr(LoraTrainer, "train_epoch", count_and_train)
    return calls


def test_merged_weights_give_the_output_of_the_unmerged_model():
    torch.manual_seed(0)
    merged, images = timm.create_model("test_vit", img_size=32).eval(), torch.randn(3, 3, 32, 32)
    unmerged, original_output = copy.deepcopy(merged), merged(images)
    factors = attach_lora(unmerged, np.random.default_rng(0))
    torch.testing.assert_close(unmerged(images), original_output)
    for factor in factors:
        factor.data = (torch.randn_like(factor) / 10).half().float()
    merge_lora(merged, pack_factors(factors))
    torch.testing.assert_close(merged(images), unmerged(images), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(merged(images), original_output, atol=1e-2)


def test_learning_rate_warms_up_and_decays():
    factors = [compute_learning_rate(fraction) / LEARNING_RATE for fraction in (0.05, 0.1, 0.55, 1)]
    assert factors == pytest.approx([0.5, 1, 0.5, 0])


@pytest.mark.parametrize("seed", range(5))
def test_held_out_samples_are_whole_groups(seed):
    samples = Samples.from_pixels(torch.zeros(200, 8, 8, 3, dtype=torch.uint8), np.zeros(200, int))
    samples.keys["group"] = np.random.default_rng(seed).integers(1, 60, 200)
    samples = samples.assign_missing_ids()
    training, held_out = split_samples(samples, 100, seed)
    assert len(training) == 100 and 30 <= len(held_out) <= 40
    assert np.isin(samples.keys["group"], held_out.keys["group"]).sum() == len(held_out)
    reordered, _ = split_samples(samples[np.arange(200)[::-1].copy()], 100, seed)
    assert reordered.keys["id"].tolist() == training.keys["id"].tolist()


@pytest.mark.parametrize(
    ("group_sizes", "expected"), [([700] * 10, 700), ([400] * 4, 400), ([900, 100], 100), ([50], 0)]
)
def test_large_groups_are_held_out_unless_they_have_most_samples(group_sizes, expected):
    groups = np.repeat(np.arange(len(group_sizes)) + 1, group_sizes)
    samples = Samples.from_pixels(torch.zeros(len(groups), 1, 1, 3, dtype=torch.uint8), groups)
    samples.keys["group"] = groups
    for seed in range(4):
        assert len(split_samples(samples.assign_missing_ids(), 5000, seed)[1]) == expected


def test_only_the_first_experience_adapts_and_a_saved_learner_continues(training_calls):
    learner = train_learner(make_adapting_learner(), LABELS)
    learner.save("learner.safetensors")
    resumed = train_learner(Learner.load("learner.safetensors"), [2, 3] * 10)
    assert export_to_bytes(resumed) == export_to_bytes(train_learner(learner, [2, 3] * 10))
    assert training_calls == [48] and is_adapted(resumed)
    assert get_trainer(resumed).rules.reads_per_sample == 2
    assert resumed.predict(make_images([0, 1, 2, 3], seed=9)).labels == ["0", "1", "2", "3"]


def test_stream_without_experiences_and_single_class_do_not_adapt(training_calls):
    learner = make_adapting_learner()
    learner.observe(make_images(LABELS), LABELS)
    train_learner(learner, LABELS)
    train_learner(make_adapting_learner(), [0] * 20)
    assert not training_calls


def test_convolutional_backbone_is_rejected_unless_adaptation_is_auto():
    with pytest.raises(LifelaneError, match="no transformer blocks"):
        make_learner("slda", model={"adapt_samples": 10})
    learner = make_learner("slda", model={"adapt_samples": "auto"})
    assert not is_adapted(train_learner(learner, LABELS))


@pytest.mark.parametrize(
    ("min_samples", "scores", "training_count", "expected"),
    [
        (61, [], 0, False),
        (60, [0.01], 0, False),
        (60, [0.3, 0.31], 1, False),
        (60, [0.3, 0.2], 1, True),
    ],
)
def test_auto_keeps_only_an_adaptation_that_helps(
    monkeypatch, training_calls, min_samples, scores, training_count, expected
):
    monkeypatch.setattr(adaptation, "AUTO_MIN_SAMPLES", min_samples)
    monkeypatch.setattr(adaptation, "MIN_CALIBRATION_COUNT", 10)
    monkeypatch.setattr(adaptation, "_score_features", lambda *_: scores.pop(0))
    learner = train_learner(make_adapting_learner(adapt_samples="auto"), LABELS)
    assert (len(training_calls), is_adapted(learner), scores) == (training_count, expected, [])
    frozen = train_learner(make_adapting_learner(adapt_samples=0), LABELS)
    assert (export_to_bytes(learner) == export_to_bytes(frozen)) != expected


def test_auto_skips_classes_that_the_frozen_backbone_separates(monkeypatch, training_calls):
    monkeypatch.setattr(adaptation, "AUTO_MIN_SAMPLES", 60)
    train_learner(make_adapting_learner(adapt_samples="auto"), LABELS * 3)
    assert not training_calls


def test_calibration_and_ood_threshold_ignore_samples_that_look_easier():
    rng = np.random.default_rng(0)

    def draw_samples(count, noise):
        labels = np.sort(rng.integers(4, size=count))
        features = np.eye(16)[labels] + noise * rng.standard_normal((count, 16))
        return torch.from_numpy(features).float(), torch.from_numpy(labels)

    features, labels = map(
        torch.cat, zip(draw_samples(1500, 0.3), draw_samples(500, 0.6), strict=True)
    )
    order = labels.argsort(stable=True)
    features, labels, is_scored = features[order], labels[order], order >= 1500
    new_features, new_labels = draw_samples(4000, 0.6)

    def measure_overconfidence_and_flagged_fraction(mask):
        weight, bias = LogisticHead(features, labels, 4, 10).fit(is_scored=mask.numpy())
        confidences, predictions = (new_features @ weight.T + bias).softmax(1).max(1)
        scores = fit_ood_detector(features, labels, is_scored=mask).compute_scores(new_features)
        accuracy = (predictions == new_labels).float().mean()
        return (confidences.mean() - accuracy).item(), (scores > 1).float().mean().item()

    assert measure_overconfidence_and_flagged_fraction(is_scored) == pytest.approx(
        (0, 0.05), abs=0.03
    )
    assert min(measure_overconfidence_and_flagged_fraction(torch.ones_like(is_scored))) > 0.1


def test_interrupted_cached_and_fresh_runs_give_equal_bytes(shards, monkeypatch, training_calls):
    params = make_tiny_params("feature_replay", model=MODEL)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.optim.Adam, "step", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        train(params, shards / "train", Path("interrupted"))
    for name in ("interrupted", "cached"):
        train(params, shards / "train", Path(name))
    assert len(training_calls) == 2
    erase_cached_features(Path(".checkpoints/features"), [])
    train(params, shards / "train", Path("fresh"))
    assert len(training_calls) == 3
    expected = read_directory_files("fresh/snapshots")
    assert read_directory_files("interrupted/snapshots") == expected
    assert read_directory_files("cached/snapshots") == expected

    # Without the backbone file, the factors are merged again.
    images = make_images(LABELS[:3])
    probabilities = Predictor.load("fresh/snapshots").predict(images).probabilities
    Path("fresh/snapshots/backbone.safetensors").unlink()
    for model in (Predictor.load("fresh/snapshots"), Learner.load("fresh/learner.safetensors")):
        np.testing.assert_allclose(model.predict(images).probabilities, probabilities, atol=1e-6)


@pytest.mark.gpu
def test_adaptation_on_a_gpu_is_reproducible():
    def train_and_export():
        model = MODEL | {"adapt_samples": 400, "precision": "auto"}
        learner = train_learner(
            make_learner("feature_replay", model=model, device="cuda"), LABELS * 6
        )
        assert is_adapted(learner)
        assert learner.predict(make_images([0, 1, 2], seed=9)).labels == ["0", "1", "2"]
        return export_to_bytes(learner)

    assert train_and_export() == train_and_export()
