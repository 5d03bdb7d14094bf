"""The replay buffer of the SSLAD 2021 report, which changes only between experiences."""

from collections import deque

import numpy as np

from lifelane.learn.batch import Batch
from lifelane.learn.memory import SampleStore, select_reservoir_index


class StagedMemory:
    """A replay buffer that stages new samples, and merges them at the end of an experience.

    In experience i, each staging buffer holds up to 1 / i of a buffer's capacity.

    Args:
        class_quota: The capacity per class.
        balanced: Whether each class has a separate buffer. Otherwise all classes share one.
        fifo: Whether the oldest samples are evicted. Otherwise random ones are.
        rng: The source of all random draws. A method passes `self.rng`.
    """

    persistent = ("store", "buffers")

    def __init__(
        self, class_quota: int, balanced: bool, fifo: bool, rng: np.random.Generator
    ) -> None:
        self.class_quota, self.balanced, self.fifo, self.rng = class_quota, balanced, fifo, rng
        self.store = SampleStore()
        self.buffers: list[list[int]] = []  # slots of `store`, oldest first
        self._staging_buffers: list[deque[int]] = []
        self._pending_slots: deque[int] = deque()  # not yet drawn in the current pass

    def __len__(self) -> int:
        return len(self.store)

    def begin(self, experience: int, classes: int) -> None:
        """Create empty staging buffers.

        Args:
            experience: The number of the experience, from 1.
            classes: The number of classes so far.
        """
        buffer_count = classes if self.balanced else 1
        self._capacity = self.class_quota * classes // buffer_count
        self.buffers += [[] for _ in range(buffer_count - len(self.buffers))]
        # An empty buffer has no older samples to retain, so a new class may fill it completely.
        quota = max(1, self._capacity // experience)
        self._staging_capacities = [quota if buffer else self._capacity for buffer in self.buffers]
        self._staging_buffers = [deque() for _ in self.buffers]
        self._offered_counts = [0] * buffer_count

    def offer(self, batch: Batch) -> None:
        """Stage or discard each sample of `batch`. `draw` returns it only after `merge`."""
        self.store.write_batch(batch, self._allocate_slot)

    def _allocate_slot(self, label: int) -> int | None:
        buffer_index = label if self.balanced else 0
        staged = self._staging_buffers[buffer_index]
        self._offered_counts[buffer_index] += 1
        if len(staged) < self._staging_capacities[buffer_index]:
            staged.append(len(self.store))
            return staged[-1]
        if self.fifo:
            staged.rotate(-1)  # the oldest slot becomes the newest
            return staged[-1]
        index = select_reservoir_index(len(staged), self._offered_counts[buffer_index], self.rng)
        return None if index is None else staged[index]

    def draw(self, count: int) -> Batch:
        """Return up to `count` distinct samples, from repeated shuffled passes over all buffers."""
        if len(self._pending_slots) < count:
            self._start_pass(count)
        count = min(count, len(self._pending_slots))
        slots = [self._pending_slots.popleft() for _ in range(count)]
        return self.store.read_batch(slots)

    def _start_pass(self, draw_size: int) -> None:
        slots = [slot for buffer in self.buffers for slot in buffer]
        shuffled = [slots[index] for index in self.rng.permutation(len(slots))]
        # The previous pass's remaining slots are drawn first. They go last in the new pass, so that
        # no batch contains a sample twice.
        remaining = set(self._pending_slots)
        self._pending_slots.extend(slot for slot in shuffled if slot not in remaining)
        if len(slots) >= draw_size:
            self._pending_slots.extend(slot for slot in shuffled if slot in remaining)

    def merge(self) -> None:
        """Move the staged samples into the buffers, evicting only what exceeds the capacity.

        Evicting a full staging quota each time would empty the buffers of rare classes.
        """
        for buffer, staged in zip(self.buffers, self._staging_buffers, strict=True):
            for _ in range(len(buffer) + len(staged) - self._capacity):
                buffer.pop(0 if self.fifo else self.rng.integers(len(buffer)))
            buffer += staged
        self._staging_buffers, self._pending_slots = [], deque()
        self._remove_evicted_samples()

    def _remove_evicted_samples(self) -> None:
        slots = [slot for buffer in self.buffers for slot in buffer]
        self.store.retain_slots(slots)
        new_slots = iter(range(len(slots)))
        self.buffers = [[next(new_slots) for _ in buffer] for buffer in self.buffers]
