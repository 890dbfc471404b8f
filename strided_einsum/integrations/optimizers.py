"""Our path search, for opt_einsum and cotengra to contract with."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from opt_einsum.paths import PathOptimizer as _PathOptimizer

from ..model.cpu import default_threads
from ..model.machine import machine
from ..network import Network
from ..planning.costs import Costs
from ..planning.linear import merges_to_linear
from ..planning.options import PathOptions
from ..planning.search.strategy import Search


class PathOptimizer(_PathOptimizer):
    """An `optimize=` for opt_einsum, cotengra and quimb.

    A path cannot hold slices, so the host's memory limit is met only if another tree meets it.
    The keywords are those of `contract_path`.
    """

    def __init__(
        self,
        optimize: str = "auto",
        *,
        minimize: str = "time",
        max_time: float | None = None,
        effort: float | None = None,
        seed: int | None = None,
        threads: int | None = None,
    ) -> None:
        self._options = PathOptions.of(optimize, minimize, None, max_time, seed, effort)
        self._threads = threads

    def __call__(
        self,
        inputs: Sequence[Iterable[Hashable]],
        output: Iterable[Hashable],
        size_dict: Mapping[Any, int],
        memory_limit: int | None = None,
    ) -> list[tuple[int, ...]]:
        # Labels are numbered by size_dict, because the order of a set changes between processes.
        number = {name: label for label, name in enumerate(size_dict)}
        *terms, kept = [tuple(sorted([number[c] for c in term])) for term in (*inputs, output)]
        network = Network(tuple(terms), kept, tuple(map(int, size_dict.values())))
        threads = self._threads or default_threads()
        return merges_to_linear(
            unsliced_within(network, self._options, memory_limit, threads)
        )
