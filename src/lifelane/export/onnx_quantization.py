"""int8 quantization of a classifier's ONNX graph.

- A backbone's linear layers are computed in integers. Activations are scaled per token, so a
  prediction does not depend on the rest of its batch. SmoothQuant (Xiao et al. 2023) first moves
  half of each input channel's magnitude into the weights.
- Convolutions and the OOD detector only store integers, and are computed in float32.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lifelane.accel.cpu.onnx_graph import GraphWriter, create_session
from lifelane.export.onnx_verification import Feed

# x86 CPUs without VNNI add two products of a uint8 and a weight in saturating int16. With this
# limit the sum is at most 2 * 255 * 64 = 32640, so all CPUs compute the same integers.
MAX_WEIGHT = 64
MAX_ACTIVATION = 127
MIN_MAGNITUDE = 1e-6  # prevents division by 0
MIN_WEIGHT_COUNT = 1024  # smaller tensors stay float32


def quantize_model(model: onnx.ModelProto, calibration_batches: list[Feed]) -> None:
    """Quantize `model` in place. `calibration_batches` are typical values of its inputs."""
    graph, writer = model.graph, GraphWriter()
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    weights = {
        node.output[0]: numpy_helper.to_array(tensors[node.input[1]])
        for node in graph.node
        if node.op_type in ("Conv", "MatMul")
        and node.input[1] in tensors
        and np.prod(tensors[node.input[1]].dims) >= MIN_WEIGHT_COUNT
    }
    # A backbone's linear layers have a token axis, and the head's do not.
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    layer_inputs = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "MatMul"
        and node.output[0] in weights
        and weights[node.output[0]].ndim == 2
        and ranks.get(node.input[0], 0) > 2
    }
    magnitudes = _measure_magnitudes(model, set(layer_inputs.values()), calibration_batches)
    for node in graph.node:
        name = node.output[0]
        if name in layer_inputs:
            _add_integer_product(writer, node.input[0], weights[name], magnitudes[node.input[0]])
            writer.nodes[-1].output[0] = name
            continue
        if name in weights:
            dtype, axis = (np.int8, 0) if node.op_type == "Conv" else (np.int16, -1)
            integers, scales = quantize_weights(weights[name], axis, np.iinfo(dtype).max)
            values = writer.add_node("Cast", integers.astype(dtype), to=onnx.TensorProto.FLOAT)
            node.input[1] = writer.add_node("Mul", values, scales)
        writer.nodes.append(node)

    used_names = {name for node in writer.nodes for name in node.input}
    initializers = [tensor for name, tensor in tensors.items() if name in used_names]
    graph.CopyFrom(
        helper.make_graph(
            writer.nodes, graph.name, graph.input, graph.output, initializers + writer.initializers
        )
    )


def quantize_weights(weights: np.ndarray, axis: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return integers from -`limit` to `limit`, and one scale per index of `axis`."""
    other_axes = tuple(np.delete(np.arange(weights.ndim), axis))
    scales = np.abs(weights).max(other_axes, keepdims=True) / limit
    scales = np.where(scales > 0, scales, 1)
    return np.round(weights / scales), scales


def _add_integer_product(
    writer: GraphWriter, input_name: str, weights: np.ndarray, input_magnitudes: np.ndarray
) -> None:
    """Append nodes that approximate `input_name` @ `weights`, in ONNX's QDQ format."""
    weight_magnitudes = np.abs(weights).max(1).clip(MIN_MAGNITUDE)
    smoothing = np.sqrt(weight_magnitudes / input_magnitudes.clip(MIN_MAGNITUDE))
    integers, scales = quantize_weights(weights / smoothing[:, None], 1, MAX_WEIGHT)
    zero_points = np.zeros(weights.shape[1], np.int8)
    dequantized_weights = writer.add_node(
        "DequantizeLinear", integers.astype(np.int8), scales[0], zero_points, axis=1
    )

    tokens = writer.add_node("Mul", input_name, smoothing)
    token_scales = writer.add_node("ReduceMax", writer.add_node("Abs", tokens), np.array([-1]))
    token_scales = writer.add_node("Max", token_scales, np.array(MIN_MAGNITUDE, np.float32))
    tokens = writer.add_node("Div", tokens, token_scales)
    step, zero_point = np.array(1 / MAX_ACTIVATION, np.float32), np.array(128, np.uint8)
    for operator in ("QuantizeLinear", "DequantizeLinear"):
        tokens = writer.add_node(operator, tokens, step, zero_point)
    writer.add_node("Mul", writer.add_node("MatMul", tokens, dequantized_weights), token_scales)


def _measure_magnitudes(
    model: onnx.ModelProto, value_names: set[str], batches: list[Feed]
) -> dict[str, np.ndarray]:
    """Return the maximum absolute value of each channel (the last axis) of `value_names`."""
    if not value_names:
        return {}
    names = sorted(value_names)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = create_session(model)
    del model.graph.output[-len(names) :]
    magnitudes: dict[str, np.ndarray] = {}
    for batch in batches:
        for name, values in zip(names, session.run(names, batch), strict=True):
            batch_magnitudes = np.abs(values).reshape(-1, values.shape[-1]).max(0)
            magnitudes[name] = np.maximum(magnitudes.get(name, 0), batch_magnitudes)
    return magnitudes
