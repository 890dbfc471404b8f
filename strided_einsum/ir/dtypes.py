"""The dtypes that have kernels, by the names that NumPy and torch share."""

from __future__ import annotations

ITEM_BYTES = {
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
HALVES = ("float16", "bfloat16")
LARGEST_ITEM_BYTES = max(ITEM_BYTES.values())
