"""The database of the feature cache. This module must not import torch."""

import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import diskcache
import numpy as np
from filelock import FileLock

from lifelane.common.errors import LifelaneError, summarize_error
from lifelane.common.files import remove_directory

MAX_CACHE_BYTES = 16 * 2**30
# `ResultCache` has a database of its own, so that its large entries never evict features.
RESULTS_DIRNAME, MAX_RESULT_BYTES = "results", 2 * 2**30
CRC_SIZE = 4
HASH_SIZE = 16  # a key is the hash of the settings and the box, followed by that of the pixels
TIMEOUT_SECONDS = 60
# These result codes describe the file system or another process. Any other means corruption.
UNAVAILABLE_CODES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
)


class _BytesOnlyDisk(diskcache.Disk):
    """Reads values as stored. The default class would unpickle an entry marked as a pickle."""

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> bytes | None:
        return value if isinstance(value, bytes) else None


class FeatureStore:
    """Maps keys to bytes. A failure causes cache misses, and never an exception.

    A corrupt database is deleted and created again. An unavailable one is bypassed from then on.
    Above `max_bytes`, the oldest entries are evicted.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self._cache: diskcache.Cache | None = None
        self._is_available = True

    def read_entries(self, keys: list[bytes]) -> dict[bytes, bytes]:
        """Return the cached values by key, omitting missing and corrupt entries."""
        values = {}
        if self._is_available:
            with self._handle_errors(), self._open_cache() as cache, cache.transact():
                for key in keys:
                    entry = cache.get(key) or b""
                    crc, payload = entry[:CRC_SIZE], entry[CRC_SIZE:]
                    if crc == _compute_crc(key + payload):
                        values[key] = payload
        return values

    def write_entries(self, values: dict[bytes, bytes]) -> None:
        if self._is_available:
            with self._handle_errors(), self._open_cache() as cache, cache.transact():
                for key, payload in values.items():
                    cache.set(key, _compute_crc(key + payload) + payload)

    @contextmanager
    def lock_entries(self, key: bytes) -> Iterator[None]:
        """Make a concurrent run with the same `key` wait, and then read the new entries.

        The lock only avoids duplicate work, so a race with the removal of its file is harmless.
        """
        path = self._directory / f"{key.hex()}.lock"
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path, fallback_to_soft=False))
            except (OSError, NotImplementedError) as error:
                self._disable_cache(error)
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()

    def _disable_cache(self, cause: Exception) -> None:
        """Bypass the database from now on, with one warning."""
        if self._is_available:
            logging.getLogger("lifelane").warning(
                "Cannot use the feature cache %s (%s), so all features are computed.",
                self._directory,
                summarize_error(cause),
            )
        self._is_available = False

    def _open_cache(self) -> diskcache.Cache:
        if self._cache is None:
            self._cache = diskcache.Cache(
                self._directory,
                timeout=TIMEOUT_SECONDS,
                disk=_BytesOnlyDisk,
                size_limit=self._max_bytes,
                disk_min_file_size=self._max_bytes,  # store every value in the database
                # Ray workers may share the directory over NFS, where WAL and mmap are unsafe.
                sqlite_journal_mode="truncate",
                sqlite_mmap_size=0,
            )
        return self._cache

    @contextmanager
    def _handle_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # diskcache raises many types for a corrupt settings table
            self._cache = None
            if _is_unavailable(error):
                self._disable_cache(error)
            else:
                with suppress(OSError):
                    _delete_database(self._directory)


def erase_cached_features(directory: Path, crops: Iterable[np.ndarray]) -> int:
    """Remove the features of `crops` for every backbone and environment, and leave no copy.

    All results of `ResultCache` are removed too, since they may derive from `crops`. A corrupt
    database and the databases of lifelane 0.2.0 are deleted as a whole.

    Args:
        directory: The cache directory, which need not exist.
        crops: uint8 pixels of shape (H, W, 3), as stored in the shards.

    Returns:
        The number of entries removed from the current database.

    Raises:
        LifelaneError: If the database is locked or cannot be written.
    """
    remove_directory(directory / RESULTS_DIRNAME)
    for legacy_path in directory.glob("*.sqlite*"):
        legacy_path.unlink()
    path = directory / diskcache.core.DBNAME
    if not path.exists():
        return 0
    hashes = {hash_bytes(crop.tobytes()) for crop in crops}
    try:
        with closing(sqlite3.connect(path, timeout=TIMEOUT_SECONDS, autocommit=True)) as database:
            database.create_function("is_erased", 1, hashes.__contains__)
            count = database.execute(
                f"DELETE FROM Cache WHERE is_erased(substr(key, {HASH_SIZE + 1}))"
            ).rowcount
            database.execute("VACUUM")  # rewrites the file without its free space
    except (sqlite3.Error, UnicodeError) as error:
        if _is_unavailable(error):
            raise LifelaneError(
                f"cannot erase from the feature cache {directory} ({summarize_error(error)}). "
                "Stop any running stage and retry, or delete that directory."
            ) from None
        _delete_database(directory)
        return 0
    return count


def hash_bytes(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:HASH_SIZE]


def _compute_crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(CRC_SIZE)


def _is_unavailable(error: Exception) -> bool:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, OSError | diskcache.Timeout) or primary_code in UNAVAILABLE_CODES


def _delete_database(directory: Path) -> None:
    for path in directory.glob(f"{diskcache.core.DBNAME}*"):  # including its journal
        path.unlink(missing_ok=True)
