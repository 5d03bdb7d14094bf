"""Hard links to the train stage's outputs, which DVC deletes before it runs that stage.

The stages that precede train create the links. The train stage continues from them, and restores
them if it fails.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lifelane.common.files import atomic_directory, link_or_copy
from lifelane.common.outputs import TRAIN_OUTPUT
from lifelane.common.project import (
    LEARNER_FILENAME,
    PREVIOUS_RUN_DIRNAME,
    SNAPSHOTS_DIRNAME,
    TIMING_FILENAME,
)

OUTPUT_PATTERNS = (f"{SNAPSHOTS_DIRNAME}/*", LEARNER_FILENAME, TIMING_FILENAME)


def _link_outputs(source_directory: Path, target_directory: Path) -> None:
    for pattern in OUTPUT_PATTERNS:
        for path in source_directory.glob(pattern):
            link_or_copy(path, target_directory / path.relative_to(source_directory))


def preserve_previous_run(results_directory: Path) -> None:
    """Link the train stage's outputs, if they exist, into PREVIOUS_RUN_DIRNAME.

    Raises:
        LifelaneError: If the snapshot directory contains a user's file, which DVC would delete.
    """
    TRAIN_OUTPUT.validate_contents(results_directory / SNAPSHOTS_DIRNAME)
    if (results_directory / LEARNER_FILENAME).exists():
        with atomic_directory(results_directory / PREVIOUS_RUN_DIRNAME) as directory:
            _link_outputs(results_directory, directory)


@contextmanager
def restore_previous_run_on_error(results_directory: Path) -> Iterator[None]:
    """Put the linked outputs back if the block fails, and DVC has deleted the originals."""
    try:
        yield
    except BaseException:
        names = (LEARNER_FILENAME, SNAPSHOTS_DIRNAME)
        if not any((results_directory / name).exists() for name in names):
            _link_outputs(results_directory / PREVIOUS_RUN_DIRNAME, results_directory)
        raise


@contextmanager
def replace_previous_run(results_directory: Path) -> Iterator[Path]:
    """Yield the directory of the links, and delete it if the block succeeds."""
    preserve_previous_run(results_directory)
    yield results_directory / PREVIOUS_RUN_DIRNAME
    shutil.rmtree(results_directory / PREVIOUS_RUN_DIRNAME, ignore_errors=True)
