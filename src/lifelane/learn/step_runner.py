"""One training step: augmentation, forward pass, loss, backward pass and update."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lifelane.accel.cpu.gradients import defer_weight_gradients
from lifelane.accel.device import get_cuda_stream, use_stream
from lifelane.accel.folding import build_inference_backbone
from lifelane.accel.fused import SIDE_STREAM_NAMES, FusedResNet, can_fuse_backbone
from lifelane.accel.graphs import CudaGraphRunner
from lifelane.accel.precision import Autocast, select_precision
from lifelane.common.config import Section
from lifelane.common.errors import LifelaneError
from lifelane.learn.augment import TRANSFORM_PARAMETER_COUNT, augment_images, sample_transforms
from lifelane.learn.method import Batch, Method, Step
from lifelane.models.architecture import Preprocessing
from lifelane.models.network import Network


class StepInputs(NamedTuple):
    """The values that the host computes for a step. They are copied to the device as one vector."""

    lr: Tensor
    labels: Tensor
    transforms: Tensor  # the augmentation parameters of each sample
    per_class: Tensor

    @staticmethod
    def pack_vector(lr: float, batch: Batch, transforms: np.ndarray) -> Tensor:
        """Return the fields concatenated into one float32 vector on the host."""
        per_class = np.empty(0) if batch.per_class is None else batch.per_class
        parts = (np.array([lr]), batch.labels, transforms.ravel(), per_class)
        return torch.from_numpy(np.concatenate(parts, dtype=np.float32))

    @classmethod
    def from_vector(cls, vector: Tensor, batch_size: int) -> StepInputs:
        """Split the result of `pack_vector` into its fields."""
        sizes = [1, batch_size, batch_size * TRANSFORM_PARAMETER_COUNT]
        lr, labels, transforms, per_class = vector.split([*sizes, len(vector) - sum(sizes)])
        return cls(lr[0], labels.long(), transforms, per_class)


class StepRunner:
    """Owns the optimizer and the CUDA graphs for one phase and one set of classes.

    Args:
        method: Provides the network, the trainable parameters and the loss.
        decay_factor: The multiplier of `train.weight_decay`.
    """

    def __init__(self, method: Method[Section], decay_factor: float = 1.0) -> None:
        network, train = method.network, method.train
        groups = method.weight_groups()
        self._method = method
        self._augment_params = method.augment
        self._teacher = method.progress.teacher
        self.trainable_parameters = [weight for group in groups for weight in group.weights]
        network.requires_grad_(False)
        for parameter in self.trainable_parameters:
            parameter.requires_grad_()

        self._preprocessing = Preprocessing(network.architecture, network.device)
        self._backbone = _build_backbone_forward(network)
        self._graphs = CudaGraphRunner()
        # A CUDA graph replays on fixed addresses, so these tensors are only updated in place.
        self._group_lrs = network.weight.new_zeros(len(groups))
        self._lr_factors = network.weight.new_tensor([group.lr_factor for group in groups])
        self.last_loss = network.weight.new_zeros(())
        self._loss_sum = network.weight.new_zeros(())
        self._logits_by_batch_size: dict[int, Tensor] = {}

        weight_decay = train.weight_decay * decay_factor
        param_groups = [
            {"params": group.weights, "lr": lr, "weight_decay": weight_decay}
            for group, lr in zip(groups, self._group_lrs, strict=True)
        ]
        is_cuda = self._group_lrs.is_cuda  # on a CPU, fused SGD takes up to five times as long
        self.optimizer = (
            torch.optim.SGD(param_groups, momentum=train.momentum, fused=is_cuda)
            if train.optimizer == "sgd"
            else torch.optim.Adam(param_groups, capturable=is_cuda, fused=True)
        )

    def run_step(self, batch: Batch, lr: float) -> Tensor:
        """Run one optimizer step, and return the logits of `batch` from before the update.

        The next step overwrites the returned tensor.
        """
        sample_count = len(batch.labels)
        if sample_count == 1:
            # BatchNorm rejects one value per channel. A duplicate keeps the mean gradient equal.
            batch = batch.joined(batch)._replace(per_class=batch.per_class)
        batch_size = len(batch.labels)
        if batch_size not in self._logits_by_batch_size:
            logits = self._group_lrs.new_empty(batch_size, self._method.class_count)
            self._logits_by_batch_size[batch_size] = logits
        crop_size = batch.pixels.shape[1]
        transforms = sample_transforms(
            self._augment_params, batch_size, crop_size, self._method.rng
        )
        image_count = self._method.network.processed_image_count
        self._graphs.run_step(
            partial(self._compute_step, tuple(batch.extras)),
            batch.pixels,
            StepInputs.pack_vector(lr, batch, transforms),
            *batch.extras.values(),
        )
        # A graph would not count such a pass, and FusedResNet would overwrite its gradients.
        if self._method.network.processed_image_count != image_count:
            raise LifelaneError(
                f"{type(self._method).__name__} runs the backbone in `loss`, `training_logits` or "
                "`edit_gradients`. Add those images to the batch in `batches` instead."
            )
        return self._logits_by_batch_size[batch_size][:sample_count]

    def has_diverged(self) -> bool:
        """Return whether any step's loss was NaN or infinite. This waits for the device."""
        return not self._loss_sum.isfinite().item()

    @torch.enable_grad()
    def _compute_step(
        self, extra_names: tuple[str, ...], pixels: Tensor, input_vector: Tensor, *extras: Tensor
    ) -> None:
        """Run the part of a step that a CUDA graph captures."""
        self.optimizer.zero_grad()  # a failed capture leaves gradients that were never computed
        inputs = StepInputs.from_vector(input_vector, len(pixels))
        torch.mul(self._lr_factors, inputs.lr, out=self._group_lrs)
        images = augment_images(
            pixels, inputs.transforms, self._augment_params, self._preprocessing
        )
        features, teacher_features, teacher_logits = self._run_forward_passes(images)
        with torch.no_grad():
            self._logits_by_batch_size[len(pixels)].copy_(self._method.training_logits(features))
        step = Step(
            features=features,
            labels=inputs.labels,
            per_class=inputs.per_class,
            teacher_features=teacher_features,
            teacher_logits=teacher_logits,
            extras=dict(zip(extra_names, extras, strict=True)),
        )
        loss = self._method.loss(step)
        # The backward pass must run in this thread to use this thread's CUDA streams.
        with torch.autograd.set_multithreading_enabled(False), defer_weight_gradients():
            loss.backward()
        if isinstance(self._backbone, FusedResNet):
            self._backbone.collect_weight_gradients()
        self._method.edit_gradients(
            [weight.grad for weight in self.trainable_parameters if weight.grad is not None]
        )
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.last_loss.copy_(loss.detach())
        self._loss_sum += self.last_loss

    def _compute_features(self, images: Tensor) -> Tensor:
        return self._method.network.architecture.pool_features(self._backbone(images))

    def _run_forward_passes(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the network's features, and the teacher's features and logits.

        On a GPU, the teacher runs concurrently on a stream that is idle until the backward pass.
        """
        teacher = self._teacher
        if teacher is None:
            return self._compute_features(images), images.new_empty(0), images.new_empty(0)
        side_stream = get_cuda_stream(SIDE_STREAM_NAMES[0]) if images.is_cuda else None
        if side_stream:
            side_stream.wait_stream(torch.cuda.current_stream())
        with use_stream(side_stream):
            teacher_features = teacher.compute_features(images)
            teacher_logits = teacher.compute_logits(teacher_features)
        features = self._compute_features(images)
        if side_stream:
            torch.cuda.current_stream().wait_stream(side_stream)
        return features, teacher_features, teacher_logits


def _build_backbone_forward(network: Network) -> Callable[[Tensor], Tensor]:
    """Return the fastest forward function that still trains the backbone's trainable weights."""
    backbone = network.backbone
    precision = select_precision(network.precision, network.device)
    if not any(parameter.requires_grad for parameter in backbone.parameters()):
        return build_inference_backbone(backbone, precision)
    if can_fuse_backbone(backbone, precision.compute_dtype):
        return FusedResNet(backbone)
    return Autocast(backbone, precision.compute_dtype)
