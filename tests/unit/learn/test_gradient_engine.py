"""Batches, learning rates, frozen parameters and rule counts of gradient methods."""

import pytest
from support import export_to_bytes, get_trainer, make_images, make_learner, train_learner

from lifelane.learn.gradient_engine import compute_lr_factor
from lifelane.learn.params import TrainParams


def test_cwr_replay_steps_twice_on_each_batch_and_its_mirror_image(step_batches):
    learner = train_learner(make_learner("cwr_replay"), [0, 1, 2, 3, 4, 5] * 100)
    assert len(step_batches) == 60 * 4
    assert {len(batch.labels) for batch in step_batches} == {10}
    first, first_mirrored, second, second_mirrored = (batch.pixels for batch in step_batches[:4])
    assert first.equal(second)
    assert first.flip(2).equal(first_mirrored)
    assert first_mirrored.equal(second_mirrored)

    step_batches.clear()
    train_learner(learner, [2] * 7)
    assert [len(batch.labels) for batch in step_batches] == [10, 10, 7, 7]
    fresh_pixels = [*step_batches[0].pixels[:5].tolist(), *step_batches[2].pixels[:2].tolist()]
    assert fresh_pixels == make_images([2] * 7, seed=1).tolist()


def test_cwr_replay_memory_peaks_at_900_samples(step_batches):
    experiences = [[0, 1, 2, 3, 4, 5] * 110] * 3
    trainer = get_trainer(train_learner(make_learner("cwr_replay"), *experiences))
    report = trainer.rules.to_report()
    assert (report["samples_held"], report["largest_batch"], report["kept"]) == (900, 10, True)
    assert trainer.method.samples_held() == 600


def test_batch_shrinks_when_memory_has_fewer_samples_than_requested(step_batches):
    train_learner(make_learner("cwr_replay"), [0, 1], [0] * 10)
    assert [len(batch.labels) for batch in step_batches[4:]] == [5 + 2] * 4


def test_steps_and_memory_stay_bounded_over_300_experiences(step_batches):
    experiences = [[0, 1, 2, 0, 1]] * 300
    trainer = get_trainer(train_learner(make_learner("cwr_replay", {"per_class": 4}), *experiences))
    assert len(step_batches) == 4 + 299 * 2
    assert trainer.rules.samples_held <= 18
    assert len(trainer.method.memory._pending_slots) == 0


@pytest.mark.parametrize(
    ("method", "options", "expected_reads", "expected_network_count"),
    [
        ("finetune", {}, 1, 1),
        ("lwf", {}, 1, 2),
        ("icarl", {}, 2, 2),
        ("lucir", {}, 3, 2),
        ("adjusted_replay", {}, 1, 2),
        ("adjusted_replay", {"averaging": 0}, 1, 1),
    ],
)
def test_rules_count_repeated_reads_and_network_copies(
    method, options, expected_reads, expected_network_count, step_batches
):
    trainer = get_trainer(train_learner(make_learner(method, options), [0, 1] * 5, [2, 3] * 5))
    network_size = sum(parameter.numel() for parameter in trainer.network.parameters())
    report = trainer.rules.to_report()
    assert report["reads_per_sample"] == expected_reads
    assert report["parameters"] // network_size == expected_network_count
    assert report["kept"] == (expected_reads == 1)


@pytest.mark.parametrize(
    ("options", "overrides"),
    [
        ({}, {"train": {"optimizer": "adam"}}),
        ({}, {"model": {"input_size": 12}}),
        ({"cwr": "replace"}, {}),
        ({"cwr": "none"}, {}),
        ({"loss_weights": "inverse_frequency"}, {}),
        ({"mirror": False}, {}),
        ({"double_pass": False}, {}),
        ({"replay": False}, {}),
        ({"balanced": False}, {}),
        ({"sampling": "fifo"}, {}),
    ],
    ids=str,
)
def test_each_cwr_replay_ablation_changes_trained_model(options, overrides):
    def train_and_export(options, overrides):
        learner = make_learner("cwr_replay", {"per_class": 2} | options, **overrides)
        return export_to_bytes(train_learner(learner, [0, 0, 0, 1] * 3, [0, 1, 1] * 2))

    assert train_and_export(options, overrides) != train_and_export({}, {})


def test_single_sample_batch_trains_backbone_with_1x1_feature_map():
    learner = make_learner("finetune", model={"backbone": "resnet10t", "input_size": 16})
    train_learner(learner, [0, 1] * 5 + [0])
    assert get_trainer(learner).rules.steps == 2


def test_cosine_schedule_warms_up_and_decays_to_zero():
    train = TrainParams(schedule="cosine")
    factors = [compute_lr_factor(train, 0, fraction) for fraction in (0.015, 0.5, 1)]
    assert factors == pytest.approx([0.5, 0.5, 0])


def test_step_schedule_decays_at_milestones():
    train = TrainParams(schedule="steps")
    factors = [compute_lr_factor(train, epoch, 0) for epoch in (79, 80, 120)]
    assert factors == pytest.approx([1, 0.1, 0.01])


def test_freeze_backbone_trains_only_head_after_first_experience():
    learner = train_learner(make_learner("finetune", train={"freeze_backbone": True}), [0, 1] * 5)
    network = get_trainer(learner).network
    previous_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    train_learner(learner, [0, 1] * 5)
    changed_names = {
        name
        for name, tensor in network.state_dict().items()
        if not tensor.equal(previous_state[name])
    }
    assert changed_names == {"weight", "bias"}


def measure_first_update(**train):
    """Return the update's norm for each backbone parameter, and the head's updated bias."""
    model = {"backbone": "test_vit", "input_size": 16}
    learner = make_learner("finetune", model=model, train={"trained_blocks": 2, **train})
    network = get_trainer(learner).network
    initial = {name: parameter.clone() for name, parameter in network.backbone.named_parameters()}
    train_learner(learner, [0, 1] * 5)
    update_norms = {
        name: (parameter - initial[name]).norm().item()
        for name, parameter in network.backbone.named_parameters()
    }
    return update_norms, network.bias


def test_trained_blocks_backbone_lr_and_warm_up_determine_update():
    default_norms, default_bias = measure_first_update()
    trained_prefixes = {
        ".".join(name.split(".")[:2]) for name, norm in default_norms.items() if norm > 0
    }
    assert trained_prefixes == {"blocks.4", "blocks.5", "norm.weight", "norm.bias"}

    low_lr_norms, low_lr_bias = measure_first_update(backbone_lr=0.001)
    assert low_lr_norms["norm.bias"] == pytest.approx(default_norms["norm.bias"] / 10, rel=1e-3)
    assert low_lr_bias.equal(default_bias)

    warmup_norms, _ = measure_first_update(warm_up=4)
    assert warmup_norms["norm.bias"] == pytest.approx(default_norms["norm.bias"] / 4, rel=1e-3)
