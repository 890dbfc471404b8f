"""Plans one pass of the `stem` kernel: the axes of its tile, its result's layout, and its task."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from strided_einsum_kernels.gpu import plan
from strided_einsum_kernels.gpu.specs import ELEMENTS, Access, GateSpec, Move, StemSpec
from strided_einsum_kernels.gpu.stem import TURNS

from ...ir.axes import Axis
from ...ir.dtypes import ITEM_BYTES
from ...ir.program import View
from ...model.gpu.stem import LEAST_WIDTH, Pass, Team, best_team, stages
from .groups import K, M, merged
from .tasks import Setting, Task

#: The tiles that are tried, by their number of axes.
_TILE_BITS = range(8, 14)
#: A tile takes the axes of a run this long before those that the next gates sum.
_RUN_BYTES = 128


class Digit(NamedTuple):
    """A factor of a label's extent: each 2 in it, fastest first, and then what is odd."""

    label: int
    place: int
    extent: int


#: The stride of each digit of a tensor.
Layout = Mapping[Digit, int]


def digits(view: View, sizes: Sequence[int]) -> Layout:
    layout: dict[Digit, int] = {}
    for label, stride in view.strides.items():
        twos = (sizes[label] & -sizes[label]).bit_length() - 1
        layout |= {Digit(label, place, 2): stride << place for place in range(twos)}
        if (odd := sizes[label] >> twos) > 1:
            layout[Digit(label, twos, odd)] = stride << twos
    return layout


class Gate(NamedTuple):
    """A small matrix: its view, and the digits that it sums and that it makes."""

    view: View
    layout: Layout
    summed: frozenset[Digit]
    made: tuple[Digit, ...]


@dataclass(frozen=True)
class Crossing:
    """A way to take a tensor through some gates. Lists of digits have the fastest first."""

    gates: Sequence[Gate]
    source: Layout
    target: Layout
    read: list[Digit]  # the tile
    written: list[Digit]
    work: Pass
    team: Team


def crossings(
    setting: Setting,
    source: Layout,
    gates: Sequence[Gate],
    target: Layout | None,
    later: Sequence[Gate] = (),
) -> Iterator[Crossing]:
    """One for each size of tile that fits. With no `target`, it is laid out for `later` gates.

    Each tile is then written in one piece, with the digits that are summed soonest fastest.
    """
    needed, made = set[Digit](), set[Digit]()
    for gate in gates:
        needed |= gate.summed - made
        made = made - gate.summed | {*gate.made}
    wait = {digit: i for i, gate in reversed(list(enumerate(later))) for digit in gate.summed}
    run = _RUN_BYTES // ITEM_BYTES[setting.dtype]

    def urgency(digit: Digit) -> float:
        if target is not None:
            return min(source[digit], target[digit])
        return min(source[digit], run - 1 / (1 + wait[digit]) if digit in wait else math.inf)

    others = sorted(source.keys() - needed, key=lambda digit: (source[digit], digit))
    spare = sorted([digit for digit in others if digit.extent == 2], key=urgency)
    sides = tuple([(1 << len(gate.summed), 1 << len(gate.made)) for gate in gates])
    for bits in _TILE_BITS:
        if 0 <= bits - len(needed) <= len(spare):
            idle = spare[: bits - len(needed)]
            outer = [digit for digit in others if digit not in idle]
            read = sorted([*sorted(needed), *idle], key=source.__getitem__)
            written = sorted([*sorted(made), *idle], key=lambda x: wait.get(x, len(later)))
            layout = target or _dense(written + outer)
            written.sort(key=layout.__getitem__)
            tiles, runs = _points(outer), (_run(read, source), _run(written, layout))
            work = Pass(setting.dtype, sides, 1 << bits, tiles, *runs)
            if team := best_team(setting.gpu, work):
                yield Crossing(gates, source, layout, read, written, work, team)


def _points(some: Sequence[Digit]) -> int:
    return math.prod([digit.extent for digit in some])


def _dense(order: Sequence[Digit]) -> Layout:
    layout, stride = {}, 1
    for digit in order:
        layout[digit], stride = stride, stride * digit.extent
    return layout


