"""`strip_exponent`: values beyond a dtype's range, and entries far apart."""

import math

import numpy as np
import pytest
from support.libraries import both, cases, table, torch
from support.networks import ascii_equation, random_cut, random_net
from support.operands import draw, host, interleave, make, put
from support.oracle import agree, expect

import strided_einsum as se


def stripped(lib, equation, *arrays, **options):
    operands = [put(lib, np.asarray(x)) for x in arrays]
    mantissa, exponent = se.einsum(equation, *operands, strip_exponent=True, **options)
    return host(mantissa), exponent


@both
@cases("dtype", ["f4", "f8", "c16"])
@cases("scale", [1e20, 1e-20])
@cases("sliced", [(), (0, 30), (0, 60, 20)], ids=str)
def test_a_product_far_outside_the_range(rng, lib, dtype, scale, sliced):
    factors = [np.linalg.qr(draw(rng, (3, 3), dtype))[0] for _ in range(60)]
    operands = [put(lib, x * scale) for x in factors]
    args = interleave(operands, [[i, i + 1] for i in range(60)], [0, 60])
    mantissa, exponent = se.einsum(*args, strip_exponent=True, sliced=sliced)
    assert mantissa.dtype == operands[0].dtype and 1 <= abs(host(mantissa)).max() < 15
    got = host(mantissa) * 10 ** (exponent - 60 * round(math.log10(scale)))
    tolerance = 1e-4 if dtype == "f4" else 1e-12
    np.testing.assert_allclose(got, np.linalg.multi_dot(factors), atol=tolerance)


def test_random_networks(rng):
    for _ in range(60):
        net = random_net(rng, int(rng.integers(1, 6)), 6)
        eq, operands = ascii_equation(net), make(rng, "np", net.shapes)
        scaled = [x * 1e40 for x in operands]
        value, exponent = se.einsum(eq, *scaled, strip_exponent=True, sliced=random_cut(rng, eq))
        want, slack, dtype = expect(eq, operands)
        agree(value * 10 ** (exponent - 40 * len(operands)), want, 4 * slack, dtype)


def test_a_slice_of_zeros_does_not_hide_a_tiny_one():
    v = np.array([0, 1e-300])
    assert se.einsum("a,a,a->", v, v, v, strip_exponent=True, sliced="a") == pytest.approx(
        (1, -900)
    )


@table("values", zeros=[0.0, 0.0], empty=[], infinite=[np.inf, 1.0])
def test_values_without_an_exponent(values):
    v = np.array(values)
    assert se.einsum("a,a", v, v, strip_exponent=True) == (v @ v, 0)


def test_refusals():
    v = np.ones(3, int)
    with pytest.raises(TypeError, match="float64"):
        se.einsum("a,a", v, v, strip_exponent=True)
    assert se.einsum("a,a", v, v, strip_exponent=True, dtype="f8") == (3, 0)
    with pytest.raises(ValueError, match="out"):
        se.einsum("a,a", v, v, strip_exponent=True, out=np.zeros(()))


@both
@cases("sliced", ["", "a"])
@cases("dtype, far", [("f8", 1e300), ("c16", 1e300), ("f4", 1e35)])
def test_entries_far_below_the_largest_count(lib, sliced, dtype, far):
    v = np.array([far, 1 / far], dtype)
    assert stripped(lib, "a,a", v, v[::-1], sliced=sliced) == pytest.approx((2, 0))
    mantissa, exponent = stripped(lib, "a,a->a", v, np.ones(2, dtype), sliced=sliced)
    np.testing.assert_allclose(mantissa * 10**exponent, v, rtol=1e-6)


@both
def test_a_lone_small_entry_of_a_large_operand_counts(lib):
    a, b = np.zeros((2, 1, 300_001))
    a[0, 0], a[0, -1], b[0, -1] = 1e300, 1e-300, 3e-300
    assert stripped(lib, "ab,ab", a, b) == pytest.approx((3, -600))


