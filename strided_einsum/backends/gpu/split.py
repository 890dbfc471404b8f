"""Launches the GEMM that splits float32 into float16 parts. It takes the vendor's arguments."""

from __future__ import annotations

from typing import Any

import torch
from strided_einsum_kernels.gpu import split as kernels
from triton.tools.tensor_descriptor import TensorDescriptor

from .errors import describe
from .fallback import warn

#: Why the kernels have failed in this process, if they have.
_failures: list[str] = []
_SIDE, _TILE, _WORDS = kernels.SIDE.value, kernels.TILE.value, kernels.WORDS.value


def multiply(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, adds: bool) -> None:
    """`c = a @ b`, or `c += a @ b`, on batches of matrices. `a` and `b` may be lazy conjugates."""
    if not _failures:
        try:
            return _multiply(a, b, c, adds)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _failures.append(cause := f"the split GEMM cannot be used ({describe(error)})")
            warn(cause, str(c.device), "the vendor's products")
    torch.baddbmm(c := c.detach(), a.detach(), b.detach(), beta=int(adds), out=c)


def _multiply(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, adds: bool) -> None:
    """Every kernel is compiled before `c` is written."""
    if c.stride(1) < c.stride(2):
        a, b, c = b.mT, a.mT, c.mT
    parts, (batch, m, n) = 1 + c.is_complex(), c.shape
    depth, down, across = a.shape[2] * parts, -(-m // _TILE), -(-n * parts // _TILE)
    kinds = (kernels.PARTS.value, kernels.BLOCKS.value) if parts == 2 else (kernels.REAL.value,) * 2
    (first, how_a), (second, how_b) = _matrix(a, kinds[0]), _matrix(b.mT, kinds[1])
    planes = [
        *_planes(first, how_a, batch, down * _TILE, depth),
        *_planes(second, how_b, batch, across * _TILE, depth),
    ]
    target = _reals(c), m, n * parts, *[stride * parts for stride in c.stride()]
    redo = torch.empty(tiles := batch * down * across, dtype=torch.int32, device=c.device)
    shared = target, redo, down, across, depth
    exactly = first, second, *shared, how_a, how_b, parts, adds
    kernels.exact[(0,)](*exactly)
    kernels.product[(tiles,)](*planes, *shared, parts, adds, num_warps=8, num_stages=3)
    kernels.exact[(4 * tiles,)](*exactly)


def _reals(x: torch.Tensor) -> torch.Tensor:
    x = x.detach()
    return torch.view_as_real(x.conj() if x.is_conj() else x) if x.is_complex() else x


def _matrix(x: torch.Tensor, kind: int) -> tuple[tuple[Any, ...], int]:
    """A matrix of [batch, line, k] as the kernels take it, and the number for how to read it."""
    lines = x.shape[1] * (1 + (kind == kernels.BLOCKS.value))
    strides = [stride * (1 + x.is_complex()) for stride in x.stride()]
    return (_reals(x), lines, *strides), kind + 3 * x.is_conj() + 6 * (strides[1] < strides[2])


def _planes(matrix: Any, how: int, batch: int, padded: int, depth: int) -> tuple[Any, ...]:
    lines, blocks, device = batch * padded, -(-depth // _SIDE), matrix[0].device
    words = torch.zeros(lines * _WORDS, dtype=torch.int32, device=device)
    planes = torch.empty(2, lines, blocks * _SIDE, dtype=torch.float16, device=device).unbind()
    programs = (lines // _SIDE * blocks,)
    kernels.measure[programs](matrix, words, padded, depth, how)
    kernels.split[programs](matrix, words, *planes, padded, depth, how)
    return words, *[TensorDescriptor.from_tensor(x, [_TILE, _SIDE]) for x in planes]
