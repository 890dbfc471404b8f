"""CuPy's arrays on our GPU kernels. These need an NVIDIA card."""

import gc
import weakref

import numpy as np
import pytest

import strided_einsum as se

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.filterwarnings("error:strided_einsum")
cases = pytest.mark.parametrize


def agrees(got, want):
    assert type(got) is cupy.ndarray and got.dtype == want.dtype
    np.testing.assert_allclose(got.get(), want, rtol=2e-4)


@cases("dtypes", ["ff", "dd", "fd", "fD", "if", "ii", "bH", "??"])
@cases("equation", ["abc,cd->dab", "abc,cb->", "aab,bc->ac", "abc->b", "abc->cab"])
def test_results_are_numpy_s(rng, equation, dtypes):
    terms = equation.partition("->")[0].split(",")
    arrays = [rng.uniform(0.5, 3, [37] * len(x)).astype(d) for x, d in zip(terms, dtypes)]
    agrees(se.einsum(equation, *map(cupy.asarray, arrays)), np.einsum(equation, *arrays))


def test_reversed_and_broadcast_views(rng):
    a, b = rng.random((2, 50, 50))
    x, y, out = (
        cupy.asarray(a)[::-1, 1::2],
        cupy.broadcast_to(cupy.asarray(b[0]), (25, 50)),
        cupy.asarray(b),
    )
    assert se.einsum("ab,bc->ac", x, y, out=out[:, ::-1], alpha=2, beta=3).base is out
    agrees(out, 3 * b + 2 * (a[::-1, 1::2] @ np.broadcast_to(b[0], (25, 50)))[:, ::-1])


def test_a_transpose_shares_memory_and_a_result_outlives_its_tensor():
    a = cupy.zeros((3, 4))
    se.einsum("ab->ba", a[1:])[2, 0] = 5
    assert a[1, 2] == 5
    results = [se.tensordot(a + i, a, (1, 1)) for i in range(4)]
    assert [float(x[0, 1]) for x in results] == [0, 5, 10, 15]


def test_work_is_in_the_order_of_the_current_stream():
    a = cupy.ones((2048, 2048))
    se.einsum("ab,bc->ac", a, a)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(20):
            a = se.einsum("ab,bc->ac", a @ a / 2048, a) / 2048
        assert bool((a == 1).all())
    gc.collect()
    se.release_memory()  # frees tables that were used on that stream


def test_streams_that_come_and_go_leave_nothing_behind():
    torch, a = pytest.importorskip("torch"), cupy.ones((512, 512))
    cupy.cuda.Device().synchronize()

    def visit(count):
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(count)]
        results, totals = [], []
        for i, stream in enumerate(streams):
            with stream:
                results.append(se.einsum("ab,bc,cd->ad", a * i, a, a))
                totals.append(se.einsum("ab,bc,cd,de,ef,fa->", results[-1], *[a / 512] * 5))
        cupy.cuda.Device().synchronize()
        assert [float(x) for x in totals] == [i * 512.0**3 for i in range(count)]
        return list(map(weakref.ref, streams))

    visit(40)
    reserved = torch.cuda.memory_reserved()
    for _ in range(5):
        gone = visit(40)
        gc.collect()
        assert not any(stream() for stream in gone)
    assert torch.cuda.memory_reserved() < 1.5 * reserved
    se.release_memory()
    torch.cuda.empty_cache()


@cases("others", [0, 40])
def test_a_dropped_result_is_not_overwritten_while_its_stream_reads_it(others):
    a, slow = cupy.ones((1024, 1024)), cupy.ones((4096, 4096))
    first, *rest = [cupy.cuda.Stream(non_blocking=True) for _ in range(2 + others)]
    cupy.cuda.Device().synchronize()
    with first:
        result = se.einsum("ab,bc->ac", a, a)
    for stream in rest:
        with stream:
            se.einsum("ab,bc->ac", a, a)
    with first:
        for _ in range(20):
            slow @ slow
        copy = result + 0
        del result
    for stream in rest[::-1]:
        with stream:
            se.einsum("ab,bc->ac", a * 0, a)
    first.synchronize()
    assert bool((copy == 1024).all())


def test_the_plan_runs_our_kernels_and_refuses_a_foreign_out():
    a = cupy.ones((40, 40))
    mantissa, exponent = se.einsum("ab,bc,ca->", a, a, a, strip_exponent=True)
    assert float(mantissa) * 10 ** float(exponent) == pytest.approx(40**3)
    with pytest.raises(TypeError, match="CuPy array"):
        se.einsum("ab,bc->ac", a, a, out=np.ones((40, 40)))
