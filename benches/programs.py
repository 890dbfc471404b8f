"""Time whole programs with their default contractions and routed through strided_einsum.

Each run has a process of its own. It starts with a small run of the same program, which loads
libraries and kernels; every plan of the timed run is still made within it.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from types import SimpleNamespace
from typing import Any

import strided_einsum as se

from .harness.report import figure, table

Program = Callable[[], complex]

WATER_DIMER = """O -1.551 -0.115 0; H -1.934 0.763 0; H -0.600 0.041 0
O 1.351 0.111 0; H 1.680 -0.374 -0.759; H 1.680 -0.374 0.759"""


def ccsd(small: bool, unrestricted: bool = False) -> Program:
    from pyscf import cc, gto

    basis = "sto-3g" if small else "cc-pvdz" if unrestricted else "aug-cc-pvdz"
    field = gto.M(atom=WATER_DIMER, basis=basis, verbose=0).RHF().run()
    solver = cc.CCSD(field.to_uhf() if unrestricted else field)
    integrals = solver.ao2mo()
    return lambda: solver.kernel(eris=integrals)[0]


def uccsd(small: bool) -> Program:
    return ccsd(small, unrestricted=True)


def dmrg(small: bool) -> Program:
    import quimb.tensor as qtn

    sites, bonds = (10, [8, 16]) if small else (24, [32, 64, 128, 192])
    start = qtn.MPS_rand_state(sites, bonds[0], seed=0)
    solver = qtn.DMRG2(qtn.MPO_ham_heis(sites), bond_dims=bonds, cutoffs=0.0, p0=start)

    def run() -> complex:
        solver.solve(tol=0.0, max_sweeps=len(bonds))
        return complex(solver.energy)

    return run


def amplitude(small: bool, depth: int = 16) -> Program:
    import cotengra
    import quimb.tensor as qtn

    qubits, depth = (14, 10) if small else (24, depth)
    circuit = qtn.circ_ansatz_1D_brickwork(qubits, depth, seed=0)
    # quimb's default search has no seed, and would hand the two runs different paths.
    search = cotengra.RandomGreedyOptimizer(max_repeats=8, seed=0, parallel=False)
    return lambda: circuit.amplitude("0" * qubits, optimize=search)


def shallow_amplitude(small: bool) -> Program:
    return amplitude(small, depth=12)


def small_dmrg(small: bool) -> Program:
    return dmrg(small=True)


def e3nn_layer(small: bool, channels: int = 32, edges: int = 3000) -> Program:
    """Forward and backward through a convolution's tensor product, on changing numbers of edges."""
    import torch
    from e3nn import o3

    torch.manual_seed(0)
    nodes, directions = (
        o3.Irreps([(channels, x) for x in ("0e", "1o", "2e")]),
        o3.Irreps("0e+1o+2e"),
    )
    triples = product(*map(enumerate, (nodes, directions, nodes)))
    paths = [(i, j, k, "uvu", True) for (i, a), (j, b), (k, c) in triples if c.ir in a.ir * b.ir]
    layer = o3.TensorProduct(nodes, directions, nodes, paths, shared_weights=False)
    widths = nodes.dim, directions.dim, layer.weight_numel
    counts = torch.randint(edges // 6, edges, [3 if small else 30]).tolist()
    batches = [[torch.randn(n, x).requires_grad_() for x in widths] for n in counts]

    def run() -> complex:
        gradients = [torch.autograd.grad(layer(*x).square().sum(), x)[0] for x in batches]
        return complex(sum(x.norm() for x in gradients))

    return run


def small_e3nn_layer(small: bool) -> Program:
    return e3nn_layer(small, channels=8, edges=400)


PROGRAMS: dict[str, Callable[[bool], Program]] = {
    x.__name__: x
    for x in (
        ccsd, uccsd, dmrg, small_dmrg, amplitude, shallow_amplitude, e3nn_layer, small_e3nn_layer
    )
}  # fmt: skip


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    seconds = 0.0

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **keywords)
            self.seconds += time.perf_counter() - start
            return result

        return timed


def watch_pyscf(watch: Stopwatch) -> None:
    from pyscf.lib import numpy_helper

    inner = numpy_helper.pytblis
    wrapped = {name: watch.wrap(getattr(inner, name)) for name in ("einsum", "contract")}
    numpy_helper.pytblis = SimpleNamespace(**wrapped)


def watch_quimb(watch: Stopwatch) -> None:
    from cotengra.contract import Contractor
    from cotengra.interface import WithBackend

    for kind in (Contractor, WithBackend):
        kind.__call__ = watch.wrap(kind.__call__)


def watch_torch(watch: Stopwatch) -> None:
    import torch

    torch.functional.einsum = watch.wrap(torch.functional.einsum)  # the forward pass alone


def measure(name: str, routed: bool) -> tuple[float, float, complex]:
    """The program's seconds, those spent contracting, and its answer."""
    warnings.simplefilter("ignore")
    host = "pyscf" if "ccsd" in name else "torch" if "e3nn" in name else "quimb"
    watch = Stopwatch()
    with getattr(se, f"route_{host}")() if routed else contextlib.nullcontext():
        {"pyscf": watch_pyscf, "torch": watch_torch, "quimb": watch_quimb}[host](watch)
        PROGRAMS[name](True)()
        program = PROGRAMS[name](False)
        watch.seconds, start = 0.0, time.perf_counter()
        answer = program()
        return time.perf_counter() - start, watch.seconds, answer


def compare(name: str, repeats: int) -> list[str]:
    runs: dict[bool, list[Any]] = {False: [], True: []}
    for routed in [False, True] * repeats:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[routed].append(process.submit(measure, name, routed).result())
    theirs, ours = ([statistics.median(r[i] for r in runs[k]) for i in (0, 1)] for k in runs)
    want, got = runs[False][0][2], runs[True][0][2]
    columns = [[theirs[i], ours[i], theirs[i] / ours[i]] for i in (0, 1)]
    return [name, *map(figure, columns[0] + columns[1]), f"{abs(got - want) / abs(want):.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benches.programs", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    header = ["program", "default s", "routed s", "ratio"]
    header += ["contracting: default s", "routed s", "ratio", "answers differ by"]
    print(table(header, [compare(name, args.repeats) for name in args.only]))


if __name__ == "__main__":
    main()
