"""CPU kernels, emitted as LLVM IR for the host and driven by tables of byte offsets."""
