"""Learning without Forgetting (Li and Hoiem 2017)."""

from torch import Tensor
from torch.nn import functional as F

from lifelane.learn.losses import distillation
from lifelane.learn.method import Method, Step
from lifelane.methods.params import LwfParams


class Lwf(Method[LwfParams]):
    """Distillation from the previous model, without a replay buffer."""

    Params = LwfParams
    needs_boundaries = True
    distills = True

    def begin(self, classes: list[int]) -> None:
        # If the experience contains an old class, the cross-entropy must cover all classes.
        old_count = self.progress.earlier_classes
        excludes_old_classes = self.params.new_classes_only and min(classes) >= old_count
        self.first_label = old_count if excludes_old_classes else 0

    def loss(self, step: Step) -> Tensor:
        logits = self.training_logits(step.features)
        loss = F.cross_entropy(logits[:, self.first_label :], step.labels - self.first_label)
        return loss + self.params.distillation * distillation(logits, step.teacher_logits)
