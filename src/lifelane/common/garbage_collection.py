"""Control of Python's cyclic garbage collector."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable the collector inside the block, and restore its previous state on exit."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Exclude the objects of the block's imports from collections, for the rest of the process.

    They stay alive anyway. Traversing them adds about half to the time to import torch and exit.
    """
    with disable_garbage_collection():
        yield
        gc.freeze()
    atexit.register(_unfreeze_triton_objects)


def _unfreeze_triton_objects() -> None:
    """Let the interpreter's last collection free Triton's objects, or Triton reports leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()
