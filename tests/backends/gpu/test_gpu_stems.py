"""Passes that take a large tensor through several small matrices, and when the model picks them."""

import math
import random
import string
from dataclasses import replace

import pytest
import torch
from on_gpu import GPU, INTERPRETED, plan_for, runner_for
from support.libraries import DEVICE, cases

import strided_einsum as se
from strided_einsum.backends.gpu import general, stems
from strided_einsum.ir.equation import parse
from strided_einsum.model.gpu.hardware import GPUS
from strided_einsum.model.gpu.stem import STEM_BLOCKS, has_stems
from strided_einsum.model.machine import machine

pytestmark = pytest.mark.skipif(not has_stems(GPU, "float32"), reason="no float64 matrix units")

DTYPES = [torch.complex64, torch.float32, torch.complex64, torch.float64]


def draw_stem(rng, bits, count):
    """An equation, its shapes and its path. Gates sum and make two to five bits."""
    names, sizes = iter(string.ascii_letters), {}

    def labels(total):
        made = []
        while total:
            made.append(next(names))
            sizes[made[-1]] = 2 ** (own := min(total, rng.choice([1, 2, 2])))
            total -= own
        return made

    state = labels(bits)
    sizes[odd := next(names)] = rng.choice([1, 2, 3, 6])
    terms = [rng.sample([*state, odd], len(state) + 1)]
    for _ in range(count):
        summed, least = [], rng.choice([4, 8, 16])
        while (k := math.prod(map(sizes.get, summed))) < least:
            summed.append(state.pop(rng.choice([-1, rng.randrange(len(state))])))
        made = labels(min(5, max(2, k.bit_length() - 1 + rng.choice([-1, 0, 0, 1]))))
        state += made
        terms.append(rng.sample(summed + made, len(summed + made)))
    result = rng.sample([*state, odd], len(state) + 1)
    equation = ",".join(map("".join, terms)) + "->" + "".join(result)
    return equation, [[sizes[c] for c in term] for term in terms], in_turn(count)


def in_turn(count):
    return [(0, 1)] + [(0, left) for left in range(count - 1, 0, -1)]


@pytest.fixture
def forced(monkeypatch):
    """Public calls take the `stem` kernel wherever it can run."""
    plan_for(monkeypatch, GPU)
    monkeypatch.setattr(stems, "LEAST_BYTES", 0)
    monkeypatch.setattr(stems, "total_seconds", lambda tasks: 1.0)
    monkeypatch.setattr(general.General, "bind", lambda *binding: None)
    se.release_memory()
    yield
    se.release_memory()


def widened(operands):
    return [x.to(torch.complex128 if x.is_complex() else torch.float64) for x in operands]


def by_torch(equation, operands):
    with torch.backends.opt_einsum.flags(enabled=False):
        return torch.einsum(equation, *operands)


@cases("seed", range(12 if INTERPRETED else 48))
def test_torch_drawn_stems_are_exact_on_integers(forced, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 4]
    torch.manual_seed(seed)
    equation, shapes, path = draw_stem(rng, 12 if INTERPRETED else 20, 1 + seed % 5)
    operands = []
    for shape in shapes:
        origin, step = rng.choice([(0, 1), (0, 1), (0, 1), (1, 1), (0, 2)])
        parts = torch.randint(-1, 2, (2, origin + step * math.prod(shape)), device=DEVICE)
        values = parts[0] + 1j * parts[1] if dtype.is_complex else parts[0]
        operands.append(values.to(dtype)[origin::step].view(shape))
    conj = [i for i in range(len(shapes)) if rng.random() < 0.3]
    options = {"optimize": path, "order": rng.choice("KC")}
    assert any("stem" in x.kernel for x in se.plan(equation, *operands, **options).steps())
    want = by_torch(equation, widened(x.conj() if i in conj else x for i, x in enumerate(operands)))
    assert torch.equal(se.einsum(equation, *operands, conj=conj, **options), want.to(dtype))


def test_torch_rows_of_the_source_may_overlap(forced):
    memory, gate = [torch.randint(-3, 4, x, device=DEVICE).float() for x in [(600,), (16, 16)]]
    windows = memory.as_strided((512, 16), (1, 1))
    assert se.plan("za,ab->zb", windows, gate).steps()[0].kernel == "stem 1/1"
    assert torch.equal(se.einsum("za,ab->zb", windows, gate), windows @ gate)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@cases("dtype", DTYPES[:2], ids=str)
