"""The base class of gradient methods. The trainer runs the optimizer, logs and saves for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device
from lifelane.common.config import Section
from lifelane.learn.algorithm import Algorithm
from lifelane.learn.batch import Batch, Step
from lifelane.learn.params import AugmentParams
from lifelane.models.backbones import get_last_block_parameters
from lifelane.models.classifier import Classifier
from lifelane.models.params import ResolvedModelConfig
from lifelane.models.snapshot import Snapshot
from lifelane.shards.samples import Samples

__all__ = ["Batch", "Method", "Phase", "Step", "WeightGroup"]


@dataclass
class Phase:
    """A training period with a new optimizer and a new learning rate schedule.

    Attributes:
        samples: The samples to train on.
        epochs: The number of passes over `samples`.
        lr_factor: The multiplier of `train.lr`.
        decay_factor: The multiplier of `train.weight_decay`.
        new_teacher: Whether to replace the teacher, using `make_teacher`, when the phase begins.
        afterwards: A callback that runs when the phase is complete.
    """

    samples: Samples
    epochs: int
    lr_factor: float = 1.0
    decay_factor: float = 1.0
    new_teacher: bool = False
    afterwards: Callable[[], None] | None = None


class WeightGroup(NamedTuple):
    """An optimizer parameter group, whose learning rate is multiplied by `lr_factor`."""

    weights: list[nn.Parameter]
    lr_factor: float = 1.0


class Method[Options: Section](Algorithm[Options]):
    """Plain fine-tuning. Other gradient methods override its hooks.

    `training_logits`, `loss` and `edit_gradients` are captured in a CUDA graph: their shapes must
    be fixed, and they must not read tensor values on the host. `lifelane check-method` tests this.

    Attributes:
        streams: Whether the method can train batch by batch, without the whole experience.
        needs_boundaries: Whether the method needs to know where experiences begin and end.
        distills: Whether `make_teacher` is called before each experience after the first.
    """

    default_model = ResolvedModelConfig(backbone="resnet18.tv_in1k")
    streams = True
    needs_boundaries = False
    distills = False

    @property
    def augment(self) -> AugmentParams:
        """The augmentation settings, by default `train.augment`."""
        return self.train.augment

    @property
    def epochs(self) -> int:
        """The number of epochs for the current experience."""
        if self.progress.experience == 1 and self.train.first_epochs:
            return self.train.first_epochs
        return self.train.epochs

    def phases(self, data: Samples) -> Iterator[Phase]:
        """Define how a whole experience is trained. Not called when training batch by batch.

        Args:
            data: The samples of the experience.

        Yields:
            The phases in order. Each is complete before the generator resumes.
        """
        yield Phase(data, self.epochs)

    def fresh_per_batch(self) -> int:
        """Return the number of stream samples in each batch that `batches` receives."""
        return self.train.batch_size

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        """Define the optimizer steps for one batch of the stream.

        Args:
            fresh: The new samples.

        Yields:
            One batch per step. Each step is complete before the generator resumes. The first
            batch must begin with `fresh`, because the training curve is computed from those rows.
        """
        yield fresh

    def training_logits(self, features: Tensor) -> Tensor:
        """Compute the logits for `loss`, `after_step` and the training curve.

        Predictions use `snapshot` instead.

        Args:
            features: The backbone's output, of shape (N, width).

        Returns:
            Logits of shape (N, `class_count`).
        """
        return self.network.compute_logits(features)

    def loss(self, step: Step) -> Tensor:
        """Compute the loss of one step, by default the cross-entropy.

        Args:
            step: The features, labels and teacher outputs of the batch.

        Returns:
            A scalar tensor.
        """
        return F.cross_entropy(self.training_logits(step.features), step.labels)

    def edit_gradients(self, gradients: list[Tensor]) -> None:
        """Modify gradients in place, between the backward pass and the optimizer step.

        Args:
            gradients: The gradients of the trainable parameters that have one.
        """

    def after_step(self, fresh: Batch, logits: Tensor) -> None:
        """Update the method's state after each optimizer step.

        Args:
            fresh: The batch that was passed to `batches`.
            logits: The logits of the step's whole batch, from before the update. The next step
                overwrites them, so clone them to store them.
        """

    def after_batch(self, fresh: Batch) -> None:
        """Update the method's state after the last step for one batch of the stream.

        Args:
            fresh: The batch that was passed to `batches`.
        """

    def snapshot(self) -> Snapshot:
        """Return the current model for prediction. This must not change the method's state."""
        return Snapshot.from_network(self.network)

    def encode(self, samples: Samples, classifier: Classifier) -> Tensor:
        """Compute features outside a step, and count the images in the method's cost.

        Args:
            samples: The images, which are not augmented.
            classifier: The model whose backbone is used.

        Returns:
            Features of shape (len(samples), width), without gradients.
        """
        self.network.processed_image_count += len(samples)
        batches = samples.iter_batches(classifier.batch_size)
        return torch.cat([classifier.encode(pixels) for pixels, _ in batches])

    def get_trainable_weights(self) -> dict[str, nn.Parameter]:
        """Return the network's parameters that are in `weight_groups`, by name."""
        trainable = {weight for group in self.weight_groups() for weight in group.weights}
        named_weights = self.network.named_parameters()
        return {name: weight for name, weight in named_weights if weight in trainable}

    @torch.enable_grad()
    def compute_gradients(
        self,
        batch: Batch,
        loss_function: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
        training: bool = False,
    ) -> dict[str, Tensor]:
        """Differentiate a loss outside a step, and count the images. No `.grad` changes.

        Args:
            batch: The images, which are not augmented, and their labels.
            loss_function: Maps the linear head's logits and the labels to a scalar.
            training: Whether BatchNorm uses the batch's statistics instead of the running ones.

        Returns:
            The gradient of each parameter in `get_trainable_weights`, by name.
        """
        # Aliases are independent of the parameters' requires_grad flags, hooks and CUDA streams.
        weights = {
            name: weight.detach().requires_grad_()
            for name, weight in self.get_trainable_weights().items()
        }
        labels = copy_to_device(batch.labels, self.network.device)
        loss = loss_function(self.network(batch.pixels, weights, training), labels)
        with torch.autograd.set_multithreading_enabled(False):  # as in a step
            gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        return dict(zip(weights, gradients, strict=True))

    def make_teacher(self) -> Classifier:
        """Return the frozen model to distill from, by default a copy of `snapshot`."""
        return Classifier(self.snapshot())

    def parameters(self) -> list[nn.Parameter]:
        """Return the method's additional parameters, which train at the head's learning rate."""
        return []

    def weight_groups(self) -> list[WeightGroup]:
        """Return the optimizer's parameter groups. All other parameters are frozen."""
        network, train = self.network, self.train
        head = [network.weight, network.bias, *self.parameters()]
        if train.freeze_backbone and self.progress.experience > 1:
            return [WeightGroup(head)]
        if train.trained_blocks:
            backbone = get_last_block_parameters(network.backbone, train.trained_blocks)
        else:
            backbone = list(network.backbone.parameters())
        if train.backbone_lr:
            return [WeightGroup(head), WeightGroup(backbone, train.backbone_lr / train.lr)]
        return [WeightGroup(head + backbone)]

    def weights_held(self) -> int:
        """Return the total size of `parameters`."""
        return sum(parameter.numel() for parameter in self.parameters())
