"""Functional convolution helpers that take a layer's settings but another weight tensor."""

import torch
from torch import Tensor, nn

INPUT, WEIGHT, BIAS = range(3)  # the output indices of aten.convolution_backward


def get_geometry(conv: nn.Conv2d) -> tuple:
    """Return the stride, padding, dilation and groups of `conv`, in the order of `F.conv2d`."""
    return conv.stride, conv.padding, conv.dilation, conv.groups


def can_bypass_autograd(conv: nn.Conv2d) -> bool:
    """Return whether `conv.weight.grad` may be set directly, which pruning and hooks prevent."""
    weight = conv.weight
    return weight.is_leaf and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def compute_gradient(
    operand: int, conv: nn.Conv2d, grad_output: Tensor, x: Tensor, weight: Tensor
) -> Tensor:
    """Return a convolution's gradient with respect to `operand`, which is INPUT or WEIGHT."""
    transposed, output_padding = False, (0, 0)
    geometry = (conv.stride, conv.padding, conv.dilation, transposed, output_padding, conv.groups)
    output_mask = [operand == index for index in (INPUT, WEIGHT, BIAS)]
    backward = torch.ops.aten.convolution_backward
    return backward(grad_output, x, weight, None, *geometry, output_mask)[operand]
