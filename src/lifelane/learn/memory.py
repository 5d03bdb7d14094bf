"""Reservoir replay buffers, which need no experience boundaries, and their tensor storage."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.device import copy_to_device
from lifelane.learn.batch import Batch
from lifelane.shards.samples import KEY_DTYPE, KEY_FIELDS

INITIAL_ROW_COUNT = 16


class SampleStore:
    """Samples in numbered slots, with one tensor per field and one row per sample.

    The tensors double in size when they are full, so an append takes amortized constant time.

    Args:
        max_size: The maximum number of samples, if known. It limits the allocation.
    """

    persistent = ("labels", "fields", "key_table")

    def __init__(self, max_size: int | None = None) -> None:
        self.labels: list[int] = []
        self._keys: list[Any] = []  # tuples of KEY_FIELDS
        self._max_size = max_size
        self._tensors: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def fields(self) -> dict[str, Tensor]:
        """The occupied rows of each field's tensor."""
        return {name: tensor[: len(self)] for name, tensor in sorted(self._tensors.items())}

    @fields.setter
    def fields(self, fields: Mapping[str, Tensor]) -> None:
        self._tensors = dict(fields)

    @property
    def key_table(self) -> Tensor:
        """The samples' keys as saved learners store them, with one column per key field."""
        return torch.from_numpy(np.array(self._keys, np.int64).reshape(-1, len(KEY_FIELDS)))

    @key_table.setter
    def key_table(self, table: Tensor) -> None:
        self._keys = list(map(tuple, table.tolist()))

    def write_sample(
        self, slot: int, fields: Mapping[str, Tensor], row: int, label: int, key: np.void
    ) -> None:
        """Copy `row` of each tensor in `fields` to `slot`. A `slot` of `len(self)` appends."""
        for name, values in fields.items():
            if name not in self._tensors or slot == len(self._tensors[name]):
                self._grow_field(name, values)
            self._tensors[name][slot] = values[row]
        self.labels[slot : slot + 1] = [int(label)]
        self._keys[slot : slot + 1] = [key.item()]

    def write_batch(self, batch: Batch, allocate_slot: Callable[[int], int | None]) -> None:
        """Copy each sample of `batch` to the slot `allocate_slot(label)`, unless that is None."""
        fields, keys = batch.get_fields(), batch.get_keys()
        for row, label in enumerate(batch.labels):
            if (slot := allocate_slot(label)) is not None:
                self.write_sample(slot, fields, row, label, keys[row])

    def read_samples(self, slots: Sequence[int]) -> tuple[dict[str, Tensor], np.ndarray]:
        """Return copies of the fields, and the labels, of the samples in `slots`."""
        indices = np.array(slots, int)
        fields = {
            name: tensor[copy_to_device(indices, tensor.device)]
            for name, tensor in sorted(self._tensors.items())
        }
        return fields, np.array([self.labels[slot] for slot in slots], int)

    def read_keys(self, slots: Sequence[int]) -> np.ndarray:
        """Return the keys of the samples in `slots`."""
        return np.array([self._keys[slot] for slot in slots], KEY_DTYPE)

    def read_batch(self, slots: Sequence[int]) -> Batch:
        """Return copies of the samples in `slots`."""
        return Batch.from_fields(*self.read_samples(slots), self.read_keys(slots))

    def retain_slots(self, slots: Sequence[int]) -> None:
        """Keep only the samples in `slots`, and renumber them from 0 in that order."""
        self.fields, labels = self.read_samples(slots)
        self.labels, self._keys = labels.tolist(), [self._keys[slot] for slot in slots]

    def _grow_field(self, name: str, template: Tensor) -> None:
        row_count = max(INITIAL_ROW_COUNT, 2 * len(self))
        row_count = min(row_count, self._max_size or row_count)
        rows = template.new_zeros(row_count - len(self), *template.shape[1:])
        self._tensors[name] = (
            torch.cat([self._tensors[name], rows]) if name in self._tensors else rows
        )


