"""Elastic Weight Consolidation (Kirkpatrick et al. 2017), online as in Schwarz et al. 2018."""

from typing import NamedTuple

import torch
from torch import Tensor

from lifelane.learn.memory import Reservoir
from lifelane.learn.method import Batch, Method
from lifelane.methods.params import EwcParams


class PenaltyTerm(NamedTuple):
    """The penalty ½ ‖scale · (weight - anchor)‖² on one parameter."""

    weight: Tensor
    anchor: Tensor
    scale: Tensor


class Ewc(Method[EwcParams]):
    """A quadratic penalty on weight changes, weighted by the diagonal Fisher information.

    Attributes:
        fisher: The decayed sum of the experiences' empirical Fisher diagonals, by parameter name.
    """

    Params = EwcParams
    persistent = ("fisher",)
    needs_boundaries = True

    def setup(self) -> None:
        self.fisher: dict[str, Tensor] = {}
        self.terms: list[PenaltyTerm] = []
        self.reservoir = Reservoir(self.params.fisher_samples, self.rng)

    def begin(self, classes: list[int]) -> None:
        # With a curvature above 1 / lr, an SGD step overshoots the anchor, and can diverge.
        max_curvature = 1 / max(self.train.lr, self.train.backbone_lr)
        self.terms = []
        for name, weight in self.get_trainable_weights().items():
            fisher = torch.zeros_like(weight)  # stays 0 in the head's new rows
            if (previous := self.fisher.get(name)) is not None:
                fisher[: len(previous)] = previous
                scale = (self.params.strength * fisher).clamp(max=max_curvature).sqrt()
                self.terms.append(PenaltyTerm(weight, weight.detach().clone(), scale))
            self.fisher[name] = fisher

    @torch.no_grad()
    def edit_gradients(self, gradients: list[Tensor]) -> None:
        """Add the penalty's gradient in closed form, which is cheaper than differentiating it."""
        terms = [term for term in self.terms if term.weight.grad is not None]
        if terms:
            weights, anchors, scales = zip(*terms, strict=True)
            scaled_offsets = torch.foreach.sub(weights, anchors)
            torch.foreach.mul_(scaled_offsets, scales)
            torch.foreach.addcmul_([weight.grad for weight in weights], scaled_offsets, scales)
            norms = torch.stack(torch.foreach.norm(scaled_offsets))
            self.log_scalar("penalty", norms.square().sum() / 2)

    def after_batch(self, fresh: Batch) -> None:
        if self.progress.epoch == 0:
            self.reservoir.offer(fresh)

    def end(self) -> None:
        pixels, labels, *_ = self.reservoir.draw(len(self.reservoir))
        fisher = [self.fisher[name] for name in self.get_trainable_weights()]
        torch.foreach.mul_(fisher, self.params.decay)
        for index in range(len(labels)):
            sample = Batch(pixels[index : index + 1], labels[index : index + 1])
            gradients = list(self.compute_gradients(sample).values())
            torch.foreach.addcmul_(fisher, gradients, gradients, value=1 / len(labels))
        self.terms, self.reservoir = [], Reservoir(self.params.fisher_samples, self.rng)

    def samples_held(self) -> int:
        return len(self.reservoir)

    def weights_held(self) -> int:
        fisher_size = sum(fisher.numel() for fisher in self.fisher.values())
        return fisher_size + sum(term.anchor.numel() + term.scale.numel() for term in self.terms)
