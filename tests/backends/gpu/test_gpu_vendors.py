"""What AMD's and Intel's plans do differently. They run in the interpreter, or on any card."""

import math
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from on_gpu import INTERPRETED, check, prepared_for, runner_for, tensors
from support.libraries import cases, table

import strided_einsum as se
from strided_einsum.backends.gpu import binaries
from strided_einsum.ir.axes import c_strides
from strided_einsum.ir.binding import Binding
from strided_einsum.ir.dtypes import ITEM_BYTES
from strided_einsum.ir.equation import parse
from strided_einsum.model.gpu.hardware import GPUS
from strided_einsum.passes.pairing import graph_of

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="these plans are for other cards")

AMD = replace(GPUS["mi300x"], units=8)


@cases("dtype", ["float16", "float64", "complex64"])
@table(
    "equation, sizes",
    short=("ik,kj->ij", dict(i=37, j=21, k=5)),
    whole=("ik,jk->ij", dict(i=40, j=24, k=512)),
    ragged=("ki,kj->ji", dict(i=37, j=21, k=1061)),
    tables=("akbl,ljk->jba", dict(a=5, b=8, j=19, k=23, l=31)),
)
def test_amd_sums_the_ragged_end_of_k_after_the_loop(rng, equation, sizes, dtype):
    tasks = check(equation, tensors(rng, equation, sizes, dtype), gemm="triton", on=AMD)
    (spec,) = [task.spec for task in tasks if task.kernel == "gemm"]
    assert spec.peeled and not any(x.masked for x in spec.tensors[:2])


@cases("card, launches", [("a100", 1), ("b580", 5)])
def test_intel_gives_each_step_of_a_chain_a_launch(rng, card, launches):
    equation = "ab,bc,cd,de,ef,fg->ag"
    operands = tensors(rng, equation, dict.fromkeys("abcdefg", 5), "float32")
    path = [(0, 1), (0, 4), (0, 3), (0, 2), (0, 1)]
    schedule = runner_for(equation, operands, path=path, on=GPUS[card]).schedule()
    assert len(schedule.launches) == launches


def test_intel_addresses_reach_the_launcher_as_signed_words():
    calls = []
    metadata = SimpleNamespace(num_warps=1, shared=0, target=SimpleNamespace(warp_size=16))
    kernel = SimpleNamespace(
        run=lambda *x: calls.append(x), packed_metadata=None, metadata=metadata, function=0
    )
    write = binaries._loaded(binaries.WRITE_WORDS, kernel, torch.device("xpu")).launch
    write(1, 0, 64, (0xFF00_0000_0020_0000, -5, 7))
    assert calls[0][-2] == (0xFF00_0000_0020_0000 - 2**64, -5, 7)


@table(
    "sizes, described",
    usual=((4096, 4096, 4096), True),
    too_many_rows=((20_000_000, 64, 64), False),
    past_32_bit_offsets=((600_000, 4096, 4096), False),
    narrow_rows=((4096, 16, 4096), False),
)
def test_intel_describes_only_what_block_loads_reach(sizes, described):
    assert se.select_gemm(*sizes, device="b580").descriptors == described
    m, n, k = sizes
    operands = [torch.empty(x, dtype=torch.float16, device="meta") for x in ((m, k), (k, n))]
    out = torch.empty((m, n), dtype=torch.float16, device="meta")
    schedule = runner_for("ik,kj->ij", operands, out, gemm="triton", on=GPUS["b580"]).schedule()
    assert any(x.variant.spec.tensors[0].described for x in schedule.launches) == described


def reported(gpu, equation, sizes, dtype):
    shapes = [[sizes[c] for c in term] for term in equation.partition("->")[0].split(",")]
    network = parse(equation, shapes)
    graph = graph_of(network.inputs, network.output, ((0, 1),)[: len(shapes) - 1], dtype)
    strides = tuple(map(c_strides, shapes)), (c_strides(network.result_shape),)
    return prepared_for(graph, on=gpu).bind(Binding(network.sizes, *strides))


@cases("card", GPUS)
def test_no_call_beats_the_memory_or_arithmetic_of_its_card(rng, card):
    """Whichever kernel the planner takes. The tensors are too large for any cache."""
    gpu = GPUS[card]
    dtypes = ["float16", "float32", "complex64"] + ["float64"] * bool(gpu.peaks.vector_double)
    for equation in ["ik,kj->ij", "zki,zjk->zji", "ik,k->i", "ik,ki->", "ik,ki->ik", "zik->kz"]:
        dtype = str(rng.choice(dtypes))
        sizes = dict(zip("zikj", map(int, 2 ** rng.uniform([1, 14, 15, 1], [2, 15, 16, 12]))))
        terms = equation.replace("->", ",").split(",")
        moved = sum(math.prod(map(sizes.get, term)) for term in terms) * ITEM_BYTES[dtype]
        multiplications = math.prod(map(sizes.get, {*"".join(terms)}))
        least = max(moved / gpu.bytes_per_second, 2 * multiplications / (max(gpu.peaks) * 1e12))
        assert reported(gpu, equation, sizes, dtype).predicted_seconds > least, (equation, sizes)
    for dtype in dtypes:
        (step,) = reported(gpu, "ik,kj->ij", dict.fromkeys("ijk", 4096), dtype).report()
        assert re.search("gemm|split|vendor", step.kernel), (dtype, step)
