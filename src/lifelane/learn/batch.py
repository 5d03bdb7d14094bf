"""The input of a training step, and the input of a method's loss."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lifelane.shards.samples import make_unknown_keys

NO_EXTRAS: Mapping[str, Tensor] = MappingProxyType({})


class Batch(NamedTuple):
    """The N samples of one training step.

    Attributes:
        pixels: A uint8 tensor of shape (N, H, W, 3), on the device.
        labels: N class indices, on the host.
        per_class: One number per class, which the loss receives as `Step.per_class`.
        extras: Named tensors with N rows, which the loss receives as `Step.extras`.
        keys: The rows of `Samples.keys`, on the host, or None if they are unknown.
    """

    pixels: Tensor
    labels: np.ndarray
    per_class: np.ndarray | None = None
    extras: Mapping[str, Tensor] = NO_EXTRAS
    keys: np.ndarray | None = None

    def get_keys(self) -> np.ndarray:
        """Return `keys`, or zeros if they are unknown."""
        return make_unknown_keys(len(self.labels)) if self.keys is None else self.keys

    def get_fields(self) -> dict[str, Tensor]:
        """Return the tensors that a replay buffer stores: `pixels` and the extras."""
        return {"pixels": self.pixels, **self.extras}

    @classmethod
    def from_fields(
        cls, fields: Mapping[str, Tensor], labels: np.ndarray, keys: np.ndarray | None = None
    ) -> Batch:
        """Return the batch with these `fields`, as returned by `get_fields`, and `labels`."""
        extras = dict(fields)
        pixels = extras.pop("pixels", torch.empty(0))
        return cls(pixels, labels, extras=extras, keys=keys)

    def marked(self, name: str, value: int) -> Batch:
        """Return a copy with a constant extra, which identifies these samples after `joined`.

        Args:
            name: The key in `extras`.
            value: The value for every sample.
        """
        marker = torch.full([len(self.labels)], value, device=self.pixels.device)
        return self._replace(extras={**self.extras, name: marker})

    def joined(self, other: Batch | Sequence[tuple[Tensor, int]]) -> Batch:
        """Return the samples of this batch followed by those of `other`.

        Args:
            other: A batch, such as a replay buffer's `draw`, or (pixels, label) pairs.

        Returns:
            This batch if `other` is empty, and otherwise a new batch without `per_class`. An
            extra that only one batch has is zero for the samples of the other.
        """
        if not isinstance(other, Batch):
            if not other:
                return self
            pixels, labels = zip(*other, strict=True)
            other = Batch(torch.stack(pixels), np.array(labels))
        if not len(other.labels):
            return self
        fields = {
            name: torch.cat([batch._get_field_or_zeros(name, template) for batch in (self, other)])
            for name, template in (self.get_fields() | other.get_fields()).items()
        }
        keys = np.concatenate([self.get_keys(), other.get_keys()])
        return Batch.from_fields(fields, np.append(self.labels, other.labels), keys)

    def _get_field_or_zeros(self, name: str, template: Tensor) -> Tensor:
        field = self.get_fields().get(name)
        return template.new_zeros(len(self.labels), *template.shape[1:]) if field is None else field


class Step(NamedTuple):
    """The input of `Method.loss`. All tensors are on the device, and absent ones are empty.

    Attributes:
        features: The backbone's output for the augmented batch, of shape (N, width).
        labels: N class indices.
        per_class: The values of `Batch.per_class`.
        teacher_features: The teacher's features for the same augmented images.
        teacher_logits: The teacher's logits, of shape (N, the teacher's class count).
        extras: The values of `Batch.extras`.
    """

    features: Tensor
    labels: Tensor
    per_class: Tensor
    teacher_features: Tensor
    teacher_logits: Tensor
    extras: Mapping[str, Tensor] = NO_EXTRAS
