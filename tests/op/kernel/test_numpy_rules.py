"""Rules that are written in NumPy, and the state that the function leaves for them."""

import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.modules import Calls
from tests.op.subjects import assert_same_derivatives, lu_solve, sample
from torchferry import numpy_op
from torchferry.testing import check_op

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def with_rules(modes, function, vjp_rule, jvp_rule, **options):
    op = numpy_op(function, **options)
    if "vjp" in modes:
        op.register_vjp(vjp_rule, numpy=True)
    if "jvp" in modes:
        op.register_jvp(jvp_rule, numpy=True)
    return op


def elementwise(modes, **options):
    """a * conj(b)**2, which is not holomorphic."""
    op = with_rules(
        modes,
        lambda a, b: a * b.conj() ** 2,
        lambda x, y, g: (g * x[1] ** 2, 2 * g.conj() * x[0] * x[1].conj()),
        lambda x, y, t: t[0] * x[1].conj() ** 2 + 2 * x[0] * (x[1] * t[1]).conj(),
        **options,
    )
    return op, lambda a, b: a * b.conj() ** 2


def outer(modes, **options):
    """A float output and an integer one. The rules are right for one slice only."""
    op = with_rules(
        modes,
        lambda a, b: (a[..., None] * b[..., None, :], a.real.argmax(-1)),
        lambda x, y, g: (g[0] @ x[1].conj(), g[0].T @ x[0].conj()),
        lambda x, y, t: (np.outer(t[0], x[1]) + np.outer(x[0], t[1]), None),
        signature="(n),(m)->(n,m),()",
        dtype=(None, torch.int64),
        **options,
    )
    return lambda a, b: op(a, b)[0], lambda a, b: a[..., None] * b[..., None, :]


@pytest.mark.parametrize("modes", ["vjp", "jvp"])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (elementwise, {"signature": "(),()->()", "vectorized": True}),
        (elementwise, {"signature": "(),()->()"}),
        (elementwise, {"vectorized": True}),
        (outer, {"vectorized": True}),
        (outer, {"workers": 2, "writable": True}),
    ],
)
@pytest.mark.parametrize(
    ("left", "right", "dtypes"),
    [
        ((2, 1, 2), (2, 2), (torch.complex128, torch.complex128)),
        ((2,), (2, 2), (torch.float32, torch.complex128)),
        ((0, 2), (2,), (torch.float64, torch.float64)),
    ],
)
def test_either_rule_gives_both_modes(modes, make, options, left, right, dtypes):
    ours, twin = make(modes, finite_differences=True, **options)
    assert_same_derivatives(ours, twin, left, right, dtypes)


def counted_exp(modes=("vjp",), **options):
    """An exp whose rules need its state, and the list of the shapes that it was run on."""
    runs = []

    def exp(x):
        runs.append(x.shape)
        return np.exp(x), np.exp(x)

    rules = lambda x, y, g, state: g * state, lambda x, y, t, state: t[0] * state
    return with_rules(modes, exp, *rules, state=True, **options), runs


def backward(f):
    return lambda x: torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1),
        ({"out": torch.empty_like}, 1),
        ({"signature": "(n)->(n)", "vectorized": True}, 1),
        ({"signature": "(n)->(n)", "workers": 2}, 4),
        ({"signature": "()->()", "writable": True}, 12),
    ],
)
@pytest.mark.parametrize(
    "differentiate",
    [
        backward,
        lambda f: grad(lambda x: f(x).sum()),
        lambda f: lambda x: jvp(f, (x,), (torch.ones_like(x),))[1],
    ],
    ids=["backward", "grad", "jvp"],
)
def test_derivative_does_not_run_the_function_again(options, expected, differentiate):
    op, runs = counted_exp(("vjp", "jvp"), **options)
    x = sample(0, 2, 2, 3)
    assert_close(differentiate(op)(x), x.exp())
    assert len(runs) == expected


@pytest.mark.parametrize("transform", [jacrev, jacfwd, lambda f: vmap(grad(lambda x: f(x).sum()))])
def test_state_is_carried_through_vmap(transform):
    op, runs = counted_exp(signature="(n)->(n)")
    x = sample(0, 2, 3)
    assert_close(transform(op)(x), transform(torch.exp)(x))
    assert len(runs) == 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
        lambda f: torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True),
        lambda f: pickle.loads(pickle.dumps(f)),
    ],
    ids=["eager", "checkpoint", "compile", "pickle"],
)
def test_each_call_gets_its_own_state(wrap):
    f = wrap(counted_exp()[0])
    x = sample(0, 3)
    assert_close(backward(lambda x: f(x) + f(2 * x))(x), x.exp() + 2 * (2 * x).exp())


