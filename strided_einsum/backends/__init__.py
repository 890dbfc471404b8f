"""The engines that run a job: compiled CPU kernels, Triton, or the operands' own library."""
