"""Memoization of what training derives from samples, such as LoRA factors or a fitted head."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from lifelane.accel.device import describe_environment
from lifelane.common.dependencies import compute_cache_key
from lifelane.models.feature_store import (
    MAX_RESULT_BYTES,
    RESULTS_DIRNAME,
    FeatureStore,
    hash_bytes,
)

type ResultFunction = Callable[[], Sequence[Tensor]]


class ResultCache:
    """The interface for memoizing a deterministic computation. This class stores nothing."""

    def memoize_result(self, compute_result: ResultFunction, *inputs: object) -> Sequence[Tensor]:
        """Return the tensors of `compute_result()`. Stored ones are on the training device.

        Args:
            compute_result: A named function. One from outside lifelane is never memoized, because
                the key covers only lifelane's source.
            *inputs: Every array, tensor and JSON value that the result depends on.
        """
        return compute_result()


NO_CACHE = ResultCache()


class StoredResultCache(ResultCache):
    """Stores results beside the features that they derive from.

    Args:
        directory: The directory of the feature cache.
        key_prefix: The hash of the backbone and of the environment that computes its features.
        device: The training device.
    """

    def __init__(self, directory: Path, key_prefix: bytes, device: torch.device) -> None:
        self._store = FeatureStore(directory / RESULTS_DIRNAME, MAX_RESULT_BYTES)
        self._key_prefix, self._device = key_prefix, device
        self._environment = describe_environment(device, "auto")

    def memoize_result(self, compute_result: ResultFunction, *inputs: object) -> Sequence[Tensor]:
        if not compute_result.__module__.startswith("lifelane."):
            return compute_result()
        arguments = (compute_result.__qualname__, self._environment, *map(_to_key_value, inputs))
        digest = compute_cache_key("train", *arguments)
        key = hash_bytes(self._key_prefix + digest.encode())
        with self._store.lock_entries(key):
            if not (entries := self._store.read_entries([key])):
                result = enumerate(compute_result())
                entries[key] = save({str(index): tensor.contiguous() for index, tensor in result})
                self._store.write_entries(entries)
        tensors = load(entries[key])
        return [tensors[str(index)].to(self._device, copy=True) for index in range(len(tensors))]


def _to_key_value(value: object) -> object:
    """Return a JSON value that identifies an array or a tensor. Other values are unchanged."""
    if isinstance(value, Tensor):
        value = value.cpu().numpy()
    if not isinstance(value, np.ndarray):
        return value
    return str(value.dtype), value.shape, hashlib.sha256(np.ascontiguousarray(value)).hexdigest()
