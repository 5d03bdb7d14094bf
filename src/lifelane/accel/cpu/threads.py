"""CPU thread pools: their size, and avoiding the busy-waiting that starves a loaded machine."""

import atexit
import os
import sys
import threading
import time
from functools import cache
from multiprocessing.pool import ThreadPool

import psutil
import torch
from threadpoolctl import threadpool_limits

from lifelane import SPIN_COUNT
from lifelane.accel.params import ThreadCount

GRAIN_SIZE = 2**15  # the minimum number of elements that torch assigns to a thread
POLL_INTERVAL_SECONDS = 0.25
OVERSUBSCRIPTION_TOLERANCE = 0.25  # in cores


def set_thread_count(thread_count: ThreadCount) -> None:
    """Apply `train.threads` to torch and to numpy's BLAS, for the whole process."""
    if thread_count != "auto":
        torch.set_num_threads(thread_count)
        threadpool_limits(thread_count, "blas")


def get_worker_pool() -> ThreadPool:
    """Return a pool of `torch.get_num_threads()` workers, each limited to one OpenMP thread."""
    return _create_worker_pool(torch.get_num_threads(), os.getpid())


@cache
def _create_worker_pool(worker_count: int, _process_id: int) -> ThreadPool:
    """Create a pool once per process, since threads do not survive a fork."""
    # A ThreadPoolExecutor would reject tasks from a thread that outlives the main thread.
    pool = ThreadPool(worker_count, _limit_openmp_threads, (1,))
    atexit.register(pool.close)  # the destructor of an open pool can raise during shutdown
    return pool


def _limit_openmp_threads(thread_count: int) -> None:
    """Set the limit for the calling thread only. `torch.set_num_threads` affects later threads."""
    torch.get_num_threads()  # the first call in a thread resets the limit, so it must come first
    threadpool_limits(thread_count, "openmp")


@cache
def start_load_monitor() -> None:
    """Start a daemon thread that suppresses busy-waiting while other processes need the cores.

    OpenMP's spin count cannot change after torch is imported. However, GNU OpenMP barely spins
    while it has more threads than cores, including idle ones, so the monitor creates idle threads.
    No result depends on this. Nothing is started if the user has configured the spin count.
    """
    is_user_configured = os.environ.get("GOMP_SPINCOUNT") != SPIN_COUNT
    if sys.platform == "linux" and torch.get_num_threads() > 1 and not is_user_configured:
        threading.Thread(target=_poll_load, name="lifelane-load-monitor", daemon=True).start()


def _poll_load() -> None:
    cores, thread_count = os.sched_getaffinity(0), torch.get_num_threads()
    max_external_load = len(cores) - thread_count + OVERSUBSCRIPTION_TOLERANCE
    while True:
        is_oversubscribed = _measure_external_load(cores) > max_external_load
        # Starting a thread during interpreter shutdown is an error.
        if is_oversubscribed and threading.main_thread().is_alive():
            arguments = (cores, max_external_load)
            owner = threading.Thread(
                target=_retain_idle_threads, args=arguments, name="lifelane-idle", daemon=True
            )
            owner.start()
            owner.join()


def _retain_idle_threads(cores: set[int], max_external_load: float) -> None:
    """Create more OpenMP threads than `cores`, and block until the external load drops.

    The surplus threads stop GNU OpenMP from busy-waiting. They exit with the calling thread.
    """
    _limit_openmp_threads(len(cores) + 1)
    torch.ones(GRAIN_SIZE * (len(cores) + 1))  # a parallel operation, which starts the threads
    while _measure_external_load(cores) > max_external_load:
        pass


def _measure_external_load(cores: set[int]) -> float:
    """Sleep for POLL_INTERVAL_SECONDS and return how many of `cores` other processes used."""
    start_cpu_time = time.process_time()
    percents = psutil.cpu_percent(POLL_INTERVAL_SECONDS, percpu=True)
    total_load = sum(percent for core, percent in enumerate(percents) if core in cores) / 100
    return total_load - (time.process_time() - start_cpu_time) / POLL_INTERVAL_SECONDS
