"""Exemplar selection by herding, and the base class of the methods that train on exemplars."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.common.errors import LifelaneError
from lifelane.learn.method import Method, Phase
from lifelane.learn.params import ExemplarParams
from lifelane.models.classifier import Classifier
from lifelane.models.snapshot import Snapshot
from lifelane.shards.samples import KEY_DTYPE, KEY_FIELDS, Samples


def rank_by_herding(features: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` row indices such that each prefix's mean approximates the mean.

    The rows of `features` must have unit length.
    """
    mean, selected_sum = features.mean(0), np.zeros_like(features[0])
    indices: list[int] = []
    for count in range(1, min(max_count, len(features)) + 1):
        # All rows have equal length, so the one nearest the target has the largest dot product.
        similarities = features @ (count * mean - selected_sum)
        similarities[indices] = -np.inf
        indices.append(int(similarities.argmax()))
        selected_sum += features[indices[-1]]
    return np.array(indices, int)


def make_key_table(samples: Samples) -> Tensor:
    """Return the keys of `samples` as saved learners store them, with one column per key field."""
    return torch.from_numpy(samples.keys.copy().view(np.int64).reshape(-1, len(KEY_FIELDS)))


def concatenate_classes(
    pixels_by_label: list[Tensor], keys_by_label: Sequence[Tensor] = ()
) -> Samples:
    """Return the stored images as `Samples`, labeled by their index in `pixels_by_label`.

    Their keys are unknown unless `keys_by_label` has a key table with one row per image.
    """
    counts = [len(pixels) for pixels in pixels_by_label]
    labels = np.repeat(np.arange(len(counts)), counts)
    samples = Samples.from_pixels(torch.cat(pixels_by_label), labels, from_memory=True)
    if list(map(len, keys_by_label)) == counts:
        table = np.concatenate([keys.numpy(force=True) for keys in keys_by_label])
        samples.keys = table.view(KEY_DTYPE)[:, 0]
    return samples


def _fit_key_table(table: Tensor | None, row_count: int) -> Tensor:
    """Return `table`, or unknown keys if it is absent or does not have `row_count` rows."""
    if table is not None and len(table) == row_count:
        return table
    return torch.zeros(row_count, len(KEY_FIELDS), dtype=torch.int64)


class Rehearsal[Options: ExemplarParams](Method[Options]):
    """Train on the new samples and the exemplars shuffled together, then select new exemplars.

    Attributes:
        exemplars: The stored pixels of each class, in herding order.
        exemplar_keys: The key table of each class's `exemplars`.
        least_quota: The minimum number of exemplars per class that `check` accepts.
    """

    Params = ExemplarParams
    persistent: tuple[str, ...] = ("exemplars", "exemplar_keys")
    streams = False
    distills = True
    least_quota = 1

    def setup(self) -> None:
        self.exemplars: list[Tensor] = []
        self.exemplar_keys: list[Tensor] = []

    def quota(self, classes: int) -> int:
        """Return the maximum number of exemplars per class.

        Args:
            classes: The number of classes that share the memory.
        """
        return self.params.per_class or self.params.memory // classes

    def check(self, classes: int) -> None:
        """Raise `LifelaneError` if the quota for `classes` classes is below `least_quota`."""
        if self.quota(classes) < self.least_quota:
            option = "per_class" if self.params.per_class else "memory"
            raise LifelaneError(
                f"method option `{option}` is {getattr(self.params, option)}: the memory cannot "
                f"hold {self.least_quota} or more exemplars for each of {classes} classes. "
                "Increase it."
            )

    def with_exemplars(self, data: Samples) -> Samples:
        """Return `data` followed by all stored exemplars."""
        if not self.exemplars:
            return data
        return data + concatenate_classes(self.exemplars, self.exemplar_keys)

    def phases(self, data: Samples) -> Iterator[Phase]:
        select_exemplars = partial(self.herd, data, self.quota(self.class_count))
        yield Phase(self.with_exemplars(data), self.epochs, afterwards=select_exemplars)

    def unit_features(self, samples: Samples) -> np.ndarray:
        """Return the L2-normalized features of `samples`, in eval mode, without augmentation."""
        classifier = Classifier(replace(Snapshot.from_network(self.network), unit_length=True))
        return self.encode(samples, classifier).cpu().numpy()

    def class_means(self, samples: Samples, classes: range) -> Tensor:
        """Compute each class's mean of L2-normalized features.

        Args:
            samples: At least one sample of each label in `classes`.
            classes: The labels to compute means for.

        Returns:
            The L2-normalized means, of shape (len(classes), width), on the network's device.
        """
        features = self.unit_features(samples)
        means = np.stack([features[samples.labels == label].mean(0) for label in classes])
        return F.normalize(self.network.weight.new_tensor(means))

    def herd(self, data: Samples, quota: int) -> None:
        """Update `exemplars` by herding.

        Args:
            data: The new samples. Each of their classes is ranked together with its exemplars.
            quota: The maximum number of exemplars per class. The other classes are truncated to it.
        """
        candidates = self.with_exemplars(data)
        candidates = candidates[np.flatnonzero(np.isin(candidates.labels, data.labels))]
        features = self.unit_features(candidates)
        pixels, keys = dict(enumerate(self.exemplars)), dict(enumerate(self.exemplar_keys))
        for label in np.unique(candidates.labels):
            indices = np.flatnonzero(candidates.labels == label)
            selected = candidates[indices[rank_by_herding(features[indices], quota)]]
            pixels[label], keys[label] = selected.pixels(), make_key_table(selected)
        self.exemplars = [pixels[label][:quota].clone() for label in range(self.class_count)]
        self.exemplar_keys = [
            _fit_key_table(keys.get(label), len(pixels[label]))[:quota]
            for label in range(self.class_count)
        ]

    def samples_held(self) -> int:
        return sum(map(len, self.exemplars))
