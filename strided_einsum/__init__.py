"""A fast einsum engine for tensor networks."""
