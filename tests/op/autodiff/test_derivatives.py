"""Each source of derivatives gives both modes, and a missing one is never zero."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from tests.op.subjects import assert_same_derivatives, expm, frechet, jv, sample
from torchferry import numpy_op, to_numpy, to_torch

SOURCES = ["vjp", "jvp", "differences"]


def define(source, function, vjp_rule, jvp_rule, **options):
    op = numpy_op(function, finite_differences=source == "differences", **options)
    if source == "vjp":
        op.register_vjp(vjp_rule)
    if source == "jvp":
        op.register_jvp(jvp_rule)
    return op


def elementwise(source, vectorized):
    """a * conj(b)**2, which is not holomorphic."""
    op = define(
        source,
        lambda a, b: a * b.conj() ** 2,
        lambda x, y, g: (g * x[1] ** 2, 2 * g.conj() * x[0] * x[1].conj()),
        lambda x, y, t: t[0] * x[1].conj() ** 2 + 2 * x[0] * (x[1] * t[1]).conj(),
        signature="(),()->()",
        vectorized=vectorized,
    )
    return op, lambda a, b: a * b.conj() ** 2


def outer(source, vectorized):
    """Two float outputs around an integer one. The rules are right for one slice only."""
    op = define(
        source,
        lambda a, b: (a[..., None] * b[..., None, :], a.real.argmax(-1), (a * a).sum(-1)),
        lambda x, y, g: (
            (g[0] * x[1].conj()).sum(1) + 2 * g[2] * x[0].conj(),
            (g[0].T * x[0].conj()).sum(1),
        ),
        lambda x, y, t: (
            torch.outer(t[0], x[1]) + torch.outer(x[0], t[1]),
            None,
            2 * (x[0] * t[0]).sum(),
        ),
        signature="(n),(m)->(n,m),(),()",
        dtype=(None, torch.int64, None),
        vectorized=vectorized,
    )

    def ours(a, b):
        product, _, square = op(a, b)
        return product + square[..., None, None]

    return ours, lambda a, b: a[..., None] * b[..., None, :] + (a * a).sum(-1)[..., None, None]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("make", [elementwise, outer])
@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize(
    ("left", "right", "dtypes"),
    [
        ((2, 2), (2, 2), (torch.float64, torch.float64)),
        ((2, 1, 2), (2, 2), (torch.complex128, torch.complex128)),
        ((2,), (2, 2), (torch.float64, torch.complex128)),
        ((2,), (2,), (torch.float32, torch.float64)),
        ((0, 2), (2,), (torch.float64, torch.float64)),
    ],
)
def test_either_rule_gives_both_modes(source, make, vectorized, left, right, dtypes):
    ours, twin = make(source, vectorized)
    assert_same_derivatives(ours, twin, left, right, dtypes)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("modes", [(jacrev, jacfwd, jacrev), (jacfwd, jacfwd, jacfwd)])
def test_third_derivative(source, modes):
    f = define(source, np.sin, lambda x, y, g: g * x[0].cos(), lambda x, y, t: t[0] * x[0].cos())
    for mode in modes:
        f = mode(f)
    x = torch.tensor(0.7, dtype=torch.float64)
    assert_close(f(x), -x.cos(), rtol=1e-5, atol=0)


def test_jvp_rule_may_apply_its_own_op_to_the_tangent():
    op = numpy_op(scipy.linalg.expm, signature="(n,n)->(n,n)")
    op.register_jvp(lambda x, y, t: frechet(op, x[0], t[0]))
    a = sample(0, 2, 2)
    assert_close(jacrev(op)(a), jacrev(torch.linalg.matrix_exp)(a))


def test_vjp_rule_that_autograd_cannot_follow_still_gives_forward_mode():
    helper = numpy_op(
        lambda a, g: scipy.linalg.expm_frechet(a.T, g)[1], signature="(n,n),(n,n)->(n,n)"
    )
    a = sample(0, 2, 2)
    for rule in (helper, lambda a, g: to_torch(scipy.linalg.expm_frechet(*to_numpy([a.T, g]))[1])):
        op = numpy_op(scipy.linalg.expm, signature="(n,n)->(n,n)")
        op.register_vjp(lambda x, y, g, rule=rule: rule(x[0], g))
        assert_close(jvp(op, (a,), (a.T,)), jvp(torch.linalg.matrix_exp, (a,), (a.T,)))


def test_rule_that_vmap_cannot_run_is_looped():
    op = numpy_op(lambda x: abs(x), signature="()->()")
    op.register_vjp(lambda x, y, g: g if x[0] > 0 else -g)
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    op(x).sum().backward()
    assert x.grad.tolist() == [-1, 1]


def test_one_graph_differentiates_all_sizes():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    f = torch.compile(lambda a: expm(a), backend=backend, fullgraph=True, dynamic=True)
    for batch, n in [(2, 3), (4, 5), (5, 2)]:
        a = sample(0, batch, n, n).requires_grad_()
        gradients = [torch.autograd.grad(g(a).sin().sum(), a) for g in (f, torch.matrix_exp)]
        assert_close(*gradients)
    assert len(graphs) == 1


def test_keywords_and_their_defaults_reach_the_rules():
    op = numpy_op(lambda x, *, power=3: x**power)
    op.register_vjp(lambda x, y, g, *, power: g * power * x[0] ** (power - 1))
    x = torch.tensor(2.0)
    assert (grad(op)(x), jacfwd(lambda x: op(x, power=2))(x)) == (12, 4)


ASK = {
    "backward": lambda f, x: f(x.requires_grad_()).backward(),
    "grad": lambda f, x: grad(f)(x),
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "vmap(grad)": lambda f, x: vmap(grad(f))(x[None]),
    "compile": lambda f, x: torch.compile(f, backend="aot_eager")(x.requires_grad_()).backward(),
}


def jv_with(*rules):
    op = numpy_op(scipy.special.jv)
    if "vjp" in rules:
        op.register_vjp(lambda x, y, g: (None, g * (op(x[0] - 1, x[1]) - op(x[0] + 1, x[1])) / 2))
    if "jvp" in rules:
        op.register_jvp(lambda x, y, t: t[1] * (op(x[0] - 1, x[1]) - op(x[0] + 1, x[1])) / 2)
    return op


@pytest.mark.parametrize("ask", ASK)
@pytest.mark.parametrize("rules", [(), ("vjp",), ("jvp",), ("vjp", "jvp")], ids=str)
def test_missing_derivative_raises(ask, rules):
    op = jv_with(*rules)
    with pytest.raises(NotImplementedError, match="no derivative for input 0.*register_vjp"):
        ASK[ask](lambda order: op(order, 2.0) + order, torch.tensor(1.0))


def test_missing_second_derivative_raises():
    cos = numpy_op(np.cos)
    sin = numpy_op(np.sin)
    sin.register_vjp(lambda x, y, g: g * cos(x[0]))
    with pytest.raises(NotImplementedError, match="cos has no derivative"):
        hessian(sin)(torch.tensor(1.0))


def test_derivative_that_is_not_asked_for_need_not_exist():
    order, x = (torch.tensor(value, requires_grad=True) for value in (1.0, 2.0))
    (slope,) = torch.autograd.grad(jv(order, x), x)
    assert slope.item() == pytest.approx(scipy.special.jvp(1, 2), rel=1e-5)
    floor = numpy_op(np.floor)
    assert torch.compile(lambda x: floor(x) + x, backend="aot_eager", fullgraph=True)(x) == 4


@pytest.mark.parametrize("mode", [jacrev, jacfwd])
def test_differences_stand_in_where_the_rule_gives_none(mode):
    op = numpy_op(np.power, finite_differences=True)
    op.register_vjp(lambda x, y, g: (g * x[1] * y / x[0], None))
    point = sample(0, 2), sample(1, 2)
    assert_close(mode(op, (0, 1))(*point), mode(torch.pow, (0, 1))(*point))


@pytest.mark.parametrize(
    ("function", "twin", "x"),
    [
        (np.log, torch.log, [1e-7, 1e-3, 1.0, 1e9]),
        (np.reciprocal, torch.reciprocal, [1e-7, -1e-5]),
        (np.sin, torch.sin, [0.0, 1e-12, 1e6]),
        (np.cos, torch.cos, [0.0, 1.0]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_differences_adapt_their_step(function, twin, x, dtype):
    x = torch.tensor(x, dtype=dtype)
    op = numpy_op(function, finite_differences=True)
    assert_close(vmap(grad(op))(x), vmap(grad(twin))(x), rtol=1e-5, atol=1e-12)


def test_differences_of_a_function_that_computes_in_single_precision():
    op = numpy_op(lambda x: np.exp(x.astype(np.float32)), finite_differences=True)
    x = sample(0, 20)
    assert_close(vmap(grad(op))(x), x.exp(), rtol=1e-3, atol=0)


def test_writing_to_an_output_leaves_the_input_tangent_alone():
    op = numpy_op(lambda x: x)
    op.register_jvp(lambda x, y, t: t[0])
    assert jvp(lambda x: op(x).mul_(2) + x, (torch.ones(()),), (torch.ones(()),))[1] == 3


def test_no_grad_inside_a_transform_stops_every_level():
    def f(x, function):
        with torch.no_grad():
            constant = function(x)
        return (constant * x * x).sum()

    x = sample(0, 2, 2)
    assert_close(jacrev(grad(f))(x, expm), jacrev(grad(f))(x, torch.linalg.matrix_exp))


@pytest.mark.parametrize(
    ("register", "rule", "error", "message"),
    [
        ("register_vjp", lambda x, y, g: g, ValueError, "container of 2"),
        ("register_vjp", lambda x, y, g: (g, g, g), ValueError, "3 items"),
        ("register_vjp", lambda x, y, g: (g.sum(), g), ValueError, r"shape \(\) for input 0"),
        ("register_vjp", lambda x, y, g: (np.ones(2), g), TypeError, "ndarray"),
        ("register_jvp", lambda x, y, t: torch.stack(t), ValueError, r"\(2, 2\) for output 0"),
        ("register_jvp", lambda x, y, t: None, NotImplementedError, "gives None"),
    ],
)
@pytest.mark.parametrize("mode", [jacrev, jacfwd])
def test_bad_rule_results_raise(register, rule, error, message, mode):
    op = numpy_op(np.add)
    getattr(op, register)(rule)
    with pytest.raises(error, match=message):
        mode(op)(torch.ones(2), torch.ones(2))


def test_a_jacobian_that_cannot_fit_is_refused():
    op = numpy_op(np.cumsum, signature="(n)->(n)", finite_differences=True)
    with pytest.raises(MemoryError, match="cumsum: .* GB for this Jacobian"):
        op(torch.ones(10**6, requires_grad=True)).sum().backward()
