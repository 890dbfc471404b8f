"""The engines. Each turns a case into a function of the operands; only that function is timed."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import opt_einsum

import strided_einsum as se

from .cases import Case

Contract = Callable[..., Any]


@dataclass(frozen=True)
class Engine:
    """`build(case, operands, out)` returns the call. `applies` rules out cases at no cost.

    The command has no `build`, since it makes its own operands and calls.
    """

    library: str
    build: Callable[[Case, list[Any], Any], Callable[[], Any]] | None
    applies: Callable[[Case], bool] = lambda case: True


# Ours


def _options(case: Case) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if case.path_for == "all" and len(case.instance.shapes) > 2:
        options["optimize"] = case.path
    if case.instance.order != "K":
        options["order"] = case.instance.order
    return options


def _einsum(case: Case, operands: list[Any], out: Any) -> Callable[[], Any]:
    options = _options(case) | ({} if out is None else {"out": out, "beta": case.beta})
    return functools.partial(se.einsum, case.instance.equation, *operands, **options)


def _plan(case: Case, operands: list[Any], out: Any) -> Callable[[], Any]:
    plan = se.plan(case.instance.equation, *operands, **_options(case))
    return functools.partial(plan, *operands, out=out, beta=case.beta or 0)


def _tensordot(case: Case, operands: list[Any], out: Any) -> Callable[[], Any]:
    return functools.partial(se.tensordot, operands[0], operands[1], tensordot_axes(case))


def tensordot_axes(case: Case) -> tuple[list[int], list[int]] | None:
    """The `axes` with which `tensordot` makes this call, if it can."""
    network = case.instance.network
    if len(network.inputs) != 2 or case.beta is not None or case.instance.order != "K":
        return None
    a, b = network.inputs
    shared = [c for c in a if c in b]
    free = tuple(c for c in a + b if c not in shared)
    if free != network.output or len(set(a)) < len(a) or len(set(b)) < len(b):
        return None
    return [a.index(c) for c in shared], [b.index(c) for c in shared]


# The peers


def _peer(library: str, make: Callable[[Case], Contract], **rest: Any) -> Engine:
    """An engine from a plain contraction, with the promotion, order and `out` a user would add."""

    def build(case: Case, operands: list[Any], out: Any) -> Callable[[], Any]:
        call: Callable[[], Any] = functools.partial(contract := make(case), *operands)
        if case.dtypes and library == "torch":
            import torch

            dtype = getattr(torch, case.dtype)
            call = lambda: contract(*[x.to(dtype) for x in operands])  # noqa: E731
        if out is not None:
            return lambda: _accumulate(out, call(), case.beta)
        if case.instance.order == "C" and library == "torch":
            return lambda: call().contiguous()
        if case.instance.order == "C":
            return lambda: np.asarray(call(), order="C")
        return call

    return Engine(library, build, **rest)


def _accumulate(out: Any, result: Any, beta: float | None) -> Any:
    if not beta:
        out[...] = result
        return out
    if beta != 1:
        out *= beta
    out += result
    return out


def _has_ascii(case: Case) -> bool:
    return len(case.instance.network.sizes) <= len(string.ascii_letters)


def _ascii(case: Case) -> str:
    network = case.instance.network
    *inputs, output = (
        "".join(string.ascii_letters[c] for c in term) for term in (*network.inputs, network.output)
    )
    return ",".join(inputs) + "->" + output


def _numpy(case: Case) -> Contract:
    optimize: Any = True if case.path_for == "none" else ["einsum_path", *case.path]
    return functools.partial(np.einsum, _ascii(case), optimize=optimize)


def _numpy_loops(case: Case) -> Contract:
    return functools.partial(np.einsum, _ascii(case))


def _loops_can_compete(case: Case) -> bool:
    """Nested loops stand a chance on tiny calls and on those with little arithmetic per byte."""
    work = math.prod(case.instance.network.sizes)
    return _has_ascii(case) and len(case.instance.shapes) < 32 and work < 1e5 + case.least_bytes


def _torch(case: Case) -> Contract:
    import torch

    equation = _ascii(case)
    if case.path_for == "none" or len(case.instance.shapes) <= 2:
        return functools.partial(torch.einsum, equation)
    # torch.einsum takes no path; this is the operator to which it hands the one it finds.
    path = [position for step in case.path for position in step]
    return lambda *operands: torch.ops.aten.einsum(equation, operands, path=path)


def _opt_einsum(case: Case) -> Contract:
    i = case.instance
    if case.path_for == "none":
        return functools.partial(opt_einsum.contract, i.equation)
    return opt_einsum.contract_expression(i.equation, *i.shapes, optimize=case.path)


def _cotengra(case: Case, **options: Any) -> Contract:
    import cotengra

    i = case.instance
    if case.path_for == "none":
        return functools.partial(cotengra.einsum, i.equation, **options)
    return cotengra.einsum_expression(i.equation, *i.shapes, optimize=case.path, **options)


def _pytblis(case: Case) -> Contract:
    import pytblis

    def einsum(equation: str, *operands: Any) -> Any:
        if len(operands) == 2:  # spares pytblis.einsum's path search
            return pytblis.contract(equation, *operands, allow_partial_trace=True)
        return pytblis.einsum(equation, *operands)

    pytblis.set_num_threads(case.threads)
    if len(case.instance.shapes) <= 2:
        return functools.partial(einsum, _ascii(case))
    return _cotengra(case, implementation=(einsum, pytblis.tensordot))


def _cotengra_graph(case: Case, operands: list[Any], out: Any) -> Callable[[], Any]:
    import torch

    call = functools.partial(_cotengra(case), *operands)
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


# The yardsticks, whose results mean nothing


def _gemm(case: Case, operands: list[Any], out: Any) -> Callable[[], Any]:
    """A plain batched GEMM with the extents of the pair."""
    batch, m, n, k = _gemm_extents(case)
    left = operands[0].reshape(-1)[: batch * m * k].reshape(batch, m, k)
    right = operands[1].reshape(-1)[: batch * k * n].reshape(batch, k, n)
    return lambda: left @ right


def _copy(case: Case, operands: list[Any], out: Any) -> Callable[[], Any]:
    return functools.partial(operands[0].clone().copy_, operands[0])


def _gemm_extents(case: Case) -> tuple[int, ...]:
    network = case.instance.network
    a, b, c = (set(term) for term in (*network.inputs, network.output))
    return tuple(map(network.size, (a & b & c, a & c - b, b & c - a, a & b - c)))


def _is_gemm(case: Case) -> bool:
    """Whether a GEMM is a fair yardstick, which it is not for a product without a sum."""
    return len(case.instance.shapes) == 2 and _gemm_extents(case)[3] > 1


def _is_tensordot(case: Case) -> bool:
    return tensordot_axes(case) is not None


def _fits_a_file(case: Case) -> bool:
    return case.dtypes is None and case.beta is None


ENGINES = {
    "einsum": Engine("numpy", _einsum),
    "einsum+torch": Engine("torch", _einsum),
    "plan": Engine("numpy", _plan),
    "plan+torch": Engine("torch", _plan),
    "tensordot": Engine("numpy", _tensordot, _is_tensordot),
    "tensordot+torch": Engine("torch", _tensordot, _is_tensordot),
    "command": Engine("numpy", None, _fits_a_file),
    "command+torch": Engine("torch", None, _fits_a_file),
    "cotengra": _peer("numpy", _cotengra),
    "pytblis": _peer("numpy", _pytblis),
    "numpy": _peer("numpy", _numpy, applies=_has_ascii),
    "numpy-loops": _peer("numpy", _numpy_loops, applies=_loops_can_compete),
    "opt_einsum": _peer("numpy", _opt_einsum),
    "cotengra+torch": _peer("torch", _cotengra),
    "torch": _peer("torch", _torch, applies=_has_ascii),
    "opt_einsum+torch": _peer("torch", _opt_einsum),
    "cotengra+graph": Engine("torch", _cotengra_graph),
    "gemm": Engine("numpy", _gemm, _is_gemm),
    "gemm+torch": Engine("torch", _gemm, _is_gemm),
    "copy": Engine("torch", _copy),
}

ROUTES = ("einsum", "plan", "tensordot", "command")
YARDSTICKS = ("gemm", "gemm+torch", "copy")
# The usual winners come first, so that a hopeless peer can be cut off early.
GPU_PEERS = ("cotengra+torch", "torch", "opt_einsum+torch")
CPU_PEERS = ("cotengra", "pytblis", "numpy", "numpy-loops", *GPU_PEERS, "opt_einsum")


def is_ours(engine: str) -> bool:
    return engine.partition("+")[0] in ROUTES
