"""Transformer inference on CPUs with bfloat16, using prepacked oneDNN weights."""

from typing import Any

import torch
from timm.layers import Attention, Mlp
from torch import Tensor, nn

TYPICAL_TOKEN_COUNT = 512  # per batch; oneDNN selects the weight layout from it


class PackedLinear(nn.Module):
    """A linear layer with weights in oneDNN's layout, to which nn.Linear converts on every call.

    Args:
        linear: The layer to replace.
        gelu_mode: The `approximate` value of a following nn.GELU to fuse, if any.
    """

    def __init__(self, linear: nn.Linear, gelu_mode: str | None = None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, TYPICAL_TOKEN_COUNT)
        self._bias = linear.bias
        self._post_op: tuple = ("gelu", [], gelu_mode) if gelu_mode else ("none", [], "")

    def forward(self, tokens: Tensor) -> Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        return linear(tokens.bfloat16(), self._weight, self._bias, *self._post_op)


class KeyCentering(nn.Module):
    """Subtracts the mean key. Softmax is invariant to it, and the scores then fit bfloat16."""

    def forward(self, keys: Tensor) -> Tensor:
        return keys - keys.mean(-2, keepdim=True)


def pack_transformer(backbone: nn.Module) -> None:
    """Pack timm's standard attention and MLP layers in place. Their weights must be bfloat16."""
    for layer in list(backbone.modules()):
        if type(layer) is Attention:
            _pack_attention(layer)
        elif type(layer) is Mlp and type(layer.fc1) is nn.Linear and type(layer.act) is nn.GELU:
            _pack_mlp(layer)


def _pack_attention(layer: Any) -> None:
    layer.qkv, layer.proj = PackedLinear(layer.qkv), PackedLinear(layer.proj)
    layer.k_norm = nn.Sequential(layer.k_norm, KeyCentering())
    layer.fused_attn = False  # with centered keys, unfused attention is as accurate, and faster


def _pack_mlp(layer: Any) -> None:
    layer.fc1, layer.act = PackedLinear(layer.fc1, layer.act.approximate), nn.Identity()
    layer.fc2 = PackedLinear(layer.fc2)