def select_reservoir_index(size: int, offered_count: int, rng: np.random.Generator) -> int | None:
    """Return the index that a new sample replaces in a full reservoir, or None to discard it.

    Each of the `offered_count` samples, which include the new one, is retained with equal
    probability (Vitter 1985).
    """
    index = int(rng.integers(offered_count))
    return index if index < size else None


class Reservoir:
    """A replay buffer that holds a uniform random sample of the stream.

    Args:
        capacity: The maximum number of samples.
        rng: The source of all random draws. A method passes `self.rng`.
    """

    persistent = ("store", "offered")

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self.capacity, self.rng = capacity, rng
        self.store = SampleStore(capacity)
        self.offered = 0  # the number of samples so far

    def __len__(self) -> int:
        return len(self.store)

    def offer(self, batch: Batch) -> None:
        """Store or discard each sample of `batch`, with its `extras`, by reservoir sampling."""
        self.store.write_batch(batch, self._allocate_slot)

    def _allocate_slot(self, _label: int) -> int | None:
        self.offered += 1
        if len(self) < self.capacity:
            return len(self)
        return select_reservoir_index(self.capacity, self.offered, self.rng)

    def draw(self, count: int) -> Batch:
        """Return `count` samples without replacement, or all samples if there are fewer."""
        slots = self.rng.choice(len(self), min(count, len(self)), replace=False)
        return self.store.read_batch(slots.tolist())


class BalancingReservoir:
    """A replay buffer with class-balancing reservoir sampling (Chrysakis and Moens 2020).

    When it is full, a sample of a smaller class evicts one of the largest class. Within a class,
    each offered sample is retained with equal probability.

    Args:
        capacity: The maximum number of samples.
        rng: The source of all random draws.
    """

    persistent = ("store", "slots", "offered")

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self.capacity, self.rng = capacity, rng
        self.store = SampleStore(capacity)
        self.slots: list[list[int]] = []  # per class
        self.offered: list[int] = []  # per class, the number of samples so far

    def __len__(self) -> int:
        return len(self.store)

    def offer(self, batch: Batch) -> None:
        """Store or discard each sample of `batch`, with its `extras`."""
        self.store.write_batch(batch, self._allocate_slot)

    def _allocate_slot(self, label: int) -> int | None:
        while label >= len(self.slots):
            self.slots.append([])
            self.offered.append(0)
        class_slots = self.slots[label]
        has_all_samples = len(class_slots) == self.offered[label]
        self.offered[label] += 1
        if len(self) < self.capacity:
            class_slots.append(len(self))
            return class_slots[-1]
        if has_all_samples:
            largest_slots = max(self.slots, key=len)
            # A new class always gets a slot. Two classes that would only swap sizes stay unchanged.
            if not class_slots or len(largest_slots) > len(class_slots) + 1:
                class_slots.append(self._pop_random_slot(largest_slots))
                return class_slots[-1]
        index = select_reservoir_index(len(class_slots), self.offered[label], self.rng)
        return None if index is None else class_slots[index]

    def _pop_random_slot(self, slots: list[int]) -> int:
        index = self.rng.integers(len(slots))
        slots[index], slots[-1] = slots[-1], slots[index]  # pop is O(1) only for the last element
        return slots.pop()

    def draw(self, count: int) -> Batch:
        """Return `count` distinct samples with uniform class probabilities, or all if fewer."""
        if count >= len(self):
            return self.store.read_batch(range(len(self)))
        nonempty_classes = [slots for slots in self.slots if slots]
        drawn_slots: dict[int, None] = {}  # an ordered set
        while len(drawn_slots) < count:
            for class_draw, slot_draw in self.rng.random((count - len(drawn_slots), 2)).tolist():
                slots = nonempty_classes[int(class_draw * len(nonempty_classes))]
                drawn_slots[slots[int(slot_draw * len(slots))]] = None
        return self.store.read_batch(list(drawn_slots))
