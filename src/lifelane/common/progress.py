"""Progress and remaining time of a long operation: a bar on a terminal, and lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

type ProgressCallback = Callable[[float], None]  # receives the completed fraction, from 0 to 1

# The interval between log lines doubles from the first of these values to the second.
MIN_LOG_INTERVAL_SECONDS, MAX_LOG_INTERVAL_SECONDS = 3, 60
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining"


class _ProgressBar(tqdm):
    """tqdm without its monitor thread and its semaphore.

    The thread would prevent forking workers, and the semaphore causes a warning after a kill.
    """

    monitor_interval = 0
    _lock = threading.RLock()


class _ProgressLog:
    """Prints the progress as occasional lines, starting after MIN_LOG_INTERVAL_SECONDS."""

    def __init__(self, description: str) -> None:
        self._description, self._start_time = description, time.monotonic()
        self._next_seconds = float(MIN_LOG_INTERVAL_SECONDS)

    def __call__(self, fraction: float) -> None:
        seconds = time.monotonic() - self._start_time
        if seconds >= self._next_seconds and 0 < fraction < 1:
            self._next_seconds = seconds + min(seconds, MAX_LOG_INTERVAL_SECONDS)
            elapsed, remaining = map(tqdm.format_interval, (seconds, seconds / fraction - seconds))
            line = f"{self._description}: {fraction:.0%}, {elapsed} elapsed, {remaining} remaining"
            print(line, file=sys.stderr, flush=True)


def ignore_progress(fraction: float) -> None:
    """A `ProgressCallback` that does nothing."""


@contextmanager
def show_progress(description: str) -> Iterator[ProgressCallback]:
    """Yield a callback that displays the completed fraction on standard error."""
    if not sys.stderr.isatty():
        yield _ProgressLog(description)
        return
    with _ProgressBar(
        desc=description, total=1, bar_format=BAR_FORMAT, leave=False, miniters=0, smoothing=0
    ) as bar:

        def update_bar(fraction: float) -> None:
            bar.update(min(fraction, 1) - bar.n)

        yield update_bar


def iter_with_progress[Item](
    items: Iterable[Item], item_count: int, on_progress: ProgressCallback
) -> Iterator[Item]:
    """Yield `items`, and report each one to `on_progress` when the next is requested."""
    for number, item in enumerate(items, 1):
        yield item
        on_progress(number / item_count)


def scale_progress(on_progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return the callback of a subtask that spans the fractions from `start` to `end`."""
    return lambda fraction: on_progress(start + fraction * (end - start))


def print_status(line: str) -> None:
    """Print `line` to standard output immediately, above any progress bar."""
    with _ProgressBar.external_write_mode():
        print(line, flush=True)