def test_state_lives_only_as_long_as_backward_needs_it():
    alive = weakref.WeakValueDictionary()

    def double(x):
        alive["state"] = state = np.full(x.shape, 2.0)
        return 2 * x, state

    op = numpy_op(double, state=True)
    op.register_vjp(lambda x, y, g, state: g * state, numpy=True)
    x = torch.ones(2, requires_grad=True)
    gc.disable()
    try:
        outputs = [op(x.detach())]
        assert not alive
        outputs.append(op(x).sum())
        outputs[1].backward(retain_graph=True)
        assert alive
        outputs[1].backward()
        assert not alive
    finally:
        gc.enable()
    assert x.grad.tolist() == [4, 4]


def test_rule_gets_structures_keywords_and_defaults():
    op = numpy_op(
        lambda data, n, *, scale=2.0, shift: {"y": scale * data["x"] ** n + shift},
        out=lambda data, n: {"y": data["x"]},
    )

    @op.register_vjp(numpy=True)
    def _(inputs, output, grad_output, *, scale, shift):
        data, n = inputs
        assert type(data["x"]) is np.ndarray and not data["x"].flags.writeable
        return {"x": grad_output["y"] * n * (output["y"] - shift) / data["x"]}, None

    x = sample(0, 3)
    gradient = grad(lambda x: op({"x": x}, 3, shift=1.0)["y"].sum())
    assert_close(gradient(x), 6 * x**2)
    # In a saved program, the rule is called with nothing but the string in the graph.
    file = io.BytesIO()
    torch.export.save(torch.export.export(Calls(make_fx(gradient)(x)), (x,)), file)
    assert_close(torch.export.load(file).module()(2 * x), 24 * x**2)


def test_rule_of_an_output_whose_size_depends_on_the_data():
    def out(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    op = numpy_op(lambda x: (x[x > 0], x > 0), out=out, state=True)
    op.register_vjp(lambda x, y, g, state: np.eye(3)[:, state] @ g, numpy=True)
    for jacobian in (jacrev, jacfwd):
        assert jacobian(op)(torch.tensor([1.0, -1.0, 2.0])).tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("modes", ["vjp", "jvp"])
@pytest.mark.parametrize("outer_mode", [jacrev, jacfwd])
@pytest.mark.parametrize("inner_mode", [jacrev, jacfwd])
def test_second_derivative_raises_or_is_differenced(modes, outer_mode, inner_mode):
    op, x = counted_exp(modes)[0], sample(0, 2)
    with pytest.raises(NotImplementedError, match="beyond the first.*finite_differences=True"):
        outer_mode(inner_mode(op))(x)
    op.register_finite_differences()
    assert_close(outer_mode(inner_mode(op))(x), hessian(torch.exp)(x))


@pytest.mark.parametrize("modes", ["vjp", "jvp"])
def test_gradient_penalty_needs_no_second_derivative(modes):
    def slope_of_penalty(f):
        x, weights = sample(0, 3).requires_grad_(), sample(1, 3).requires_grad_()
        (gradient,) = torch.autograd.grad((f(x) * weights).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), weights)

    assert_close(slope_of_penalty(counted_exp(modes)[0]), slope_of_penalty(torch.exp))


@pytest.mark.parametrize("modes", ["vjp", "jvp"])
@pytest.mark.parametrize("mode", [jacrev, jacfwd])
def test_input_that_the_rule_leaves_out_raises_or_is_differenced(modes, mode):
    op = with_rules(
        modes,
        np.power,
        lambda x, y, g: (g * x[1] * y / x[0], None),
        lambda x, y, t: t[0] * x[1] * y / x[0],
    )
    point = sample(0, 2), sample(1, 2)
    assert_close(mode(op)(*point), mode(torch.pow)(*point))
    with pytest.raises(NotImplementedError, match="no derivative for input 1"):
        mode(op, (0, 1))(*point)
    op.register_finite_differences()
    assert_close(mode(op, (0, 1))(*point), mode(torch.pow, (0, 1))(*point))


def test_jvp_rule_may_state_that_a_derivative_is_zero():
    op = numpy_op(lambda x, k: x + np.floor(k))
    op.register_jvp(lambda x, y, t: t[0] + 0 * t[1], numpy=True)
    assert jacfwd(op, (0, 1))(torch.tensor(1.0), torch.tensor(0.5)) == (1, 0)


