"""Records of GPUs and the analytical models of their kernels. Needs neither torch nor Triton."""
