"""A class-balanced reservoir of features whose contents do not depend on the stream's order."""

import hashlib
import heapq
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lifelane.common.grouping import rank_within_groups
from lifelane.learn.memory import SampleStore
from lifelane.shards.samples import make_unknown_keys

PRIORITY_BYTES = 7
PRIORITY_RANGE = 256**PRIORITY_BYTES
TIE_BREAK_RANGE = 2**24  # the low bits of a priority, which order the samples of one group


class FeatureReservoir:
    """Bottom-k sampling: each class retains the samples with the lowest hash priorities.

    Args:
        class_quota: The maximum number of samples per class.
        seed: The salt of the hash.
    """

    persistent = ("store", "tickets")

    def __init__(self, class_quota: int, seed: int) -> None:
        self.class_quota, self.seed = class_quota, seed
        self.store = SampleStore()
        self.tickets: list[int] = []  # each slot's priority; the name is a key in saved learners

    def __len__(self) -> int:
        return len(self.store)

    def compute_priorities(self, features: Tensor) -> list[int]:
        """Return a hash in [0, PRIORITY_RANGE) of the seed and each row of `features`."""
        salt = self.seed.to_bytes(4)
        digests = (hashlib.sha256(salt + row.tobytes()).digest() for row in features.cpu().numpy())
        return [int.from_bytes(digest[:PRIORITY_BYTES]) for digest in digests]

    def find_admitted_rows(self, labels: np.ndarray, content_hashes: np.ndarray) -> np.ndarray:
        """Return the rows that would be stored after offering all, without needing features."""
        slots = [slot for label in np.unique(labels) for _, slot in self._heaps.get(label, [])]
        stored_priorities = [self.tickets[slot] for slot in slots]
        priorities = np.array(stored_priorities + self.compute_hash_priorities(content_hashes))
        all_labels = np.array([self.store.labels[slot] for slot in slots] + labels.tolist())
        order = np.lexsort((priorities, all_labels))
        ranks = rank_within_groups(all_labels[order])
        rows = np.sort(order[ranks < self.class_quota]) - len(slots)
        return rows[rows >= 0]

    def compute_group_priorities(self, features: Tensor, keys: np.ndarray) -> np.ndarray:
        """Return the result of `compute_priorities`, but with adjacent values within a group."""
        priorities = np.array(self.compute_priorities(features))
        rows = np.flatnonzero(keys["group_size"] > 1)
        groups = keys["group"][rows]
        group_hashes = np.array(self.compute_hash_priorities(groups), int) // TIE_BREAK_RANGE
        priorities[rows] = group_hashes * TIE_BREAK_RANGE + priorities[rows] % TIE_BREAK_RANGE
        return priorities

    def offer(
        self,
        features: Tensor,
        labels: np.ndarray,
        keys: np.ndarray | None = None,
        priorities: list[int] | None = None,
    ) -> None:
        """Store each row of `features` whose priority is among the lowest of its class.

        By default the `keys` are unknown, and the `priorities` are those of `compute_priorities`.
        """
        keys = make_unknown_keys(len(labels)) if keys is None else keys
        for row, priority in enumerate(priorities or self.compute_priorities(features)):
            heap = self._heaps.setdefault(int(labels[row]), [])
            if len(heap) < self.class_quota:
                slot = len(self)
            elif priority < -heap[0][0]:
                _, slot = heapq.heappop(heap)
            else:
                continue
            heapq.heappush(heap, (-priority, slot))
            self.store.write_sample(slot, {"features": features}, row, labels[row], keys[row])
            self.tickets[slot : slot + 1] = [priority]

    def rescale_priorities(self) -> None:
        """Make each full class admit new samples as if it had been offered only `class_quota`."""
        for heap in self._heaps.values():
            if len(heap) == self.class_quota:
                limit = 1 - heap[0][0]
                for _, slot in heap:
                    self.tickets[slot] = self.tickets[slot] * PRIORITY_RANGE // limit
        del self._heaps

    def sort_slots(self) -> None:
        """Order the slots by label and priority, so that they do not depend on the batching."""
        if slots := self._list_sorted_slots():
            self.store.retain_slots(slots)
            self.tickets = [self.tickets[slot] for slot in slots]
            vars(self).pop("_heaps", None)

    def _list_sorted_slots(self) -> list[int]:
        return np.lexsort((self.tickets, self.store.labels)).tolist()

    def get_sorted_samples(self) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """Return the features, labels and keys, sorted by label and then by priority."""
        slots = self._list_sorted_slots()
        fields, labels = self.store.read_samples(slots)
        return fields["features"], labels, self.store.read_keys(slots)

    def compute_hash_priorities(self, values: np.ndarray) -> list[int]:
        """Return the priority of each content hash or group in `values`."""
        return self.compute_priorities(torch.from_numpy(values[:, None].copy()))

    @cached_property
    def _heaps(self) -> dict[int, list[tuple[int, int]]]:
        """Per label, a heap of (-priority, slot) pairs, which pops the highest priority first."""
        heaps: dict[int, list[tuple[int, int]]] = {}
        for slot, (label, priority) in enumerate(zip(self.store.labels, self.tickets, strict=True)):
            heapq.heappush(heaps.setdefault(label, []), (-priority, slot))
        return heaps
