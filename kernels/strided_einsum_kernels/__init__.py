"""The kernels of strided-einsum: arrays and integers in, no knowledge of equations."""
