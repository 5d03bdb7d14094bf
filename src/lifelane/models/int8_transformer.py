"""A frozen DINOv2 whose linear layers run in 8-bit integers, in ONNX Runtime on a CPU.

Weights have one scale per output channel. Activations are scaled per image when they are computed,
so no calibration data is needed. The graph is written directly, as tracing it takes 15 seconds.
"""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from lifelane.accel.cpu.onnx_graph import (
    GraphWriter,
    create_session,
)
from lifelane.accel.cpu.threads import get_worker_pool
from lifelane.models.pooling import list_output_depths

RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's fused operators
OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
IR_VERSION = 11  # that of opset 23
MAX_PAIR_SUM = 127  # rounding adds at most 1, and 128 * 255 fits int16


class Int8Transformer(nn.Module):
    """Returns the tokens of `backbone`, a DINOv2 of timm, as `create_backbone` configures it.

    Each image runs alone on one thread, so its result depends on neither the batch nor the
    thread count.
    """

    def __init__(self, backbone: nn.Module, is_multilayer: bool) -> None:
        super().__init__()
        self._session = create_session(_build_model(backbone, is_multilayer), thread_count=1)
        self._is_multilayer = is_multilayer

    def forward(self, images: Tensor) -> Tensor:
        arrays = images.contiguous().numpy()
        keys = [array.tobytes() for array in arrays]
        distinct = dict(zip(keys, arrays, strict=True))  # a batch's padding is computed once
        outputs = get_worker_pool().map(self._compute_tokens, distinct.values(), chunksize=1)
        outputs_by_key = dict(zip(distinct, outputs, strict=True))
        tokens = torch.from_numpy(np.stack([outputs_by_key[key] for key in keys]))
        return tokens if self._is_multilayer else tokens[:, 0]

    def _compute_tokens(self, image: np.ndarray) -> np.ndarray:
        """Return an array of shape (depths, tokens, D)."""
        return self._session.run(None, {"image": image[None]})[0]


def quantize_rows(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values and one scale per row, as fine as every x86 CPU can multiply exactly.

    Without VNNI, the products of two adjacent weights and uint8 activations are added in saturating
    int16. So the positive weights of each pair are limited in their sum, as are the negative ones.
    """
    even, odd = weights[:, ::2], weights[:, 1::2]
    scales = np.maximum(np.abs(even + odd).max(1), np.abs(weights).max(1)) / MAX_PAIR_SUM
    scales = np.where(scales > 0, scales, 1)
    return np.round(weights / scales[:, None]).astype(np.int8), scales


def _build_model(backbone: Any, is_multilayer: bool) -> onnx.ModelProto:
    writer, block_count = GraphWriter(), len(backbone.blocks)
    tokens = [_add_embedding(writer, backbone)]
    for block in backbone.blocks:
        tokens.append(_add_block(writer, block, tokens[-1]))
    depths = list_output_depths(block_count) if is_multilayer else [block_count]
    selected = writer.add_node("Concat", *(tokens[depth] for depth in depths), axis=0)
    output_name = _add_norm(writer, backbone.norm, selected)
    image_shape = (1, 3, *backbone.patch_embed.img_size)
    graph = helper.make_graph(
        writer.nodes,
        "backbone",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, image_shape)],
        [helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None)],
        writer.initializers,
    )
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION)


def _add_embedding(writer: GraphWriter, backbone: Any) -> str:
    """Append the patch embedding, the class token and the positions. They stay in float32."""
    convolution = backbone.patch_embed.proj
    weight, bias = _to_array(convolution.weight), _to_array(convolution.bias)
    grid = writer.add_node("Conv", "image", weight, bias, strides=convolution.stride)
    patches = writer.add_node("Reshape", grid, np.array([1, len(bias), -1]))
    patches = writer.add_node("Transpose", patches, perm=(0, 2, 1))
    tokens = writer.add_node("Concat", _to_array(backbone.cls_token), patches, axis=1)
    return writer.add_node("Add", tokens, _to_array(backbone.pos_embed))


def _add_block(writer: GraphWriter, block: Any, tokens: str) -> str:
    attention, mlp = block.attn, block.mlp
    hidden = _add_linear(writer, attention.qkv, _add_norm(writer, block.norm1, tokens))
    width, head_count = attention.proj.in_features, attention.num_heads
    query_key_value = [
        writer.add_node("Slice", hidden, *np.array([[start], [start + width], [2]]))
        for start in range(0, 3 * width, width)
    ]
    hidden = writer.add_node(
        "Attention", *query_key_value, q_num_heads=head_count, kv_num_heads=head_count
    )
    hidden = _add_linear(writer, attention.proj, hidden, _to_array(block.ls1.gamma))
    tokens = writer.add_node("Add", tokens, hidden)

    hidden = _add_linear(writer, mlp.fc1, _add_norm(writer, block.norm2, tokens))
    hidden = _add_linear(
        writer, mlp.fc2, writer.add_node("Gelu", hidden), _to_array(block.ls2.gamma)
    )
    return writer.add_node("Add", tokens, hidden)


def _add_linear(
    writer: GraphWriter, layer: nn.Linear, tokens: str, layer_scale: np.ndarray | float = 1
) -> str:
    integers, scales = quantize_rows(_to_array(layer.weight))
    return writer.add_node(
        "DynamicQuantizeMatMul",
        tokens,
        integers.T,
        scales * layer_scale,
        "",  # no zero point
        _to_array(layer.bias) * layer_scale,
        domain=RUNTIME_DOMAIN,
    )


def _add_norm(writer: GraphWriter, norm: nn.LayerNorm, tokens: str) -> str:
    weight, bias = _to_array(norm.weight), _to_array(norm.bias)
    return writer.add_node("LayerNormalization", tokens, weight, bias, epsilon=norm.eps)


def _to_array(parameter: Tensor) -> np.ndarray:
    return parameter.detach().numpy()
