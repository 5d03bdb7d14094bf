"""Detection, on a CPU, of code that a CUDA graph could not capture or would replay incorrectly."""

import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lifelane.accel.graphs import WARMUP_STEPS, has_dynamic_shape, list_tensors
from lifelane.common.dependencies import PACKAGE_DIRECTORY
from lifelane.common.errors import LifelaneError
from lifelane.common.project import CUSTOM_METHODS_DIRECTORY

aten = torch.ops.aten
TO_HOST_FUNCTIONS = (Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__)
FROM_HOST_FUNCTIONS = (Tensor.cuda, Tensor.new_tensor, torch.as_tensor, torch.tensor)
FACTORY_FUNCTIONS = (
    torch.arange,
    torch.empty,
    torch.eye,
    torch.full,
    torch.linspace,
    torch.logspace,
    torch.ones,
    torch.tril_indices,
    torch.triu_indices,
    torch.zeros,
)
# Tagged as random, but a CPU selects this operator only for attention without dropout.
CPU_FLASH_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default

# Rule violations. Each text follows the offending source line in an error message.
HOST_READ = "reads a tensor value on the host. Keep it in a tensor, and branch with torch.where"
ERROR_CODE_READ = "reads an error code on the host. Call the `_ex` variant (torch.linalg.inv_ex)"
CLASS_COUNT_READ = "reads a tensor value on the host to count the classes. Pass `num_classes`"
DYNAMIC_SHAPE = "creates a tensor with a data-dependent shape. Multiply by a mask instead"
HOST_TO_DEVICE_COPY = "copies from the host. Create the tensor in advance, or pass it in the batch"
CPU_ALLOCATION = "creates a tensor on the CPU. Pass `device=self.network.device`"
TORCH_RANDOM = "uses torch's random generator. Sample with self.rng in `batches` instead"
VARYING_STEP = (
    "differs between steps, but a CUDA graph replays one recorded step. Pass varying values in the "
    "batch, and update tensors only in place"
)


class TraceEntry(NamedTuple):
    signature: list[object]  # the operator and a description of each argument
    location: str


