"""Turns one signature of an einsum call into a job, and runs calls that have that signature.

Everything a backend need not know ends here: promotion, casts, views, empty extents, `order`,
`alpha`, `beta`, and an `out` that cannot be written directly.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from . import runners
from .job import ITEM_BYTES, Array, Job, Runner
from .libraries import Dtype, Library, Operand
from .model.cpu import default_threads
from .network import Network
from .options import Options
from .planning.axes import c_strides, strides_in_order
from .planning.lowering import label_strides
from .planning.paths import check_result_fits, find_tree
from .tree import Tree

_HALVES = ("float16", "bfloat16")
_DERIVED_PLANS = 8
_Plan = TypeVar("_Plan")


@dataclass(frozen=True)
class Signature:
    """All that a call's plan depends on."""

    library: Library
    device: str
    network: Network
    operands: Sequence[Operand]
    options: Options
    out: Operand | None = None
    #: `alpha` if it is not 1 and `beta` if it is not 0. Only their types matter.
    alpha: Any = None
    beta: Any = None


class Call:
    """A planned call. It holds no array, and threads may share it.

    `dtype` is the result's, and `work_dtype` the backend's. `runner` is None where nothing is
    computed: for views and for empty extents. `run(operands)` is the call without `out`.
    """

    run: Callable[[Sequence[Array]], Array]

    def __init__(self, signature: Signature, tree: Tree | None = None, direct: bool = True) -> None:
        self.signature = signature
        library, network, out = signature.library, signature.network, signature.out
        if out is not None and out.shape != network.result_shape:
            raise ValueError(f"out has shape {out.shape}, not the result's {network.result_shape}")
        self.dtype = self.work_dtype = result_dtype(signature)
        name = library.dtype_name(self.dtype)
        only_moves = _is_rearrangement(network) and signature.alpha is signature.beta is None
        strips, devices = signature.options.strip_exponent, signature.options.devices
        if strips or devices:
            _check_special(signature, name)
        if name in _HALVES and (strips or (signature.device == "cpu" and not only_moves)):
            self.work_dtype, name = library.as_dtype("float32"), "float32"
        self.threads = signature.options.threads or default_threads()
        if out is None and not only_moves:
            check_result_fits(network, name, signature.device)
        device = devices[0] if devices else signature.device
        self.tree = tree or find_tree(network, signature.options.path, name, device, self.threads)
        self.runner: Runner | None = None
        self.result_strides = _ordered_strides(signature)
        self._direct = direct and out is not None and _writable_directly(out, self.work_dtype)
        self._halves = name in _HALVES
        self._folds_alpha = signature.alpha is not None and not self._halves
        self._direct &= self._folds_alpha or signature.alpha is None
        self._copies = {
            position: _compact_strides(operand)
            for position, operand in enumerate(signature.operands)
            if not operand.plain or operand.dtype != self.work_dtype
        }

        self.run = self.__call__
        self.is_view = self._is_view()
        self._derived: dict[Hashable, Any] = {}
        if self.is_view:
            view = library.viewer(network.inputs[0], network.output)
            self.run = lambda operands: view(operands[0])
        elif 0 not in network.sizes:
            job, self.runner = runners.build(self._job(name), signature.options)
            if job.tree.blocks != self.tree.blocks:
                self.tree = replace(self.tree, blocks=job.tree.blocks)
            if not self._copies and self.dtype == self.work_dtype:
                self.run = self.runner
        if strips:
            self.run = self.stripped
        elif library.NAME == "numpy" and not network.output:
            run = self.run
            self.run = lambda operands: _item(run(operands))

    def __call__(
        self, operands: Sequence[Array], out: Array | None = None, alpha: Any = 1, beta: Any = 0
    ) -> Array:
        """`alpha * result + beta * out`. The arguments must have the planned signature."""
        library, device = self.signature.library, self.signature.device
        if self.runner is None:
            return self._deliver(self._new(self.dtype, fill=0), out, 1, beta)
        inputs = self._inputs(operands)
        rounds = self._halves and beta != 0 and beta != 1
        if self._direct and (rounds or any(library.may_overlap(out, x) for x in inputs)):
            return self._indirect(operands, out, alpha, beta)
        if self._folds_alpha:
            inputs.append(library.scalar(alpha, self.work_dtype, device))
            alpha = 1
        if out is None or not self._direct:
            return self._deliver(self.runner(inputs), out, alpha, beta)
        if beta != 0 and beta != 1:
            out *= library.scalar(beta, self.work_dtype, device)
        self.runner(inputs, out)
        return out

    def derive(self, key: Hashable, build: Callable[[], _Plan]) -> _Plan:
        """A plan built from this one on first use, and dropped with it."""
        if (plan := self._derived.get(key)) is None:
            if len(self._derived) >= _DERIVED_PLANS:
                self._derived.clear()
            plan = self._derived[key] = build()
        return plan

    def stripped(self, operands: Sequence[Array], final: Dtype = None) -> tuple[Array, float]:
        """The call with `strip_exponent`, whose mantissa the caller may round to `final`."""
        if self.runner is None:
            return self(operands), 0.0
        mantissa, exponent = self.runner(self._inputs(operands)).decimal(final or self.dtype)
        return self._deliver(mantissa, None, 1, 0), exponent

    @cached_property
    def _indirect(self) -> Call:
        """The same call through a temporary result, for an `out` that cannot be written first."""
        return Call(self.signature, self.tree, direct=False)

    def _job(self, dtype: str) -> Job:
        signature, options, tree = self.signature, self.signature.options, self.tree
        strides = [self._copies.get(i, x.strides) for i, x in enumerate(signature.operands)]
        if self._folds_alpha:
            tree = _with_scalar(tree)
            strides.append(())
        direct = self._direct and signature.out is not None
        return Job(
            tree,
            dtype,
            tuple(strides),
            signature.out.strides if direct and signature.out else self.result_strides,
            direct and signature.beta is not None,
            signature.library.NAME,
            signature.device,
            self.threads,
            options.engine,
            options.gemm,
        )

    def _is_view(self) -> bool:
        signature, network = self.signature, self.signature.network
        if not _is_rearrangement(network) or signature.out or signature.alpha is not None:
            return False
        if signature.options.strip_exponent:
            return False
        operand = signature.operands[0]
        if signature.options.dtype is not None and operand.dtype != self.dtype:
            return False
        term = list(zip(network.inputs[0], operand.strides))
        return (
            self.result_strides is None
            or operand.plain
            and all(
                network.sizes[label] == 1 or wanted == sum(s for c, s in term if c == label)
                for label, wanted in zip(network.output, self.result_strides)
            )
        )

    def _inputs(self, operands: Sequence[Array]) -> list[Array]:
        inputs = list(operands)
        for position, strides in self._copies.items():
            inputs[position] = self._convert(inputs[position], strides)
        return inputs

    def _convert(self, operand: Array, strides: tuple[int, ...]) -> Array:
        """A plain copy of `operand` in the working dtype. Broadcast axes stay broadcast."""
        library, device = self.signature.library, self.signature.device
        shape = operand.shape
        if 0 in strides:
            operand = operand[tuple([slice(None if stride else 1) for stride in strides])]
        dense = [stride or 1 for stride in strides]
        for dtype in self._casts(operand.dtype):
            copy = library.empty(operand.shape, dense, dtype, device)
            library.assign(copy, operand)
            operand = copy
        return library.broadcast(operand, shape) if 0 in strides else operand

    def _casts(self, dtype: Dtype) -> list[Dtype]:
        """An operand is rounded to the result's dtype even where the arithmetic is wider."""
        rounds = self.dtype != self.work_dtype and dtype != self.dtype
        return [self.dtype, self.work_dtype] if rounds else [self.work_dtype]

    def _new(self, dtype: Dtype, fill: Any, like: Sequence[int] | None = None) -> Array:
        library, shape = self.signature.library, self.signature.network.result_shape
        strides = like or self.result_strides or c_strides(shape)
        array = library.empty(shape, strides, dtype, self.signature.device)
        library.assign(array, fill)
        return array

    def _scaled(self, array: Array, factor: Any) -> Array:
        """`factor * array`, in a dtype that does not round it first."""
        library = self.signature.library
        wide = library.as_dtype("float32") if self._halves else self.work_dtype
        return self._new(wide, array) * library.scalar(factor, wide, self.signature.device)

    def _deliver(self, result: Array, out: Array | None, alpha: Any, beta: Any) -> Array:
        library = self.signature.library
        if alpha != 1:
            result = self._scaled(result, alpha)
        if out is not None:
            library.assign(out, result + self._scaled(out, beta) if beta != 0 else result)
            return out
        if self.dtype != self.work_dtype or alpha != 1:
            result = self._new(self.dtype, result, library.describe(result).strides)
        return result if library.NAME != "numpy" or self.signature.network.output else _item(result)


