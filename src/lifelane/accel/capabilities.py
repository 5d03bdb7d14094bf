"""Runtime probes of CUDA and Triton. A failed probe selects a slower path and logs the cause."""

import logging
import warnings
from functools import cache
from pathlib import Path

import torch

from lifelane.common.errors import summarize_error

NO_GPU_ERROR = "torch finds no GPU"
NVIDIA_DEVICE_FILE = Path("/dev/nvidiactl")
MIN_TRITON_CAPABILITY = (8, 0)  # the kernels use bfloat16


@cache
def log_fallback(message: str) -> None:
    """Log `message` once per process. Without a logging configuration it goes to stderr."""
    logging.getLogger("lifelane").warning(message)


@cache
def find_cuda_error() -> str | None:
    """Return why CUDA is unusable, or None if a kernel runs on the current GPU."""
    # torch reports an old driver, and an unsupported architecture, as warnings.
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            if torch.cuda.is_available():
                torch.ones(1, device="cuda").item()
                return None
        except RuntimeError as error:
            if "out of memory" in str(error):  # this must not cause a fallback to the CPU
                raise
            return f"this build of torch cannot run on the GPU ({summarize_error(error)})"
    if caught_warnings:
        cause = summarize_error(Warning(caught_warnings[0].message))
        return f"CUDA failed to initialize ({cause})"
    if NVIDIA_DEVICE_FILE.exists():
        if torch.version.cuda is None:
            return "this build of torch has no CUDA support"
        return "the NVIDIA driver exposes no GPU (check CUDA_VISIBLE_DEVICES)"
    return NO_GPU_ERROR


def can_run_triton(device: torch.device) -> bool:
    """Return whether lifelane's Triton kernels can run on `device`."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= MIN_TRITON_CAPABILITY
        and _can_launch_kernel()
    )


@cache
def _can_launch_kernel() -> bool:
    """Compile and run one kernel, which needs Triton, a C compiler and Python's headers."""
    try:
        from lifelane.accel.triton.probe import launch_probe

        launch_probe("cuda")
    except Exception as error:  # the import, the compiler and the driver raise different types
        log_fallback(
            "Using torch's slower kernels, because Triton failed "
            f"({summarize_error(error)}). Triton needs a C compiler and Python.h."
        )
        return False
    return True
