"""Every kernel and route of the GPU backend, on ragged edges, against the oracle."""

import dataclasses
import string

import numpy as np
import pytest
import torch
from on_gpu import GPU, INTERPRETED, check, kernels, runner_for, tensor, tensors
from support.libraries import DEVICE, cases, table
from support.operands import host
from support.oracle import near

import strided_einsum as se
from strided_einsum import execute
from strided_einsum.backends import gpu as backend
from strided_einsum.backends.gpu import matrices
from strided_einsum.backends.gpu.tasks import Setting
from strided_einsum.instances import generate
from strided_einsum.job import ITEM_BYTES
from strided_einsum.model.gpu.hardware import GPUS
from strided_einsum.model.gpu.tiles import GEMM_DTYPES, footprint, tiles

# The interpreter's `tl.dot` gives garbage for bfloat16.
DOT_DTYPES = [x for x in GEMM_DTYPES if not (INTERPRETED and x == "bfloat16")]


@pytest.fixture
def force(monkeypatch):
    """Override parts of the model's choice, or keep only some arrangements."""

    def force(split_k=1, arrangement=None, **tile):
        choose, arrangements = matrices.choose, matrices.arrangements

        def forced(problem, gpu):
            choice = choose(problem, gpu)
            return choice._replace(split_k=split_k, **tile)

        monkeypatch.setattr(matrices, "choose", forced)
        monkeypatch.setattr(
            matrices, "arrangements", lambda *x: filter(arrangement, arrangements(*x))
        )

    return force


@pytest.fixture(autouse=True)
def few_steps_are_tiny(monkeypatch):
    """Steps of the tests' sizes would otherwise all go to the one kernel for tiny steps."""
    monkeypatch.setattr("strided_einsum.backends.gpu.direct.TINY_POINTS", 256)


def uncopied(arrangement):
    return not arrangement.copies


@cases("dtype", DOT_DTYPES)
@cases("equation", ["ik,kj->ij", "ki,jk->ji", "bki,bkj->bij"])
def test_ragged_gemm(rng, equation, dtype):
    operands = tensors(rng, equation, {"b": 2, "i": 67, "j": 35, "k": 41}, dtype)
    assert "gemm" in kernels(check(equation, operands, gemm="triton"))


@cases("dtype", ["float16", "float64", "complex64"])
@cases("accumulate", [False, True])
def test_split_k(rng, force, dtype, accumulate):
    force(split_k=3)
    operands = tensors(rng, "bik,bjk", {"b": 2, "i": 20, "j": 24, "k": 328}, dtype)
    tasks = check("bik,bjk->ibj", operands, accumulate, gemm="triton")
    assert kernels(tasks)[-2:] == ["gemm", "direct"]


@cases("dtype", ["float16", "float32", "complex128"])
@table(
    "equation, sizes",
    odd=("xakylb,lcykdx->dacybx", dict(x=2, y=3, a=7, b=5, c=3, d=5, k=7, l=5)),
    vectors=("yaxlbk,ckylxd->xcaydb", dict(x=2, y=2, a=5, b=8, c=3, d=8, k=8, l=5)),
    binary=("abcdefghijkl,mbndohpjqlf->kqaincmgeop", dict.fromkeys(string.ascii_lowercase, 2)),
)
def test_gemm_through_tables(rng, force, equation, sizes, dtype):
    force(arrangement=uncopied)
    operands = tensors(rng, equation, sizes, dtype)
    (task,) = check(equation, operands, gemm="triton")
    assert {"table", "list"} & {*task.spec.tensors[0].modes[:3]}


@cases("dtype", ["float16", "float64", "complex64"])
@cases("sizes", [dict(a=24, c=3, d=40, b=8, e=24), dict(a=19, c=2, d=37, b=5, e=17)])
def test_folded_gemm(rng, force, sizes, dtype):
    force(arrangement=lambda x: matrices.FOLD in x.groups)
    tasks = check("aced,eb->dcba", tensors(rng, "aced,eb", sizes, dtype), gemm="triton")
    assert any(task.spec.fold > 1 for task in tasks if task.kernel == "gemm")