def _check_special(signature: Signature, dtype: str) -> None:
    """Refuse what `strip_exponent` and `devices` cannot do."""
    if signature.options.devices and signature.library.NAME != "torch":
        raise TypeError("devices needs torch tensors as operands")
    if not signature.options.strip_exponent:
        return
    if signature.out is not None or signature.alpha is not None:
        raise ValueError("strip_exponent cannot be combined with out, alpha or beta")
    if dtype not in ITEM_BYTES or dtype.startswith(("bool", "int", "uint")):
        raise TypeError(f"strip_exponent cannot scale {dtype}: pass a dtype such as 'float64'")


def _compact_strides(operand: Operand) -> tuple[int, ...]:
    """Dense strides in the operand's own axis order, with its zero strides kept."""
    moving = [axis for axis, stride in enumerate(operand.strides) if stride]
    return strides_in_order(operand.shape, sorted(moving, key=lambda i: abs(operand.strides[i])))


def _is_rearrangement(network: Network) -> bool:
    """Whether the result is a transpose or a diagonal of one operand."""
    return len(network.inputs) == 1 and len(set(network.inputs[0])) == len(network.output)


def _item(result: Array) -> Any:
    return result[()] if type(result).__name__ == "ndarray" and not result.ndim else result


def result_dtype(signature: Signature) -> Dtype:
    library, network, options = signature.library, signature.network, signature.options
    dtypes = [operand.dtype for operand in signature.operands]
    outs = [] if signature.out is None else [signature.out.dtype]
    scalars = [value for value in (signature.alpha, signature.beta) if value is not None]
    for dtype in {*dtypes, *outs}:
        library.dtype_name(dtype)
    if options.dtype is not None:
        dtype = library.promote([library.as_dtype(options.dtype)])
        if library.promote([dtype], scalars) != dtype:
            raise TypeError(f"alpha and beta must fit dtype {dtype}")
    else:
        dtype = library.promote(dtypes + outs, scalars)
        if len(dtypes) == 1 and not outs and not _is_rearrangement(network):
            dtype = library.sum_dtype(dtype)
    casting = options.casting
    if options.dtype is not None or casting in ("no", "equiv"):
        for position, source in enumerate(dtypes):
            if source != dtype and not library.can_cast(source, dtype, casting):
                raise TypeError(
                    f"cannot cast operand {position} from {source} to {dtype} with {casting=}"
                )
    if outs and outs[0] != dtype and not library.can_cast(dtype, outs[0], casting):
        raise TypeError(f"cannot cast the result from {dtype} to out's {outs[0]} with {casting=}")
    return dtype


