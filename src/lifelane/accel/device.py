"""Device selection and setup, CUDA streams, data transfer, and device errors."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import version
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from lifelane.accel.capabilities import NO_GPU_ERROR, can_run_triton, find_cuda_error, log_fallback
from lifelane.accel.cpu.allocator import retain_freed_memory
from lifelane.accel.cpu.convolution import replace_convolutions
from lifelane.accel.cpu.threads import start_load_monitor
from lifelane.accel.params import DeviceName, PrecisionName
from lifelane.accel.precision import select_precision
from lifelane.common.errors import LifelaneError
from lifelane.common.names import format_count

NUMERIC_LIBRARIES = ("torch", "timm", "numpy", "pillow")
DEVICE_NAMES = get_args(DeviceName)
OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "bad_alloc")
_thread_streams = threading.local()


@contextmanager
def translate_torch_errors() -> Iterator[None]:
    """Re-raise out-of-memory and nondeterminism errors as LifelaneError, with the remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = str(error)
        if isinstance(error, MemoryError) or any(part in text for part in OUT_OF_MEMORY_MESSAGES):
            raise LifelaneError(
                "the device ran out of memory. Reduce train.batch_size, model.input_size, "
                "runtime.resident_mb or the method's `memory` option."
            ) from None
        if "does not have a deterministic implementation" in text:
            raise LifelaneError(
                f"parameter model.backbone: the operator {text.split()[0]} has no deterministic "
                "GPU implementation. Use another backbone, or set device to 'cpu'."
            ) from None
        raise


@translate_torch_errors()
def select_device(name: str) -> torch.device:
    """Return the device that the `device` parameter selects. CUDA is made deterministic.

    Raises:
        LifelaneError: If `name` is unknown, or is "cuda" while CUDA is unusable.
    """
    if name not in DEVICE_NAMES:
        raise LifelaneError(f"parameter device is {name!r}. Use one of {', '.join(DEVICE_NAMES)}.")
    if name == "cpu":
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if error := find_cuda_error():
        if name == "cuda":
            raise LifelaneError(f"parameter device is 'cuda', but {error}. Use 'auto' or 'cpu'.")
        if error != NO_GPU_ERROR:
            log_fallback(f"Using the CPU, because {error}.")
        return torch.device("cpu")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    return torch.device("cuda")


def describe_environment(device: torch.device, precision: PrecisionName) -> dict[str, str]:
    """Return the hardware settings and library versions that can change a numerical result."""
    threads = format_count(torch.get_num_threads(), "thread")
    cpu = f"cpu, {torch.backends.cpu.get_cpu_capability()}, {threads}"
    dtypes = select_precision(precision, device)
    packages = (
        (*NUMERIC_LIBRARIES, "onnxruntime") if dtypes.has_int8_features else NUMERIC_LIBRARIES
    )
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else cpu,
        "precision": str(dtypes),
        "kernels": "triton" if can_run_triton(device) else "torch",
        **{package: version(package) for package in packages},
    }


def move_model_to_device(model: nn.Module, device: torch.device, precision: PrecisionName) -> None:
    """Move `model` to `device` in place, with the fastest memory format and layers for it."""
    if device.type == "cuda" or select_precision(precision, device).compute_dtype == torch.bfloat16:
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        replace_convolutions(model)
        retain_freed_memory()
        start_load_monitor()


def get_cuda_stream(name: str) -> torch.cuda.Stream:
    """Return the calling thread's stream called `name`. The "step" stream has high priority.

    Streams are reused, because torch allocates them round-robin from a pool of only 32.
    """
    streams = vars(_thread_streams)
    if name not in streams:
        streams[name] = torch.cuda.Stream(priority=-1 if name == "step" else 0)
    return streams[name]


def use_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
    """Return a context manager that makes `stream` current, or does nothing if it is None."""
    # torch.cuda.stream(None) is also a no-op, but raises on macOS.
    return nullcontext() if stream is None else torch.cuda.stream(stream)


def synchronize_current_stream(device: torch.device) -> None:
    """Block until `device` has finished the work queued on the calling thread's current stream."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without blocking. On a CPU they share memory."""
    return torch.from_numpy(array).to(device, non_blocking=True)


class AsyncHostCopy:
    """A non-blocking copy of a tensor from its device to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_tensor = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def is_complete(self) -> bool:
        return self._event is None or self._event.query()

    def to_numpy(self) -> np.ndarray:
        """Wait for the copy to complete and return it."""
        if self._event is not None:
            self._event.synchronize()
        return self._host_tensor.numpy()
