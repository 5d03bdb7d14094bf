"""CWR* with a trainable backbone: the SSLAD 2021 report's method without its replay buffer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.learn.method import Batch, Method, Step
from lifelane.methods.params import CwrParams
from lifelane.models.snapshot import Snapshot


class Cwr[Options: CwrParams](Method[Options]):
    """Fine-tuning with CWR* head consolidation, as in the SSLAD 2021 report (sections 3 to 5)."""

    Params = CwrParams
    persistent: tuple[str, ...] = ("consolidated", "past", "null_weight", "null_bias")
    needs_boundaries = True

    def setup(self) -> None:
        self.consolidated = self.network.weight.detach().clone()
        self.past = np.zeros(0)  # sample count per class in previous experiences
        self.current_counts = np.zeros(0)
        # The report's null class has a loss weight of 0 and is never a label, so its only effect
        # is an additional term in the softmax denominator.
        self.null_weight = nn.Parameter(self.consolidated.new_zeros(1, self.network.width))
        self.null_bias = nn.Parameter(self.consolidated.new_zeros(1))

    def classes_added(self, names: list[str]) -> None:
        self.consolidated = F.pad(self.consolidated, (0, 0, 0, len(names)))
        self.past = np.pad(self.past, (0, len(names)))
        self.current_counts = np.pad(self.current_counts, (0, len(names)))

    @torch.no_grad()
    def begin(self, classes: list[int]) -> None:
        if self.params.cwr != "none":
            self.null_weight.zero_()
            self.network.weight.zero_()
            self.network.weight[classes] = self.consolidated[classes]

    def batches(self, fresh: Batch) -> Iterator[Batch]:
        if self.progress.epoch == 0:
            self.current_counts += np.bincount(fresh.labels, minlength=self.class_count)
        batch = self.with_replay(fresh)
        if self.params.loss_weights == "inverse_frequency":
            batch = batch._replace(per_class=1 / np.maximum(self.past + self.current_counts, 1))
        pass_count = 2 if self.params.double_pass and self.progress.experience == 1 else 1
        for _ in range(pass_count):
            yield batch
            # A separate step, because a doubled batch would exceed the challenge's size limit.
            if self.params.mirror:
                yield batch._replace(pixels=batch.pixels.flip(2))

    def with_replay(self, fresh: Batch) -> Batch:
        """Return the training batch for `fresh`. Subclasses append replayed samples."""
        return fresh

    def loss(self, step: Step) -> Tensor:
        null_logit = F.linear(step.features, self.null_weight, self.null_bias)
        logits = torch.cat([self.training_logits(step.features), null_logit], 1)
        class_weights = F.pad(step.per_class, (0, 1)) if len(step.per_class) else None
        return F.cross_entropy(logits, step.labels, class_weights)

    def consolidate(self) -> Tensor:
        """Return the consolidated head weight, updated for the current experience's classes.

        CWR* (Maltoni and Lomonaco 2019) computes cw = (r·cw + tw - mean(tw)) / (r + 1), where tw
        is the trained weight and r = sqrt(past count / current count). `cwr: replace` sets r = 0.
        """
        labels = np.flatnonzero(self.current_counts).tolist()
        trained = self.network.weight.detach()[labels]
        ratio = trained.new_zeros(len(labels), 1)
        if self.params.cwr == "average":
            count_ratio = self.past[labels] / self.current_counts[labels]
            ratio = trained.new_tensor(np.sqrt(count_ratio))[:, None]
        weight = self.consolidated.clone()
        weight[labels] = (ratio * weight[labels] + trained - trained.mean()) / (ratio + 1)
        return weight

    def end(self) -> None:
        self.consolidated = self.consolidate()
        self.past = self.past + self.current_counts
        self.current_counts = np.zeros(self.class_count)

    def snapshot(self) -> Snapshot:
        if self.params.cwr == "none":
            return super().snapshot()
        return replace(super().snapshot(), weight=self.consolidate())

    def parameters(self) -> list[nn.Parameter]:
        return [self.null_weight, self.null_bias]

    def weights_held(self) -> int:
        return super().weights_held() + self.consolidated.numel()
