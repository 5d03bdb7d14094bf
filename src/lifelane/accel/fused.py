"""ResNet training on a GPU with fused kernels, and weight gradients off the critical path."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.capabilities import can_run_triton
from lifelane.accel.convolution import (
    INPUT,
    WEIGHT,
    can_bypass_autograd,
    compute_gradient,
    get_geometry,
)
from lifelane.accel.device import get_cuda_stream
from lifelane.accel.resnet import ResNetUnits, has_triton_kernel, is_standard_resnet

SIDE_STREAM_NAMES = ("side 1", "side 2")


def can_fuse_backbone(backbone: nn.Module, dtype: torch.dtype) -> bool:
    """Return whether `FusedResNet` can train `backbone` in `dtype` on its current device."""
    device = next(backbone.parameters()).device
    return (
        dtype == torch.bfloat16
        and can_run_triton(device)
        and is_standard_resnet(backbone)
        and all(can_bypass_autograd(conv) for conv, _ in ResNetUnits(backbone).list_units())
    )


def _dispatch_gradient(
    operand: int, conv: nn.Conv2d, grad_output: Tensor, x: Tensor, weight: Tensor
) -> Tensor:
    """Return the result of `compute_gradient`, using the Triton kernel if there is one."""
    from lifelane.accel.triton.convolution import compute_weight_gradient, convolve_3x3

    if not has_triton_kernel(conv, x):
        return compute_gradient(operand, conv, grad_output, x, weight)
    if operand == WEIGHT:
        return compute_weight_gradient(x, grad_output)
    return convolve_3x3(grad_output, weight, transposed=True)


class _FusedUnit(torch.autograd.Function):
    """Convolution, BatchNorm, shortcut addition and ReLU as one autograd node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shortcut: Tensor | None, *arguments: Any) -> Tensor:
        from lifelane.accel.triton.batch_norm import apply_batch_norm
        from lifelane.accel.triton.convolution import convolve_3x3

        # gamma and beta are arguments only so that autograd accumulates their gradients.
        _gamma, _beta, resnet, conv, norm, relu = arguments
        weight = resnet.cast_weights[conv]
        if has_triton_kernel(conv, x):
            y = convolve_3x3(x, weight)
        else:
            y = F.conv2d(x, weight, None, *get_geometry(conv))
        y = y.contiguous(memory_format=torch.channels_last)
        output, stats = apply_batch_norm(y, norm, shortcut, relu)
        ctx.save_for_backward(x, y, output, stats)
        ctx.unit = (resnet, conv, shortcut is not None, relu)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        from lifelane.accel.triton.batch_norm import compute_batch_norm_gradients

        x, y, output, stats = ctx.saved_tensors
        resnet, conv, has_shortcut, relu = ctx.unit
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        grad_y, grad_shortcut, grad_gamma, grad_beta = compute_batch_norm_gradients(
            grad_output, y, output, stats, has_shortcut, relu
        )
        resnet.launch_weight_gradient(conv, grad_y, x)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = _dispatch_gradient(INPUT, conv, grad_y, x, resnet.cast_weights[conv])
        return grad_x, grad_shortcut, grad_gamma, grad_beta, None, None, None, None


class FusedResNet:
    """A ResNet's bfloat16 training pass. Call `collect_weight_gradients` after `backward`."""

    def __init__(self, backbone: nn.Module) -> None:
        self._resnet = ResNetUnits(backbone)
        self.cast_weights = {
            conv: torch.empty_like(conv.weight, dtype=torch.bfloat16)
            for conv, _ in self._resnet.list_units()
        }
        self._gradients: dict[nn.Conv2d, Tensor] = {}
        # The side streams' inputs, referenced so that the main stream cannot reuse their memory.
        self._pending_inputs: list[tuple[Tensor, Tensor]] = []

    def __call__(self, images: Tensor) -> Tensor:
        self._gradients, self._pending_inputs = {}, []  # a failed capture leaves stale entries
        with torch.no_grad():  # one kernel casts all layers; autocast launches one per layer
            weights = [conv.weight for conv in self.cast_weights]
            torch.foreach.copy_(list(self.cast_weights.values()), weights)
        return self._resnet.compute_features(images.bfloat16(), self._run_unit)

    def _run_unit(
        self, conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor, shortcut: Tensor | None, relu: bool
    ) -> Tensor:
        return _FusedUnit.apply(x, shortcut, norm.weight, norm.bias, self, conv, norm, relu)

    def launch_weight_gradient(self, conv: nn.Conv2d, grad_output: Tensor, x: Tensor) -> None:
        """Compute the weight gradient of `conv` on a side stream. Only the optimizer needs it."""
        stream_index = len(self._pending_inputs) % len(SIDE_STREAM_NAMES)
        side_stream = get_cuda_stream(SIDE_STREAM_NAMES[stream_index])
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            weight = self.cast_weights[conv]
            self._gradients[conv] = _dispatch_gradient(WEIGHT, conv, grad_output, x, weight)
        self._pending_inputs.append((grad_output, x))

    def collect_weight_gradients(self) -> None:
        """Wait for the side streams, and set each convolution's `weight.grad` in float32."""
        for name in SIDE_STREAM_NAMES:
            torch.cuda.current_stream().wait_stream(get_cuda_stream(name))
        bfloat16_gradients, float32_gradients = [], []
        for conv, gradient in self._gradients.items():
            if gradient.dtype == torch.bfloat16:
                conv.weight.grad = torch.empty_like(conv.weight)
                bfloat16_gradients.append(gradient)
                float32_gradients.append(conv.weight.grad)
            else:
                conv.weight.grad = gradient
        torch.foreach.copy_(float32_gradients, bfloat16_gradients)
        self._gradients.clear()
        self._pending_inputs.clear()
