"""Keys and erasure of memoized results, and their use by the train stage."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import make_tiny_params, read_directory_files

from lifelane.learn.logistic import LogisticHead
from lifelane.models.feature_store import erase_cached_features
from lifelane.models.result_cache import NO_CACHE, StoredResultCache
from lifelane.pipeline.train import train

CACHE_DIRECTORY = Path("cache")
ARRAY = np.arange(6)
EXPECTED = [torch.full((index,), 1 / 3, dtype=torch.float64) for index in range(12)]


def is_computed(*inputs, key_prefix=b"backbone", module="lifelane.methods"):
    """Memoize EXPECTED with `inputs`, assert that it is returned, and return whether it missed."""
    calls = []

    def compute_result():
        calls.append(inputs)
        return EXPECTED

    compute_result.__module__ = module
    cache = StoredResultCache(CACHE_DIRECTORY, key_prefix, torch.device("cpu"))
    torch.testing.assert_close(
        cache.memoize_result(compute_result, *inputs), EXPECTED, rtol=0, atol=0
    )
    return bool(calls)


def test_result_is_computed_once_per_backbone():
    assert is_computed(ARRAY, 1)
    assert not is_computed(torch.arange(6), 1)
    assert is_computed(ARRAY, 1, key_prefix=b"another backbone")


@pytest.mark.parametrize(
    "inputs", [(ARRAY, 2), (ARRAY[::-1], 1), (ARRAY.reshape(2, 3), 1), (ARRAY.view(float), 1)]
)
def test_key_includes_values_shape_and_dtype(inputs):
    assert is_computed(ARRAY, 1)
    assert is_computed(*inputs)


def test_function_of_custom_method_is_not_memoized():
    assert all(is_computed(ARRAY, module="custom_methods_0.head") for _ in range(2))


def test_erasure_removes_every_result():
    assert is_computed(ARRAY)
    erase_cached_features(CACHE_DIRECTORY, [])
    assert is_computed(ARRAY)


@pytest.mark.parametrize(
    ("options", "prior", "expected_c_values"),
    [({"c": 3}, 0, {3}), ({"c": 7, "calibration": False}, 0, {7}), ({"c": 7}, 0.5, set())],
)
def test_rerun_refits_only_changed_heads_and_equals_uncached_run(
    options, prior, expected_c_values, shards, monkeypatch
):
    train(make_tiny_params("feature_replay", {"c": 7}), shards / "train", Path("first"))
    c_values, solve_regression = set(), LogisticHead._solve_regression

    def record_c(head, *arguments):
        c_values.add(head.c)
        return solve_regression(head, *arguments)

    monkeypatch.setattr(LogisticHead, "_solve_regression", record_c)
    params = make_tiny_params("feature_replay", options, train={"prior": prior})
    train(params, shards / "train", Path("cached"))
    assert c_values == expected_c_values

    monkeypatch.setattr(
        StoredResultCache, "memoize_result", lambda _, *args: NO_CACHE.memoize_result(*args)
    )
    train(params, shards / "train", Path("uncached"))
    assert read_directory_files("cached/snapshots") == read_directory_files("uncached/snapshots")
