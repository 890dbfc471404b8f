"""`torch.func`, forward mode, autocast, tracers, subclasses and `torch.compile`."""

import functools

import numpy as np
import pytest
from support.gradients import leaves, same_gradients, verify_gradients
from support.libraries import DEVICE, cases, table
from support.operands import host, make
from support.oracle import agree, expect, near, verify

import strided_einsum as se

torch = pytest.importorskip("torch")
func, forward_ad = torch.func, torch.autograd.forward_ad

compiled = functools.partial(se.einsum, engine="compiled")


@pytest.fixture
def compiler():
    from torch._functorch import config

    # The comparisons keep graphs, which donated buffers forbid.
    with config.patch(donated_buffer=False):
        yield torch.compile
    torch.compiler.reset()


def test_vmap(rng):
    a, b = make(rng, "torch", [(3, 6, 4), (4, 5)])
    got = torch.vmap(lambda x: se.einsum("ab,bc->ca", x, b), in_dims=1)(a)
    agree(got, *expect("anb,bc->nca", [a, b]))


def test_forward_mode(rng):
    a, b, tangent = make(rng, "torch", [(3, 4), (4, 5), (3, 4)])
    _, got = torch.func.jvp(lambda x: se.einsum("ab,bc->ac", x, b), (a,), (tangent,))
    agree(got, *expect("ab,bc->ac", [tangent, b]))


def test_per_sample_gradients(rng, compiler):
    w, xs = make(rng, "torch", [(3, 4), (5, 4)])
    grad = torch.func.grad(lambda m, x: se.einsum("ab,b->", m, x))
    got = torch.vmap(grad, in_dims=(None, 0))(w, xs)
    near(got, np.broadcast_to(host(xs)[:, None], (5, 3, 4)), w)


@cases("fullgraph", [False, True])
def test_compile(rng, compiler, fullgraph):
    torch.compiler.reset()
    call = lambda a, b: se.einsum("nab,nbc->nca", a, b)
    call = compiler(call, backend="aot_eager", fullgraph=fullgraph)
    verify_gradients(rng, "nab,nbc->nca", make(rng, "torch", [(2, 3, 4), (2, 4, 5)]), call)


@cases("second", ["float32", "bfloat16"])
def test_autocast(rng, second):
    a, b = make(rng, "torch", [(20, 16), (16, 24)], "f4")
    with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
        verify("ab,bc->ac", a, b.to(getattr(torch, second)), gives=torch.bfloat16)
    verify("ab,bc->ac", a, b)


def test_the_profiler_shows_each_call(rng):
    a = make(rng, "torch", [(60, 60)])[0]
    se.einsum("ab,bc,cd->ad", a, a, a)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        se.einsum("ab,bc,cd->ad", a, a, a), se.einsum("ab,bc,cd->ad", a, a, a)
    assert [x.name for x in profile.events()].count("strided_einsum::einsum") == 2


def test_meta_tensors():
    a, b = (torch.empty(s, device="meta") for s in [(9, 10**5, 7), (7, 10**5)])
    got = se.einsum("nab,bc->cna", a, b)
    assert got.is_meta and got.shape == (10**5, 9, 10**5) and got.dtype == a.dtype


def batched_backward(f):
    return lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)


def vmapped_backward(f):
    def run(x):
        y = f(x.requires_grad_())
        return torch.vmap(lambda v: torch.autograd.grad(y, x, v)[0])(torch.stack([y, -y]).detach())

    return run


