"""Weight Aligning (Zhao et al. 2020): rescale the new classes' weights to the old ones' norm."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.learn.exemplars import Rehearsal
from lifelane.learn.losses import compute_distillation_weight, distillation
from lifelane.learn.method import Step
from lifelane.methods.params import WaParams


class WeightAligning(Rehearsal[WaParams]):
    """Rehearsal with distillation, and a correction of the head that needs no held-out samples."""

    Params = WaParams

    def loss(self, step: Step) -> Tensor:
        logits = self.training_logits(step.features)
        loss = F.cross_entropy(logits, step.labels)
        if not self.progress.teacher:
            return loss
        distillation_loss = distillation(logits, step.teacher_logits)
        self.log_scalar("distillation", distillation_loss)
        weight = compute_distillation_weight(self.progress.earlier_classes, self.class_count)
        return weight * distillation_loss + (1 - weight) * loss

    @torch.no_grad()
    def end(self) -> None:
        old_count = self.progress.earlier_classes
        if not 0 < old_count < self.class_count:
            return
        norms = self.network.weight.norm(dim=1)
        old_norm, new_norm = norms[:old_count].mean(), norms[old_count:].mean()
        # Zero-initialized rows are still zero if the experience had no samples.
        factor = torch.where(old_norm * new_norm > 0, old_norm / new_norm, 1)
        self.log_scalar("norm_ratio", factor)
        if self.params.aligning:
            self.network.weight[old_count:] *= factor
            self.network.bias[old_count:] *= factor