class GraphRuleChecker:
    """Checks that the steps of a method could be captured in a CUDA graph and replayed."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, list[list[TraceEntry]]] = {}
        self._external_tensors: list[Tensor] = []  # referenced so that no address is reused
        self._is_tracing = False

    @contextmanager
    def trace_step(self, graph_key: Hashable, inputs: Sequence[Tensor]) -> Iterator[None]:
        """Trace the enclosed code, and compare it with the step that would have been captured.

        Args:
            graph_key: Identifies the graph, together with the shapes of `inputs`.
            inputs: The tensors whose addresses may differ between steps.

        Raises:
            LifelaneError: At the first rule violation, naming its source line.
        """
        if self._is_tracing:  # one traced hook calls another
            yield
            return
        tracer = _OperatorTracer(inputs, self._external_tensors)
        self._is_tracing = True
        with _FunctionChecker(tracer), tracer:
            yield
        self._is_tracing = False
        traces = self._traces.setdefault((graph_key, *(tensor.shape for tensor in inputs)), [])
        traces.append(tracer.trace)
        if len(traces) > WARMUP_STEPS + 1:
            for captured, current in zip_longest(traces[WARMUP_STEPS], traces.pop()):
                if not (captured and current and captured.signature == current.signature):
                    raise LifelaneError(f"{(current or captured).location} {VARYING_STEP}.")


def _find_frames(stack: traceback.StackSummary, *directories: Path) -> list[traceback.FrameSummary]:
    """Return the frames whose source file is in one of `directories`, outermost first."""
    return [frame for frame in stack if any(map(Path(frame.filename).is_relative_to, directories))]


def _describe_location() -> str:
    """Return the innermost running line of the method, or else that of an inherited hook."""
    stack = traceback.extract_stack()
    frames = _find_frames(stack, CUSTOM_METHODS_DIRECTORY.absolute(), PACKAGE_DIRECTORY / "methods")
    frame = (frames or _find_frames(stack, PACKAGE_DIRECTORY / "learn"))[-1]
    path = Path(frame.filename)
    display_path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{display_path}, line {frame.lineno}: `{frame.line}`"


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _OperatorTracer(TorchDispatchMode):
    """Checks and records each operator that would launch a kernel on a GPU.

    A tensor is internal if it is an input or a result of the step. Any other tensor is external,
    and must have the same address in every step.
    """

    def __init__(self, inputs: Sequence[Tensor], external_tensors: list[Tensor]) -> None:
        super().__init__()
        self.trace: list[TraceEntry] = []
        self.is_suspended = False
        self._internal_addresses = set(map(_get_storage_address, inputs))
        self._external_tensors = external_tensors
        self._results: list[Tensor] = []  # referenced so that no address is reused

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if not self.is_suspended and (violation := _find_operator_violation(operator, args)):
            raise LifelaneError(f"{_describe_location()} {violation}.")
        result = operator(*args, **(kwargs or {}))
        is_python_scalar = operator is aten.lift_fresh.default  # being converted to a tensor
        operands = [result.tolist()] if is_python_scalar else tree_leaves([args, kwargs])
        if not self.is_suspended:
            signature = [operator, *map(self._describe_operand, operands)]
            self.trace.append(TraceEntry(signature, _describe_location()))
        # A view or an in-place result shares its operand's storage, which may be external.
        operand_addresses = set(map(_get_storage_address, list_tensors(operands)))
        results = list_tensors(result)
        self._internal_addresses |= set(map(_get_storage_address, results)) - operand_addresses
        self._results += results
        return result

    def _describe_operand(self, operand: object) -> object:
        if not isinstance(operand, Tensor):
            return repr(operand)  # so that NaN compares equal to itself
        if _get_storage_address(operand) in self._internal_addresses:
            return operand.shape, None
        self._external_tensors.append(operand)
        return operand.shape, operand.data_ptr()


def _find_operator_violation(operator: Any, args: tuple) -> str | None:
    if has_dynamic_shape(operator, args):
        return DYNAMIC_SHAPE
    if operator is aten.lift_fresh.default:
        return HOST_TO_DEVICE_COPY if args[0].ndim else None
    if operator is aten._linalg_check_errors.default:
        return ERROR_CODE_READ
    if torch.Tag.data_dependent_output in operator.tags:
        return HOST_READ
    if torch.Tag.nondeterministic_seeded in operator.tags and operator is not CPU_FLASH_ATTENTION:
        return TORCH_RANDOM
    return None


def _find_call_violation(function: Callable[..., Any], args: tuple, kwargs: dict) -> str | None:
    strings = [value for value in (*args, *kwargs.values()) if isinstance(value, str)]
    if function in TO_HOST_FUNCTIONS or (function is Tensor.to and "cpu" in strings):
        return HOST_READ
    if function is F.one_hot:
        class_count = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        return CLASS_COUNT_READ if class_count < 0 else None
    if function in FROM_HOST_FUNCTIONS:
        return HOST_TO_DEVICE_COPY
    if function in FACTORY_FUNCTIONS and kwargs.get("device") in (None, "cpu"):
        return CPU_ALLOCATION
    if function is Tensor.__setitem__:
        _, index, value = args
        index_dtypes = [tensor.dtype for tensor in list_tensors(index)]
        if isinstance(value, Tensor):
            return DYNAMIC_SHAPE if torch.bool in index_dtypes else None
        # A GPU assigns a scalar to a slice or a single mask directly, and otherwise copies it.
        return None if index_dtypes in ([], [torch.bool]) else HOST_TO_DEVICE_COPY
    return None


class _FunctionChecker(TorchFunctionMode):
    """Checks the calls that dispatch no operator on a CPU, or other operators than on a GPU."""

    def __init__(self, tracer: _OperatorTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if violation := _find_call_violation(function, args, kwargs):
            raise LifelaneError(f"{_describe_location()} {violation}.")
        # With `num_classes`, one_hot reads the labels only on a CPU, to validate them.
        self._tracer.is_suspended = function is F.one_hot
        try:
            return function(*args, **kwargs)
        finally:
            self._tracer.is_suspended = False
