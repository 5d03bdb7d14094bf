"""Execution of a training step as a CUDA graph or eagerly, with bit-identical results."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lifelane.accel.capabilities import log_fallback
from lifelane.accel.device import get_cuda_stream
from lifelane.common.errors import summarize_error
from lifelane.common.garbage_collection import disable_garbage_collection

aten = torch.ops.aten
INDEXING_OPERATORS = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
COPY_OPERATORS = (aten._to_copy.default, aten.copy_.default)
WARMUP_STEPS = 2  # eager steps per input shape before capture; their updates are kept
# A capture begins by synchronizing the device, which would invalidate a concurrent capture.
_capture_lock = threading.Lock()


class CudaGraphRunner:
    """Captures one CUDA graph for each combination of input shapes, and replays it."""

    def __init__(self) -> None:
        self._call_counts: Counter[Any] = Counter()
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._memory_pool: Any = None
        self._is_capturable = True

    def run_step(self, step: Callable[..., None], *inputs: Tensor) -> None:
        """Run `step(*inputs)` as a CUDA graph, or eagerly if it cannot be captured.

        Args:
            step: Must update tensors only in place, use static shapes, and read no value back.
            inputs: The first tensor determines the device. The others may be on the host.
        """
        device = inputs[0].device
        if device.type != "cuda":
            return step(*inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        self._call_counts[shapes] += 1
        # Detection skips the first step, which accesses the host to fill caches.
        if self._is_capturable and self._call_counts[shapes] == WARMUP_STEPS:
            return self._run_with_detection(step, [tensor.to(device) for tensor in inputs])
        if self._is_capturable and self._call_counts[shapes] == WARMUP_STEPS + 1:
            self._capture_graph(shapes, step, [tensor.to(device, copy=True) for tensor in inputs])
        if shapes not in self._graphs:
            return self._run_eagerly(step, [tensor.to(device) for tensor in inputs])
        graph, static_inputs = self._graphs[shapes]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        return graph.replay()

    def _run_eagerly(self, step: Callable[..., None], inputs: list[Tensor]) -> None:
        # Use the capture stream, so that libraries allocate its workspaces before the capture.
        get_cuda_stream("step").wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(get_cuda_stream("step")):
            step(*inputs)
        torch.cuda.current_stream().wait_stream(get_cuda_stream("step"))

    def _run_with_detection(self, step: Callable[..., None], inputs: list[Tensor]) -> None:
        with HostAccessDetector() as detector:
            self._run_eagerly(step, inputs)
        if detector.cause:
            self._disable_capture(detector.cause)

    def _capture_graph(self, key: object, step: Callable[..., None], inputs: list[Tensor]) -> None:
        """Capture `step`. No kernel runs, so a failed capture leaves the weights unchanged."""
        try:
            graph = torch.cuda.CUDAGraph()
            with (
                _capture_lock,
                disable_garbage_collection(),  # destroying another graph invalidates the capture
                torch.cuda.graph(graph, self._memory_pool, get_cuda_stream("step"), "thread_local"),
            ):
                step(*inputs)
        except RuntimeError as error:
            self._disable_capture(f"the capture failed ({summarize_error(error)})")
        else:
            self._memory_pool, self._graphs[key] = graph.pool(), (graph, inputs)

    def _disable_capture(self, cause: str) -> None:
        self._is_capturable = False
        log_fallback(f"Training without a CUDA graph, which is slower, because {cause}.")


class HostAccessDetector(TorchDispatchMode):
    """Records in `cause` the first host transfer, which a CUDA graph could not capture."""

    def __init__(self) -> None:
        super().__init__()
        self.cause: str | None = None

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.cause = self.cause or _describe_host_access(operator, args, result)
        return result


def _describe_host_access(operator: Any, args: tuple, result: Any) -> str | None:
    tensors = list_tensors([args, result])
    if all(tensor.is_cpu for tensor in tensors):
        return None
    # Other operators receive a zero-dimensional CPU tensor by value, as a kernel argument.
    has_host_tensor = any(t.is_cpu and (t.ndim or operator in COPY_OPERATORS) for t in tensors)
    if has_host_tensor or operator is aten.lift_fresh.default:  # the latter is torch.tensor(...)
        return f"the step copies a tensor between the CPU and the GPU ({operator})"
    if torch.Tag.data_dependent_output in operator.tags or has_dynamic_shape(operator, args):
        return f"the step reads a value back from the GPU ({operator})"
    return None


def has_dynamic_shape(operator: Any, args: tuple) -> bool:
    """Return whether `operator` computes a shape from the values in `args`."""
    if operator not in INDEXING_OPERATORS:
        return torch.Tag.dynamic_output_shape in operator.tags
    is_masked = any(index is not None and index.dtype == torch.bool for index in args[1])
    is_scalar_fill = operator is not aten.index.Tensor and args[2].ndim == 0
    return is_masked and not is_scalar_fill


def list_tensors(tree: Any) -> list[Tensor]:
    """Return the tensors in a nested structure of lists, tuples and dictionaries."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
