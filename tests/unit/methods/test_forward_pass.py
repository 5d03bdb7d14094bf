"""The differentiable forward pass outside a step, compared with a plain copy of the network."""

import copy

import numpy as np
import pytest
import torch
from support import export_to_bytes, get_trainer, make_images, make_learner, train_learner
from torch.nn import functional as F

from lifelane import LifelaneError
from lifelane.accel import precision
from lifelane.learn.method import Batch, Method

LABELS = np.array([0, 1, 2, 1])
BATCH = Batch(torch.tensor(make_images(LABELS, seed=5)), LABELS)


def make_trained_method(**overrides):
    return get_trainer(train_learner(make_learner("finetune", **overrides), [0, 1, 2] * 3)).method


@pytest.mark.parametrize("training", [False, True])
def test_logits_and_gradients_match_plain_backward_pass(training):
    method = make_trained_method()
    reference = copy.deepcopy(method.network).train(training)
    mean, std = map(torch.tensor, (reference.architecture.mean, reference.architecture.std))
    features = reference.backbone(((BATCH.pixels / 255 - mean) / std).permute(0, 3, 1, 2))
    expected_logits = features @ reference.weight.T + reference.bias
    F.cross_entropy(expected_logits, torch.tensor(LABELS)).backward()
    expected_gradients = {name: weight.grad for name, weight in reference.named_parameters()}

    method.network.processed_image_count = 0
    logits = method.network(BATCH.pixels, training=training)
    assert logits.requires_grad
    torch.testing.assert_close(logits, expected_logits, rtol=1e-4, atol=1e-4)
    gradients = method.compute_gradients(BATCH, training=training)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-4)
    assert method.network.processed_image_count == 2 * len(LABELS)


@pytest.mark.parametrize(
    ("has_bfloat16", "train_params"),
    [(False, {"freeze_backbone": True}), (False, {"trained_blocks": 1}), (True, {})],
)
def test_passes_between_steps_do_not_change_training(has_bfloat16, train_params, monkeypatch):
    def train_and_export():
        learner = make_learner("finetune", train=train_params, model={"precision": "auto"})
        return export_to_bytes(train_learner(learner, [0, 1, 2] * 3, [2, 3] * 6))

    def run_extra_passes(self, fresh):
        for training in (False, True):
            gradients = self.compute_gradients(fresh, training=training)
            assert all(gradient.isfinite().all() for gradient in gradients.values())
            self.network(fresh.pixels, gradients, training)
        yield fresh

    monkeypatch.setattr(precision, "has_bfloat16", lambda _: has_bfloat16)
    expected = train_and_export()
    monkeypatch.setattr(Method, "batches", run_extra_passes)
    assert train_and_export() == expected


def test_gradients_cover_trained_blocks_only_and_use_loss_function():
    method = make_trained_method(train={"trained_blocks": 1})
    gradients = method.compute_gradients(BATCH, lambda logits, _: logits.sum())
    assert all(name.startswith(("weight", "bias", "backbone.layer3.4.")) for name in gradients)
    assert "backbone.layer3.4.conv1.weight" in gradients
    assert gradients["bias"].tolist() == [len(LABELS)] * 3


def test_forward_pass_preserves_the_mode_of_each_layer():
    network = make_trained_method().network
    network.backbone.bn1.eval()
    expected = [module.training for module in network.modules()]
    network(BATCH.pixels)
    assert [module.training for module in network.modules()] == expected


def test_invalid_pixels_and_unknown_weight_name_are_rejected():
    network = make_trained_method().network
    with pytest.raises(LifelaneError, match="Pass uint8 of shape"):
        network(BATCH.pixels.float())
    with pytest.raises(LifelaneError, match=r"unknown key 'conv1\.weight'"):
        network(BATCH.pixels, {"conv1.weight": network.backbone.conv1.weight})


def test_forward_pass_inside_a_step_is_rejected(monkeypatch):
    monkeypatch.setattr(Method, "loss", lambda self, _: self.network(BATCH.pixels).sum())
    with pytest.raises(LifelaneError, match="runs the backbone in `loss`"):
        make_trained_method()
