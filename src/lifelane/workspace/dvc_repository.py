"""Calls to DVC and to its git repository."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.lock import LockError
from dvc.repo import Repo
from dvc.rwlock import rwlock

from lifelane.common.errors import LifelaneError
from lifelane.common.files import remove_directory


def add_to_dvc(paths: list[Path]) -> None:
    """Track `paths`, and stage their .dvc files, so that `git restore` can undo damage to them."""
    if paths:
        with _open_repository("add") as repository:
            repository.add([str(path) for path in paths])
            repository.scm.add([f"{path}.dvc" for path in paths])


def remove_from_dvc(directories: Iterable[Path]) -> None:
    """Delete `directories` and their .dvc files. DVC's cache keeps their content."""
    for directory in directories:
        remove_directory(directory)
        Path(f"{directory}.dvc").unlink(missing_ok=True)


def stage_in_git(paths: list[Path]) -> None:
    with _open_repository("add") as repository:
        repository.scm.add(list(map(str, paths)))


def get_stage_changes(*stages: str) -> dict[str, dict[str, object]]:
    """Return the DVC status of each changed dependency and output, by stage and path."""
    with _open_repository("status") as repository:
        reasons_by_stage = repository.status(list(stages))
    changes_by_stage: dict[str, dict[str, object]] = {}
    for stage, reasons in reasons_by_stage.items():
        changes = changes_by_stage.setdefault(stage, {})
        for reason in reasons:
            if isinstance(reason, str):
                changes["its command"] = reason
            else:
                changes |= reason.get("changed deps", {}) | reason.get("changed outs", {})
    return changes_by_stage


@contextmanager
def exclude_stages() -> Iterator[None]:
    """Hold DVC's write lock on the whole project, so that no stage can start during the block.

    Raises:
        LifelaneError: If a stage or another DVC command is running.
    """
    with ExitStack() as stack:
        with _open_repository("status") as repository:
            lock = rwlock(
                repository.tmp_dir,
                repository.fs,
                cmd=" ".join(sys.argv),  # as in DVC, so that this process does not block itself
                read=[],
                write=[repository.root_dir],
                hardlink=repository.config["core"].get("hardlink_lock", False),
            )
            try:
                with repository.lock:  # `dvc repro` holds this one between its stages
                    stack.enter_context(lock)
            except LockError:
                raise LifelaneError(
                    "a stage or another DVC command is running in this project. Wait until it "
                    "ends, or stop it, and run the command again."
                ) from None
        yield


@contextmanager
def _open_repository(command: str) -> Iterator[Repo]:
    """Yield the DVC repository, and report DVC's errors as a failure of `dvc <command>`.

    DVC runs in this process, because a killed subprocess holds DVC's locks until it is reaped.
    """
    try:
        with Repo() as repository:
            repository.scm_context.quiet = True
            yield repository
    except DvcException as error:
        raise LifelaneError(
            f"`dvc {command}` failed: {error}. Run `dvc status --verbose` for details."
        ) from None
