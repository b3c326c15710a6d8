"""Kernels for the CPU and the GPU, the specialiser that compiles the latter, and the host adapters."""