@cases("kind", ["normal", "positive", "wide", "subnormal", "infinite", "nearly real"])
def test_torch_is_no_more_exact(forced, kind, dtype):
    torch.manual_seed(0)
    equation, shapes = "zabc,ad,be->zdec", [(8, 8, 16, 8), (8, 8), (16, 16)]
    operands = [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes]
    for i, x in enumerate(operands):
        parts = torch.view_as_real(x) if dtype.is_complex else x[..., None]
        if kind == "positive":
            parts.uniform_()
        elif kind == "wide":
            parts *= torch.exp2(torch.randint_like(parts, -35, 35))
        elif kind == "subnormal":
            parts *= (1e-40, 1e30, 1)[i]
        elif kind == "infinite" and i == 0:
            parts.view(-1)[5], parts.view(-1)[-77] = torch.inf, torch.nan
        elif kind == "nearly real":
            parts[..., 1:] *= 1e-20
    plan = se.plan(equation, *operands, optimize=in_turn(2))
    assert all(x.kernel.startswith("stem") for x in plan.steps())
    got, want = plan(*operands), by_torch(equation, widened(operands))
    assert torch.equal(got.isfinite(), finite := want.isfinite())
    bound = by_torch(equation, [x.abs() for x in widened(operands)])
    errors = [((x - want) / bound)[finite] for x in (got, by_torch(equation, operands))]
    for part in (torch.real, torch.imag)[: 1 + dtype.is_complex]:
        assert part(errors[0]).norm() <= part(errors[1]).norm()


def planned(equation, shapes, card=GPUS["h100"], dtype=torch.complex64, **options):
    operands = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    return runner_for(equation, operands, path=in_turn(len(shapes) - 1), on=card, **options)


def passes(runner):
    return [x.variant.spec for x in runner.schedule().launches if x.variant.kernel == "stem"]


TWO_GATES = "abz,ac,bd->cdz", [(8, 8, 3 << 20), (8, 8), (8, 8)]


@cases("card", ["h100", "a100", "mi300x"])
def test_two_gates_cross_memory_once(card):
    runner = planned(*TWO_GATES, GPUS[card])
    assert [len(spec.gates) for spec in passes(runner)] == [2] and runner.workspace_bytes == 0


@cases(
    "changed",
    [
        {"card": GPUS["rtx4090"]},
        {"card": GPUS["max1550"]},
        {"card": replace(GPUS["h100"], unfit=frozenset([STEM_BLOCKS]))},
        {"dtype": torch.complex128},
        {"gemm": "triton"},
        {"shapes": [(8, 8, 1 << 10), (8, 8), (8, 8)]},
        {"shapes": [(12, 12, 1 << 20), (12, 12), (12, 12)]},
        {"equation": "abz,acz,bdz->cdz", "shapes": [(8, 8, 1 << 20)] * 3},
    ],
)
def test_other_steps_keep_their_kernels(changed):
    assert not passes(planned(**dict(zip(("equation", "shapes"), TWO_GATES)) | changed))


def test_a_pass_does_not_raise_the_peak_of_memory():
    """Its source and its target are each twice the tensor between them."""
    shapes = [(1 << 22, 2), (2, 16), (16, 8), (8, 16), (16,)]
    equation = "za,ab,bc,cd,d->z"
    apart = planned(equation, shapes, replace(GPUS["h100"], unfit=frozenset([STEM_BLOCKS])))
    assert planned(equation, shapes).workspace_bytes <= apart.workspace_bytes


@cases("seed", range(6))
def test_passes_are_predicted_faster_but_not_beyond_physics(seed):
    equation, shapes, _ = draw_stem(random.Random(seed), 26, 6)
    card, runner = GPUS["h100"], planned(equation, shapes)
    apart = planned(equation, shapes, replace(card, unfit=frozenset([STEM_BLOCKS])))
    flops = sum(8 * x.m * x.n * x.k for x in runner.report())
    assert flops / (1e12 * card.peaks.double) < runner.predicted_seconds < apart.predicted_seconds


@cases("card, fused", [("h100", True), ("rtx4090", False)])
def test_search_prices_traffic_lower_where_steps_share_passes(card, fused):
    net = se.instances.random_circuit(rows=4, cols=4, depth=6)
    rates, network = machine("complex64", card, 1), parse(net.equation, net.shapes)
    assert (rates.on(network).elements_per_second > rates.elements_per_second) == fused
    assert rates.on(parse("ab,bc,bd", [(2, 2)] * 3)) == rates.on(parse("ab", [(3, 3)])) == rates
