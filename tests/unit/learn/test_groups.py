"""Sample keys in replay buffers, and hold-outs that keep groups together."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numeric_support import make_feature_clusters
from support import SHALLOW_MODEL, get_trainer, make_images, make_learner

from lifelane import Learner
from lifelane.learn.exemplars import concatenate_classes
from lifelane.learn.groups import assign_folds, compute_group_weights, index_groups
from lifelane.models.serialization import read_tree, write_tree
from lifelane.shards.samples import Samples, make_unknown_keys


def make_keys(groups):
    keys = make_unknown_keys(len(groups))
    keys["id"], keys["group"] = np.arange(len(groups)) + 1, groups + 1
    keys["group_size"] = np.bincount(groups)[groups]
    return keys


def train_on_groups(learner, labels, groups, seed=0):
    pixels = torch.from_numpy(make_images(labels, seed))
    samples = replace(Samples.from_pixels(pixels, labels), keys=make_keys(groups))
    get_trainer(learner).train_experience(samples, list(map(str, range(labels.max() + 1))))
    return pixels


def train_method(name, features, labels, groups, batch_count=1):
    trainer = get_trainer(make_learner(name))
    trainer._register_classes(map(str, range(labels.max() + 1)))
    for rows in np.array_split(np.arange(len(labels)), batch_count):
        trainer.method.batch_keys = make_keys(groups)[rows]
        trainer.method.observe(features[rows], labels[rows])
    return trainer.method


def make_copies(features, labels, copy_count, noise_std, seed=7):
    groups = np.repeat(np.arange(len(labels)), copy_count)
    noise = np.random.default_rng(seed).normal(0, noise_std, (len(groups), features.shape[1]))
    return (features[groups] + torch.tensor(noise)).half(), labels[groups], groups


def measure_head(head, features, labels):
    """Return the expected calibration error and the fraction of samples flagged as OOD."""
    confidences, predictions = (features.float() @ head.weight.T + head.bias).softmax(1).max(1)
    gaps = confidences.numpy() - (predictions.numpy() == labels)
    error = np.abs(np.bincount((10 * confidences.numpy()).astype(int), gaps)).sum() / len(labels)
    return error, (head.familiarity.compute_scores(features.float()) > 1).float().mean().item()


def test_unknown_groups_are_separate_and_folds_keep_every_class_in_training():
    groups = index_groups(np.array([-9, 0, -9, 0, 4, 4]))
    assert groups.tolist() == [0, 1, 0, 2, 3, 3]
    assert assign_folds(np.array([0, 0, 0, 0, 1, 1]), groups, 5).tolist() == [0, 1, 0, 2, -1, -1]


def test_copies_share_one_weight_and_unrelated_samples_keep_theirs():
    features, labels = make_feature_clusters([60, 60], width=400)
    copies, copy_labels, groups = make_copies(features, labels, 3, noise_std=0)
    assert compute_group_weights(copies.float(), copy_labels, groups) == pytest.approx(1 / 3)
    assert compute_group_weights(features.float(), labels, np.arange(120) // 3).mean() > 0.93


def test_three_augmented_copies_change_neither_calibration_nor_ood_rate():
    features, labels = make_feature_clusters([30] * 4, width=128, center_std=0.2)
    test_set = make_feature_clusters([500] * 4, seed=1, width=128, center_std=0.2)
    copies, copy_labels, groups = make_copies(features, labels, 3, noise_std=0.15)

    def measure_training_set(*training_set):
        return measure_head(train_method("feature_replay", *training_set).fit(), *test_set)

    expected = measure_training_set(copies[::3], labels, np.arange(120))
    assert measure_training_set(copies, copy_labels, groups) == pytest.approx(expected, abs=0.03)
    error, ood_rate = measure_training_set(copies, copy_labels, np.arange(360))
    assert error > expected[0] + 0.05 and ood_rate > 0.8


def test_new_tracks_are_rarely_flagged_after_few_long_tracks():
    tracks = make_copies(*make_feature_clusters([5, 5]), 100, noise_std=0.2)
    new_tracks = make_copies(*make_feature_clusters([50, 50], seed=1), 5, noise_std=0.2, seed=8)
    head = train_method("feature_replay", *tracks).fit()
    assert measure_head(head, *new_tracks[:2])[1] < 0.25


def test_ranpac_validates_on_whole_groups_for_any_batching():
    features, labels, groups = make_copies(*make_feature_clusters([200, 20]), 7, noise_std=0.1)
    method = train_method("ranpac", features, labels, groups)
    validation_features, validation_labels = method._get_validation_samples()
    is_held_out = (features[:, None] == validation_features).all(2).any(1).numpy()
    assert set(np.bincount(groups, is_held_out)) == {0, 7}
    assert np.bincount(validation_labels)[0] == 196  # the 28 groups that fit into 200 slots
    batched = train_method("ranpac", features, labels, groups, batch_count=9)
    assert batched.fit().weight.equal(method.fit().weight)


def test_bic_trains_on_no_sample_of_a_held_out_group():
    learner, groups = make_learner("bic", {"per_class": 40}), np.arange(30) // 3
    pixels = train_on_groups(learner, groups % 2, groups)
    method = get_trainer(learner).method

    def find_groups(stored_pixels):
        return set(groups[(pixels[:, None] == torch.cat(stored_pixels)).flatten(2).all(2).any(1)])

    assert [len(rows) for rows in method.held_out] == [4, 4]
    assert find_groups(method.exemplars) == set(groups) - find_groups(method.held_out)


@pytest.mark.parametrize("method", ["feature_replay", "replay", "der", "cwr_replay"])
def test_keys_reach_buffer_and_survive_reloading(method):
    learner, groups = make_learner(method), np.arange(12) // 3
    images = [train_on_groups(learner, groups % 2, groups, seed) for seed in (0, 1)]
    learner.save("original")
    loaded = Learner.load("original", device="cpu")
    loaded.save("loaded")
    assert Path("loaded").read_bytes() == Path("original").read_bytes()
    store = get_trainer(loaded).method.memory.store
    batch = store.read_batch(range(len(store)))
    rows = batch.keys["id"] - 1
    assert set(batch.keys["experience"]) == {1, 2}
    assert (batch.keys["group"] == groups[rows] + 1).all()
    assert (batch.labels == groups[rows] % 2).all()
    if method != "feature_replay":
        assert batch.pixels.equal(torch.stack(images)[batch.keys["experience"] - 1, rows])


@pytest.mark.parametrize("method", ["icarl", "eeil", "joint"])
def test_exemplars_keep_their_keys_and_older_learners_get_unknown_ones(method):
    def read_exemplars(learner):
        owner = get_trainer(learner).method
        pixels = owner.kept if method == "joint" else owner.exemplars
        return concatenate_classes(pixels, owner.exemplar_keys)

    options, groups = {} if method == "joint" else {"memory": 12}, np.arange(12) // 3
    learner = make_learner(method, options, model=SHALLOW_MODEL)
    images = [train_on_groups(learner, groups % 2, groups, seed=0)]
    learner.save("learner")
    tree = read_tree(Path("learner"), "learner")
    del tree["state"]["method"]["exemplar_keys"]
    write_tree(Path("older"), "learner", tree)

    learner = Learner.load("learner", device="cpu")
    images.append(train_on_groups(learner, groups % 2 + 1, groups, seed=1))
    samples = read_exemplars(learner)
    rows, experiences = samples.keys["id"] - 1, samples.keys["experience"]
    assert set(experiences) == {1, 2} and (samples.keys["group"] == groups[rows] + 1).all()
    assert samples.pixels().equal(torch.stack(images)[experiences - 1, rows])

    older = Learner.load("older", device="cpu")
    train_on_groups(older, groups % 2 + 1, groups, seed=1)
    assert read_exemplars(older).keys["experience"].tolist() == (experiences // 2 * 2).tolist()