@both
def test_so_do_the_two_parts_of_a_complex_number(lib):
    mantissa, exponent = stripped(lib, ",", 1e200 + 1e-200j, 1e200)
    assert mantissa.imag * 10**exponent == pytest.approx(1)


@both
def test_intermediates_may_span_any_range(lib):
    up, down = np.diag([1e100, 1, 1e-100]), np.diag([1e-100, 1, 1e100])
    args = interleave(
        [put(lib, x) for x in [up] * 20 + [down] * 20], [[i, i + 1] for i in range(40)]
    )
    path = [(0, 1), *[(0, i) for i in range(38, 0, -1)]]
    mantissa, exponent = se.einsum(*args, strip_exponent=True, optimize=path)
    np.testing.assert_allclose(host(mantissa) * 10**exponent, np.eye(3))


@both
def test_infinities_among_entries_far_apart(lib):
    a = [[np.inf, 1], [np.nan, 1], [0, 1], [-np.inf, np.inf]]
    mantissa, exponent = stripped(lib, "ab,b", a, [1e300, 1e-300])
    np.testing.assert_allclose(mantissa * 10**exponent, [np.inf, np.nan, 1e-300, np.nan])


@both
def test_a_result_that_no_exponent_can_hold(lib):
    mantissa, exponent = stripped(lib, "a,a->a", [1e300, 1e-300], [1e300, 1e-300])
    assert np.allclose(np.log10(mantissa) + host(exponent), [600, -600])
    mantissa, exponent = stripped(lib, "a,a,a->a", *[[2, 1e-300]] * 3)
    assert np.allclose(np.log10(mantissa) + host(exponent), [np.log10(8), -900])


@both
def test_a_half_precision_mantissa_keeps_its_small_entries(lib):
    v = np.array([2.0**14, 2.0**-13], "f2")
    mantissa, exponent = stripped(lib, "a,->a", v, np.float16(1))
    np.testing.assert_allclose(mantissa.astype(float) * 10**exponent, v, rtol=1e-3)


@cases("sliced", ["", "b"])
def test_torch_derivatives_of_every_order(rng, sliced):
    operands = [x.requires_grad_() for x in make(rng, "torch", [(2, 3), (3, 3, 3), (3, 2)], "c16")]

    def value(*xs):
        mantissa, exponent = se.einsum("ab,bcc,cd->a", *xs, strip_exponent=True, sliced=sliced)
        return mantissa * 10**exponent

    assert torch.autograd.gradcheck(value, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(value, operands, check_fwd_over_rev=True, fast_mode=True)


def test_torch_vmap_gives_each_sample_its_exponent():
    batch = put("torch", np.array([[3e-300, 0], [3, 4], [0, 3e300]]))

    def log_norm(x):
        mantissa, exponent = se.einsum("a,a", x, x, strip_exponent=True)
        return mantissa.log10() + exponent

    want = [math.log10(9) - 600, math.log10(25), math.log10(9) + 600]
    np.testing.assert_allclose(host(torch.vmap(log_norm)(batch)), want)
    slopes = host(torch.vmap(torch.func.grad(log_norm))(batch)) * math.log(10) / 2
    np.testing.assert_allclose(slopes, [[1e300 / 3, 0], [0.12, 0.16], [0, 1e-300 / 3]])


@pytest.mark.parametrize("digits", [200, -200])
def test_torch_the_gradient_of_a_zero_operand_is_in_range(digits):
    x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    y = torch.full((2,), 10.0**digits, dtype=torch.float64)
    mantissa, exponent = se.einsum("i,i,i", x, y, y, strip_exponent=True)
    mantissa.backward()
    assert mantissa == 0
    np.testing.assert_allclose(x.grad.log10() + exponent, 2 * digits)


@pytest.mark.filterwarnings("ignore")
def test_torch_a_trace_follows_the_exponent():
    def whole(x):
        mantissa, exponent = se.einsum("ij,ji", x, x, strip_exponent=True)
        return mantissa * 10**exponent

    x = torch.ones(2, 2, dtype=torch.float64)
    assert torch.isclose(torch.jit.trace(whole, x)(30 * x), x.new_tensor(3600))
