"""to_numpy, and other people's reads inside allow_numpy, under transforms and tracers."""

import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from tests.modules import Calls
from tests.versions import HAS_OLD_DYNAMO
from torchferry import allow_numpy, to_numpy

REMEDY = "numpy_op.*debug_callback"
READERS = {
    "to_numpy": to_numpy,
    "in a structure": lambda t: to_numpy({"a": [t]})["a"][0],
    "with a dtype": lambda t: to_numpy(t, dtype={"float32": "float64"}),
    ".numpy()": allow_numpy()(lambda t: t.numpy()),
    "np.asarray": allow_numpy()(lambda t: np.asarray(t)),
    ".tolist()": allow_numpy()(lambda t: t.tolist()),
}
# Each maps a function from a vector to a scalar to another such function.
TRANSFORMS = {
    "grad": lambda f: lambda x: grad(f)(x).sum(),
    "vjp": lambda f: lambda x: vjp(f, x)[1](torch.ones(()))[0].sum(),
    "jvp": lambda f: lambda x: jvp(f, (x,), (torch.ones_like(x),))[1],
    "functionalize": functionalize,
}
NESTINGS = [
    names
    for depth in (1, 2, 3)
    for names in itertools.product(TRANSFORMS, repeat=depth)
    # With a write through a view, torch itself fails on these two.
    if names.count("functionalize") < 2 and not (depth == 3 and names[1] == "functionalize")
]


@pytest.fixture(params=READERS)
def read(request):
    return READERS[request.param]


def as_list(values):
    return np.asarray(values).tolist()


def nested(names, f):
    for name in reversed(names):
        f = TRANSFORMS[name](f)
    return f


@pytest.mark.parametrize("names", NESTINGS, ids="-".join)
def test_reads_see_writes_through_views_and_leave_derivatives_alone(names):
    outside = torch.tensor([7.0])
    seen = []

    def f(x, readers=()):
        y = x.clone()
        tail = y[1:]
        y[:2].mul_(2)
        with torch.no_grad():
            seen.extend([as_list(read(t)) for t in (y, tail, outside)] for read in readers)
        return y.pow(4).sum() + tail.pow(4).sum()

    x = torch.tensor([1.0, 2.0, 3.0])
    result = nested(names, lambda x: f(x, READERS.values()))(x)
    assert seen == [[[2, 4, 3], [4, 3], [7]]] * len(READERS)
    assert result == nested([name for name in names if name != "functionalize"], f)(x)


@pytest.mark.parametrize("inner", ["grad", "jvp"])
def test_a_pending_write_to_an_outer_tensor_is_seen_from_an_inner_transform(inner):
    def f(x):
        y = x.clone()
        y[0].mul_(3)

        def g(z):
            assert to_numpy(y).tolist() == [3, 2]
            return z.sum()

        TRANSFORMS[inner](g)(torch.ones(2))
        return y.square().sum()

    assert grad(functionalize(f))(torch.tensor([1.0, 2.0])).tolist() == [18, 4]


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian])
def test_jacobians_batch_only_their_tangents(transform):
    def f(x):
        return (x * torch.tensor(to_numpy(x)) * x).sum()

    x = torch.tensor([1.0, 2.0])
    torch.testing.assert_close(transform(f)(x), transform(lambda y: (y * x * y).sum())(x))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_view_under_a_transform_is_read_only(name):
    def f(x):
        y = x.exp()
        assert not to_numpy(y).flags.writeable
        assert to_numpy(y, copy=True).flags.writeable
        return y.sum()

    TRANSFORMS[name](f)(torch.ones(2))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_tensor_that_escaped_its_transform_converts(name, read):
    kept = []

    def f(x):
        y = x * 2
        y[0].add_(1)
        kept.append(y)
        return x.sum()

    TRANSFORMS[name](f)(torch.tensor([1.0, 2.0]))
    assert as_list(read(kept[0])) == [3, 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_unusual_dtypes_convert_under_a_transform(dtype, read):
    def f(x):
        assert as_list(read(x.to(dtype).conj())) == [1, 2]
        return x.sum()

    grad(f)(torch.tensor([1.0, 2.0]))


def test_a_dual_tensor_gives_its_primal(read):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.tensor([1.0]), torch.tensor([5.0]))
        assert as_list(read(dual * 2)) == [2]
        assert not to_numpy(dual).flags.writeable
        assert to_numpy(torch.eye(2).to_sparse()).sum() == 2


