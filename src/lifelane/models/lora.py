"""Low-rank adaptation (LoRA; Hu et al. 2021) of a transformer's linear layers."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lifelane.common.errors import LifelaneError
from lifelane.models.params import ResolvedModelConfig

RANK = 8
LAYER_SUFFIXES = (".attn.qkv", ".mlp.fc2")


def find_lora_layers(backbone: nn.Module) -> list[nn.Linear]:
    """Return the layers that are adapted. A convolutional network has none."""
    return [
        layer
        for name, layer in backbone.named_modules()
        if name.endswith(LAYER_SUFFIXES) and type(layer) is nn.Linear
    ]


def validate_adaptation(backbone: nn.Module, config: ResolvedModelConfig) -> None:
    """Reject a number in `model.adapt_samples` if `backbone` has no layer to adapt."""
    if config.adapt_samples not in (0, "auto") and not find_lora_layers(backbone):
        raise LifelaneError(
            f"parameter model.adapt_samples is {config.adapt_samples}, but {config.backbone} has "
            "no transformer blocks to adapt. Set it to 0, or choose a vision transformer."
        )


def attach_lora(backbone: nn.Module, rng: np.random.Generator) -> list[Tensor]:
    """Freeze `backbone`, and add `input @ down.T @ up.T` to the output of each adapted layer.

    Unlike a parametrization of the weight, a hook needs no gradient of the full matrix.

    Returns:
        The trainable factors: `down` and `up` of each layer in turn. Every `up` starts at zero.
    """
    backbone.requires_grad_(False)
    factors: list[Tensor] = []
    for layer in find_lora_layers(backbone):
        initial_values = rng.normal(0, layer.in_features**-0.5, (RANK, layer.in_features))
        down = nn.Parameter(layer.weight.new_tensor(initial_values))
        up = nn.Parameter(layer.weight.new_zeros(layer.out_features, RANK))
        layer.register_forward_hook(partial(_add_update, down, up))
        factors += [down, up]
    return factors


def _add_update(
    down: Tensor, up: Tensor, _layer: nn.Module, inputs: tuple, output: Tensor
) -> Tensor:
    return output + F.linear(F.linear(inputs[0], down), up)


def pack_factors(factors: list[Tensor]) -> Tensor:
    """Return the result of `attach_lora` as one float16 vector on the CPU."""
    return nn.utils.parameters_to_vector(factors).detach().half().cpu()


@torch.no_grad()
def merge_lora(backbone: nn.Module, packed_factors: Tensor) -> None:
    """Add the updates to the weights of `backbone`, with the same result on every device."""
    layers = find_lora_layers(backbone)
    sizes = [RANK * size for layer in layers for size in (layer.in_features, layer.out_features)]
    factors = packed_factors.to(layers[0].weight).split(sizes)
    for layer, down, up in zip(layers, factors[::2], factors[1::2], strict=True):
        # A product of float16 values is exact in float32, and the sums have a fixed order.
        for column, row in zip(up.view(-1, RANK).T, down.view(RANK, -1), strict=True):
            layer.weight.add_(column[:, None] * row)
