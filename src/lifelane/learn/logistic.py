"""Multinomial logistic regression on features, with logits that are free of the class prior."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lifelane.accel.device import copy_to_device
from lifelane.learn.groups import assign_folds

MAX_ITERATIONS = 30  # of L-BFGS; with preconditioning, further iterations change no prediction
CHUNK_SIZE = 4096  # samples per matrix product, so that the logits need little memory
FOLD_COUNT = 5
SCALE_PENALTY = 3  # the reduction in summed Brier score that justifies doubling or halving a scale
# The logit scale is one number, so a limited number of held-out samples determines it.
SUFFICIENT_HELD_OUT_COUNT = 1500
MAX_FOLD_SIZE = 4000
ALL_ROWS = slice(None)


def fit_logit_scale(
    logits: Tensor,
    labels: Tensor,
    offsets: Tensor | float = 0,
    default_scale: float = 1,
    sample_weights: Tensor | float = 1,
) -> float:
    """Return the scale of held-out `logits` that minimizes the penalized Brier score.

    Deviation from `default_scale` is penalized; otherwise a few easy samples would give an
    overconfident scale. With cross-entropy, a few wrong labels would give an underconfident one.

    Args:
        logits: Held-out logits of shape (N, classes).
        labels: The N true labels.
        offsets: Per-class values that are added to the scaled logits.
        default_scale: The search covers 1/4 to 8 times this value.
        sample_weights: The weights of the samples' scores, of shape (N, 1).
    """
    targets = F.one_hot(labels, logits.shape[1])

    def compute_cost(exponent: float) -> float:
        probabilities = (default_scale * 2**exponent * logits + offsets).softmax(1)
        squared_errors = (probabilities - targets).square() * sample_weights
        return squared_errors.sum().item() + SCALE_PENALTY * abs(exponent)

    exponents = [step / 16 for step in range(-32, 49)]
    return float(default_scale * 2 ** min(exponents, key=compute_cost))


class _EagerLBFGS(torch.optim.LBFGS):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add the group. The inherited method imports torch's compiler, which takes seconds."""
        self.param_groups.append(self.defaults | param_group)


