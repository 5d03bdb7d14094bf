"""Keys, integrity checks, locking and eviction of the on-disk feature cache."""

import errno
import fcntl
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import diskcache
import numpy as np
import pytest
import torch
from support import make_images

from lifelane.models import feature_cache
from lifelane.models.architecture import Architecture
from lifelane.models.feature_cache import CachedFeatureExtractor
from lifelane.models.feature_store import erase_cached_features
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops

CACHE_DIRECTORY = Path("cache")
DATABASE = CACHE_DIRECTORY / "cache.db"
PIXELS = torch.from_numpy(make_images(range(6)))
ARCHITECTURE = Architecture("resnet32", True, 8, 8, "nearest", (0.5,) * 3, (0.25,) * 3)
SNAPSHOT = Snapshot(
    ARCHITECTURE, torch.nn.Identity(), [], torch.empty(0), torch.empty(0), frozen_sha256="abc"
)


class CountingExtractor:
    """Returns the flattened pixels as features, and counts the images that it receives."""

    preferred_batch_size = 256

    def __init__(self, device_name="cpu", delay_seconds=0):
        self.environment = {"device": device_name}
        self.delay_seconds, self.image_count = delay_seconds, 0

    def __call__(self, crops):
        time.sleep(self.delay_seconds)
        self.image_count += len(crops)
        return crops.pixels.flatten(1).half()


def count_computed_images(pixels=PIXELS, snapshot=SNAPSHOT, **extractor_options):
    """Extract through the cache, assert the correct features, and return the cache miss count."""
    extractor = CountingExtractor(**extractor_options)
    features = CachedFeatureExtractor(extractor, snapshot, CACHE_DIRECTORY)(
        Crops.from_pixels(pixels)
    )
    torch.testing.assert_close(features, pixels.flatten(1).half(), rtol=0, atol=0)
    return extractor.image_count


def serialize_features(image):
    return image.half().numpy().tobytes()


def execute_sql(statement):
    with closing(sqlite3.connect(DATABASE)) as connection, connection:
        connection.execute(statement)


def test_each_distinct_image_is_computed_once():
    assert count_computed_images(PIXELS[[0, 1, 0]]) == 2
    assert count_computed_images(PIXELS.flip(0)) == 4
    assert count_computed_images() == 0


@pytest.mark.parametrize(
    "options",
    [
        {"snapshot": replace(SNAPSHOT, frozen_sha256="def")},
        {"snapshot": replace(SNAPSHOT, architecture=replace(ARCHITECTURE, input_size=16))},
        {"device_name": "cuda"},
    ],
)
def test_key_includes_weights_architecture_and_environment(options):
    count_computed_images()
    assert count_computed_images(**options) == len(PIXELS)
    assert count_computed_images() == 0


def test_key_includes_feature_version(monkeypatch):
    count_computed_images()
    monkeypatch.setattr(feature_cache, "FEATURE_VERSION", feature_cache.FEATURE_VERSION + 1)
    assert count_computed_images() == len(PIXELS)


@pytest.mark.parametrize(
    "assignment",
    [
        "value = zeroblob(length(value))",
        "value = substr(value, 1, 101)",
        "value = 'text'",
        "value = NULL",
        "value = (SELECT value FROM Cache WHERE rowid = 2)",
        f"value = x'00', mode = {diskcache.core.MODE_PICKLE}",
    ],
)
def test_corrupt_entry_is_recomputed_and_replaced(assignment):
    count_computed_images()
    execute_sql(f"UPDATE Cache SET {assignment} WHERE rowid = 1")
    assert count_computed_images() == 1
    assert count_computed_images() == 0


def test_corrupt_database_is_replaced():
    count_computed_images()
    DATABASE.write_bytes(b"invalid" * 100)
    assert count_computed_images() == len(PIXELS)
    assert count_computed_images() == 0


def test_one_flipped_bit_never_changes_features():
    count_computed_images()
    content = DATABASE.read_bytes()

    def count_after_flip(offset):
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1 << offset % 8
        DATABASE.write_bytes(corrupt_content)
        return count_computed_images()  # asserts the features

    assert count_after_flip(content.index(serialize_features(PIXELS[0])) + 10) == 1
    used_offsets = np.flatnonzero(np.frombuffer(content, np.uint8))
    for offset in np.random.default_rng(0).choice(used_offsets, 8).tolist():
        count_after_flip(offset)


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_features_are_computed_on_file_system_without_locks(error_number, monkeypatch, caplog):
    def raise_error(*_):
        raise OSError(error_number, "no locks")

    monkeypatch.setattr(fcntl, "flock", raise_error)
    assert count_computed_images() == len(PIXELS)
    assert "Cannot use the feature cache" in caplog.text
    assert not list(CACHE_DIRECTORY.iterdir())


def test_unavailable_database_is_bypassed_and_kept(monkeypatch):
    count_computed_images()
    error = sqlite3.OperationalError("disk I/O error")
    error.sqlite_errorcode = sqlite3.SQLITE_IOERR_LOCK

    def raise_error(*_, **__):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(diskcache, "Cache", raise_error)
        assert count_computed_images() == len(PIXELS)
    assert count_computed_images() == 0


def test_erasure_leaves_no_bytes_for_any_backbone_or_environment():
    variants = [{}, {"snapshot": replace(SNAPSHOT, frozen_sha256="def")}, {"device_name": "cuda"}]
    for options in variants:
        count_computed_images(**options)
    (CACHE_DIRECTORY / "legacy.sqlite").write_bytes(serialize_features(PIXELS[1]))

    assert erase_cached_features(CACHE_DIRECTORY, PIXELS[[1, 4]].numpy()) == 6
    content = b"".join(path.read_bytes() for path in CACHE_DIRECTORY.iterdir())
    is_stored = [serialize_features(image)[:64] in content for image in PIXELS]
    assert is_stored == [True, False, True, True, False, True]
    assert [count_computed_images(**options) for options in variants] == [2, 2, 2]


def test_erasure_accepts_missing_cache_and_deletes_corrupt_one():
    assert erase_cached_features(CACHE_DIRECTORY, PIXELS.numpy()) == 0
    count_computed_images()
    DATABASE.write_bytes(b"x" * 100 + DATABASE.read_bytes()[100:])
    erase_cached_features(CACHE_DIRECTORY, PIXELS.numpy())
    assert not list(CACHE_DIRECTORY.iterdir())


def test_concurrent_runs_compute_each_backbone_once():
    snapshots = [replace(SNAPSHOT, frozen_sha256=checksum) for checksum in "aabbcc"]
    with ThreadPoolExecutor(len(snapshots)) as pool:
        futures = [
            pool.submit(count_computed_images, snapshot=snapshot, delay_seconds=0.1)
            for snapshot in snapshots
        ]
    assert sum(future.result() for future in futures) == 3 * len(PIXELS)
    assert not list(CACHE_DIRECTORY.glob("*.lock"))


def test_oldest_entries_are_evicted_above_size_limit(monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 200_000)
    pixels = torch.from_numpy(make_images([0] * 1000))  # 384 kB of features
    for batch in pixels.split(100):
        count_computed_images(batch)
    assert DATABASE.stat().st_size < 250_000
    assert count_computed_images(pixels[-10:]) == 0
    assert count_computed_images(pixels[:10]) == 10
