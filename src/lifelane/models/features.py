"""The interface for extracting a frozen backbone's features, and its local implementation."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from lifelane.accel.device import describe_environment
from lifelane.models.classifier import Classifier
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops

CHUNK_SIZE = 256  # images sent to one device at a time


class FeatureExtractor(Protocol):
    """Computes features that depend only on the crop and `environment`, not on the batch."""

    environment: dict[str, str]  # `describe_environment` of the device that computes the features
    preferred_batch_size: int  # the number of images per call that keeps all devices busy

    def __call__(self, crops: Crops) -> Tensor:
        """Return float16 features (N, width) of `crops`, on their device."""


FeatureExtractorFactory = Callable[[Snapshot], FeatureExtractor]


class LocalFeatureExtractor:
    """Computes features on the snapshot's device."""

    preferred_batch_size = CHUNK_SIZE

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.environment = describe_environment(snapshot.weight.device, snapshot.precision)

    @cached_property
    def classifier(self) -> Classifier:
        """Built lazily, so that a fully cached run builds no backbone."""
        return Classifier(self._snapshot)

    def __call__(self, crops: Crops) -> Tensor:
        device = self.classifier.device
        batch_size = _select_batch_size(device, self.classifier.architecture.input_size)
        padding = crops.pixels.new_zeros(-len(crops) % batch_size, *crops.pixels.shape[1:])
        batches = Crops.concatenate([crops, Crops.from_pixels(padding)]).split(batch_size)
        features = torch.cat([self.classifier.encode_crops(batch) for batch in batches])
        return features[: len(crops)].to(crops.pixels.device, torch.float16)


def _select_batch_size(device: torch.device, input_size: int) -> int:
    """Return the fixed size to which every batch is padded.

    Kernels are selected by shape, so only a fixed batch size gives bit-identical features. On a
    CPU it is small, to limit padding, but large enough to amortize reading the weights.
    """
    if device.type == "cuda":
        return 128
    min_size = 8 if input_size > 64 else 32 if input_size > 48 else 64
    return min_size + -min_size % torch.get_num_threads()  # equally many images per thread
