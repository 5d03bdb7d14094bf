"""EWC, WA and MIR, compared with NumPy closed forms and with real optimizer steps."""

import copy

import numpy as np
import pytest
import torch
from numeric_support import compute_cross_entropy, compute_distillation
from scipy.special import softmax
from support import export_to_bytes, get_trainer, make_images, make_learner, train_learner
from torch.nn import functional as F

from lifelane.learn.method import Batch, Step
from lifelane.models.architecture import Preprocessing

OLD_LABELS, NEW_LABELS = [0, 1, 2] * 2, [3, 4] * 3
SMALL_MODEL = {"backbone": "test_resnet", "input_size": 16}


def make_trained_learner(method, options=None, **overrides):
    return train_learner(make_learner(method, options, **overrides), OLD_LABELS)


def make_batch(labels, seed):
    return Batch(torch.tensor(make_images(labels, seed)), np.array(labels))


def to_numpy(tensor):
    return tensor.detach().double().numpy()


def get_logged_mean(method, name):
    value_sum, count = method.scalar_log.pop_totals()[name].tolist()
    return value_sum / count


def compute_features(network, pixels):
    return network.backbone(Preprocessing(network.architecture, network.device)(pixels))


def compute_head_fisher(network, batch):
    """Return the mean over the samples of ((softmax - one-hot) ⊗ features)²."""
    features = to_numpy(compute_features(copy.deepcopy(network).eval(), batch.pixels))
    probabilities = softmax(features @ to_numpy(network.weight).T + to_numpy(network.bias), 1)
    errors = probabilities - np.eye(len(network.classes))[batch.labels]
    return (errors**2).T @ features**2 / len(features)


def test_ewc_fisher_is_decayed_sum_of_mean_squared_sample_gradients():
    learner = make_trained_learner("ewc", {"decay": 0.5, "fisher_samples": 6})
    method = get_trainer(learner).method
    first = compute_head_fisher(method.network, make_batch(OLD_LABELS, seed=0))
    np.testing.assert_allclose(method.fisher["weight"], first, rtol=1e-3, atol=1e-7)

    train_learner(learner, NEW_LABELS)
    second = compute_head_fisher(method.network, make_batch(NEW_LABELS, seed=1))
    expected = 0.5 * np.pad(first, ((0, 2), (0, 0))) + second
    np.testing.assert_allclose(method.fisher["weight"], expected, rtol=1e-3, atol=1e-7)


def test_ewc_counts_fisher_samples_and_penalty_weights():
    trainer = get_trainer(train_learner(make_trained_learner("ewc", {"fisher_samples": 2}), [0, 1]))
    assert trainer.network.processed_image_count == (len(OLD_LABELS) + 2) + (2 + 2)
    assert trainer.rules.samples_held == 2
    assert trainer.rules.parameters == 4 * sum(map(torch.numel, trainer.network.parameters()))


def test_ewc_adds_gradient_of_capped_quadratic_penalty():
    trainer = get_trainer(make_trained_learner("ewc", {"strength": 500}, train={"lr": 0.02}))
    method, network = trainer.method, trainer.network
    fisher = {name: to_numpy(values) for name, values in method.fisher.items()}
    trainer.begin_experience(["3", "4"])
    rng, expected_gradients, expected_penalty = np.random.default_rng(0), {}, 0
    for name, weight in network.named_parameters():
        curvature, offset = np.zeros(weight.shape), rng.normal(size=weight.shape)
        curvature[: len(fisher[name])] = np.minimum(500 * fisher[name], 1 / 0.02)
        weight.data += torch.tensor(offset)
        weight.grad = torch.ones_like(weight)
        expected_gradients[name] = 1 + curvature * offset
        expected_penalty += (curvature * offset**2).sum() / 2
    assert 500 * max(values.max() for values in fisher.values()) > 1 / 0.02

    method.edit_gradients([weight.grad for weight in network.parameters()])
    for name, weight in network.named_parameters():
        np.testing.assert_allclose(weight.grad, expected_gradients[name], rtol=1e-4, atol=1e-4)
    assert get_logged_mean(method, "penalty") == pytest.approx(expected_penalty, rel=1e-4)


@pytest.mark.parametrize("lr", [0.01, 0.1])
def test_ewc_with_extreme_strength_stays_nearer_the_anchor_than_without_penalty(lr):
    def measure_distance(strength):
        options = {"strength": strength, "fisher_samples": 6}
        learner = make_trained_learner("ewc", options, model=SMALL_MODEL, train={"lr": lr})
        weight = get_trainer(learner).network.weight
        anchor = weight.detach().clone()
        train_learner(learner, [0] * 100)
        return (weight - anchor).norm().item()

    assert measure_distance(1e12) < measure_distance(0)