@pytest.mark.parametrize(
    ("options", "rule", "error", "message"),
    [
        ({}, lambda x, y, g: g[:1], ValueError, r"shape \(1,\) for input 0"),
        ({}, lambda x, y, g: np.ma.array(g, mask=[0, 1]), ValueError, "gradient 0 has masked"),
        ({}, lambda x, y, g: np.negative(g, out=g), ValueError, "writable=True"),
        ({"state": True}, lambda x, y, g, state: g, TypeError, r"pair \(output, state\)"),
    ],
)
def test_bad_rules_raise(options, rule, error, message):
    op = numpy_op(np.negative, **options)
    op.register_vjp(rule, numpy=True)
    with pytest.raises(error, match=message):
        backward(op)(torch.ones(2))


def test_torch_rule_cannot_take_the_state():
    with pytest.raises(TypeError, match="only NumPy rules"):
        counted_exp()[0].register_vjp(lambda x, y, g, state: g)


def test_transposing_a_rule_on_a_huge_input_fails_at_once():
    op = numpy_op(np.negative, signature="(n)->(n)")
    op.register_jvp(lambda x, y, t: -t[0], numpy=True)
    with pytest.raises(MemoryError, match="Add the missing rule"):
        backward(op)(torch.ones(3_000_000))


def test_check_op_accepts_numpy_rules():
    check_op(lu_solve, sample(0, 2, 2), sample(1, 2))


def counted_sum_of_squares(**options):
    runs = []

    def function(x):
        runs.append(x.shape)
        return (x * x).sum(), 2 * x

    op = numpy_op(function, signature="(n)->()", state=True, **options)
    op.register_vjp(lambda x, y, g, state: g * state, numpy=True)
    return op, runs


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])  # read in place, and copied
@pytest.mark.parametrize("transform", [lambda f: backward(f), lambda f: vmap(jacrev(f))])
def test_large_inputs_that_differ_in_one_element_keep_their_own_states(dtype, transform):
    op, runs = counted_sum_of_squares()
    x = torch.zeros(3, 5000, dtype=dtype)
    x[:, 1] = torch.arange(3)
    assert_close(transform(op)(x), 2 * x)
    assert len(runs) == 3


def test_large_input_that_is_changed_between_the_passes():
    op, _ = counted_sum_of_squares()
    leaf = sample(0, 5000).requires_grad_()
    x = leaf.clone()
    y = op(x)
    x[1] = 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("view", [lambda x: x.data, lambda x: x.detach().numpy()])
@pytest.mark.parametrize("place", [1, 4998, slice(1024, 3072), slice(None)])
def test_a_write_that_autograd_does_not_see_has_the_effect_that_it_has_in_torch(view, place):
    op, _ = counted_sum_of_squares()
    x = sample(0, 5000).requires_grad_()
    ours, theirs = op(x), (x * x).sum()
    view(x)[place] *= -1
    assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))


class Workspace:
    def __init__(self, slope):
        self.slope = slope


HOLDERS = {
    "array": (lambda a: a, lambda state: state),
    "view in a dict": (lambda a: {"a": [a[:]]}, lambda state: state["a"][0]),
    "attribute": (Workspace, lambda state: state.slope),
    "closure": (lambda a: lambda: a, lambda state: state()),
}


@pytest.mark.parametrize("size", [3, 4096])
@pytest.mark.parametrize("holder", HOLDERS)
def test_state_may_be_a_reused_buffer_and_a_rule_may_edit_it(holder, size):
    (wrap, unwrap), buffer = HOLDERS[holder], np.empty(size)
    op = numpy_op(lambda x: (np.sin(x), wrap(np.cos(x, out=buffer))), state=True)

    @op.register_vjp(numpy=True)
    def _(inputs, output, grad_output, state):
        slope = unwrap(state)
        slope *= grad_output
        return slope

    x = sample(0, size).requires_grad_()
    loss = -op(x).sum() + 3 * op(2 * x).sum()
    for _ in range(2):
        (found,) = torch.autograd.grad(loss, x, retain_graph=True)
        assert_close(found, 6 * (2 * x).cos() - x.cos())


def test_a_reused_state_in_which_one_element_has_moved_is_made_again():
    mask = np.zeros(50_000)

    def largest(x):
        mask[:] = x == x.max()
        return x.max(), mask

    op = numpy_op(largest, signature="(n)->()", state=True)
    op.register_vjp(lambda x, y, g, state: g * state, numpy=True)
    x = sample(0, 2, 50_000)
    assert_close(backward(op)(x), backward(lambda x: x.amax(1))(x))


def test_a_state_that_is_left_alone_is_not_made_again():
    runs = []

    def function(x):
        runs.append(None)
        return np.sin(x), (Workspace(np.cos(x)), np.nan, np.array([None, 1.5]), np.array(2.0))

    op = numpy_op(function, state=True)
    op.register_vjp(lambda x, y, g, state: g * vars(state[0])["slope"], numpy=True)
    backward(op)(sample(0, 3))
    assert len(runs) == 1
