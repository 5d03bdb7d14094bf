"""Snapshots and learners that omit their untrained backbone."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import export_to_bytes, get_state, make_images, make_learner, train_learner

from lifelane import Learner, LifelaneError, Predictor
from lifelane.models.backbone_file import save_backbone

BACKBONE = Path("results/snapshots/backbone.safetensors")
SNAPSHOT = Path("results/snapshots/experience_0001.safetensors")
LEARNER = Path("results/learner.safetensors")
WEIGHTS = Path("weights.safetensors")


def save_results(learner):
    state = get_state(learner)
    assert state.can_rebuild_backbone()
    save_backbone(state.trainer.network.backbone, BACKBONE)
    state.trainer.create_snapshot().save(SNAPSHOT, with_backbone=False)
    state.save(LEARNER, with_backbone=False)


def assert_files_restore(learner, snapshot_path, learner_path):
    images = make_images([0, 1])
    expected = learner.predict(images).probabilities
    actual = Predictor.load(snapshot_path, "cpu").predict(images).probabilities
    assert actual == pytest.approx(expected, abs=1e-5)
    assert export_to_bytes(Learner.load(learner_path, device="cpu")) == export_to_bytes(learner)


def test_copied_files_rebuild_random_backbone_from_original_seed():
    train_learner(make_learner("feature_replay", seed=5), [0, 1] * 5).save("first")
    save_results(Learner.load("first", device="cpu"))
    first_backbone = BACKBONE.read_bytes()
    learner = train_learner(Learner.load("first", device="cpu", seed=6), [0, 1] * 5)
    save_results(learner)
    assert BACKBONE.read_bytes() == first_backbone
    assert LEARNER.stat().st_size + SNAPSHOT.stat().st_size < len(first_backbone) / 10
    assert_files_restore(learner, shutil.copy(SNAPSHOT, "snapshot"), shutil.copy(LEARNER, "copy"))


def test_backbone_comes_from_its_file_or_from_unchanged_weights_file():
    save_file(timm.create_model("test_resnet").state_dict(), WEIGHTS)
    model = {"backbone": "test_resnet", "weights": str(WEIGHTS)}
    learner = train_learner(make_learner("slda", model=model), [0, 1] * 5)
    save_results(learner)
    WEIGHTS.rename("moved")
    assert_files_restore(learner, SNAPSHOT.parent, LEARNER)

    BACKBONE.write_bytes(BACKBONE.read_bytes()[:-4] + b"1234")
    with pytest.raises(LifelaneError, match="cannot be loaded. Copy snapshots/backbone"):
        Learner.load(LEARNER)
    Path("moved").rename(WEIGHTS)
    assert_files_restore(learner, SNAPSHOT, LEARNER)

    save_file(timm.create_model("test_resnet").state_dict(), WEIGHTS)
    with pytest.raises(LifelaneError, match="now gives other weights"):
        Predictor.load(SNAPSHOT)


def test_gradient_method_has_no_initial_backbone_even_before_training():
    assert not get_state(make_learner("finetune")).can_rebuild_backbone()


def test_learner_without_its_backbone_keeps_other_tensors_of_the_network():
    trainer = get_state(make_learner("slda")).trainer
    trainer.network.register_buffer("scale", torch.ones(1))
    assert trainer.state_dict(with_backbone=False)["network"].keys() == {"weight", "bias", "scale"}
