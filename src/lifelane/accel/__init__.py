"""Hardware acceleration: devices, precision, CUDA graphs, fused kernels and Ray."""