@cases("dtype", ["float16", "float64"])
@cases("k", [8, 7])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter multiplies the padding too
def test_copies_before_gemm(rng, force, dtype, k):
    force(arrangement=lambda x: len(x.copies) == 3)
    operands = tensors(rng, "akbl,lck", dict(a=7, b=9, c=21, k=k, l=5), dtype)
    tasks = check("akbl,lck->bca", operands, k == 7, gemm="triton")
    assert kernels(tasks) == ["direct", "direct", "gemm", "direct"]
    assert {x.vector for x in tasks[2].spec.tensors} == {16 // ITEM_BYTES[dtype]}


@cases("persistent", [False, True])
@cases("descriptors", [False, True])
@cases("equation", ["ik,kj->ij", "bki,bjk->bji"])
def test_descriptors_and_persistent_programs(rng, force, equation, descriptors, persistent):
    force(
        arrangement=uncopied, block_m=64, block_n=32, descriptors=descriptors, persistent=persistent
    )
    operands = tensors(rng, equation, dict(b=2, i=200, j=72, k=88), "float16")
    (task,) = check(equation, operands, gemm="triton", on=dataclasses.replace(GPU, units=1))
    assert task.spec.tensors[0].described == descriptors


@cases("dtype", ["float16", "float32", "float64", "complex64"])
def test_largest_and_smallest_tile(rng, force, dtype):
    operands = tensors(rng, "ik,kj", dict(i=72, j=40, k=72), dtype)
    fitting = [x for x in tiles(GPU, dtype) if footprint(GPU, dtype, x, 8, 8).occupancy]
    for tile in (min(fitting), max(fitting)):
        force(arrangement=uncopied, **tile._asdict())
        check("ik,kj->ij", operands, gemm="triton")


def test_descriptors_add_to_the_target(rng, force):
    force(arrangement=uncopied, block_m=64, block_n=32, descriptors=True)
    operands = tensors(rng, "ik,kj", dict(i=72, j=40, k=40), "float16")
    (task,) = check("ik,kj->ij", operands, accumulate=True, gemm="triton")
    assert [x.described for x in task.spec.tensors] == [True, True, False]


def test_tiles_are_dealt_to_dies(rng, force):
    force(block_m=16, block_n=16, num_warps=1)
    operands = tensors(rng, "bik,bkj", dict(b=3, i=40, j=35, k=9))
    check("bik,bkj->bij", operands, gemm="triton", on=dataclasses.replace(GPU, name="x", dies=8))


@cases("accumulate", [False, True])
@cases("equation", ["ik,jk->ji", "bik,bkj->bij", "ikab,jbk->aji", "ibk,kjb->ijb", "k,kj->j"])
def test_vendor_gemm(rng, equation, accumulate):
    operands = tensors(rng, equation, dict(a=3, b=4, i=9, j=7, k=5))
    assert "vendor" in kernels(check(equation, operands, accumulate, gemm="vendor"))


@cases("dtype", ITEM_BYTES)
def test_every_dtype(rng, dtype):
    sizes = dict(i=37, j=5, k=3, l=3000)
    assert kernels(check("ik,kj->ji", tensors(rng, "ik,kj", sizes, dtype)))[0] == "direct"
    if not dtype.endswith("float16"):
        sizes["l"] = 20001
    assert kernels(check("kl,l->k", tensors(rng, "kl,l", sizes, dtype)))[0] == "reduce"


@cases("accumulate", [False, True])
@cases(
    "equation", ["ijk->", "ijk->j", "ijk->ki", "ijk,kji->", "ijk,i->kj", "iij->j", "ijk,kji->jik"]
)
def test_sums_and_products(rng, equation, accumulate):
    check(equation, tensors(rng, equation, dict(i=35, j=3, k=52), "float32"), accumulate)


@cases("dtype", ["uint8", "float16", "float32", "float64", "complex128"])
@cases("shape", [(67, 35), (3, 300), (300, 3), (32, 3, 40), (7, 11, 5, 3, 3), (2,) * 12])
def test_permutation_copy(rng, shape, dtype):
    source = tensor(rng, shape, dtype)
    for order in (range(len(shape))[::-1], rng.permutation(len(shape))):
        labels = string.ascii_letters[: len(shape)]
        equation = labels + "->" + "".join(labels[i] for i in order)
        out = source.new_empty([shape[i] for i in order])
        runner_for(equation, [source], out)([source], out)
        assert host(out).tobytes() == host(source).transpose(order).tobytes()


@cases("dtype", ["uint8", "float16", "float64"])
@cases("shape", [(131, 19), (67, 3, 37)])
def test_copy_writes_straddling_rows_by_sectors(rng, shape, dtype):
    equation = "abc"[: len(shape)] + "->" + "cba"[-len(shape) :]
    (task,) = check(equation, [tensor(rng, shape, dtype)], gemm="triton")
    assert task.spec.sector == 32 // ITEM_BYTES[dtype]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter multiplies the padding too
def test_copy_writes_vectors_into_padding(rng, force):
    force(arrangement=lambda x: [copy.matrix for copy in x.copies] == [0])
    operands = tensors(rng, "ik,kj", dict(i=51, j=20, k=19), "float16")
    copy, _ = check("ik,kj->ij", operands, gemm="triton")
    assert [x.vector for x in copy.spec.tensors] == [1, 8]


@cases("block_n, num_stages", [(48, 3), (96, 3), (80, 1)])
@cases("equation", ["aci,ij->cja", "aic,ji->acj"])
def test_uneven_widths_and_single_blocks(rng, force, equation, block_n, num_stages):
    force(arrangement=uncopied, block_m=64, block_n=block_n, block_k=32, num_stages=num_stages)
    operands = tensors(rng, equation, dict(a=10, c=11, i=27, j=102))
    (task,) = check(equation, operands, accumulate=True, gemm="triton")
    assert task.spec.block_n + task.spec.extra_n == block_n and task.spec.loops == (num_stages > 1)


@cases("dtype", ["float16", "float64"])
def test_fold_for_short_runs_of_columns(rng, force, dtype):
    force(arrangement=lambda x: matrices.FOLD in x.groups and not x.copies)
    operands = tensors(rng, "akf,kih", dict(a=19, f=21, h=5, i=3, k=9), dtype)
    (task,) = check("akf,kih->ifah", operands, gemm="triton")
    assert task.spec.fold > 1


def test_copy_keeps_signed_zeros_and_nan_bits():
    bits = torch.tensor([-(1 << 31), 0x7FC00123, 0x7F800001, 1], dtype=torch.int32, device=DEVICE)
    source, out = bits.view(torch.float32).view(2, 2), torch.empty(2, 2, device=DEVICE)
    runner_for("ij->ji", [source], out)([source], out)
    assert torch.equal(out.view(torch.int32), bits.view(2, 2).T)


@cases("dtype", ["float16", "float32", "float64"])
@cases("gemm", ["auto", "triton"])
def test_unaligned_operands_after_aligned_ones(rng, dtype, gemm):
    memory, b = tensor(rng, (32 * 32 + 1,), dtype), tensor(rng, (32, 32), dtype)
    runner = runner_for("ik,kj->ij", [memory[1:].view(32, 32), b], gemm=gemm)
    for a in (memory[:-1].view(32, 32), memory[1:].view(32, 32)):
        near(runner([a, b]), host(a.double() @ b.double()), a, rtol=4 * torch.finfo(a.dtype).eps)


@table(
    "spec, gemm",
    circuit=("circuit:rows=2,cols=3,depth=4", "auto"),
    lattice=("lattice:rows=3,cols=4,bond=4", "auto"),
    lattice_of_gemms=("lattice:rows=3,cols=3,bond=5", "triton"),
    mps=("mps:sites=5,bond=40", "auto"),
    mps_of_vendor_gemms=("mps:sites=4,bond=9", "vendor"),
)
def test_networks_with_operands_that_move(spec, gemm):
    import opt_einsum

    instance, runner, results = generate(spec), None, []
    for seed in range(2):
        arrays = [x * (1 + seed / 7) for x in instance.operands(seed)]
        operands = [torch.from_numpy(x).to(DEVICE) for x in arrays]
        runner = runner or runner_for(instance.equation, operands, gemm=gemm)
        results.append(
            (runner(operands), opt_einsum.contract(instance.equation, *arrays), operands)
        )
    for got, want, _ in results:
        near(got, want, got, rtol=1e-10 if got.real.dtype == torch.float64 else 1e-4)


@cases("gemm", ["auto", "triton", "vendor"])
def test_a_dense_result_holds_early_intermediates(rng, gemm):
    equation, path = "ab,bc,cd,de->ae", [(0, 1), (0, 2), (0, 1)]
    operands = tensors(rng, equation, dict(a=40, b=8, c=48, d=4, e=64))
    out = operands[0].new_empty(40, 128)
    sizes = [
        runner_for(equation, operands, *target, path=path, gemm=gemm).workspace_bytes
        for target in ((None,), (out[:, :64],), (out[:, :64].contiguous(), True))
    ]
    assert sizes[0] < 40 * 48 * 8 <= min(sizes[1:])
    check(equation, operands, path=path, gemm=gemm)


@cases("dtype", [torch.float32, torch.float64], ids=str)
@cases(
    "equation, shapes",
    [
        ("kai,kj->iaj", [(3001, 25, 411), (3001, 4001)]),
        ("ik,kj->ij", [(6001, 6001), (6001, 2001)]),
        ("ik,jk->ij", [(1000, 60000), (1000, 60000)]),
    ],
)
def test_copies_and_partial_sums_obey_a_memory_limit(monkeypatch, equation, shapes, dtype):
    monkeypatch.setattr(backend, "find_gpu", lambda device: GPUS["h100"])
    monkeypatch.setattr(execute, "backend_name", lambda *job: "gpu")
    operands = [torch.empty(shape, dtype=dtype, device=DEVICE) for shape in shapes]
    assert se.plan(equation, *operands, memory_limit="8MiB").info.peak_bytes <= 8 << 20


@cases(
    "equation, side, options, want",
    [
        ("ab->a", 99, {}, True),
        ("ab->a", 4999, {}, False),
        ("ab->a", 99, {"order": "C"}, False),
        ("aa->", 99, {}, False),
        ("ab->ba", 99, {"order": "C"}, True),
        ("ab->ba", 2999, {"order": "C"}, False),
        ("ab->ba", 2999, {"order": "F", "dtype": "float64"}, False),
        ("ab->ba", 99, {"order": "F", "dtype": "float64"}, True),
    ],
)
def test_which_copies_and_sums_are_left_to_torch(monkeypatch, equation, side, options, want):
    monkeypatch.setattr(backend, "find_gpu", lambda device: GPU)
    monkeypatch.setattr(execute, "backend_name", lambda *job: "gpu")
    plan = se.plan(equation, torch.empty(side, side, device=DEVICE), **options)
    assert [step.kernel.startswith("torch.") for step in plan.steps()] == [want]
    assert not want or plan.info.peak_bytes == 0


@cases("dtype", ["float32", "complex128"])
@table(
    "equation, sizes",
    summed=("bca,ac->b", dict(a=62, b=35, c=21)),
    outer=("ed,a->ade", dict(a=40, d=19, e=35)),
)
def test_a_small_input_is_put_in_the_order_of_the_largest_tensor(rng, equation, sizes, dtype):
    one_unit = dataclasses.replace(GPU, units=1, ghz=0.1)
    tasks = check(equation, tensors(rng, equation, sizes, dtype), on=one_unit)
    assert [len(task.buffers) for task in tasks[:2]] == [2, 3]


@cases("dtype", ["float16", "float64", "complex64", "complex128"])
@table(
    "equation, gemm",
    direct=("ab->ba", "auto"),
    reduce=("ak->a", "auto"),
    gemm=("ak,kb->ab", "triton"),
    vendor=("ak,kb->ab", "vendor"),
    graph=("ab,bc,cd,de,ef->af", "auto"),
)
def test_each_call_scales_out_by_its_own_factor(rng, equation, gemm, dtype):
    sizes = dict(a=19, b=18, c=2, d=3, e=2, f=5, k=70)
    shapes = [[sizes[c] for c in term] for term in equation.replace("->", ",").split(",")]
    *values, old = [rng.integers(-1, 2, shape) * (1 + 1j) for shape in shapes]
    *values, old = [x if "complex" in dtype else x.real for x in (*values, old)]
    *operands, out = [torch.from_numpy(x.astype(dtype)).to(DEVICE) for x in (*values, old)]
    runner = runner_for(equation, operands, out, accumulate=True, gemm=gemm)
    want = old
    for beta in [-2, 1, 0.5j if "complex" in dtype else 0.5]:
        want = np.einsum(equation, *values) + beta * want
        runner(operands, out) if beta == 1 else runner.scaled_into(operands, out, beta)
        assert np.array_equal(host(out), want.astype(dtype))


def test_the_plan_names_a_whole_uneven_tile(rng, force):
    force(block_m=64, block_n=48, block_k=16, num_stages=3)
    (step,) = runner_for("ik,kj->ij", [tensor(rng, (70, 70))] * 2, gemm="triton").report()
    assert "gemm 64x48x16" in step.kernel


@table(
    "equation, sizes, dtype",
    target=("abck->bac", {"a": 2, "b": 2, "c": 16, "k": 8192}, "float32"),
    target_of_bytes=("abck->bac", {"a": 2, "b": 2, "c": 16, "k": 300}, "int8"),
    input=("ak,ka->a", {"a": 2, "k": 1 << 15}, "float64"),
    input_of_bytes=("ak,kb->ab", {"a": 4, "b": 16, "k": 1024}, "int8"),
)
def test_a_tile_of_fewer_sums_than_a_vector(rng, monkeypatch, equation, sizes, dtype):
    monkeypatch.setattr(Setting, "is_common", lambda *_: False)
    assert "reduce" in kernels(check(equation, tensors(rng, equation, sizes, dtype)))


@cases("gemm", ["triton", "vendor"])
def test_a_forced_gemm_of_scalars(rng, gemm):
    assert kernels(check(",->", tensors(rng, ",", {}), gemm=gemm)) == ["direct"]


def test_launches_stay_within_the_cards_limit():
    def programs(side, card):
        a = torch.empty((side, 8192), dtype=torch.int8, device="meta")
        return runner_for("ik,jk->ij", [a, a], on=GPUS[card]).schedule().launches[0].programs

    assert programs(32768, "mi300x") * 128 < 2**32 and programs(200_000, "h200") < 2**31
    with pytest.raises(ValueError, match="launches at most"):
        programs(100_000, "mi300x")


@pytest.fixture
def on_gpu(monkeypatch):
    """Sends public calls to the GPU backend, also in the interpreter."""
    monkeypatch.setattr(backend, "find_gpu", lambda device: GPU)
    monkeypatch.setattr(execute, "backend_name", lambda *job: "gpu")
    se.release_memory()
    yield
    se.release_memory()


@cases("source", ITEM_BYTES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # overflow in the interpreter
def test_every_conversion_gives_torchs_values(rng, on_gpu, source):
    bits = torch.from_numpy(rng.integers(0, 256, 16 * 275, np.uint8))
    bits[:16] = torch.tensor([0, 0, 0, 0, 0, 0, 0, 128] * 2)  # -0.0 in every format
    a = bits % 3 == 0 if source == "bool" else bits.view(getattr(torch, source))
    if INTERPRETED and source == "bfloat16":  # the interpreter misreads its subnormal numbers
        a = a.masked_fill(a.abs() < 2e-38, -0.0)
    for target in ("int8", "uint16", "int64", "float32", "float64", "complex64", "complex128"):
        if source != target and backend.can_convert(source, target):
            options = {"dtype": target, "casting": "unsafe", "engine": "compiled"}
            assert se.plan("a->a", a.to(DEVICE), **options).steps()[0].kernel == "convert"
            got = host(se.einsum("a->a", a.to(DEVICE), **options))
            want = host(a.to(getattr(torch, target)))
            np.testing.assert_array_equal(got, want, f"to {target}", strict=True)
            assert (np.signbit(got.real) == np.signbit(want.real))[want == 0].all()


@table(
    "equation, gemm, want",
    sum=("ab,b->a", "auto", "reduce"),
    product=("ab,b->ab", "auto", "direct"),
    gemm=("ab,bc->ac", "triton", "convert + "),
)
def test_only_a_gemm_needs_a_converted_copy(rng, on_gpu, equation, gemm, want):
    a, b = tensors(rng, equation, {"a": 40, "b": 700, "c": 20}, "float32")
    plan = se.plan(equation, a, b.double(), gemm=gemm)
    assert plan.steps()[0].kernel.startswith(want)
    torch.testing.assert_close(plan(a, b.double()), torch.einsum(equation, a.double(), b.double()))


@cases("dtype", ["float16", "float64"])
@cases("equation, accumulate", [("ab,ba->", False), ("cab,cba->c", True)])
def test_a_sum_over_crossed_inputs_takes_two_stages(rng, equation, accumulate, dtype):
    operands = tensors(rng, equation, {"a": 61, "b": 3001, "c": 2}, dtype)
    first, *_ = check(equation, operands, accumulate, on=dataclasses.replace(GPU, units=2))
    assert first.spec.tensors[0].fast != first.spec.tensors[1].fast


def test_products_are_fused_into_their_consumer(rng):
    equation = "abcd,ab,bc,cd,de->abce"
    operands = tensors(rng, equation, dict(a=9, b=11, c=13, d=3, e=2), "complex128")
    (task,) = check(equation, operands, path=[(0, 1), (0, 3), (0, 2), (0, 1)])[-1:]
    assert len(task.buffers) > 2


def test_small_steps_share_launches_and_programs(rng):
    equation = "ab,bc,cd,de,ef,fg,gh,hi->ai"
    operands = tensors(rng, equation, dict.fromkeys("abcdefghi", 3))
    for path, launches in (([(0, 1)] * 7, 3), ([(0, 1), *[(0, i) for i in range(6, 0, -1)]], 1)):
        check(equation, operands, path=path)
        assert len(runner_for(equation, operands, path=path).schedule().launches) == launches


def test_two_tiny_steps_outside_a_graph(rng):
    check("ab,bc,cd->ad", tensors(rng, "ab,bc,cd", dict.fromkeys("abcd", 3)))


def test_wide_offsets(rng, monkeypatch):
    monkeypatch.setattr("strided_einsum.backends.gpu.schedule._NARROW", 16)
    for equation in ("iak,kj->jai", "iak,ka->i", "iak->kai", "ia,ak,kj,jb,bc->ic"):
        operands = tensors(rng, equation, dict(i=35, a=30, k=40, j=20, b=2, c=3))
        check(equation, operands, gemm="triton" if "j" in equation else "auto")


def test_freed_storage_is_refused(rng):
    a, b = tensors(rng, "ik,kj", dict(i=3, j=4, k=5))
    runner = runner_for("ik,kj->ij", [a, b])
    b = b.clone()
    b.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="tensor 1 has no memory"):
        runner([a, b])


def test_card_without_float64_is_refused(rng):
    card = GPUS["b580"]
    card = dataclasses.replace(card, peaks=card.peaks._replace(vector_double=0))
    with pytest.raises(TypeError, match="no float64"):
        runner_for("i,i->", tensors(rng, "i,i", {"i": 3}), on=card)
