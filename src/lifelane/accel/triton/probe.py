"""A minimal Triton kernel, launched to verify the toolchain."""

# Triton parses a kernel's annotations, and accepts only its own types.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl


@triton.jit
def _store_one(output):
    tl.store(output, 1.0)


def launch_probe(device: str) -> float:
    """Return the value that the kernel stored, after waiting for it."""
    output = torch.zeros(1, device=device)
    _store_one[(1,)](output, enable_fp_fusion=True)
    return output.item()
