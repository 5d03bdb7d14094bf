"""BiC (Wu et al. 2019): correct the new classes' logits by a scale and a shift."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.learn.exemplars import Rehearsal, concatenate_classes
from lifelane.learn.groups import index_groups
from lifelane.learn.losses import compute_distillation_weight, distillation
from lifelane.learn.method import Phase, Step
from lifelane.methods.params import BicParams
from lifelane.models.classifier import Classifier
from lifelane.models.snapshot import Snapshot
from lifelane.shards.samples import Samples

SHIFT_PENALTY = 0.05
# The scale is bounded by [1 / MAX_SCALE, MAX_SCALE], so that a fit to a few held-out samples
# cannot suppress a whole group of classes.
MAX_SCALE = 4
IDENTITY_CORRECTION = (0, 1.0, 0.0)  # first corrected label, scale, shift


def fit_bias_correction(
    logits: Tensor, labels: Tensor, first_new_label: int
) -> tuple[float, float]:
    """Return the scale and shift of `logits[:, first_new_label:]` that minimize cross-entropy."""
    old_logits, new_logits = logits.double().tensor_split([first_new_label], dim=1)
    parameters = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=100, line_search_fn="strong_wolfe")

    def compute_correction() -> tuple[Tensor, Tensor]:
        return MAX_SCALE ** parameters[0].tanh(), parameters[1]

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        scale, shift = compute_correction()
        corrected_logits = torch.cat([old_logits, new_logits * scale + shift], 1)
        loss = F.cross_entropy(corrected_logits, labels) + SHIFT_PENALTY * shift**2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    scale, shift = compute_correction()
    return scale.item(), shift.item()


def _select_first_groups(groups: np.ndarray, min_count: int) -> np.ndarray:
    """Return a mask of the first groups with `min_count` samples, but at most half the samples."""
    group_indices = index_groups(groups)
    selected_groups, selected_count = [], 0
    for group, size in enumerate(np.bincount(group_indices).tolist()):
        if selected_count < min_count and selected_count + size <= len(groups) // 2:
            selected_groups.append(group)
            selected_count += size
    return np.isin(group_indices, selected_groups)


class Bic(Rehearsal[BicParams]):
    """Rehearsal with distillation, and a bias correction that is fitted on held-out samples."""

    Params = BicParams
    persistent = (*Rehearsal.persistent, "held_out", "correction")
    least_quota = 2  # one exemplar and one held-out sample

    def setup(self) -> None:
        super().setup()
        self.held_out: list[Tensor] = []  # pixels, per class
        self.correction = IDENTITY_CORRECTION

    def begin(self, classes: list[int]) -> None:
        self.correction = IDENTITY_CORRECTION  # the teacher includes the previous correction

    def _split_held_out(self, data: Samples, max_per_class: int) -> Samples:
        """Move groups of each new class to `held_out` permanently, and return the remainder."""
        self.held_out = [pixels[:max_per_class] for pixels in self.held_out]
        is_training_sample = np.ones(len(data), bool)
        for label in range(self.progress.earlier_classes, self.class_count):
            indices = self.rng.permutation(np.flatnonzero(data.labels == label))
            indices = indices[_select_first_groups(data.keys["group"][indices], max_per_class)]
            self.held_out.append(data[indices[:max_per_class]].pixels())
            is_training_sample[indices] = False
        return data[np.flatnonzero(is_training_sample)]

    def phases(self, data: Samples) -> Iterator[Phase]:
        quota = self.quota(self.class_count)
        held_out_quota = max(1, quota // 10)
        data = self._split_held_out(data, held_out_quota)
        yield Phase(
            self.with_exemplars(data),
            self.epochs,
            decay_factor=max(1, self.params.planned_steps / self.progress.experience),
            afterwards=partial(self.herd, data, quota - held_out_quota),
        )

    def loss(self, step: Step) -> Tensor:
        logits = self.training_logits(step.features)
        loss = F.cross_entropy(logits, step.labels)
        if not self.progress.teacher:
            return loss
        weight = compute_distillation_weight(self.progress.earlier_classes, self.class_count)
        return weight * distillation(logits, step.teacher_logits) + (1 - weight) * loss

    def end(self) -> None:
        samples = concatenate_classes(self.held_out)
        first_new_label = self.progress.earlier_classes
        is_new = samples.labels >= first_new_label
        if self.params.correction and is_new.any() and not is_new.all():
            uncorrected = Classifier(super().snapshot())
            logits = uncorrected.compute_logits(self.encode(samples, uncorrected)).cpu()
            labels = torch.from_numpy(samples.labels)
            scale, shift = fit_bias_correction(logits, labels, first_new_label)
            self.correction = (first_new_label, scale, shift)

    def snapshot(self) -> Snapshot:
        first_label, scale, shift = self.correction
        weight, bias = self.network.weight.detach().clone(), self.network.bias.detach().clone()
        weight[first_label:] *= scale
        bias[first_label:] = bias[first_label:] * scale + shift
        return replace(super().snapshot(), weight=weight, bias=bias)

    def samples_held(self) -> int:
        return super().samples_held() + sum(map(len, self.held_out))
