"""Writing ONNX graphs, and running them in ONNX Runtime."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper


class GraphWriter:
    """Collects the nodes and initializers of a graph, and generates their names."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Append a node whose `inputs` are value names or constants, and return its output name.

        The attribute `domain` selects the operator set.
        """
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output_name = f"int8/{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output_name], **attributes))
        return output_name

    def _add_constant(self, value: np.ndarray) -> str:
        name = f"int8/constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(value, name))
        return name


def create_session(
    model: onnx.ModelProto, thread_count: int | None = None
) -> onnxruntime.InferenceSession:
    """Return a CPU session. By default it has torch's thread count."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or torch.get_num_threads()
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
