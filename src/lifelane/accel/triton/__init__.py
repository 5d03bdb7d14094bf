"""Triton kernels. Import them lazily, since Triton is not installed on every platform."""
