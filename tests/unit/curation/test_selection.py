"""The selection of samples, and the measure of distribution shift."""

import numpy as np
import pytest
import torch

from lifelane.curation import selection
from lifelane.curation.selection import compute_uncertainty, draw_shortlist, select_samples
from lifelane.curation.shift import compute_novel_fraction


def make_clusters(clusters, seed=0, noise=0.05):
    rng = np.random.default_rng(seed)
    return torch.tensor(np.eye(16)[clusters] + rng.normal(0, noise, (len(clusters), 16))).float()


def test_uncertainty_falls_with_the_margin():
    probabilities = torch.tensor([[0.5, 0.5, 0], [0.1, 0.7, 0.2], [0, 0, 1]])
    assert compute_uncertainty(probabilities).tolist() == pytest.approx([1, 0.125, 0])
    assert compute_uncertainty(torch.ones(1, 1)).tolist() == [0]


@pytest.mark.parametrize("seed", range(3))
def test_selection_equals_exhaustive_greedy_search(seed):
    rng = np.random.default_rng(seed)
    features, uncertainty = rng.normal(size=(45, 4)), rng.random(40)
    points = features - features.mean(0)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    kernel = np.exp(-((points[:, None] - points[:40]) ** 2).sum(2) / 0.5)
    covered = list(range(40, 45))
    for _ in range(10):
        gains = np.maximum(kernel[:40] - kernel[covered].max(0), 0) @ uncertainty
        covered.append(int(gains.argmax()))
    pool, labeled = torch.tensor(features).float().split(40)
    assert select_samples(pool, torch.tensor(uncertainty).float(), labeled, 10, 0) == covered[5:]


def test_rounds_on_shortlists_cover_each_unlabeled_cluster_once(monkeypatch):
    monkeypatch.setattr(selection, "SHORTLIST_SIZE", 100)
    monkeypatch.setattr(selection, "ROUND_SIZE", 2)
    clusters = np.arange(600) % 6
    rows = select_samples(make_clusters(clusters), torch.ones(600), make_clusters([0]), 5, 0)
    assert sorted(clusters[rows]) == [1, 2, 3, 4, 5]


def test_every_available_sample_is_selected_once_if_count_exceeds_the_pool():
    features, uncertainty = torch.ones(5, 3), torch.tensor([0, 1, -1, 0, 1.0])
    assert sorted(select_samples(features, uncertainty, features[:0], 9, 0)) == [0, 1, 3, 4]


def test_shortlist_weights_are_unbiased(monkeypatch):
    monkeypatch.setattr(selection, "SHORTLIST_SIZE", 20)
    weights, totals = torch.tensor([1.0] * 10 + [0.05] * 200), torch.zeros(210)
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        totals.index_add_(0, *draw_shortlist(weights, generator))
    assert [totals[:10].sum(), totals[10:].sum()] == pytest.approx([3000, 3000], rel=0.05)


def test_novel_fraction_ignores_copies_within_a_training_group():
    clusters = np.arange(500) % 4
    training, groups = make_clusters(clusters).repeat(2, 1), torch.arange(500).repeat(2)
    pool = make_clusters(clusters, seed=1)
    assert compute_novel_fraction(pool, training, groups) == pytest.approx(0.05, abs=0.03)
    pool[:250] = make_clusters([9] * 250)
    assert compute_novel_fraction(pool, training, groups) == pytest.approx(0.525, abs=0.03)
    assert compute_novel_fraction(pool, training, groups % 19) is None
