"""The pairs in half precision that torch runs faster than these kernels do in float32."""

from __future__ import annotations

from strided_einsum_kernels.cpu.host import host

from ...network import Network

#: From this m, n and k on, bfloat16 instructions outweigh torch's copies.
_LEAST_SIDE = 64


def torch_is_faster(network: Network, dtype: str) -> bool:
    """True only where torch, too, computes in float32 and rounds once."""
    (left, right), kept = network.terms, set(network.output)
    if not kept >= left ^ right:
        return False
    m, n, k = map(network.size, (left - right, right - left, left - kept))
    if k == 1:
        return min(m, n) == 1
    return dtype == "bfloat16" and min(m, n, k) >= _LEAST_SIDE and "+avx512bf16" in host().features
