"""3x3 convolutions with 16 or 32 channels, for which cuDNN's tiles are too wide.

In channels-last layout a pixel and its left and right neighbors are contiguous, so a convolution
is three matrix multiplications, one for each row of the filter.
"""

# Triton parses a kernel's annotations, and accepts only its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 128  # pixels that a program processes at once
PARTIAL_SUM_SIZE = 4096  # partial sums of a weight gradient, multiplied by its channel count


@triton.jit
def _load_window(
    x, pixel, row, pixel_count, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr
):
    """Load the three pixels under filter row `row` for each `pixel`, zero-padded to four."""
    k = tl.arange(0, 4 * C)[None, :]
    y, column = pixel // WIDTH % HEIGHT + row - 1, pixel % WIDTH + k // C - 1
    mask = (pixel < pixel_count) & (y >= 0) & (y < HEIGHT) & (column >= 0) & (column < WIDTH)
    return tl.load(x + (pixel + (row - 1) * WIDTH - 1) * C + k, mask & (k < 3 * C), 0.0)


@triton.jit(do_not_specialize=["pixel_count"])
def _convolve_block(
    x, weight, bias, shortcut, output, pixel_count, TRANSPOSED: tl.constexpr, RELU: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pixel = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    k, channel = tl.arange(0, 4 * C)[:, None], tl.arange(0, C)[None, :]
    y = tl.zeros((BLOCK, C), tl.float32)
    for row in tl.static_range(3):
        if TRANSPOSED:  # rotate the filter by 180 degrees, and swap its input and output channels
            offsets = (k % C * 9 + 8 - row * 3 - k // C) * C + channel
        else:
            offsets = (channel * 9 + row * 3) * C + k
        window = _load_window(x, pixel, row, pixel_count, HEIGHT, WIDTH, C)
        y = tl.dot(window, tl.load(weight + offsets, k < 3 * C, 0.0), y)
    if bias is not None:
        y += tl.load(bias + channel)
    if shortcut is not None:
        y += tl.load(shortcut + pixel * C + channel, pixel < pixel_count, 0.0)
    if RELU:
        y = tl.where(y < 0, 0.0, y)
    tl.store(output + pixel * C + channel, y, pixel < pixel_count)


@triton.jit(do_not_specialize=["pixel_count"])
def _sum_weight_gradient(
    x, grad_output, sums, pixel_count,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    partition, row = tl.program_id(0), tl.program_id(1)
    k, channel = tl.arange(0, 4 * C)[:, None], tl.arange(0, C)[None, :]
    total = tl.zeros((4 * C, C), tl.float32)
    for start in range(partition * BLOCK, pixel_count, tl.num_programs(0) * BLOCK):
        pixel = (start + tl.arange(0, BLOCK))[:, None]
        window = _load_window(x, pixel, row, pixel_count, HEIGHT, WIDTH, C)
        gradient = tl.load(grad_output + pixel * C + channel, pixel < pixel_count, 0.0)
        total = tl.dot(tl.trans(window), gradient, total)
    tl.store(sums + ((partition * C + channel) * 9 + row * 3) * C + k, total, k < 3 * C)


def _get_kernel_arguments(x: Tensor) -> dict[str, int]:
    batch_size, channels, height, width = x.shape
    constants = {"HEIGHT": height, "WIDTH": width, "C": channels, "BLOCK": BLOCK_SIZE}
    return {"pixel_count": batch_size * height * width, "enable_fp_fusion": True, **constants}


def convolve_3x3(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    shortcut: Tensor | None = None,
    relu: bool = False,
    transposed: bool = False,
) -> Tensor:
    """Convolve the channels-last tensor `x`, add `bias` and `shortcut`, and optionally apply ReLU.

    With `transposed`, `x` is the gradient of the output and the result is that of the input.
    """
    output, arguments = torch.empty_like(x), _get_kernel_arguments(x)
    _convolve_block[(triton.cdiv(arguments["pixel_count"], BLOCK_SIZE),)](
        x, weight, bias, shortcut, output, TRANSPOSED=transposed, RELU=relu, **arguments
    )
    return output


def compute_weight_gradient(x: Tensor, grad_output: Tensor) -> Tensor:
    """Return the float32 weight gradient of `convolve_3x3` for the input `x`."""
    channels = x.shape[1]
    partition_count = PARTIAL_SUM_SIZE // channels
    sums = x.new_empty((partition_count, channels, 3, 3, channels), dtype=torch.float32)
    _sum_weight_gradient[(partition_count, 3)](x, grad_output, sums, **_get_kernel_arguments(x))
    return sums.sum(0).permute(0, 3, 1, 2)
