"""Order-preserving parallel maps over threads and processes."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import BaseContext

from lifelane.common.errors import LifelaneError


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield results in order, computing at most `thread_count + 1` of them in advance."""
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=thread_count + 1)


def _start_parent_watchdog() -> None:
    """Make this worker process exit when its parent does, even if the parent is killed."""

    def exit_after_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()


def _select_process_context() -> BaseContext:
    """Return the "fork" context if this process has no other threads, and else the default one.

    The default, forkserver, imports every module again, and leaks semaphores when it is killed.
    """
    has_threads = threading.active_count() > 1 or "torch" in sys.modules  # torch has native ones
    can_fork = sys.platform == "linux" and not has_threads
    return multiprocessing.get_context("fork" if can_fork else None)


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], worker_count: int = 0
) -> Generator[Result]:
    """Yield results in order. `worker_count` is capped at the CPU count, which 0 selects."""
    worker_count = min(worker_count or get_cpu_count(), get_cpu_count())
    if worker_count == 1:
        yield from map(function, items)
        return
    chunk_size = max(1, min(32, len(items) // (16 * worker_count)))
    pool = ProcessPoolExecutor(worker_count, _select_process_context(), _start_parent_watchdog)
    try:
        yield from pool.map(function, items, chunksize=chunk_size)
    except BrokenProcessPool:
        raise LifelaneError(
            "a worker process was killed, probably because the system ran out of memory. "
            "Reduce runtime.workers and run again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
