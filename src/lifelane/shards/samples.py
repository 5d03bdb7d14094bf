"""Labeled images as training input, stored on the device if they fit and on disk otherwise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lifelane.common.parallel import get_cpu_count, map_in_threads
from lifelane.shards.crops import Crops, make_default_geometry
from lifelane.shards.format import SampleReference
from lifelane.shards.params import CropRule

DECODE_CHUNK_SIZE = 128  # images per task of a decoding thread
NOT_IN_STREAM = -1  # the stream index of a sample from a replay buffer
# What identifies a sample, with 0 for an unknown value. A sample of group 0 is its own group.
# `group_size` counts the group's samples in the same experience.
KEY_FIELDS = ("id", "group", "group_size", "experience")
KEY_DTYPE = np.dtype([(name, np.int64) for name in KEY_FIELDS])


def make_unknown_keys(count: int) -> np.ndarray:
    """Return the keys of `count` samples that do not come from a shard."""
    return np.zeros(count, KEY_DTYPE)


def _read_keys(references: Sequence[SampleReference]) -> np.ndarray:
    keys = make_unknown_keys(len(references))
    keys["id"] = [reference.id for reference in references]
    keys["group"] = [reference.group for reference in references]
    _, group_indices, sizes = np.unique(keys["group"], return_inverse=True, return_counts=True)
    keys["group_size"] = sizes[group_indices]
    return keys


def _decode_images(images: np.ndarray) -> np.ndarray:
    return np.stack(
        [image.read_pixels() if isinstance(image, SampleReference) else image for image in images]
    )


def _to_object_array(images: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(images, np.ndarray):
        return images
    return np.fromiter(images.cpu().numpy(), object, len(images))


class ReadCounter:
    """Counts the reads of each sample of an experience, which the challenge's rules limit."""

    def __init__(self, sample_count: int) -> None:
        self._counts = np.zeros(sample_count, int)

    def __len__(self) -> int:
        return len(self._counts)

    def record_reads(self, stream_indices: np.ndarray) -> None:
        self._counts[stream_indices[stream_indices != NOT_IN_STREAM]] += 1

    @property
    def max_count(self) -> int:
        return int(self._counts.max(initial=0))


