"""An on-disk cache of frozen-backbone features, shared by all stages and sweep trials."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from torch import Tensor

from lifelane.accel.device import copy_to_device
from lifelane.models.feature_store import MAX_CACHE_BYTES, FeatureStore, hash_bytes
from lifelane.models.features import FeatureExtractor
from lifelane.models.result_cache import NO_CACHE, ResultCache, StoredResultCache
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops

FEATURE_VERSION = 3  # increment when a code change alters the features of any image


class CachedFeatureExtractor:
    """Wraps a FeatureExtractor, and calls it only for images without a valid cache entry.

    Args:
        extractor: Computes the missing features.
        snapshot: The snapshot that `extractor` runs. Its backbone must be frozen.
        directory: The cache directory, which is created on first use.
    """

    def __init__(self, extractor: FeatureExtractor, snapshot: Snapshot, directory: Path) -> None:
        self._extractor, self._store = extractor, FeatureStore(directory, MAX_CACHE_BYTES)
        self.environment = extractor.environment
        self.preferred_batch_size = extractor.preferred_batch_size
        architecture = asdict(snapshot.architecture)
        del architecture["bit_depth"]  # it applies before cropping
        backbone = (snapshot.frozen_sha256, architecture)
        settings = json.dumps([FEATURE_VERSION, backbone, self.environment], sort_keys=True)
        self._key_prefix = hash_bytes(settings.encode())
        self.result_cache = StoredResultCache(directory, self._key_prefix, snapshot.weight.device)

    def __call__(self, crops: Crops) -> Tensor:
        keys = [
            hash_bytes(self._key_prefix + geometry.tobytes()) + hash_bytes(image.tobytes())
            for image, geometry in zip(crops.pixels.cpu().numpy(), crops.geometry, strict=True)
        ]
        with self._store.lock_entries(self._key_prefix):
            features = self._store.read_entries(keys)
            if missing := {key: index for index, key in enumerate(keys) if key not in features}:
                computed = self._extractor(crops[list(missing.values())]).cpu().numpy()
                new_features = dict(zip(missing, map(bytes, computed), strict=True))
                self._store.write_entries(new_features)
                features |= new_features
        rows = [np.frombuffer(features[key], np.float16) for key in keys]
        return copy_to_device(np.stack(rows), crops.pixels.device)


def get_result_cache(extractor: FeatureExtractor) -> ResultCache:
    """Return the cache for results that derive from the features of `extractor`."""
    return extractor.result_cache if isinstance(extractor, CachedFeatureExtractor) else NO_CACHE
