"""iCaRL (Rebuffi et al. 2017): incremental classifier and representation learning."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.learn.exemplars import Rehearsal, concatenate_classes
from lifelane.learn.losses import distillation
from lifelane.learn.method import Step
from lifelane.methods.params import IcarlParams
from lifelane.models.classifier import Classifier
from lifelane.models.snapshot import Snapshot

COSINE_SCALE = 20  # gives usable softmax probabilities, and does not affect the argmax
PAPER_OUTPUT_COUNT = 100  # the paper's learning rate of 2.0 assumes a mean over this many sigmoids


class Icarl(Rehearsal[IcarlParams]):
    """Rehearsal with distillation, and prediction by the nearest mean of exemplars."""

    Params = IcarlParams
    persistent = (*Rehearsal.persistent, "means")
    last_relu = False

    def setup(self) -> None:
        super().setup()
        self.means = self.network.weight.detach().clone()

    @property
    def is_balanced(self) -> bool:
        return self.params.nearest_mean

    def loss(self, step: Step) -> Tensor:
        logits = self.training_logits(step.features)
        if self.params.loss == "sigmoid":
            return self._compute_sigmoid_loss(logits, step)
        loss = F.cross_entropy(logits, step.labels)
        return loss + self.params.distillation * distillation(logits, step.teacher_logits)

    def _compute_sigmoid_loss(self, logits: Tensor, step: Step) -> Tensor:
        old_count = self.progress.earlier_classes
        all_labels = torch.arange(self.class_count, device=logits.device)
        targets = (step.labels[:, None] == all_labels).float()
        if self.progress.teacher:
            teacher_weight = min(self.params.distillation, 1)
            if self.class_count == old_count:
                teacher_weight /= 2  # otherwise the teacher would replace every label
            targets[:, :old_count].lerp_(step.teacher_logits.sigmoid(), teacher_weight)
        loss_sum = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return loss_sum / (len(logits) * PAPER_OUTPUT_COUNT)

    def begin(self, classes: list[int]) -> None:
        self.means = self.means[:0]  # training invalidates them; the head predicts until `end`

    def end(self) -> None:
        self.means = self.class_means(concatenate_classes(self.exemplars), range(self.class_count))

    def snapshot(self) -> Snapshot:
        snapshot = super().snapshot()
        if not (self.params.nearest_mean and len(self.means)):
            return snapshot
        # Among unit vectors, the nearest one has the largest dot product.
        weight, bias = COSINE_SCALE * self.means, torch.zeros_like(snapshot.bias)
        return replace(snapshot, weight=weight, bias=bias, unit_length=True)

    def make_teacher(self) -> Classifier:
        """Return a teacher with the trained head. The class means are for prediction only."""
        return Classifier(super().snapshot())