@dataclass
class Samples:
    """Labeled images. Indexing with an array selects a subset, and `+` concatenates.

    Attributes:
        images: uint8 pixels of shape (N, H, W, 3) on `device`, or a 1-D object array of
            `SampleReference` and decoded images. All methods return the same results for both.
        labels: The class index of each sample.
        stream_indices: Each sample's index in its experience, or NOT_IN_STREAM.
        read_counter: The counter that all subsets of one experience share.
        keys: Each sample's `id`, `group`, `group_size` and `experience`, as a structured array.
        geometry: Each sample's row of `Crops.geometry`.
    """

    images: Tensor | np.ndarray
    labels: np.ndarray
    device: torch.device
    crop_size: int
    stream_indices: np.ndarray
    read_counter: ReadCounter
    keys: np.ndarray
    geometry: np.ndarray

    @classmethod
    def from_pixels(cls, pixels: Tensor, labels: np.ndarray, from_memory: bool = False) -> Samples:
        """Wrap `pixels`. With `from_memory` they are replayed, and their reads are not counted."""
        count = len(labels)
        stream_indices = np.full(count, NOT_IN_STREAM) if from_memory else np.arange(count)
        read_counter = ReadCounter(0 if from_memory else count)
        keys, geometry = make_unknown_keys(count), make_default_geometry(count)
        device, crop_size = pixels.device, pixels.shape[1]
        return cls(pixels, labels, device, crop_size, stream_indices, read_counter, keys, geometry)

    @classmethod
    def load(
        cls,
        references: Sequence[SampleReference],
        crop_size: int,
        device: torch.device,
        resident_mb: int,
        crop: CropRule = "square",
    ) -> Samples:
        """Decode `references` onto `device` if they fit in `resident_mb`, or else on each read."""
        count = len(references)
        labels = np.array([reference.label for reference in references])
        images = np.fromiter(references, object, count)
        keys, geometry = _read_keys(references), make_default_geometry(count)
        if crop == "context":
            geometry[:] = [reference.read_geometry() for reference in references]
        stream_indices, read_counter = np.arange(count), ReadCounter(count)
        samples = cls(
            images, labels, device, crop_size, stream_indices, read_counter, keys, geometry
        )
        fits_on_device = count * crop_size * crop_size * 3 <= resident_mb * 2**20
        return replace(samples, images=samples.pixels()) if fits_on_device else samples

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray) -> Samples:
        images = self.images
        return replace(
            self,
            images=images[self._to_device(indices)]
            if isinstance(images, Tensor)
            else images[indices],
            labels=self.labels[indices],
            stream_indices=self.stream_indices[indices],
            keys=self.keys[indices],
            geometry=self.geometry[indices],
        )

    def __add__(self, other: Samples) -> Samples:
        images: Tensor | np.ndarray
        if isinstance(self.images, Tensor) and isinstance(other.images, Tensor):
            images = torch.cat([self.images, other.images])
        else:
            images = np.concatenate([_to_object_array(self.images), _to_object_array(other.images)])
        return replace(
            self,
            images=images,
            labels=np.concatenate([self.labels, other.labels]),
            stream_indices=np.concatenate([self.stream_indices, other.stream_indices]),
            read_counter=self.read_counter if len(self.read_counter) else other.read_counter,
            keys=np.concatenate([self.keys, other.keys]),
            geometry=np.concatenate([self.geometry, other.geometry]),
        )

    def replace_labels(self, labels: np.ndarray) -> Samples:
        """Return the same images with other labels."""
        return replace(self, labels=labels)

    def assign_experience(self, experience: int) -> Samples:
        """Return the same samples with `experience` in their keys."""
        keys = self.keys.copy()
        keys["experience"] = experience
        return replace(self, keys=keys)

    def assign_missing_ids(self) -> Samples:
        """Return the same samples, with 1-based indices for unknown ids and groups."""
        keys = self.keys.copy()
        for name in ("id", "group"):
            keys[name] = np.where(keys[name], keys[name], np.arange(1, len(self) + 1))
        return replace(self, keys=keys)

    def select_class(self, label: int) -> Samples:
        """Return the samples whose class index is `label`."""
        return self[np.flatnonzero(self.labels == label)]

    def pixels(self) -> Tensor:
        """Return all images on the device, as uint8 of shape (N, H, W, 3).

        This is for storing samples in a replay buffer, so it does not count as a read.
        """
        if isinstance(self.images, Tensor):
            return self.images
        shape = (len(self), self.crop_size, self.crop_size, 3)
        pixels = torch.empty(shape, dtype=torch.uint8, device=self.device)
        for index, chunk in enumerate(self._iter_chunks(DECODE_CHUNK_SIZE, np.arange(len(self)))):
            pixels[index * DECODE_CHUNK_SIZE : (index + 1) * DECODE_CHUNK_SIZE] = chunk
        return pixels

    def compute_content_hashes(self) -> np.ndarray:
        """Return `Crops.compute_content_hashes` of all samples. This does not count as a read."""
        batches = self.exclude_from_read_count().iter_crops(DECODE_CHUNK_SIZE)
        return np.concatenate([crops.compute_content_hashes() for crops in batches])

    def exclude_from_read_count(self) -> Samples:
        """Return the same samples with a read counter of their own."""
        return replace(self, read_counter=ReadCounter(len(self.read_counter)))

    def iter_batches(
        self, batch_size: int, order: np.ndarray | None = None
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Return (pixels, labels) batches, and count one read of every sample.

        Args:
            batch_size: The number of samples per batch. The last batch may be smaller.
            order: A permutation of the sample indices. The default is the stored order.
        """
        order = np.arange(len(self)) if order is None else order
        self.read_counter.record_reads(self.stream_indices)
        chunks = self._iter_chunks(batch_size * max(1, DECODE_CHUNK_SIZE // batch_size), order)
        pixel_batches = (
            batch for chunk in chunks for batch in chunk.split(batch_size) if len(batch)
        )
        starts = range(0, len(order), batch_size)
        label_batches = (self.labels[order[start : start + batch_size]] for start in starts)
        return zip(pixel_batches, label_batches, strict=True)

    def iter_keyed_batches(
        self, batch_size: int, order: np.ndarray | None = None
    ) -> Iterator[tuple[Crops, np.ndarray, np.ndarray]]:
        """Yield the batches of `iter_batches` as (crops, labels, keys)."""
        order = np.arange(len(self)) if order is None else order
        for index, (pixels, labels) in enumerate(self.iter_batches(batch_size, order)):
            rows = order[index * batch_size : (index + 1) * batch_size]
            yield Crops(pixels, self.geometry[rows]), labels, self.keys[rows]

    def iter_crops(self, batch_size: int) -> Iterator[Crops]:
        """Yield the crops of `iter_keyed_batches` in the stored order."""
        return (crops for crops, _, _ in self.iter_keyed_batches(batch_size))

    def _iter_chunks(self, chunk_size: int, order: np.ndarray) -> Iterator[Tensor]:
        images = self.images
        if isinstance(images, Tensor):
            return (images[indices] for indices in self._to_device(order).split(chunk_size))
        starts = range(0, len(order), chunk_size)
        chunks = (images[order[start : start + chunk_size]] for start in starts)
        # Decoding a small image is mostly Python code, so more threads only contend for the GIL.
        thread_count = 1 if self.crop_size < 128 else min(get_cpu_count(), 16)
        return map(self._to_device, map_in_threads(_decode_images, chunks, thread_count))

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)
