"""Fused BatchNorm, shortcut addition and ReLU, in two kernels per forward or backward pass.

A channels-last tensor is a matrix with one column per channel. The first kernel reduces tiles of
rows to a few partial sums. The second adds those up and applies the elementwise operations. There
are no atomics and no autotuning, so the results are deterministic.

`stats` has four rows: the mean, the inverse standard deviation, and the applied scale and shift.
"""

# Triton parses a kernel's annotations, and accepts only its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

TILE_SIZE = 4096  # elements that a program holds at once
MAX_TILE_COLUMNS = 64  # one cache line of bfloat16
MAX_PARTIAL_SUMS = 2048  # the number that one program can add up quickly
PROGRAM_COUNT = 256  # enough to occupy a large GPU
# Without specialization on these arguments, layers share compiled kernels.
jit_kernel = triton.jit(do_not_specialize=["row_count", "partitions"])


@triton.jit
def _get_columns(width, COLS: tl.constexpr):
    """Return this program's column indices and their bounds mask."""
    column = tl.program_id(1) * COLS + tl.arange(0, COLS)
    return column, column < width


@triton.jit
def _locate_tile(block, row_count, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """Return the element offsets of the tile in row block `block`, and their bounds mask."""
    row = tl.arange(0, ROWS)[:, None]
    column, column_mask = _get_columns(width, COLS)
    mask = (row < row_count - block * ROWS) & column_mask[None, :]
    return block.to(tl.int64) * ROWS * width + (row * width + column[None, :]), mask


@triton.jit
def _store_partial_sums(sums, first, second, width, COLS: tl.constexpr):
    column, column_mask = _get_columns(width, COLS)
    pointers = sums + tl.program_id(0) * 2 * width + column
    tl.store(pointers, tl.sum(first, 0), column_mask)
    tl.store(pointers + width, tl.sum(second, 0), column_mask)


@triton.jit
def _reduce_partial_sums(sums, partitions, width, MAX_PARTITIONS: tl.constexpr, COLS: tl.constexpr):
    column, column_mask = _get_columns(width, COLS)
    partition = tl.arange(0, MAX_PARTITIONS)[:, None]
    pointers = sums + partition * 2 * width + column[None, :]
    mask = (partition < partitions) & column_mask[None, :]
    first, second = tl.load(pointers, mask, 0.0), tl.load(pointers + width, mask, 0.0)
    return tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def _load_stat(stats, index, width, COLS: tl.constexpr):
    column, column_mask = _get_columns(width, COLS)
    return tl.load(stats + index * width + column, column_mask, 0.0)


@jit_kernel
def _sum_moments(x, sums, row_count, width, partitions, ROWS: tl.constexpr, COLS: tl.constexpr):
    total = tl.zeros((ROWS, COLS), tl.float32)
    square_sum = tl.zeros((ROWS, COLS), tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(row_count, ROWS), partitions, num_stages=3):
        offsets, mask = _locate_tile(tl.cast(block, tl.int32), row_count, width, ROWS, COLS)
        value = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        total += value
        square_sum += value * value
    _store_partial_sums(sums, total, square_sum, width, COLS)


@jit_kernel
def _normalize_tile(
    x, shortcut, output, sums, stats, gamma, beta, running_mean, running_var, momentum, eps,
    row_count, width, partitions, RELU: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, MAX_PARTITIONS: tl.constexpr,
):  # fmt: skip
    column, column_mask = _get_columns(width, COLS)
    offsets, mask = _locate_tile(tl.program_id(0), row_count, width, ROWS, COLS)
    # All loads precede the reduction, so that their latencies overlap.
    value = tl.load(x + offsets, mask, 0.0)
    if shortcut is not None:
        shortcut_value = tl.load(shortcut + offsets, mask, 0.0)
    scale = tl.load(gamma + column, column_mask, 0.0)
    shift = tl.load(beta + column, column_mask, 0.0)
    update_mask = column < tl.where(tl.program_id(0) == 0, width, 0)
    old_mean = tl.load(running_mean + column, update_mask, 0.0)
    old_var = tl.load(running_var + column, update_mask, 0.0)
    total, square_sum = _reduce_partial_sums(sums, partitions, width, MAX_PARTITIONS, COLS)
    mean = total / row_count
    variance = tl.maximum(square_sum / row_count - mean * mean, 0.0)
    inverse_std = tl.rsqrt(variance + eps)
    scale *= inverse_std
    shift -= mean * scale
    y = value.to(tl.float32) * scale[None, :] + shift[None, :]
    if shortcut is not None:
        y += shortcut_value.to(tl.float32)
    if RELU:
        y = tl.where(y < 0, 0.0, y)
    tl.store(output + offsets, y, mask)
    if tl.program_id(0) == 0:
        tl.store(stats + column, mean, column_mask)
        tl.store(stats + width + column, inverse_std, column_mask)
        tl.store(stats + 2 * width + column, scale, column_mask)
        tl.store(stats + 3 * width + column, shift, column_mask)
        unbiased_var = variance * row_count / tl.maximum(row_count - 1, 1)
        tl.debug_barrier()  # every warp must read the running statistics before any writes them
        tl.store(running_mean + column, old_mean + momentum * (mean - old_mean), column_mask)
        tl.store(running_var + column, old_var + momentum * (unbiased_var - old_var), column_mask)


@jit_kernel
def _sum_gradients(
    grad_output, x, output, grad_shortcut, sums, stats, row_count, width, partitions,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    mean = _load_stat(stats, 0, width, COLS)[None, :]
    scale = _load_stat(stats, 2, width, COLS)[None, :]
    shift = _load_stat(stats, 3, width, COLS)[None, :]
    total = tl.zeros((ROWS, COLS), tl.float32)
    centered_dot = tl.zeros((ROWS, COLS), tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(row_count, ROWS), partitions, num_stages=3):
        offsets, mask = _locate_tile(tl.cast(block, tl.int32), row_count, width, ROWS, COLS)
        gradient = tl.load(grad_output + offsets, mask, 0.0).to(tl.float32)
        value = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        if grad_shortcut is not None:
            gradient = tl.where(tl.load(output + offsets, mask, 0.0) > 0, gradient, 0.0)
            tl.store(grad_shortcut + offsets, gradient, mask)
        elif RELU:  # without a shortcut, recomputing the output is faster than loading it
            gradient = tl.where(value * scale + shift > 0, gradient, 0.0)
        total += gradient
        centered_dot += gradient * (value - mean)
    _store_partial_sums(sums, total, centered_dot, width, COLS)


@jit_kernel
def _propagate_gradients(
    grad_output, x, grad_x, sums, stats, grad_gamma, grad_beta, row_count, width, partitions,
    RELU: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, MAX_PARTITIONS: tl.constexpr,
):  # fmt: skip
    column, column_mask = _get_columns(width, COLS)
    offsets, mask = _locate_tile(tl.program_id(0), row_count, width, ROWS, COLS)
    gradient, value = tl.load(grad_output + offsets, mask, 0.0), tl.load(x + offsets, mask, 0.0)
    mean, inverse_std = _load_stat(stats, 0, width, COLS), _load_stat(stats, 1, width, COLS)
    scale, shift = _load_stat(stats, 2, width, COLS), _load_stat(stats, 3, width, COLS)
    total, centered_dot = _reduce_partial_sums(sums, partitions, width, MAX_PARTITIONS, COLS)
    gradient, value = gradient.to(tl.float32), value.to(tl.float32)
    if RELU:
        gradient = tl.where(value * scale[None, :] + shift[None, :] > 0, gradient, 0.0)
    slope = centered_dot * inverse_std * inverse_std / row_count
    residual = gradient - (total / row_count)[None, :] - (value - mean[None, :]) * slope[None, :]
    tl.store(grad_x + offsets, residual * scale[None, :], mask)
    if tl.program_id(0) == 0:
        tl.store(grad_gamma + column, centered_dot * inverse_std, column_mask)
        tl.store(grad_beta + column, total, column_mask)


class _LaunchConfig:
    """The grids, keyword arguments and partial sum buffer of the two kernels for the input `x`."""

    def __init__(self, x: Tensor) -> None:
        width = x.shape[1]
        row_count = x.numel() // width
        tile_columns = min(MAX_TILE_COLUMNS, triton.next_power_of_2(width))
        tile_rows, max_partitions = TILE_SIZE // tile_columns, MAX_PARTIAL_SUMS // tile_columns
        row_blocks = triton.cdiv(row_count, tile_rows)
        column_blocks = triton.cdiv(width, tile_columns)
        partitions = min(row_blocks, max_partitions, triton.cdiv(PROGRAM_COUNT, column_blocks))
        self.sums = x.new_empty((partitions, 2, width), dtype=torch.float32)
        self.sum_grid, self.tile_grid = (partitions, column_blocks), (row_blocks, column_blocks)
        self.sum_kwargs = {"row_count": row_count, "width": width, "partitions": partitions}
        self.sum_kwargs |= {"ROWS": tile_rows, "COLS": tile_columns, "enable_fp_fusion": True}
        self.tile_kwargs = self.sum_kwargs | {"MAX_PARTITIONS": max_partitions}


def apply_batch_norm(
    x: Tensor, norm: nn.BatchNorm2d, shortcut: Tensor | None, relu: bool
) -> tuple[Tensor, Tensor]:
    """Return the training-mode output and `stats`, and update the running statistics of `norm`."""
    config, output = _LaunchConfig(x), torch.empty_like(x)
    stats = x.new_empty((4, x.shape[1]), dtype=torch.float32)
    layer = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.momentum, norm.eps)
    _sum_moments[config.sum_grid](x, config.sums, **config.sum_kwargs)
    _normalize_tile[config.tile_grid](
        x, shortcut, output, config.sums, stats, *layer, RELU=relu, **config.tile_kwargs
    )
    return output, stats


def compute_batch_norm_gradients(
    grad_output: Tensor, x: Tensor, output: Tensor, stats: Tensor, has_shortcut: bool, relu: bool
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Return the gradients of `apply_batch_norm` for `x`, the shortcut, gamma and beta."""
    config, grad_x = _LaunchConfig(x), torch.empty_like(x)
    grad_before_relu = torch.empty_like(x) if has_shortcut and relu else None
    _sum_gradients[config.sum_grid](
        grad_output, x, output, grad_before_relu, config.sums, stats, RELU=relu, **config.sum_kwargs
    )
    if grad_before_relu is not None:
        grad_output, relu = grad_before_relu, False
    grad_gamma, grad_beta = torch.empty_like(stats[0]), torch.empty_like(stats[0])
    tensors = (grad_output, x, grad_x, config.sums, stats, grad_gamma, grad_beta)
    _propagate_gradients[config.tile_grid](*tensors, RELU=relu, **config.tile_kwargs)
    return grad_x, grad_output if has_shortcut else None, grad_gamma, grad_beta
