"""Triton kernels. Each takes its shapes from a plan in device memory, so it compiles once."""