@pytest.mark.parametrize("name", [None, *TRANSFORMS])
@pytest.mark.parametrize("vmap_is_outside", [True, False])
def test_a_batched_tensor_is_refused_at_any_level(name, vmap_is_outside, read):
    def f(x):
        read(x * 2)
        return x.sum()

    transform = TRANSFORMS.get(name, lambda f: f)
    g = vmap(transform(f)) if vmap_is_outside else transform(lambda x: vmap(f)(x).sum())
    with pytest.raises(RuntimeError, match=REMEDY):
        g(torch.ones(3, 2))


def test_the_refusal_says_where():
    with pytest.raises(RuntimeError, match=r'to_numpy: x\["a"\]\[1\] is batched'):
        vmap(lambda x: to_numpy({"a": [0, x]}))(torch.ones(3))


def test_batched_cotangents_and_escaped_batches_are_refused():
    x = torch.ones(2, requires_grad=True)
    y = x * 2
    y.register_hook(lambda cotangent: to_numpy(cotangent))
    with pytest.raises(RuntimeError, match=REMEDY):
        torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    kept = []
    vmap(lambda x: kept.append(x) or x)(torch.ones(3))
    with pytest.raises(RuntimeError, match=REMEDY):
        to_numpy(kept[0])


def test_an_unbatched_tensor_converts_inside_vmap(read):
    def f(w, x):
        assert as_list(read(w * 2)) == [2, 4]
        return (w * x).sum()

    batch = torch.arange(6.0).view(3, 2)
    assert torch.equal(vmap(grad(f), (None, 0))(torch.tensor([1.0, 2.0]), batch), batch)


TRACERS = {
    "export": lambda f, x: torch.export.export(Calls(f), (x,), strict=False),
    "strict export": lambda f, x: torch.export.export(Calls(f), (x,), strict=True),
    "make_fx": lambda f, x: make_fx(f)(x),
    "fake make_fx": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "symbolic make_fx": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "pre-dispatch make_fx": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "make_fx of grad": lambda f, x: make_fx(grad(f))(x),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
}


# Torch turns these reads into operations of the graph before allow_numpy is asked.
FOLLOWED = [
    ("export", ".tolist()"),
    ("fake make_fx", ".tolist()"),
    ("symbolic make_fx", ".tolist()"),
    ("strict export", "np.asarray"),
]


@pytest.mark.parametrize(
    ("tracer", "reader"),
    [pair for pair in itertools.product(TRACERS, READERS) if pair not in FOLLOWED],
)
def test_tracers_refuse_rather_than_bake_values_in(tracer, reader):
    is_torchs_error = HAS_OLD_DYNAMO and tracer == "strict export" and reader.startswith(".")
    with pytest.raises(RuntimeError, match=None if is_torchs_error else REMEDY):
        TRACERS[tracer](lambda x: x.sum() * float(READERS[reader](x * 2)[0]), torch.ones(2))
    assert to_numpy(torch.ones(1)).flags.writeable  # nothing was left switched on


@pytest.mark.filterwarnings("ignore:While .*, we found certain side effects")
@pytest.mark.parametrize(("tracer", "reader"), FOLLOWED)
def test_a_read_that_the_graph_follows_sees_the_next_input(tracer, reader):
    def f(x):
        first = READERS[reader](x * 2)[0]
        return x * (first if reader == ".tolist()" else torch.as_tensor(first))

    graph = TRACERS[tracer](f, torch.tensor([1, 1]))
    graph = graph.module() if "export" in tracer else graph
    assert graph(torch.tensor([3, 4])).tolist() == [18, 24]


def test_symbolic_trace_and_fake_tensors_are_refused():
    with pytest.raises(RuntimeError, match=REMEDY):
        torch.fx.symbolic_trace(lambda x: to_numpy(x))
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    with pytest.raises(RuntimeError, match=REMEDY):
        to_numpy(fake)


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.device("meta"),
        lambda: FlopCounterMode(display=False),
        torch._subclasses.FakeTensorMode,
        torch.inference_mode,
    ],
    ids=["device", "flop counter", "fake", "inference"],
)
def test_modes_that_record_no_graph_let_real_tensors_convert(mode, read):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with mode():
        values = read(x)
    assert as_list(values) == [1, 2]
