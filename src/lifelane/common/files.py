"""Atomic writes, copies and digests of files and directories."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:  # report the path that the user knows, not the temporary one
        filename = str(path) if error.filename in (None, str(temporary_path)) else error.filename
        raise OSError(error.errno, error.strerror, filename) from None
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Block until no other process is in this context for `path`. No lock file is left behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.with_name(f".{path.name}.lock")
    with FileLock(lock_file):
        try:
            yield
        finally:
            with suppress(OSError):  # a waiting process detects the deletion and locks a new file
                lock_file.unlink()


def _get_trash_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.old.partial")


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield an empty temporary directory that replaces `path` if the block succeeds."""
    if path.is_symlink():
        path = path.resolve()
    new_directory, old_directory = path.with_name(f".{path.name}.partial"), _get_trash_path(path)
    with lock_path(path):
        for directory in (new_directory, old_directory):  # left by a killed run
            shutil.rmtree(directory, ignore_errors=True)
        new_directory.mkdir()
        try:
            yield new_directory
            if path.exists():
                path.rename(old_directory)
            new_directory.rename(path)
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        finally:
            for directory in (new_directory, old_directory):
                shutil.rmtree(directory, ignore_errors=True)


def remove_directory(path: Path) -> None:
    """Delete `path`, if it exists, after renaming it: a kill never leaves it partially deleted."""
    old_directory = _get_trash_path(path)
    shutil.rmtree(old_directory, ignore_errors=True)  # left by a killed run
    if path.is_dir():
        path.rename(old_directory)
        shutil.rmtree(old_directory)


def remove_partial_entries(directory: Path) -> None:
    """Delete the temporary files and directories that killed runs have left in `directory`."""
    for path in directory.glob(".*.partial"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_file(path: Path, content: bytes | str) -> None:
    """Write `content` to `path` atomically, creating its parent directories."""
    with atomic_file(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_file(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def copy_file(source: Path, target: Path) -> None:
    """Copy `source` to `target` atomically."""
    with atomic_file(target) as temporary_path:
        shutil.copyfile(source, temporary_path)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link `source`, which is about to be deleted or replaced, to `target` atomically."""
    with atomic_file(target) as temporary_path:
        try:
            os.link(source, temporary_path)
        except OSError:  # a different file system, or one without hard links
            shutil.copyfile(source, temporary_path)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, cached until its size or ctime changes."""
    status = path.stat()
    return _hash_file(path.absolute(), status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=64)
def _hash_file(path: Path, _size: int, _ctime_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
