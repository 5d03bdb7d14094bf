"""The replay buffers. Each sample's `pixels` is an integer id."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from scipy.stats import chisquare
from support import make_indexed_batch

from lifelane.learn.batch import Batch
from lifelane.learn.memory import BalancingReservoir, Reservoir
from lifelane.learn.persistence import get_persistent_state
from lifelane.learn.staged_memory import StagedMemory
from lifelane.models.serialization import write_tree


def read_sample_ids(memory, slots):
    return memory.store.read_samples(slots)[0]["pixels"].tolist()


def make_staged_memory(quota=100, balanced=True, fifo=False, seed=0):
    return StagedMemory(quota, balanced, fifo, np.random.default_rng(seed))


def run_experiences(memory, *experiences):
    """Return the sample ids in each buffer. The ids of experience i start at 1000 * i."""
    for number, labels in enumerate(experiences, 1):
        memory.begin(number, classes=2)
        memory.offer(make_indexed_batch(labels, 1000 * number))
        memory.merge()
    return [read_sample_ids(memory, buffer) for buffer in memory.buffers]


def test_every_sample_is_retained_with_equal_probability():
    uniform_counts, staged_counts, balancing_counts = Counter(), Counter(), Counter()
    for seed in range(600):
        uniform = Reservoir(5, np.random.default_rng(seed))
        uniform.offer(make_indexed_batch([0] * 20))
        uniform_counts.update(read_sample_ids(uniform, range(5)))
        staged_counts.update(run_experiences(make_staged_memory(5, seed=seed), [0] * 20)[0])
        balancing = BalancingReservoir(8, np.random.default_rng(seed))
        balancing.offer(make_indexed_batch([0] * 12 + [1] * 3 + [0] * 8))
        balancing_counts.update(read_sample_ids(balancing, balancing.slots[0]))
    for counts in (uniform_counts, staged_counts, balancing_counts):
        assert len(counts) == 20 and chisquare(list(counts.values())).pvalue > 0.001


def test_staged_memory_retains_equal_fraction_of_each_experience():
    counts = Counter()
    for seed in range(30):
        sample_ids = run_experiences(make_staged_memory(seed=seed), *[[0] * 150] * 5)[0]
        counts.update(sample_id // 1000 for sample_id in sample_ids)
    assert [counts[number] / 30 for number in range(1, 6)] == pytest.approx([20] * 5, abs=2)


@pytest.mark.parametrize("new_count", [3, 0])
def test_staged_memory_does_not_shrink_when_new_samples_are_below_quota(new_count):
    buffers = run_experiences(make_staged_memory(), [0] * 100 + [1] * 23, [0, 1] * new_count)
    assert [len(buffer) for buffer in buffers] == [100, 23 + new_count]


def test_staging_quota_is_capacity_divided_by_experience_number():
    for number, quota in enumerate([100, 50, 33, 25, 20, 16], 1):
        sample_ids = run_experiences(make_staged_memory(), *[[0] * 120] * number)[0]
        assert sum(sample_id // 1000 == number for sample_id in sample_ids) == quota


def test_fifo_retains_latest_samples():
    buffers = run_experiences(make_staged_memory(4, fifo=True), [0] * 10, [0] * 10)
    assert buffers[0] == [1008, 1009, 2008, 2009]


def test_pooled_buffer_follows_class_distribution_of_stream():
    memory = make_staged_memory(50, balanced=False)
    run_experiences(memory, [1] * 50 + [0] * 900)
    assert len(memory) == 100 and sum(memory.store.labels) < 20


def test_staged_memory_draws_every_sample_before_repeating():
    memory = make_staged_memory(7)
    run_experiences(memory, [0, 1] * 7)
    batches = [memory.draw(5).pixels.tolist() for _ in range(14)]
    assert all(len(set(batch)) == 5 for batch in batches)
    for sample_ids in np.reshape(batches, (5, 14)):
        assert sorted(sample_ids) == list(range(1000, 1014))


@pytest.mark.parametrize("seed", range(5))
def test_balancing_reservoir_equalizes_classes_and_retains_all_rare_samples(seed):
    rng = np.random.default_rng(seed)
    memory = BalancingReservoir(100, rng)
    shuffled_labels = rng.permutation([0] * 4000 + [1] * 200 + [2] * 90 + [3] * 10).tolist()
    memory.offer(make_indexed_batch([0] * 300 + shuffled_labels))
    sizes = [len(slots) for slots in memory.slots]
    assert sizes == pytest.approx([30, 30, 30, 10], abs=1) and sizes[3] == 10 and sum(sizes) == 100
    counts = Counter(label for _ in range(500) for label in memory.draw(4).labels)
    assert [counts[label] / 2000 for label in range(4)] == pytest.approx([0.25] * 4, abs=0.04)


def test_balancing_reservoir_has_no_recency_bias():
    memory = BalancingReservoir(400, np.random.default_rng(0))
    memory.offer(make_indexed_batch([0] * 10_000))
    quartile_counts = np.bincount(np.array(read_sample_ids(memory, memory.slots[0])) // 2500)
    assert quartile_counts / 400 == pytest.approx([0.25] * 4, abs=0.06)


@pytest.mark.parametrize("memory_class", [Reservoir, BalancingReservoir])
@pytest.mark.parametrize("count", [1, 7, 40])
def test_draw_returns_distinct_samples_with_matching_labels_and_extras(memory_class, count):
    memory, labels = memory_class(20, np.random.default_rng(0)), np.arange(300) ** 2 % 7
    batch = make_indexed_batch(labels)
    memory.offer(batch._replace(extras={"logits": batch.pixels[:, None] * torch.ones(3)}))
    drawn = memory.draw(count)
    assert len(set(drawn.pixels.tolist())) == min(count, 20)
    assert (drawn.labels == labels[drawn.pixels.numpy()]).all()
    assert drawn.extras["logits"][:, 2].equal(drawn.pixels.float())


def test_joined_batch_fills_missing_extras_with_zeros():
    replayed = Batch(torch.tensor([9]), np.array([1]), extras={"logits": torch.ones(1, 2)})
    joined = make_indexed_batch([0, 0]).joined(replayed)
    assert joined.extras["logits"].tolist() == [[0, 0], [0, 0], [1, 1]]
    assert (joined.pixels.tolist(), joined.labels.tolist()) == ([0, 1, 9], [0, 0, 1])


def test_saved_header_size_is_independent_of_sample_count():
    def measure_header_size(capacity):
        memory = BalancingReservoir(capacity, np.random.default_rng(0))
        memory.offer(make_indexed_batch([0, 1, 2] * (capacity // 3)))
        write_tree(Path("state"), "learner", get_persistent_state(memory))
        with safe_open("state", "pt") as file:
            return len(file.metadata()["lifelane"]) + len(str(file.keys()))

    assert measure_header_size(30_000) < measure_header_size(300) + 20
