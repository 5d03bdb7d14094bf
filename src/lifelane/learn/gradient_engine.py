"""The engine for methods that train the network by gradient descent."""

import math
from dataclasses import replace

import numpy as np
import torch

from lifelane.common.config import Section
from lifelane.common.errors import LifelaneError
from lifelane.learn.engine import Engine, OptimizerState
from lifelane.learn.method import Batch, Method, Phase
from lifelane.learn.monitor import PrequentialResult, TrainingMonitor
from lifelane.learn.params import TrainParams
from lifelane.learn.step_runner import StepRunner
from lifelane.models.checksums import hash_weights
from lifelane.models.network import Network
from lifelane.models.snapshot import Snapshot
from lifelane.shards.crops import Crops
from lifelane.shards.samples import Samples

COSINE_WARMUP_FRACTION = 0.03  # of a phase
LOSS_CHECK_INTERVAL = 500  # in steps; reading the loss on the host stalls a GPU


def compute_lr_factor(train: TrainParams, epoch: int, phase_fraction: float) -> float:
    """Return the learning rate multiplier of `train.schedule` at `epoch`.

    `phase_fraction` is the completed fraction of the phase.
    """
    if train.schedule == "cosine":
        warmup_factor = phase_fraction / COSINE_WARMUP_FRACTION
        return min(warmup_factor, (1 + math.cos(math.pi * phase_fraction)) / 2)
    if train.schedule == "steps":
        return 0.1 ** sum(epoch >= milestone for milestone in train.milestones)
    return 1.0


class GradientEngine(Engine[Method[Section]]):
    """Runs the phases, epochs and optimizer steps that a `Method` defines."""

    needs_full_batches = True

    def __init__(
        self,
        method_class: type[Method[Section]],
        options: Section,
        train: TrainParams,
        network: Network,
    ) -> None:
        super().__init__(method_class, options, train, network)
        self.is_online = self.method.streams and train.single_pass
        self.needs_boundaries = (
            self.method.needs_boundaries or not self.is_online or train.freeze_backbone
        )
        self.has_frozen_backbone = train.freeze_backbone
        self.step_runner: StepRunner | None = None

    @property
    def epoch_count(self) -> int:
        return self.method.epochs

    def begin_experience(self) -> None:
        needs_teacher = self.method.distills and self.network.classes
        teacher = self.method.make_teacher() if needs_teacher else None
        super().begin_experience()
        self.progress = replace(self.progress, teacher=teacher)

    def get_batch_size(self) -> int:
        return self.method.fresh_per_batch()

    def train_batch(
        self, crops: Crops, labels: np.ndarray, keys: np.ndarray
    ) -> PrequentialResult | None:
        return self._run_steps(Batch(crops.pixels, labels, keys=keys), self.train.lr)

    def train_offline(self, samples: Samples, monitor: TrainingMonitor) -> None:
        for phase in self.method.phases(samples):
            if phase.new_teacher:
                self.progress = replace(self.progress, teacher=self.method.make_teacher())
            self._run_phase(phase, monitor)
            if phase.afterwards:
                phase.afterwards()

    def create_snapshot(self) -> Snapshot:
        self.validate_weights()
        snapshot = self.method.snapshot()
        # A copy of the network from `setup`, such as an EMA, predates the data's bit depth.
        bit_depth = self.network.architecture.bit_depth
        architecture = replace(snapshot.architecture, bit_depth=bit_depth)
        snapshot = replace(snapshot, architecture=architecture)
        if self.has_frozen_backbone and snapshot.backbone is self.network.backbone:
            return replace(snapshot, frozen_sha256=hash_weights(snapshot.backbone))
        return snapshot

    def release_step_runner(self) -> None:
        self._validate_loss()
        self.step_runner = None

    def validate_weights(self) -> None:
        tensors = self.network.state_dict().values()
        weights = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]
        if not torch.stack(torch.foreach.norm(weights)).isfinite().all():
            raise self._make_divergence_error()

    def get_optimizer_state(self) -> OptimizerState:
        state = self.step_runner.optimizer.state_dict()["state"] if self.step_runner else {}
        return {str(index): moments for index, moments in state.items()}

    def restore_optimizer_state(self, state: OptimizerState) -> None:
        if not state:
            return
        self.step_runner = StepRunner(self.method)
        for index, moments in state.items():
            parameter = self.step_runner.trainable_parameters[int(index)]
            # Fused optimizers pair elements by memory offset, so the moments of a convolution
            # need the same memory format as its weight.
            self.step_runner.optimizer.state[parameter] = {
                name: torch.empty_like(parameter).copy_(moment) if moment.ndim == 4 else moment
                for name, moment in moments.items()
            }

    def _run_phase(self, phase: Phase, monitor: TrainingMonitor) -> None:
        batch_size = self.get_batch_size()
        batch_count = phase.epochs * math.ceil(len(phase.samples) / batch_size)
        monitor.add_expected_batches(batch_count)
        keeps_stream_order = self.method.streams and phase.epochs == 1
        batch_index = 0
        for epoch in range(phase.epochs):
            self.progress = replace(self.progress, epoch=epoch)
            order = None if keeps_stream_order else self.rng.permutation(len(phase.samples))
            for crops, labels, keys in phase.samples.iter_keyed_batches(batch_size, order):
                phase_fraction = (batch_index + 0.5) / batch_count
                lr_factor = phase.lr_factor * compute_lr_factor(self.train, epoch, phase_fraction)
                lr = self.train.lr * lr_factor
                batch = Batch(crops.pixels, labels, keys=keys)
                result = self._run_steps(batch, lr, phase.decay_factor)
                monitor.record_batch(labels, result)
                batch_index += 1
        self.release_step_runner()
        self.validate_weights()

    def _run_steps(
        self, fresh: Batch, lr: float, decay_factor: float = 1.0
    ) -> PrequentialResult | None:
        """Run the method's steps for `fresh`, and return the first step's predictions for it."""
        if self.step_runner is None:
            self.step_runner = StepRunner(self.method, decay_factor)
            self.record_parameter_count()
        result = None
        fresh_count = len(fresh.labels)
        network_count = 2 if self.progress.teacher else 1
        for batch in self.method.batches(fresh):
            warmup_factor = min(1, (self.rules.steps + 1) / max(self.train.warm_up, 1))
            logits = self.step_runner.run_step(batch, lr * warmup_factor)
            if result is None and len(logits) >= fresh_count:
                losses = self.step_runner.last_loss.repeat(fresh_count)
                result = PrequentialResult(logits[:fresh_count].argmax(1), losses)
            self.network.processed_image_count += network_count * len(batch.labels)
            self.rules.steps += 1
            self.rules.update_maxima(largest_batch=len(batch.labels))
            self.method.after_step(fresh, logits)
            if self.rules.steps % LOSS_CHECK_INTERVAL == 0:
                self._validate_loss()
        self.method.after_batch(fresh)
        self.rules.update_maxima(samples_held=self.method.samples_held())
        return result

    def _validate_loss(self) -> None:
        if self.step_runner and self.step_runner.has_diverged():
            raise self._make_divergence_error()

    def _make_divergence_error(self) -> LifelaneError:
        return LifelaneError(
            f"training diverged: the loss or a weight is NaN or infinite after {self.rules.steps} "
            f"steps. Lower train.lr from {self.train.lr}."
        )
