"""The gradient methods' losses and classifiers, compared with NumPy reference values."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numeric_support import compute_cross_entropy, compute_distillation, normalize_rows
from scipy.optimize import minimize
from scipy.special import expit, softmax
from support import get_trainer, make_images, make_learner, train_learner

from lifelane.learn.losses import distillation
from lifelane.learn.method import Step
from lifelane.methods import eeil
from lifelane.methods.bic import fit_bias_correction
from lifelane.methods.lucir import compute_ranking_loss
from lifelane.models.architecture import Preprocessing
from lifelane.models.classifier import Classifier
from lifelane.models.snapshot_directory import load_snapshot
from lifelane.shards.samples import Samples

OLD_LABELS, NEW_LABELS = [0, 1, 2] * 8, [3, 4] * 12


class SyntheticStep:
    """Random inputs of one step, for a method at the start of its second experience."""

    def __init__(self, name, options=None, classes=(3, 4), labels=(0, 3, 4, 2), **overrides):
        trainer = get_trainer(train_learner(make_learner(name, options, **overrides), OLD_LABELS))
        trainer.begin_experience(map(str, classes))
        self.engine, self.method = trainer.engine, trainer.method
        rng = np.random.default_rng(0)
        self.features, self.labels = rng.normal(size=(4, 64)), np.array(labels)
        self.teacher_features = normalize_rows(rng.normal(size=(4, 64)))
        self.teacher_logits = rng.normal(size=(4, 3))
        self.weight = trainer.network.weight.detach().numpy()
        self.logits = self.features @ self.weight.T + trainer.network.bias.detach().numpy()

    @property
    def cross_entropy(self):
        return compute_cross_entropy(self.logits, self.labels)

    @property
    def distillation(self):
        return compute_distillation(self.logits, self.teacher_logits)

    def assert_loss(self, expected, per_class=(), **extras):
        step = Step(
            features=torch.tensor(self.features).float(),
            labels=torch.tensor(self.labels),
            per_class=torch.tensor(per_class).float(),
            teacher_features=torch.tensor(self.teacher_features).float(),
            teacher_logits=torch.tensor(self.teacher_logits).float(),
            extras={name: torch.tensor(value) for name, value in extras.items()},
        )
        assert self.method.loss(step).item() == pytest.approx(expected, rel=1e-4)


def compute_reference_features(learner, pixels):
    """Return the features from the training backbone in eval mode, without BatchNorm folding."""
    network = get_trainer(learner).network
    images = Preprocessing(network.architecture, network.device)(torch.as_tensor(pixels))
    with torch.no_grad():
        return network.backbone.eval()(images).numpy()


def record_steps(learner):
    """Return a list that receives (step, features, head weight, head bias, loss) for each step."""
    method, records = get_trainer(learner).method, []
    compute_loss = method.loss

    def record_loss(step):
        loss = compute_loss(step)
        tensors = (step.features, method.network.weight, method.network.bias)
        arrays = [tensor.detach().numpy().copy() for tensor in tensors]
        records.append((step, *arrays, loss.item()))
        return loss

    method.loss = record_loss
    return records


def make_label_stream(seed):
    """Return 56 labels whose classes appear gradually, in random order, and recur."""
    rng = np.random.default_rng(seed)
    return rng.permutation(7)[[rng.integers(1 + index // 8) for index in range(56)]]


def test_lwf_cross_entropy_covers_new_classes_only():
    step = SyntheticStep("lwf", labels=(3, 4, 4, 3))
    cross_entropy = compute_cross_entropy(step.logits[:, 3:], step.labels - 3)
    step.assert_loss(cross_entropy + 3 * step.distillation)


def test_lwf_cross_entropy_covers_all_classes_when_old_class_recurs():
    step = SyntheticStep("lwf", classes=(0, 2), labels=(0, 2, 2, 0))
    step.assert_loss(step.cross_entropy + 3 * step.distillation)


def test_icarl_softmax_loss():
    step = SyntheticStep("icarl")
    step.assert_loss(step.cross_entropy + step.distillation)


def test_icarl_sigmoid_loss():
    step = SyntheticStep("icarl", {"loss": "sigmoid"})
    targets = np.c_[expit(step.teacher_logits), np.eye(5)[step.labels][:, 3:]]
    outputs = expit(step.logits)
    step.assert_loss(-(targets * np.log(outputs) + (1 - targets) * np.log(1 - outputs)).sum() / 400)


def test_bic_weights_distillation_by_fraction_of_old_classes():
    step = SyntheticStep("bic")
    step.assert_loss(0.6 * step.distillation + 0.4 * step.cross_entropy)


def test_bic_weights_losses_equally_without_new_classes():
    step = SyntheticStep("bic", classes=(0,), labels=(0, 0, 1, 2))
    step.assert_loss(0.5 * step.distillation + 0.5 * step.cross_entropy)


def test_bic_correction_matches_scipy_minimum():
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=300)
    logits = rng.normal(size=(300, 6)) + 2 * np.eye(6)[labels]
    logits[:, 4:] = logits[:, 4:] * 1.5 + 1

    def compute_cost(correction):
        scale, shift = correction
        corrected_logits = np.c_[logits[:, :4], logits[:, 4:] * scale + shift]
        return compute_cross_entropy(corrected_logits, labels) + 0.05 * shift**2

    expected = minimize(compute_cost, [1, 0], method="Nelder-Mead").x
    actual = fit_bias_correction(torch.tensor(logits), torch.tensor(labels), 4)
    assert actual == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("seed", range(10))
def test_bic_correction_is_bounded_with_two_samples_per_class(seed):
    torch.manual_seed(seed)
    labels = torch.arange(4).repeat(2)
    logits = torch.randn(8, 4) - 3 * torch.eye(4)[labels]  # every sample is misclassified
    scale, shift = fit_bias_correction(logits, labels, 2)
    assert scale >= 0.25 and abs(shift) < 5


def test_bic_never_trains_on_held_out_samples(monkeypatch):
    learner, trained_images = make_learner("bic", {"memory": 60}), set()
    method = get_trainer(learner).method

    def record_batches(fresh):
        trained_images.update(image.numpy().tobytes() for image in fresh.pixels)
        yield fresh

    monkeypatch.setattr(method, "batches", record_batches)
    train_learner(learner, OLD_LABELS, NEW_LABELS)
    held_out_images = {image.numpy().tobytes() for pixels in method.held_out for image in pixels}
    assert len(held_out_images) == 5
    assert not held_out_images & trained_images
    assert method.samples_held() <= 60


def test_bic_scales_weight_decay_by_planned_steps():
    method = SyntheticStep("bic", {"planned_steps": 10}).method
    samples = Samples.from_pixels(torch.tensor(make_images(NEW_LABELS)), np.array(NEW_LABELS))
    assert next(method.phases(samples)).decay_factor == 10 / 2


def test_lucir_loss():
    step = SyntheticStep("lucir")
    features = normalize_rows(step.features)
    cosines = features @ normalize_rows(step.weight).T
    cross_entropy = compute_cross_entropy(step.method.scale.item() * cosines, step.labels)
    less_forget = np.mean(1 - (features * step.teacher_features).sum(1))
    hinge_losses = [
        max(0, 0.5 - cosines[row, step.labels[row]] + cosines[row, new_label])
        for row in (0, 3)
        for new_label in (3, 4)
    ]
    step.assert_loss(cross_entropy + 5 * math.sqrt(3 / 2) * less_forget + np.mean(hinge_losses))


@pytest.mark.parametrize(
    ("labels", "first_new_label", "expected"),
    [([0, 2], 2, (0.3 + 0.1) / 2), ([0, 4], 4, 0.1), ([3, 2], 2, 0)],
    ids=["two_negatives", "one_negative", "no_old_samples"],
)
def test_lucir_ranking_loss(labels, first_new_label, expected):
    cosines = torch.tensor([[0.8, 0.0, 0.6, -0.9, 0.4], [0.1, 0.0, 0.9, 0.9, 0.9]])
    loss = compute_ranking_loss(cosines, torch.tensor(labels), first_new_label)
    assert loss.item() == pytest.approx(expected)


def test_lucir_freezes_old_class_weights():
    learner = make_learner("lucir", train={"weight_decay": 0.1, "momentum": 0.9})
    network = get_trainer(learner).network
    train_learner(learner, OLD_LABELS)
    expected = network.weight.detach().clone()
    train_learner(learner, NEW_LABELS)
    assert network.weight[:3].equal(expected)


def test_lucir_imprints_new_class_weights():
    learner = train_learner(make_learner("lucir", train={"lr": 1e-12}), OLD_LABELS)
    features = normalize_rows(compute_reference_features(learner, make_images(NEW_LABELS, 1)))
    weight = get_trainer(train_learner(learner, NEW_LABELS)).network.weight.detach().numpy()
    expected = normalize_rows(features[::2].mean(0)) * np.linalg.norm(weight[:3], axis=1).mean()
    assert weight[3] == pytest.approx(expected, abs=1e-4)


def test_der_loss_ignores_logits_of_classes_added_after_storage():
    step = SyntheticStep("der", labels=(2, 0, 1, 1))
    stored_logits = np.random.default_rng(1).normal(size=(4, 3))
    stored_logits[1, 2:] = np.nan
    errors = [*(step.logits[1, :2] - stored_logits[1, :2]), *(step.logits[2] - stored_logits[2])]
    fresh_loss = compute_cross_entropy(step.logits[:1], step.labels[:1])
    label_loss = compute_cross_entropy(step.logits[3:], step.labels[3:])
    expected = fresh_loss + 0.1 * np.mean(np.square(errors)) + 0.5 * label_loss
    step.assert_loss(expected, part=[0, 1, 1, 2], logits=stored_logits)


@pytest.mark.parametrize("seed", range(3))
def test_der_replays_logits_from_first_forward_pass(seed):
    learner, stream = make_learner("der", train={"batch_size": 12}), make_label_stream(seed)
    records, fresh_outputs = record_steps(learner), []
    learner.observe(make_images(stream), stream)
    for step, features, weight, bias, loss in records:
        logits, labels = features @ weight.T + bias, step.labels.numpy()
        expected = compute_cross_entropy(logits[:4], labels[:4])
        if fresh_outputs:
            errors = []
            for row, padded_logits in enumerate(step.extras["logits"][4:8].numpy(), 4):
                stored = padded_logits[~np.isnan(padded_logits)]
                assert any(
                    len(output) == len(stored) and np.allclose(output, stored, atol=1e-4)
                    for label, output in fresh_outputs
                    if label == labels[row]
                )
                errors += list(logits[row, : len(stored)] - stored)
            expected += 0.1 * np.mean(np.square(errors))
            expected += 0.5 * compute_cross_entropy(logits[8:], labels[8:])
        assert loss == pytest.approx(expected, rel=1e-4)
        fresh_outputs += zip(labels[:4], logits[:4], strict=True)
    assert len(records) == 14
    assert len({len(output) for _, output in fresh_outputs}) > 3


@pytest.mark.parametrize("seed", range(3))
def test_er_ace_masks_classes_absent_from_fresh_samples(seed):
    learner, stream = make_learner("er_ace", train={"batch_size": 8}), make_label_stream(seed)
    records = record_steps(learner)
    learner.observe(make_images(stream), stream)
    for step, features, weight, _, loss in records:
        logits = 10 * normalize_rows(features) @ normalize_rows(weight).T
        labels = step.labels.numpy()
        present_labels, indices = np.unique(labels[:4], return_inverse=True)
        replay_loss = compute_cross_entropy(logits[4:], labels[4:]) if len(labels) > 4 else 0
        expected = compute_cross_entropy(logits[:4, present_labels], indices) + replay_loss
        assert loss == pytest.approx(expected, rel=1e-4, abs=1e-6)

    images = make_images(stream[:3], 1)
    features = normalize_rows(compute_reference_features(learner, images))
    weight = normalize_rows(get_trainer(learner).network.weight.detach().numpy())
    expected = softmax(10 * features @ weight.T, 1)
    assert learner.predict(images).probabilities == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["er_ace", "lucir"])
def test_cosine_head_has_nonzero_initial_weights(name):
    learner = train_learner(make_learner(name, model={"features": "normalized"}), OLD_LABELS)
    norms = get_trainer(learner).network.weight.norm(dim=1)
    assert norms.min() > 0.1 and norms.max() < 10


def test_adjusted_rehearsal_loss():
    step = SyntheticStep("adjusted_replay", train={"epochs": 2})
    log_prior = np.log([0.1, 0.1, 0.1, 0.3, 0.4])
    cross_entropy = compute_cross_entropy(step.logits + log_prior, step.labels)
    step.assert_loss(cross_entropy + 3 * step.distillation, log_prior)


def test_adjusted_replay_raises_bias_of_class_below_its_quota():
    learner = make_learner("adjusted_replay", {"memory": 20, "averaging": 0})
    trainer = get_trainer(train_learner(learner, [0] * 25 + [1]))
    offsets = trainer.method.snapshot().bias - trainer.network.bias
    assert offsets.tolist() == pytest.approx([0, 1.5 * math.log(1.1 / 0.2)], abs=1e-5)


def test_adjusted_replay_averages_logits_of_image_and_its_flip():
    learner = make_learner("adjusted_replay", {"averaging": 0, "rarity": 0})
    network = get_trainer(train_learner(learner, OLD_LABELS)).network
    pixels = make_images([0, 1, 2], 9)
    logits = []
    for view in (pixels, pixels[:, :, ::-1].copy()):
        features = torch.tensor(compute_reference_features(learner, view))
        logits.append(network.compute_logits(features).detach().numpy())
    assert not np.allclose(*logits, atol=1e-3)
    expected = softmax(np.mean(logits, 0), 1)
    assert learner.predict(pixels).probabilities == pytest.approx(expected, abs=1e-5)


def test_cwr_null_class_is_in_softmax_but_not_in_snapshot():
    step = SyntheticStep("cwr")
    logits = np.c_[step.logits, np.full(4, step.method.null_bias.item())]
    step.assert_loss(compute_cross_entropy(logits, step.labels))
    assert len(step.method.snapshot().weight) == 5

    class_weights = np.array([1, 2, 3, 4, 5])
    sample_losses = [compute_cross_entropy(logits[[row]], step.labels[[row]]) for row in range(4)]
    step.assert_loss(np.average(sample_losses, weights=class_weights[step.labels]), class_weights)


@pytest.mark.parametrize(("mode", "ratio"), [("average", 2), ("replace", 0)])
def test_cwr_consolidates_head_after_100_and_25_samples(mode, ratio):
    learner = make_learner("cwr", {"cwr": mode, "double_pass": False, "mirror": False})
    trainer = get_trainer(train_learner(learner, [0] * 100 + [1] * 10))
    method, network = trainer.method, trainer.network
    previous_weight, previous_bias = method.consolidated.clone(), network.bias.clone()
    with learner.experience([0]):
        learner.observe(make_images([0]), [0])  # less than a batch, so no step is taken
        assert network.weight[0].equal(previous_weight[0]) and not network.weight[1].any()
        assert network.bias.equal(previous_bias)
        learner.observe(make_images([0] * 24), [0] * 24)
    trained = network.weight[0].detach()
    expected = (ratio * previous_weight[0] + trained - trained.mean()) / (ratio + 1)
    assert torch.allclose(method.snapshot().weight[0], expected, atol=1e-7)
    assert method.snapshot().weight[1].equal(previous_weight[1])
    assert method.past.tolist() == [125, 10]


def test_eeil_distills_in_both_phases_of_second_experience(monkeypatch):
    shapes, losses = [], []

    def record_distillation(logits, teacher_logits, groups):
        shapes.append((groups.sum(1).tolist(), len(logits)))
        losses.append(distillation(logits, teacher_logits, groups))
        return losses[-1]

    monkeypatch.setattr(eeil, "distillation", record_distillation)
    learner = make_learner("eeil", {"memory": 15}, train={"batch_size": 64})
    train_learner(learner, OLD_LABELS, NEW_LABELS)
    assert shapes == [([], 24), ([3], 24 + 15), ([3, 2], 5 * 5)]  # group sizes, batch size
    assert all(loss > 0.1 for loss in losses[1:])


def test_eeil_gradient_noise_decays_with_epoch():
    step = SyntheticStep("eeil")
    step.engine.progress = replace(step.method.progress, epoch=3)
    gradients = [torch.zeros(50, 40, 3, 3).to(memory_format=torch.channels_last)]
    next(step.method.batches(None))
    step.method.edit_gradients(gradients)
    assert gradients[0].std().item() == pytest.approx(0.3 / 4**0.55 / 128, rel=0.03)


@pytest.mark.parametrize("name", ["icarl", "bic", "lucir", "cwr_replay"])
def test_exported_snapshot_matches_reference_classifier(name):
    learner = train_learner(make_learner(name), OLD_LABELS, NEW_LABELS)
    pixels = make_images([0, 1, 2, 3, 4] * 6, 9)
    method, features = get_trainer(learner).method, compute_reference_features(learner, pixels)
    weight, bias = method.network.weight.detach().numpy(), method.network.bias.detach().numpy()
    if name == "icarl":
        means = [
            normalize_rows(compute_reference_features(learner, exemplars)).mean(0)
            for exemplars in method.exemplars
        ]
        differences = normalize_rows(features)[:, None] - normalize_rows(np.stack(means))
        expected_logits = -10 * (differences**2).sum(2)
    elif name == "bic":
        first_label, scale, shift = method.correction
        assert first_label == 3 and scale != 1
        expected_logits = features @ weight.T + bias
        expected_logits[:, 3:] = expected_logits[:, 3:] * scale + shift
    elif name == "lucir":
        expected_logits = method.scale.item() * normalize_rows(features) @ normalize_rows(weight).T
    else:
        expected_logits = features @ method.consolidated.numpy().T + bias
    learner.export("snapshot")
    classifier = Classifier(load_snapshot(Path("snapshot"), method.network.device))
    probabilities = classifier(torch.tensor(pixels))[0].numpy()
    assert probabilities == pytest.approx(softmax(expected_logits, 1), abs=1e-4)
    assert (probabilities.argmax(1) == expected_logits.argmax(1)).all()
    assert (features.min() < 0) == (name in ("icarl", "lucir"))  # these remove the last ReLU
