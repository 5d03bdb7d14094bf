"""The training curve and the progress of an experience. Monitoring has no effect on training."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.device import AsyncHostCopy
from lifelane.common.progress import ProgressCallback, ignore_progress, scale_progress
from lifelane.learn.scalar_log import ScalarLog

POINTS_PER_EXPERIENCE = 20  # a target, subject to the two limits below
MIN_SAMPLES_PER_POINT = 100  # per epoch
MAX_SAMPLES_PER_POINT = 2000  # per epoch


class PrequentialResult(NamedTuple):
    """The model's output for each sample of a batch before training on it, on the device."""

    predictions: Tensor
    losses: Tensor  # NaN for a sample whose class the model does not have


# One window of samples: `experience`, `samples` (cumulative within the experience, over all
# epochs), and the means of `accuracy` in percent, of `loss` and of each scalar logged in it.
type CurvePoint = dict[str, float]


class _Transfer(NamedTuple):
    """The results of consecutive batches, while they are copied to the host."""

    labels: np.ndarray
    results: AsyncHostCopy  # the predictions and the losses
    scalar_totals: dict[str, AsyncHostCopy]


class TrainingMonitor:
    """Aggregates prequential results into a training curve, without blocking on the device.

    Args:
        on_batch_end: Called after each batch with its number of stream samples.

    Attributes:
        on_progress: Called after each batch with the completed fraction of the experience's
            expected batches. The fraction decreases when a later phase adds batches.
        points: The training curve of the latest experience.
        sample_count: The number of samples of the latest experience, over all epochs.
    """

    def __init__(self, on_batch_end: Callable[[int], None] | None = None) -> None:
        self._on_batch_end = on_batch_end
        self.on_progress: ProgressCallback = ignore_progress
        self.points: list[CurvePoint] = []
        self.sample_count = 0

    @property
    def has_batch_callback(self) -> bool:
        """Whether the model may be evaluated within an experience, so no sample can be skipped."""
        return self._on_batch_end is not None

    @contextmanager
    def track_experience(
        self, number: int, sample_count: int, epoch_count: int, scalar_log: ScalarLog
    ) -> Iterator[None]:
        """Reset the curve for experience `number`, and complete it when the block exits."""
        self.points = []
        self.sample_count = 0
        self._experience = number
        samples_per_point = max(sample_count // POINTS_PER_EXPERIENCE, MIN_SAMPLES_PER_POINT)
        self._window_size = epoch_count * min(samples_per_point, MAX_SAMPLES_PER_POINT)
        # Results pass through these three buffers in order.
        self._device_results: list[tuple[np.ndarray, PrequentialResult]] = []
        self._transfers: deque[_Transfer] = deque()
        self._host_results = np.empty((0, 2))  # one row per sample: is_correct, loss
        self._scalar_log = scalar_log
        self._scalar_totals: dict[str, np.ndarray] = {}  # the latest window's sums and counts
        self._is_window_complete = False
        self._transferred_count = 0
        self._aggregated_count = 0
        self._batch_count = 0
        self._expected_batch_count = 0
        yield
        self._start_transfer()
        while self._transfers:
            self._finish_transfer()
        self._add_scalar_totals(self._copy_scalar_totals())  # logged after the last transfer
        self._add_point(len(self._host_results))
        if self.points:
            self.points[-1] |= self._compute_scalar_means()

    def reserve_progress(self, fraction: float) -> ProgressCallback:
        """Return the callback for work that takes the first `fraction` of the next experience."""
        on_progress = self.on_progress
        self.on_progress = scale_progress(on_progress, fraction, 1)
        return scale_progress(on_progress, 0, fraction)

    def add_expected_batches(self, batch_count: int) -> None:
        """Expect the experience to end after `batch_count` more batches."""
        self._expected_batch_count = self._batch_count + batch_count

    def record_batch(self, labels: np.ndarray, result: PrequentialResult | None) -> None:
        """Count one trained batch, and add `result` to the curve unless it is None."""
        self.sample_count += len(labels)
        if result:
            self._device_results.append((labels, result))
        if self.sample_count // self._window_size > self._transferred_count // self._window_size:
            self._start_transfer()
        if self._transfers and self._transfers[0].results.is_complete():  # waiting stalls a GPU
            self._finish_transfer()
        self._batch_count += 1
        self.on_progress(self._batch_count / max(self._expected_batch_count, self._batch_count))
        if self._on_batch_end:
            self._on_batch_end(len(labels))

    def _start_transfer(self) -> None:
        if self._device_results:
            labels, results = zip(*self._device_results, strict=True)
            predictions = torch.cat([result.predictions for result in results]).float()
            losses = torch.cat([result.losses for result in results]).float()
            scalar_totals = self._copy_scalar_totals()  # first, so it is complete with `host_copy`
            host_copy = AsyncHostCopy(torch.stack([predictions, losses]))
            self._transfers.append(_Transfer(np.concatenate(labels), host_copy, scalar_totals))
        self._device_results = []
        self._transferred_count = self.sample_count

    def _finish_transfer(self) -> None:
        labels, host_copy, scalar_totals = self._transfers.popleft()
        predictions, losses = host_copy.to_numpy()
        rows = np.column_stack([predictions == labels, losses])
        self._host_results = np.concatenate([self._host_results, rows])
        if self._is_window_complete:
            self._scalar_totals = {}
        self._add_scalar_totals(scalar_totals)
        self._is_window_complete = len(self._host_results) >= self._window_size
        # A fixed window size makes the points independent of the batch boundaries.
        while len(self._host_results) >= self._window_size:
            self._add_point(self._window_size)

    def _add_point(self, sample_count: int) -> None:
        """Aggregate the oldest `sample_count` host results, ignoring those with a NaN loss."""
        rows, self._host_results = np.split(self._host_results, [sample_count])
        self._aggregated_count += sample_count
        rows = rows[~np.isnan(rows[:, 1])]
        if not len(rows):
            return
        correct_fraction, mean_loss = rows.mean(0).tolist()
        point = {
            "experience": self._experience,
            "samples": self._aggregated_count,
            "accuracy": round(100 * correct_fraction, 2),
            "loss": round(mean_loss, 4),
        }
        self.points.append(point | self._compute_scalar_means())

    def _copy_scalar_totals(self) -> dict[str, AsyncHostCopy]:
        totals = self._scalar_log.pop_totals()
        return {name: AsyncHostCopy(total) for name, total in totals.items()}

    def _add_scalar_totals(self, totals: dict[str, AsyncHostCopy]) -> None:
        for name, total in totals.items():
            self._scalar_totals[name] = self._scalar_totals.get(name, 0) + total.to_numpy()

    def _compute_scalar_means(self) -> dict[str, float]:
        """Return the latest window's finite means, rounded to five significant digits."""
        return {
            name: float(f"{value_sum / count:.5g}")
            for name, (value_sum, count) in self._scalar_totals.items()
            if count and np.isfinite(value_sum)
        }
