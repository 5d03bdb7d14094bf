"""Deferred weight gradients for bfloat16 convolutions on a CPU.

oneDNN's threads busy-wait on each other while they compute such a gradient, regardless of the
OpenMP settings, which makes it twenty times slower on a loaded machine. Here each gradient is
computed by a single thread, after the backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.convolution import INPUT, WEIGHT, compute_gradient, get_geometry
from lifelane.accel.cpu.threads import get_worker_pool


class GradientTask(NamedTuple):
    """The arguments of `compute_gradient` for one convolution."""

    conv: nn.Conv2d
    grad_output: Tensor
    x: Tensor
    weight: Tensor  # in bfloat16


_deferred_tasks: ContextVar[list[GradientTask] | None] = ContextVar("deferred_tasks", default=None)


@contextmanager
def defer_weight_gradients() -> Iterator[None]:
    """Compute the convolution weight gradients of the enclosed backward pass on exit.

    A backward pass through the same graph outside this context computes them immediately.
    """
    tasks: list[GradientTask] = []
    token = _deferred_tasks.set(tasks)
    try:
        yield
    finally:
        _deferred_tasks.reset(token)
    gradients = get_worker_pool().map(_compute_weight_gradient, tasks, chunksize=1) if tasks else []
    for task, gradient in zip(tasks, gradients, strict=True):
        weight = task.conv.weight
        weight.grad = gradient if weight.grad is None else weight.grad + gradient


@torch.no_grad()
def _compute_weight_gradient(task: GradientTask) -> Tensor:
    return torch.empty_like(task.conv.weight).copy_(compute_gradient(WEIGHT, *task))


class DeferrableConvolution(torch.autograd.Function):
    """A convolution without bias. `weight` is `conv.weight` cast to another dtype."""

    @staticmethod
    def forward(ctx: Any, conv: nn.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
        ctx.conv = conv
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, None, *get_geometry(conv))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        task = GradientTask(ctx.conv, grad_output, *ctx.saved_tensors)
        grad_x = compute_gradient(INPUT, *task) if task.x.requires_grad else None
        if (tasks := _deferred_tasks.get()) is None:
            return None, grad_x, compute_gradient(WEIGHT, *task)
        tasks.append(task)
        return None, grad_x, None