def dual(f):
    def run(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent

    return run


def vmapped(f):
    return lambda x: torch.vmap(f, in_dims=1)(torch.stack([x, x.cos()], 1))


def grad_of_sum(f):
    return func.grad(lambda x: f(x).sin().sum())


@table(
    "options",
    auto={},
    compiled={"engine": "compiled"},
    sliced={"sliced": "b", "engine": "compiled"},
)
@table(
    "transforms",
    grad=[grad_of_sum],
    grad_grad=[grad_of_sum, grad_of_sum],
    vmap_vmap=[vmapped, vmapped],
    vmap_grad=[grad_of_sum, vmapped],
    grad_vmap=[vmapped, grad_of_sum],
    jacfwd=[func.jacfwd],
    jacrev=[func.jacrev],
    hessian=[func.jacrev, func.jacfwd],
    jacrev_jacfwd=[func.jacfwd, func.jacrev],
    jacfwd_jacfwd=[func.jacfwd, func.jacfwd],
    dual=[dual],
    dual_grad=[grad_of_sum, dual],
    functionalize=[func.functionalize],
    batched_backward=[batched_backward],
    vmapped_backward=[vmapped_backward],
)
def test_transforms_agree_with_torch(rng, transforms, options):
    x, m = make(rng, "torch", [(3, 3), (3, 2, 1)])

    def transformed(einsum):
        f = lambda x: einsum("ab,bcz,dd,ea->ce", x, m, x, x.sin())
        f(x)  # a remembered call must not be taken under the transform
        return functools.reduce(lambda f, t: t(f), transforms, f)(x.clone())

    want = transformed(torch.einsum)
    near(transformed(functools.partial(se.einsum, **options)), host(want), want)


@table(
    "ours, theirs",
    permute=(lambda x: se.permute(x, [1, 0]), lambda x: x.T.clone()),
    tensordot=(lambda x: se.tensordot(x, x, 1), lambda x: x @ x),
    plan=(lambda x: se.plan("ab,bc->ac", (3, 3), (3, 3), shapes=True)(x, x), lambda x: x @ x),
    out=(lambda x: compiled("ab,bc->ac", x, x, out=x * 1, beta=2), lambda x: x @ x + 2 * x),
    fortran=(lambda x: compiled("ab,bc->ac", x, x, order="F", alpha=2), lambda x: 2 * x @ x),
    empty=(lambda x: se.einsum("ab,bc->ac", x[:, :0], x[:0]) + x, lambda x: x * 1),
    trace=(lambda x: compiled("aa->", x), lambda x: x.diagonal().sum()),
)
@cases("transform", [grad_of_sum, vmapped, dual, func.jacfwd, "compile"])
def test_every_entry_point_under_transforms(rng, compiler, transform, ours, theirs):
    (x,) = make(rng, "torch", [(3, 3)])
    if transform == "compile":
        planned = se.plan("ab,bc->ac", x, x)
        call = (lambda x: planned(x, x)) if "plan" in ours.__code__.co_names else ours
        call = compiler(call, backend="aot_eager", fullgraph=True)
        same_gradients(call(x.requires_grad_()), theirs(x), [x])
    else:
        near(transform(ours)(x), host(transform(theirs)(x)), x)


@cases("eq", ["ab,bc->ac", "ab,ab->ab", "ab->a", "ab,bc,cd->ad", "ab,cd->ac", "ab->ba"])
@cases("dtype", ["f4", "f8", "c8"])
def test_autocast_follows_torch(rng, eq, dtype):
    operands = leaves(rng, [(8, 8)] * (eq.count(",") + 1), dtype)
    compiled(eq, *operands)
    with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
        got, want = compiled(eq, *operands), torch.einsum(eq, *operands)
    near(got, host(want), want, rtol=0.03)
    for a, b in zip(*[torch.autograd.grad(y.sum().real, operands) for y in (got, want)]):
        near(a, host(b), b, rtol=0.03)


def test_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        a, b = (torch.empty(s, requires_grad=True) for s in [(9, 10**4, 7), (7, 10**4)])
        got = se.einsum("nab,bc->cna", a, b)
        got.sum().backward()
    assert got.shape == (10**4, 9, 10**4) and a.grad.shape == a.shape


def test_subclass_is_kept(rng):
    class Tagged(torch.Tensor):
        pass

    a, b = operands = leaves(rng, [(3, 4), (4, 5)])
    got = compiled("ab,bc->ac", a.as_subclass(Tagged), b)
    assert type(got) is Tagged
    same_gradients(got.as_subclass(torch.Tensor), a @ b, operands)


class Layer(torch.nn.Module):
    def forward(self, a, b):
        return compiled("na,ab,bc->cn", a, b, b)


@pytest.mark.filterwarnings("ignore")
@cases("tracer", ["make_fx", "symbolic", "jit", "export", "strict_export"])
def test_tracers_record_the_contraction(rng, compiler, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    example = tuple(make(rng, "torch", [(5, 4), (4, 4)]))
    Layer()(*example)
    rows = 5
    if tracer == "jit":
        traced = torch.jit.trace(Layer(), example)
    elif tracer.endswith("export"):
        rows, shapes = 7, ({0: torch.export.Dim("n")}, None)
        strict = tracer != "export"
        traced = torch.export.export(
            Layer(), example, dynamic_shapes=shapes, strict=strict
        ).module()
    else:
        traced = make_fx(Layer(), tracing_mode="real" if tracer == "make_fx" else tracer)(*example)
    a, b = make(rng, "torch", [(rows, 4), (4, 4)])
    near(traced(a, b), host((a @ b @ b).T), a)


@cases("backend", ["eager", "aot_eager", "inductor"])
def test_compile_with_dynamic_shapes(rng, compiler, backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    def step(einsum, x, w, v):
        return einsum("nab,bc,...ccd->nda", x.sin().transpose(1, 2), w, v).cos()

    counter = CompileCounterWithBackend(backend)
    call = compiler(
        functools.partial(step, compiled), backend=counter, fullgraph=True, dynamic=True
    )
    for n in [5, 9, 12]:
        operands = leaves(rng, [(n, 4, n + 2), (4, 3), (3, 3, 6)])
        same_gradients(call(*operands), step(torch.einsum, *operands), operands)
    assert counter.frame_count == 1


@table(
    "call",
    sublists=lambda a, b: compiled(a, [..., 1], b, [1, 2], [..., 2]),
    path=lambda a, b: compiled("ab,bc,->ac", a, b, 1.0, optimize=[(0, 1), (0, 1)]),
    limit=lambda a, b: compiled("ab,bc,->ac", a, b, 0.5, alpha=2.0, memory_limit="64B"),
    conjugate=lambda a, b: compiled("ab,bc->ac", a.conj(), b.conj()).conj(),
)
@cases("dtype", ["f8", "c16"])
def test_compile_with_options(rng, compiler, call, dtype):
    a, b = operands = leaves(rng, [(3, 4), (4, 5)], dtype)
    call = compiler(call, backend="aot_eager", fullgraph=True, dynamic=True)
    same_gradients(call(a, b), a @ b, operands)


@cases("transform", [grad_of_sum, vmapped, lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))[1]])
def test_compile_of_a_transform(rng, compiler, transform):
    (x,) = make(rng, "torch", [(3, 3)])
    call = transform(lambda x: compiled("ab,bc->ac", x, x))
    got = compiler(call, backend="aot_eager", fullgraph=True)(x)
    near(got, host(transform(lambda x: x @ x)(x)), x)


def test_dual_tensors_reach_a_compiled_function(rng, compiler):
    (x,) = make(rng, "torch", [(3, 3)])
    call = compiler(lambda x: compiled("ab,bc->ac", x, x), backend="aot_eager")
    call(x)
    near(dual(call)(x), host(dual(lambda x: x @ x)(x)), x)


def test_compile_under_autocast(rng, compiler):
    a, b = operands = leaves(rng, [(8, 8), (8, 8)], "f4")
    call = compiler(lambda a, b: compiled("ab,bc->ac", a, b), backend="aot_eager", fullgraph=True)
    with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
        got, want = call(a, b), a @ b
    near(got, host(want), want, rtol=0.03)
    for x, y in zip(*[torch.autograd.grad(r.sum(), operands) for r in (got, want)]):
        near(x, host(y), y, rtol=0.03)


def test_compile_runs_other_calls_outside_the_graph(rng, compiler):
    import opt_einsum

    greedy = opt_einsum.RandomGreedy(max_repeats=2)
    (x,) = leaves(rng, [(3, 3)])
    call = compiler(lambda x: se.einsum("ab,bc,cd", x, x, x, optimize=greedy), backend="aot_eager")
    same_gradients(call(x), x @ x @ x, [x])
    a = host(x)
    near(compiler(lambda a: se.einsum("ab,bc", a, a), backend="eager")(a), a @ a, a)
