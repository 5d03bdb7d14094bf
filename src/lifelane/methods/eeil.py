"""End-to-End Incremental Learning (Castro et al. 2018)."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.learn.exemplars import Rehearsal, concatenate_classes
from lifelane.learn.losses import distillation
from lifelane.learn.method import Batch, Phase, Step
from lifelane.learn.params import AugmentParams
from lifelane.methods.params import EeilParams
from lifelane.shards.samples import Samples

NOISE_DECAY = 0.55
NOISE_OFFSET_COUNT = 2**22
PAPER_BATCH_SIZE = 128  # the paper adds its noise to a gradient summed over this many samples


class Eeil(Rehearsal[EeilParams]):
    """Rehearsal with per-group distillation and gradient noise, then balanced fine-tuning."""

    Params = EeilParams
    persistent = (*Rehearsal.persistent, "group_of")

    def setup(self) -> None:
        super().setup()
        self.group_of: list[int] = []  # per class, the experience that introduced it

    @property
    def augment(self) -> AugmentParams:
        return self.params.augment

    def begin(self, classes: list[int]) -> None:
        new_class_count = self.class_count - self.progress.earlier_classes
        self.group_of += [self.progress.experience] * new_class_count
        device = self.network.device
        weight_count = sum(parameter.numel() for parameter in self.network.parameters())
        generator = torch.Generator(device).manual_seed(int(self.rng.integers(2**63)))
        # Sampling new noise would double the time of a CPU step, so each step reads a slice of
        # this pool at a random offset.
        pool_size = weight_count + NOISE_OFFSET_COUNT
        self.noise_pool = torch.randn(pool_size, generator=generator, device=device)
        self.noise = torch.empty(weight_count, device=device)

    def _build_group_mask(self, class_count: int) -> Tensor:
        """Return a boolean (groups, class_count) mask with one row per introducing experience."""
        group_ids = torch.tensor(self.group_of[:class_count], device=self.network.device)
        return group_ids.unique()[:, None] == group_ids

    def phases(self, data: Samples) -> Iterator[Phase]:
        old_count = self.progress.earlier_classes
        self.group_mask = self._build_group_mask(old_count)
        # Until the balanced phase ends, new classes get as many exemplars as the old ones have.
        select_exemplars = partial(self.herd, data, self.quota(old_count or self.class_count))
        yield Phase(self.with_exemplars(data), self.epochs, afterwards=select_exemplars)
        if old_count and self.params.balanced_share:
            self.group_mask = self._build_group_mask(self.class_count)
            exemplars = concatenate_classes(self.exemplars, self.exemplar_keys)
            epochs = math.ceil(self.epochs * self.params.balanced_share)
            yield Phase(exemplars, epochs, lr_factor=0.1, new_teacher=True)

    def end(self) -> None:
        quota = self.quota(self.class_count)
        self.exemplars = [pixels[:quota] for pixels in self.exemplars]
        self.exemplar_keys = [keys[:quota] for keys in self.exemplar_keys]

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        if self.params.noise:
            std = self.params.noise / (1 + self.progress.epoch) ** NOISE_DECAY / PAPER_BATCH_SIZE
            offset = self.rng.integers(NOISE_OFFSET_COUNT)
            torch.mul(self.noise_pool[offset : offset + len(self.noise)], std, out=self.noise)
        yield fresh

    def loss(self, step: Step) -> Tensor:
        logits = self.training_logits(step.features)
        distillation_loss = distillation(logits, step.teacher_logits, self.group_mask)
        return F.cross_entropy(logits, step.labels) + self.params.distillation * distillation_loss

    def edit_gradients(self, gradients: list[Tensor]) -> None:
        if self.params.noise:
            # Unlike flatten, as_strided also returns a view of a channels-last tensor.
            flat_views = [gradient.as_strided([gradient.numel()], [1]) for gradient in gradients]
            sizes = [len(view) for view in flat_views]
            torch.foreach.add_(flat_views, self.noise[: sum(sizes)].split(sizes))
