"""LUCIR (Hou et al. 2019): learning a unified classifier incrementally via rebalancing."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.learn.exemplars import Rehearsal
from lifelane.learn.losses import cosines
from lifelane.learn.method import Batch, Phase, Step
from lifelane.methods.params import LucirParams
from lifelane.models.snapshot import Snapshot
from lifelane.shards.samples import Samples

MARGIN = 0.5
HARD_NEGATIVE_COUNT = 2  # K in the paper


def compute_ranking_loss(similarities: Tensor, labels: Tensor, first_new_label: int) -> Tensor:
    """Return the mean hinge loss of old-class samples against their most similar new classes.

    Masks replace indexing, so that every shape is fixed, as a CUDA graph requires.
    """
    with torch.no_grad():
        all_labels = torch.arange(similarities.shape[1], device=similarities.device)
        negative_count = min(HARD_NEGATIVE_COUNT, len(all_labels) - first_new_label)
        negatives = similarities[:, first_new_label:].topk(negative_count).indices + first_new_label
        is_negative = (negatives[:, :, None] == all_labels).any(1)
        pair_mask = is_negative & (labels < first_new_label)[:, None]
        pair_weights = pair_mask / pair_mask.sum().clamp(min=1)
        is_target = labels[:, None] == all_labels
    target_similarities = (similarities * is_target).sum(1, keepdim=True)
    return ((similarities - target_similarities + MARGIN).relu() * pair_weights).sum()


class Lucir(Rehearsal[LucirParams]):
    """Rehearsal with a cosine head, the less-forget loss and a margin ranking loss."""

    Params = LucirParams
    persistent = (*Rehearsal.persistent, "scale")
    last_relu = False

    def setup(self) -> None:
        super().setup()
        self.network.new_rows_are_zero = False  # the cosine of a zero vector is undefined
        self.scale = nn.Parameter(self.network.weight.new_tensor(self.params.initial_scale))

    @property
    def has_old_and_new_classes(self) -> bool:
        return 0 < self.progress.earlier_classes < self.class_count

    def phases(self, data: Samples) -> Iterator[Phase]:
        weight, old_count = self.network.weight.detach(), self.progress.earlier_classes
        self.old_class_weight = weight[:old_count].clone()
        if self.has_old_and_new_classes:  # weight imprinting
            means = self.class_means(data, range(old_count, self.class_count))
            weight[old_count:] = means * self.old_class_weight.norm(dim=1).mean()
        yield from super().phases(data)

    def after_step(self, fresh: Batch, logits: Tensor) -> None:
        if self.has_old_and_new_classes:  # revert the old classes' update and weight decay
            self.network.weight.detach()[: len(self.old_class_weight)] = self.old_class_weight

    def training_logits(self, features: Tensor) -> Tensor:
        return self.scale * cosines(features, self.network.weight)

    def loss(self, step: Step) -> Tensor:
        old_count = self.progress.earlier_classes
        unit_features = F.normalize(step.features)
        similarities = cosines(step.features, self.network.weight)
        loss = F.cross_entropy(self.scale * similarities, step.labels)
        if self.progress.teacher:
            weight = self.params.less_forget
            if self.has_old_and_new_classes:
                # The paper prints the inverse of this ratio; the authors' code uses old / new.
                weight *= math.sqrt(old_count / (self.class_count - old_count))
            cosine_distance = 1 - (unit_features * step.teacher_features).sum(1).mean()
            loss = loss + weight * cosine_distance
        if self.has_old_and_new_classes and self.params.ranking:
            ranking_loss = compute_ranking_loss(similarities, step.labels, old_count)
            loss = loss + self.params.ranking * ranking_loss
        return loss

    def snapshot(self) -> Snapshot:
        return super().snapshot().with_cosine_head(self.scale)

    def parameters(self) -> list[nn.Parameter]:
        return [self.scale]
