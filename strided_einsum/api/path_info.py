"""The description of a path that `contract_path` returns."""

from __future__ import annotations

import math
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

from opt_einsum import get_symbol
from opt_einsum.contract import PathInfo as _PathInfo

from ..ir.network import Network
from ..ir.tree import Tree
from ..model.machine import Machine
from ..search.costs import Costs
from ..search.linear import merges_to_linear
from ..search.spelling import scientific, spell_bytes, spell_seconds

#: opt_einsum lists the operands that remain after a step only if there are few.
_MAX_REMAINING = 20


class PathInfo(_PathInfo):
    """opt_einsum's `PathInfo`, in which costs cover all slices and sizes are those of one.

    `largest_intermediate` counts the result, as opt_einsum's does, unless a limit was set: no limit
    applies to the result.

    Attributes:
        multiplications: Scalar multiplications; `opt_cost` counts the additions too.
        sliced: Each sliced label's extent within one slice. It can be passed back as `sliced=`.
        slices: How many slices there are.
        peak_bytes: The most bytes of intermediates that are alive at once.
        predicted_seconds: The run time by the cost model of the device.
        tree: The contraction tree, which can be passed back as `optimize=`.
    """

    def __init__(self, tree: Tree, machine: Machine, limited: bool) -> None:
        network, costs = tree.network, Costs(tree)
        symbols = _symbols(network)
        words = ["".join([symbols[c] for c in axes]) for axes in tree.axes]
        count, output = len(network.inputs), "".join([symbols[c] for c in network.output])
        path = merges_to_linear(tree.merges)
        steps: list[Any] = []
        scales, sizes, flops = [], [], 0
        live = words[:count]
        for node, step in zip(range(count, 2 * count - 1) or [0], path):
            legs = tree.legs[node]
            pair = tree.merges[node - count] if tree.merges else ()
            union = tree.legs[pair[0]] | tree.legs[pair[1]] if pair else network.terms[0]
            taken = [live.pop(i) for i in reversed(step)]
            live.append(words[node] if pair else output)
            remaining = tuple(live) if len(live) <= _MAX_REMAINING else None
            summed = set("".join(taken)) - set(live[-1])
            kind = "GEMM" if summed and pair else False
            steps.append((step[::-1], summed, f"{','.join(taken)}->{live[-1]}", remaining, kind))
            scales.append(len(set("".join(taken))))
            sizes.append(costs.size(legs))
            flops += costs.over_slices(union, node) * (2 if union != legs else 1)
        everything = network.size(range(len(network.sizes)))
        naive = everything * (max(count - 1, 1) + (len(network.sizes) > len(network.output)))
        extents = dict(zip(symbols, network.sizes))
        inputs = ",".join(words[:count])
        super().__init__(
            steps, inputs, output, frozenset(symbols), path, scales, naive, flops, sizes, extents
        )
        if limited:
            self.largest_intermediate = Decimal(max(costs.width, 1))
        self.tree, self._words = tree, [*words[:-1], output] if tree.merges else [*words, output]
        self.multiplications = costs.multiplications
        self.sliced: dict[Hashable, int] = {network.names[c]: n for c, n in tree.blocks}
        self.slices = tree.slices
        self.peak_bytes = costs.peak * machine.item_bytes
        self.predicted_seconds = costs.seconds(machine.on(network))

    def spell_node(self, node: int) -> tuple[str, str]:
        """What a node of `tree` is made of, as `"#3 = #0 #1"`, and its equation."""
        count = len(self.tree.network.inputs)
        parts = self.tree.merges[node - count] if self.tree.merges else (0,)
        equation = f"{','.join([self._words[i] for i in parts])}->{self._words[node]}"
        return f"#{node} = {' '.join([f'#{i}' for i in parts])}", equation

    def summary(self) -> str:
        """The main figures, a line each."""
        bits = math.log2(max(self.multiplications, 1))
        lines = {
            "Multiplications": f"{scientific(self.multiplications)} (2^{bits:.2f})",
            "Largest intermediate": f"{scientific(int(self.largest_intermediate))} elements",
            "Peak of intermediates": spell_bytes(self.peak_bytes),
            "Predicted time": spell_seconds(self.predicted_seconds),
        }
        if self.sliced:
            cuts = [
                f"{c!s}" if n == 1 else f"{c!s} (blocks of {n})" for c, n in self.sliced.items()
            ]
            lines["Slices"] = f"{scientific(self.slices)}, over {', '.join(cuts)}"
        return "\n".join([f"{name + ':':>23}  {value}" for name, value in lines.items()])

    def __repr__(self) -> str:
        figures, rule, table = super().__repr__().partition("-" * 80)
        own = [line for line in self.summary().splitlines() if "Largest" not in line]
        return figures + "\n".join([*own, rule + table])


def _symbols(network: Network) -> list[str]:
    """A distinct character for each label: the caller's own where that is one."""
    taken = {name for name in network.names if isinstance(name, str) and len(name) == 1}
    spare = (c for c in map(get_symbol, range(0x10F000)) if c not in taken)
    unused = set(taken)
    symbols = []
    for name in network.names:
        symbols.append(name if isinstance(name, str) and name in unused else next(spare))
        unused.discard(symbols[-1])
    return symbols