def _run(tile: Sequence[Digit], layout: Layout) -> int:
    """How many of a tile's first elements lie side by side."""
    return 1 << next((i for i, x in enumerate(tile) if layout[x] != 1 << i), len(tile))


def stem_task(setting: Setting, crossing: Crossing, source: View, target: View) -> Task:
    """The launch. Of the two views it takes the buffers, and how to read the source."""
    gpu, team, work = setting.gpu, crossing.team, crossing.work
    tile, specs = crossing.read, []
    lists = [[crossing.source[digit] for digit in tile]]
    for gate in crossing.gates:
        rows = [digit for digit in tile if digit not in gate.summed]
        fed = [digit for digit in tile if digit in gate.summed]
        width = max(1 << len(fed), LEAST_WIDTH)
        columns = [*fed, *rows[::-1]][: width.bit_length() - 1]
        if gpu.vendor == "nvidia":  # a lane holds neighbours of a result, but not of an operand
            columns.insert(0, columns.pop(2))
        pinned = columns + [digit for digit in rows if digit not in columns]
        moves = _move(tile, pinned), _move(pinned, fed + rows)
        specs.append(GateSpec(1 << len(fed), 1 << len(gate.made), width, *moves))
        lists.append([gate.layout[digit] for digit in (*fed, *gate.made)])
        tile = [*gate.made, *rows]
    lists.append([crossing.target[digit] for digit in crossing.written])
    inner = [(2, *[x[i] if i < len(x) else 0 for x in lists]) for i in range(max(map(len, lists)))]
    outer = _tiles(crossing)

    def access(i: int, view: View, run: int, across: str) -> Access:
        jumps = [axis[i + 1] for axis in (*inner[run.bit_length() - 1 :], *outer)]
        vector = math.gcd(16 // ITEM_BYTES[setting.dtype], run, *jumps) if setting.aligned else 1
        modes = tuple([{M: across, K: "list"}.get(group, "none") for group in range(plan.GROUPS)])
        conjugated = view.conjugated and "complex" in setting.dtype
        return Access(ELEMENTS[setting.dtype], modes, K, vector, conjugated=conjugated)

    views = [source, *[gate.view for gate in crossing.gates], target]
    runs = [work.read_run, *[1] * len(specs), work.written_run]
    modes = ["table", *["none"] * len(specs), "table"]
    spec = StemSpec(
        tensors=tuple(map(access, range(len(views)), views, runs, modes)),
        source=ELEMENTS[setting.dtype],
        tile=work.tile,
        gates=tuple(specs),
        last=_move(tile, crossing.written),
        stages=stages(gpu),
    )
    options = {"num_warps": team.warps, "num_stages": stages(gpu)}
    if gpu.vendor == "amd":
        options["matrix_instr_nonkdim"] = 16
    else:
        options["maxnreg"] = team.registers
    return Task(
        "stem",
        spec,
        tuple([view.buffer for view in views]),
        {M: outer, K: inner},
        team.seconds,
        work.tiles // team.turns,
        {M: TURNS.value, K: 4},
        {plan.SLICE_BLOCKS.value: team.turns},
        tuple(options.items()),
    )


def _tiles(crossing: Crossing) -> list[Axis]:
    """A program's own tiles lie far apart, so that programs side by side continue the runs."""
    source, target = crossing.source, crossing.target
    writes_worse = crossing.work.written_run < crossing.work.read_run
    layout = target if writes_worse else source
    outer = sorted([x for x in source if x not in crossing.read], key=layout.__getitem__)
    own = [x for x in reversed(outer) if x.extent == 2][: crossing.team.turns.bit_length() - 1]
    order = own[::-1] + [digit for digit in outer if digit not in own]
    return merged([(x.extent, source[x], *[0] * len(crossing.gates), target[x]) for x in order])


def _move(old: Sequence[Digit], new: Sequence[Digit]) -> Move:
    """The transposition between two orders of a tile. Digits that stay together are one axis."""
    runs: list[list[int]] = []
    for place in [old.index(digit) for digit in reversed(new)]:
        if runs and runs[-1][-1] == place + 1:
            runs[-1].append(place)
        else:
            runs.append([place])
    axes = sorted(runs, reverse=True)
    return Move(tuple([1 << len(run) for run in axes]), tuple(map(axes.index, runs)))