class LogisticHead:
    """A solver that minimizes the summed cross-entropy + |W|² / (2 c), scikit-learn's objective.

    The features are centered and scaled to a mean squared norm of 1. The log class counts are
    added to the logits in the loss only, so the fitted logits do not contain the class prior.

    Args:
        features: Float32 features of shape (N, width).
        labels: N labels below `class_count`, on the same device.
        class_count: The number of outputs.
        c: The inverse regularization strength.
        sample_weights: N factors of the samples' losses. The default is 1.
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        class_count: int,
        c: float,
        sample_weights: np.ndarray | None = None,
    ) -> None:
        self.labels, self.class_count, self.c = labels, class_count, c
        weights = np.ones(len(labels)) if sample_weights is None else sample_weights
        self.sample_weights = features.new_tensor(weights)[:, None]
        self.mean = features.mean(0)
        self.inputs = features - self.mean
        self.rms_norm = (self.inputs.norm() / len(labels) ** 0.5).clamp(min=1e-6)
        self.inputs /= self.rms_norm
        # Preconditioning: the Hessian is nearly isotropic in this basis, so L-BFGS needs few steps.
        scaled = self.inputs if (weights == 1).all() else self.inputs * self.sample_weights.sqrt()
        hessian = scaled.T @ scaled / (4 * class_count)
        hessian.diagonal().add_(1 / c)
        identity = torch.eye(len(hessian), device=features.device)
        cholesky_factor = torch.linalg.cholesky(hessian)
        self._weight_basis = torch.linalg.solve_triangular(cholesky_factor.T, identity, upper=True)
        self._bias_basis = (self._count_classes() / 4 + 1).rsqrt()

    def fit(
        self,
        calibrate: bool = True,
        groups: np.ndarray | None = None,
        is_scored: np.ndarray | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the weight (classes, width) and the bias that apply to the original features.

        Args:
            calibrate: Whether to scale the logits by a cross-validated factor.
            groups: The result of `index_groups`. By default each sample is its own group.
            is_scored: A mask of the samples that may be held out. The default is all.
        """
        groups = np.arange(len(self.labels)) if groups is None else groups
        scale, initial = 1.0, self._make_zero_solution()
        if calibrate:
            scale, initial = self._fit_scale(groups, is_scored)
        weight, bias = self._convert_solution(self._solve_regression(ALL_ROWS, initial))
        return scale * weight, scale * bias

    def fit_subset(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the uncalibrated result of `fit` for the samples in `mask`."""
        return self._convert_solution(self._solve_regression(mask, self._make_zero_solution()))

    def _convert_solution(self, solution: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self._unpack_solution(solution)
        weight = weight / self.rms_norm
        return weight, bias - weight @ self.mean

    def _fit_scale(self, groups: np.ndarray, is_scored: np.ndarray | None) -> tuple[float, Tensor]:
        """Return the cross-validated logit scale, and the last fold's solution as a warm start."""
        fold_count = max(FOLD_COUNT, len(self.labels) // MAX_FOLD_SIZE)
        folds = assign_folds(self.labels.cpu().numpy(), groups, fold_count)
        folds = folds if is_scored is None else np.where(is_scored, folds, -1)
        fold_ids = copy_to_device(folds, self.labels.device)
        solution = zeros = self._make_zero_solution()
        logits: list[Tensor] = []
        labels: list[Tensor] = []
        weights: list[Tensor] = []
        for fold_id in range(FOLD_COUNT):
            held_out = fold_ids == fold_id
            if held_out.any() and sum(map(torch.sum, weights)) < SUFFICIENT_HELD_OUT_COUNT:
                solution = self._solve_regression(~held_out, zeros)
                weight, bias = self._unpack_solution(solution)
                logits.append(F.linear(self.inputs[held_out], weight, bias))
                labels.append(self.labels[held_out])
                weights.append(self.sample_weights[held_out])
        if not labels:
            return 1.0, solution
        offsets = self._count_classes().log()
        scale = fit_logit_scale(
            torch.cat(logits), torch.cat(labels), offsets, sample_weights=torch.cat(weights)
        )
        return scale, solution

    def _solve_regression(self, rows: Tensor | slice, initial: Tensor) -> Tensor:
        solution, offsets = initial.clone(), self._count_classes(rows).log()
        classes = torch.arange(self.class_count, device=solution.device)[:, None]
        columns = (self.inputs, self.labels, self.sample_weights[:, 0])
        chunks = list(zip(*(column[rows].split(CHUNK_SIZE) for column in columns), strict=True))

        def compute_loss_and_gradient() -> Tensor:
            weight, bias = self._unpack_solution(solution)
            loss = weight.square().sum() / (2 * self.c)
            weight_gradient, bias_gradient = weight / self.c, torch.zeros_like(bias)
            for chunk_inputs, chunk_labels, chunk_weights in chunks:
                # With few classes, products with one row per class are three times as fast.
                logits = torch.addmm((bias + offsets)[:, None], weight, chunk_inputs.T)
                log_probabilities = logits.log_softmax(0)
                loss -= log_probabilities.gather(0, chunk_labels[None])[0] @ chunk_weights
                residuals = log_probabilities.exp_().sub_((classes == chunk_labels).float())
                residuals *= chunk_weights
                weight_gradient.addmm_(residuals, chunk_inputs)
                bias_gradient += residuals.sum(1)
            weight_gradient = weight_gradient @ self._weight_basis
            solution.grad = torch.column_stack([weight_gradient, bias_gradient * self._bias_basis])
            return loss

        _EagerLBFGS(
            [solution],
            max_iter=MAX_ITERATIONS,
            tolerance_grad=1e-3,
            tolerance_change=1e-5,
            history_size=10,
            line_search_fn="strong_wolfe",
        ).step(compute_loss_and_gradient)
        return solution

    def _unpack_solution(self, solution: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias, which is the last column, without preconditioning."""
        return solution[:, :-1] @ self._weight_basis.T, solution[:, -1] * self._bias_basis

    def _make_zero_solution(self) -> Tensor:
        return self.inputs.new_zeros(self.class_count, self.inputs.shape[1] + 1)

    def _count_classes(self, rows: Tensor | slice = ALL_ROWS) -> Tensor:
        """Return the total weight of `rows` per class, clamped to at least 1."""
        # A weighted bincount has no deterministic CUDA kernel.
        labels, weights = self.labels[rows].cpu(), self.sample_weights[rows].flatten().cpu()
        return labels.bincount(weights.double(), self.class_count).clamp(min=1).to(self.inputs)