def _ordered_strides(signature: Signature) -> tuple[int, ...] | None:
    """The strides that `order` demands of a new result, if any."""
    network, order = signature.network, signature.options.order
    shape = network.result_shape
    if order == "K":
        return c_strides(shape) if _promises_c_order(signature) else None
    if order == "A":
        order = "F" if all(map(_is_fortran, signature.operands)) else "C"
    return c_strides(shape) if order == "C" else c_strides(shape[::-1])[::-1]


def _promises_c_order(signature: Signature) -> bool:
    """Whether torch.einsum's result is contiguous, so that a `.view` of it must work here too.

    It is for a matmul in (batch, m, n) order, and for a product of operands in the output's order.
    """
    network = signature.network
    if signature.library.NAME != "torch" or len(network.inputs) != 2:
        return False
    left, right = network.terms
    if (left & right).issubset(network.output):
        for term, operand in zip(network.inputs, signature.operands):
            strides = label_strides(term, operand.strides, network.sizes)
            moving = [strides[c] for c in network.output if strides.get(c)]
            if moving != sorted(moving, reverse=True):
                return False
        return True
    roles = [(c not in left) + (c not in left or c not in right) for c in network.output]
    return roles == sorted(roles)


def _is_fortran(operand: Operand) -> bool:
    wanted = c_strides(operand.shape[::-1])[::-1]
    return all(n == 1 or a == b for n, a, b in zip(operand.shape, operand.strides, wanted))


def _writable_directly(out: Operand, dtype: Dtype) -> bool:
    """Whether `out` has the working dtype and no two of its elements can share an address."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, out.strides), out.shape)):
        if extent > 1 and stride <= reach:
            return False
        reach += stride * (extent - 1)
    return bool(out.plain and out.dtype == dtype)


def _with_scalar(tree: Tree) -> Tree:
    """`tree` with one more operand, a scalar. It multiplies last, so no operand overflows."""
    count = len(tree.network.inputs)
    merges = [(a + (a >= count), b + (b >= count)) for a, b in tree.merges]
    merges.append((count + len(merges) if merges else 0, count))
    scaled = replace(tree.network, inputs=(*tree.network.inputs, ()))
    return replace(tree, network=scaled, merges=tuple(merges))