@pytest.mark.parametrize(("classes", "weight"), [(["3", "4"], 3 / 5), (["0"], 0.5)])
def test_wa_loss_weights_distillation_by_fraction_of_old_classes(classes, weight):
    trainer = get_trainer(make_trained_learner("wa"))
    trainer.begin_experience(classes)
    rng, labels = np.random.default_rng(0), torch.tensor([0, 2, 1, 2])
    features, teacher_logits = rng.normal(size=(4, 64)), rng.normal(size=(4, 3))
    logits = features @ to_numpy(trainer.network.weight).T + to_numpy(trainer.network.bias)
    distillation = compute_distillation(logits, teacher_logits)
    expected = weight * distillation + (1 - weight) * compute_cross_entropy(logits, labels)

    empty = torch.empty(0)
    step = Step(torch.tensor(features).float(), labels, empty, empty, torch.tensor(teacher_logits))
    assert trainer.method.loss(step).item() == pytest.approx(expected, rel=1e-4)
    assert get_logged_mean(trainer.method, "distillation") == pytest.approx(distillation, rel=1e-4)


@pytest.mark.parametrize("labels", [NEW_LABELS, [0, 2] * 3])
def test_wa_scales_only_new_rows_to_mean_norm_of_old_rows(labels):
    unaligned, aligned = (
        get_trainer(train_learner(make_trained_learner("wa", {"aligning": aligning}), labels))
        for aligning in (False, True)
    )
    expected = np.c_[to_numpy(unaligned.network.weight), to_numpy(unaligned.network.bias)]
    if labels == NEW_LABELS:
        norms = np.linalg.norm(expected[:, :-1], axis=1)
        ratio = norms[:3].mean() / norms[3:].mean()
        assert abs(ratio - 1) > 1e-3
        expected[3:] *= ratio
    actual = np.c_[to_numpy(aligned.network.weight), to_numpy(aligned.network.bias)]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("train_params", [{}, {"backbone_lr": 0.001}, {"freeze_backbone": True}])
def test_mir_replays_candidates_whose_loss_a_real_step_raises_most(train_params):
    labels = [0, 1, 2] * 4
    learner = make_learner("mir", {"candidates": len(labels)}, train=train_params)
    trainer = get_trainer(train_learner(learner, labels))
    trainer.begin_experience(["0", "1"])
    stored, fresh = make_batch(labels, seed=0), make_batch([0, 1, 0, 0, 0], seed=1)

    is_frozen = "freeze_backbone" in train_params
    network = copy.deepcopy(trainer.network).train(not is_frozen)
    backbone_lr = 0 if is_frozen else train_params.get("backbone_lr", 0.01)
    backbone_group = {"params": network.backbone.parameters(), "lr": backbone_lr}
    optimizer = torch.optim.SGD([{"params": [network.weight, network.bias]}, backbone_group], 0.01)

    def compute_losses(batch):
        logits = compute_features(network, batch.pixels) @ network.weight.T + network.bias
        return F.cross_entropy(logits, torch.tensor(batch.labels), reduction="none")

    losses_before = compute_losses(stored).detach()
    compute_losses(fresh).mean().backward()
    optimizer.step()
    increases, indices = (compute_losses(stored).detach() - losses_before).topk(5)

    trainer.network.processed_image_count = 0
    trainer.method.scalar_log.clear_totals()
    (batch,) = trainer.method.batches(fresh)
    assert batch.pixels.equal(torch.cat([fresh.pixels, stored.pixels[indices]]))
    assert batch.labels.tolist() == [*fresh.labels, *stored.labels[indices]]
    interference = get_logged_mean(trainer.method, "interference")
    assert interference == pytest.approx(increases.mean().item(), rel=1e-2)
    assert trainer.network.processed_image_count == 5 + 2 * len(labels)


@pytest.mark.parametrize("method", ["ewc", "wa", "mir"])
def test_predicting_between_batches_does_not_change_training(method):
    def train_and_export(predicts):
        learner = make_trained_learner(method, model=SMALL_MODEL)
        with learner.experience(NEW_LABELS):
            for seed in range(3):
                learner.observe(make_images(NEW_LABELS, seed), NEW_LABELS)
                if predicts:
                    learner.predict(make_images([0]))
        return export_to_bytes(learner)

    assert train_and_export(predicts=True) == train_and_export(predicts=False)
