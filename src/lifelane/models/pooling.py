"""The `multilayer` features: patch tokens of several depths, pooled over the object's box."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

DEPTH_FRACTIONS = (2 / 3, 5 / 6, 1)  # of the blocks: the 8th, 10th and 12th of 12
# The factors of log aspect, its square and log size. On road users each term then has a standard
# deviation of about 0.15, beside feature blocks of unit length.
SHAPE_FACTORS = (0.25, 0.25, 0.19)


def list_output_depths(block_count: int) -> list[int]:
    """Return the numbers of the blocks, from 1, whose tokens are pooled."""
    return [math.ceil(block_count * fraction) for fraction in DEPTH_FRACTIONS]


def compute_patch_weights(geometry: Tensor, grid_size: int) -> Tensor:
    """Return the share of each box that lies in each patch, of shape (N, grid_size**2)."""
    edges = torch.arange(grid_size + 1, device=geometry.device) / grid_size - 0.5
    half_sides = geometry[:, :2, None] / 2
    clipped_edges = torch.minimum(torch.maximum(edges, -half_sides), half_sides)
    shares = (clipped_edges[..., 1:] - clipped_edges[..., :-1]) / (2 * half_sides)
    return (shares[:, 1, :, None] * shares[:, 0, None, :]).flatten(1)


def pool_over_boxes(output: Tensor, geometry: Tensor, prefix_tokens: int) -> Tensor:
    """Return normalized blocks, followed by three values that describe each box's shape.

    The class token describes the whole crop, so its length is the fraction that the box covers.

    Args:
        output: A backbone's output. Tokens (N, tokens, D) or (N, depths, tokens, D) give the last
            class token and each depth's mean patch within the box. (N, D) is one block.
        geometry: (N, 4), with the fields of `BoxGeometry`.
        prefix_tokens: The number of tokens before the patches.
    """
    if output.ndim == 2:
        blocks = [F.normalize(output)]
    else:
        tokens = output if output.ndim == 4 else output[:, None]
        patches = tokens[:, :, prefix_tokens:]
        weights = compute_patch_weights(geometry, math.isqrt(patches.shape[2]))
        box_means = F.normalize((weights[:, None, :, None] * patches).sum(2), dim=2)
        coverage = geometry[:, :1] * geometry[:, 1:2]
        blocks = [coverage * F.normalize(tokens[:, -1, 0]), box_means.flatten(1)]
    log_aspect, log_size = geometry[:, 2], geometry[:, 3]
    terms = (log_aspect, log_aspect * log_aspect, log_size)
    shape = [factor * term for factor, term in zip(SHAPE_FACTORS, terms, strict=True)]
    return torch.cat([*blocks, torch.stack(shape, 1)], 1)
