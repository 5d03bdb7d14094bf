"""One epoch of LoRA training under a temporary cosine head."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device
from lifelane.accel.graphs import CudaGraphRunner
from lifelane.accel.precision import Autocast, select_precision
from lifelane.common.progress import ProgressCallback, iter_with_progress
from lifelane.learn.losses import cosines
from lifelane.models.architecture import Preprocessing
from lifelane.models.deferred_backbone import resolve_backbone
from lifelane.models.lora import attach_lora, pack_factors
from lifelane.models.network import Network
from lifelane.shards.samples import Samples

BATCH_SIZE = 32
LEARNING_RATE = 1e-3
WARMUP_FRACTION = 0.1
LOGIT_SCALE = 16


def compute_learning_rate(fraction: float) -> float:
    """Return the rate after `fraction` of the steps: a linear warm-up, then a cosine decay."""
    if fraction < WARMUP_FRACTION:
        return LEARNING_RATE * fraction / WARMUP_FRACTION
    decay_fraction = (fraction - WARMUP_FRACTION) / (1 - WARMUP_FRACTION)
    return LEARNING_RATE * (1 + math.cos(math.pi * decay_fraction)) / 2


class LoraTrainer:
    """Trains LoRA factors on a copy of the backbone. No augmentation is applied.

    Args:
        network: Provides the backbone, which is not modified.
        features: Unadapted features of some samples. The head starts at their class means.
        labels: The labels of `features`.
        class_counts: The number of training samples per class. The loss adds their logarithms to
            the logits, so that rare classes matter.
    """

    def __init__(
        self, network: Network, features: Tensor, labels: np.ndarray, class_counts: np.ndarray
    ) -> None:
        device, backbone = network.device, copy.deepcopy(resolve_backbone(network.backbone)).train()
        self._factors = attach_lora(backbone, np.random.default_rng(network.seed))
        self._backbone = Autocast(
            backbone, select_precision(network.precision, device).compute_dtype
        )
        self._architecture = network.architecture
        self._preprocessing = Preprocessing(network.architecture, device)
        self._center = features.mean(0)
        sums = features.new_zeros(len(class_counts), features.shape[1])
        sums.index_add_(0, copy_to_device(labels, device), features - self._center)
        self._head = nn.Parameter(F.normalize(sums))
        self._offsets = features.new_tensor(class_counts).log()
        self._lr = features.new_zeros(())
        self._optimizer = torch.optim.Adam(
            [*self._factors, self._head], self._lr, capturable=self._lr.is_cuda, fused=True
        )
        self._graphs = CudaGraphRunner()

    def train_epoch(self, samples: Samples, on_progress: ProgressCallback) -> Tensor:
        """Train on `samples` in their order, and return the result of `pack_factors`."""
        step_count = math.ceil(len(samples) / BATCH_SIZE)
        batches = iter_with_progress(
            samples.iter_keyed_batches(BATCH_SIZE), step_count, on_progress
        )
        for index, (crops, labels, _) in enumerate(batches):
            self._lr.fill_(compute_learning_rate((index + 0.5) / step_count))
            host_inputs = map(torch.from_numpy, (crops.geometry, labels))
            self._graphs.run_step(self._compute_step, crops.pixels, *host_inputs)
        return pack_factors(self._factors)

    @torch.enable_grad()
    def _compute_step(self, pixels: Tensor, geometry: Tensor, labels: Tensor) -> None:
        self._optimizer.zero_grad()
        output = self._backbone(self._preprocessing(pixels))
        features = self._architecture.pool_features(output, geometry)
        logits = LOGIT_SCALE * cosines(features - self._center, self._head)
        loss = F.cross_entropy(logits + self._offsets, labels)
        with torch.autograd.set_multithreading_enabled(False):  # to use this thread's CUDA stream
            loss.backward()
        self._optimizer.step()
