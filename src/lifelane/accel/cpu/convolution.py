"""CPU convolutions that select the fastest implementation for the input and weight sizes."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.accel.convolution import can_bypass_autograd, get_geometry
from lifelane.accel.cpu.gradients import DeferrableConvolution

# With fewer input channels per output pixel, gathering patches costs more than a matmul saves.
MIN_MATMUL_CHANNELS_PER_PIXEL = 8


def convolve_on_cpu(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `x` with `weight`, using the stride, padding, dilation and groups of `conv`."""
    if weight.dtype == torch.float32:
        # Channels-last is faster, unless reordering a large weight tensor dominates the cost.
        x = x.contiguous() if weight.numel() > 3 * x.numel() else x
    elif _should_use_matmul(conv, x):
        return _convolve_with_matmul(conv, x, weight, bias)
    elif weight.requires_grad and _can_defer_gradient(conv, bias):
        return DeferrableConvolution.apply(conv, x, weight)
    return F.conv2d(x, weight, bias, *get_geometry(conv))


class CpuConv2d(nn.Conv2d):
    """An nn.Conv2d whose forward pass is `convolve_on_cpu`."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # a branch on sizes would make the batch size static
            return super().forward(x)
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else self.weight.dtype
        return convolve_on_cpu(self, x.to(dtype), self.weight.to(dtype), self.bias)


def replace_convolutions(model: nn.Module) -> None:
    """Convert the zero-padded nn.Conv2d layers of `model` to CpuConv2d, in place."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(_pad_to_stride)
            if type(module) is nn.Conv2d and module.padding_mode == "zeros":
                module.__class__ = CpuConv2d


def _pad_to_stride(conv: nn.Conv2d, inputs: tuple[Tensor]) -> Tensor:
    """Zero-pad an input that is narrower than the stride, which does not change the output.

    oneDNN computes a wrong bfloat16 weight gradient for such an input.
    """
    (x,) = inputs
    padding = conv.stride[1] - x.shape[3]
    return F.pad(x, (0, padding, 0, padding)) if padding > 0 and any(conv.padding) else x


def _can_defer_gradient(conv: nn.Conv2d, bias: Tensor | None) -> bool:
    return bias is None and isinstance(conv.padding, tuple) and can_bypass_autograd(conv)


def _should_use_matmul(conv: nn.Conv2d, x: Tensor) -> bool:
    """Return whether a matmul is faster than oneDNN, which reorders the weights on every call.

    The batch size is ignored, so that an image's output is bit-identical in every batch.
    """
    _, channels, height, width = x.shape
    output_pixel_count = height * width // (conv.stride[0] * conv.stride[1])
    is_supported = conv.groups == 1 and conv.dilation == (1, 1) and isinstance(conv.padding, tuple)
    return is_supported and channels >= MIN_MATMUL_CHANNELS_PER_PIXEL * output_pixel_count


def _convolve_with_matmul(
    conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    batch_size, channels, height, width = x.shape
    indices = _compute_patch_indices(height, width, conv.kernel_size, conv.stride, conv.padding)
    pixels = x.permute(0, 2, 3, 1).reshape(batch_size, height * width, channels)
    if (conv.kernel_size, conv.stride, conv.padding) != ((1, 1), (1, 1), (0, 0)):
        pixels = F.pad(pixels, (0, 0, 0, 1)).index_select(1, indices.flatten())
    patches = pixels.reshape(batch_size, *indices.shape[:2], weight[0].numel())
    return F.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


@cache
@torch.inference_mode(False)
def _compute_patch_indices(
    height: int, width: int, kernel: tuple[int, int], stride: tuple[int, int], pad: tuple[int, int]
) -> Tensor:
    """Return the flat input indices of each output pixel's patch. `height * width` is padding."""
    indices = torch.arange(height * width).view(height, width)
    padded = F.pad(indices, (pad[1], pad[1], pad[0], pad[0]), value=height * width)
    return padded.unfold(0, kernel[0], stride[0]).unfold(1, kernel[1], stride[1]).contiguous()
