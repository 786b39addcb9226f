"""root, against closed forms."""

import functools
import gc
import weakref

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from torchferry.scipy import root, special
from torchferry.testing import check_op


def double(value, requires_grad=False):
    return torch.tensor(value, dtype=torch.float64, requires_grad=requires_grad)


def by_args(a):
    return root(lambda x, a: x**3 - a, torch.ones_like(a), args=(a,))


def by_closure(a):
    return root(lambda x: x**3 - a, torch.ones_like(a))


def by_nested_args(a):
    return root(lambda x, p: x ** p["n"] - p["a"][0], torch.ones_like(a), {"a": [a], "n": 3})


FORMS = pytest.mark.parametrize("solve", [by_args, by_closure, by_nested_args])


@FORMS
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jacrev,
        jacfwd,
        hessian,
        lambda f: jacfwd(jacfwd(f)),
        lambda f: vmap(grad(grad(grad(f)))),
        lambda f: grad(lambda a: vmap(f)(a).sum()),
        lambda f: vmap(lambda a: vmap(f)(torch.stack([a, 2 * a]))),
    ],
)
def test_transforms(solve, transform):
    a = double([2.0, 27.0])
    torch.testing.assert_close(transform(solve)(a), transform(lambda a: a ** (1 / 3))(a))


@FORMS
def test_autograd_to_the_fourth_order(solve):
    a = double(2.0, True)
    ours, exact = solve(a), a ** (1 / 3)
    for _ in range(4):
        ours, exact = (torch.autograd.grad(y, a, create_graph=True)[0] for y in (ours, exact))
        torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("method", ["hybr", "lm", "broyden1", "krylov", "df-sane"])
def test_a_coupled_system(method):
    a, b = double([[2.0, 0.5], [-0.3, 1.5]], True), double([1.0, 2.0], True)
    x = root(lambda x, b: a @ x - b, double([0.0, 0.0]), (b,), method=method, tol=1e-10)
    exact = torch.linalg.solve(a, b)
    torch.testing.assert_close(x, exact)
    torch.testing.assert_close(*(torch.autograd.grad(y[0], (a, b)) for y in (x, exact)))


@pytest.mark.parametrize("method", ["krylov", "broyden1", "df-sane", "hybr"])
def test_float32(method):
    x = root(lambda x: x + x**3 / 10 - torch.tensor([1.1, 2.8]), torch.zeros(2), method=method)
    torch.testing.assert_close(x, torch.tensor([1.0, 2.0]))


def kepler(mean, eccentricity, **options):
    return root(lambda e: e - eccentricity * torch.sin(e) - mean, mean, **options)


def test_a_batch_is_solved_together():
    mean, calls = torch.linspace(0, 6, 500, dtype=torch.float64).requires_grad_(), []

    def equation(e, mean):
        calls.append(None)
        return e - 0.9 * torch.sin(e) - mean

    for e in (root(equation, mean, mean, batch_dims=1), vmap(lambda m: root(equation, m, m))(mean)):
        torch.testing.assert_close(e - 0.9 * e.sin(), mean)
        torch.testing.assert_close(torch.autograd.grad(e.sum(), mean)[0], 1 / (1 - 0.9 * e.cos()))
    assert len(calls) < 100


@pytest.mark.parametrize("options", [{}, {"method": "lm"}])
@pytest.mark.parametrize("transform", [lambda f: f, jacfwd, lambda f: jacrev(jacrev(f))])
def test_a_batch_of_coupled_systems(transform, options):
    def solve(a):
        start = {"u": torch.ones_like(a), "v": torch.ones(*a.shape, 2, dtype=a.dtype)}
        equations = lambda x: (x["v"].prod(-1) - a, x["v"] - x["u"][..., None])  # noqa: E731
        return root(equations, start, batch_dims=2, **options)["u"]

    a = double([[[2.0, 3.0]], [[4.0, 5.0]]])
    torch.testing.assert_close(vmap(transform(solve))(a), vmap(transform(torch.sqrt))(a))


def test_vmap_falls_back_to_a_loop():
    solve = lambda a: root(lambda x, a: x**3 - a, torch.ones_like(a), a, jac=slope)  # noqa: E731
    slope = lambda x, a: 3 * x.item() ** 2  # noqa: E731
    torch.testing.assert_close(vmap(solve)(double([8.0, 27.0])), double([2.0, 3.0]))


def test_an_empty_batch():
    assert kepler(double([]), 0.5, batch_dims=1).shape == (0,)


def test_the_problem_that_fails_is_named():
    a = double([[1.0, 4.0], [-1.0, 9.0]])
    with pytest.raises(RuntimeError, match=r"did not converge.*problem \[1, 0\]"):
        root(lambda x: x**2 - a, torch.ones_like(a), batch_dims=2)
    with pytest.raises(RuntimeError, match=r"did not converge.*problem \[2\]"):
        vmap(lambda a: root(lambda x: x**2 - a, torch.ones_like(a)))(a.flatten())


def test_check_op():
    def solve(a, b):
        return root(lambda x, a: a @ x + x**3 - b, torch.zeros_like(b), (a,))

    check_op(
        solve, double([[2.0, 0.5], [-0.3, 1.5]]), double([1.0, 2.0]), skip=["compile", "export"]
    )


def test_the_parameters_of_a_module_get_gradients():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(4, 4), torch.randn(3, 4)
    x = root(lambda x: torch.tanh(layer(x) / 2 + inputs) - x, torch.zeros(3, 4))
    unrolled = torch.zeros(3, 4)
    for _ in range(60):
        unrolled = torch.tanh(layer(unrolled) / 2 + inputs)
    torch.testing.assert_close(x, unrolled)
    grads = [torch.autograd.grad(y.sum(), list(layer.parameters())) for y in (x, unrolled)]
    torch.testing.assert_close(*grads)


def test_a_loop_may_rebind_what_the_function_reads():
    rate = double(0.5, True)
    u = exact = double(1.0)
    for dt in (0.1, 0.2, 0.3):
        u = root(lambda x: x - u + dt * rate * x, u)  # noqa: B023
        exact = exact / (1 + dt * rate)
    torch.testing.assert_close(*(torch.autograd.grad(y, rate) for y in (u, exact)))


def test_a_write_that_leaves_the_root_where_it_is_is_refused_too():
    b, matrix = double([0.0, 0.0], True), torch.eye(2).double()
    x = root(lambda x: matrix @ x - b, double([1.0, 1.0]))
    matrix *= 2
    with pytest.raises(RuntimeError, match="matrix has been given another value"):
        x.sum().backward()


def test_a_graph_is_built_without_a_solve_on_made_up_values():
    pytensor = pytest.importorskip("pytensor")
    from torchferry.pytensor import wrap_torch

    steps = []

    def solved(a):
        return root(lambda x: x**2 - a, double(9.0), method="broyden1", callback=note, tol=1e-12)

    def note(x, values):
        steps.append(x)

    a = pytensor.tensor.dscalar()
    x = wrap_torch(solved)(a)
    assert not steps
    assert pytensor.function([a], x, mode="FAST_COMPILE")(4.0) == pytest.approx(2)


def test_a_function_that_changed_is_refused():
    a, target = double(2.0, True), double(8.0)
    x = root(lambda x: a * x**2 - target, double(1.0))
    target += 1
    with pytest.raises(RuntimeError, match="fn has changed"):
        x.backward()


def test_a_tensor_that_cannot_be_followed_is_refused():
    a = double(1.0, True)
    with pytest.raises(RuntimeError, match="through args="):
        root(lambda x: x - 3 if x < 2 else x - 3 * a, double(0.0))


def test_structures_and_complex_unknowns():
    a = double(4.0, True)
    start = {"z": torch.tensor([0.1 + 1j], dtype=torch.complex128), "y": torch.tensor(1.0)}
    x = root(lambda x: (x["z"] ** 2 + a, x["y"] - x["z"].imag), start)
    torch.testing.assert_close(x, {"z": start["z"].new_tensor([2j]), "y": torch.tensor(2.0)})
    assert torch.autograd.grad(x["y"], a)[0].item() == pytest.approx(0.25)
    assert root(lambda x: x**2 - 4, [1, -1]).tolist() == [2, -2]


def test_the_function_may_call_ops():
    order = double(0.5, True)  # The first zero of this Bessel function is pi.
    assert root(lambda x: special.jv(order, x), 3.0).item() == pytest.approx(torch.pi)
    assert torch.autograd.gradcheck(lambda v: root(lambda x: special.jv(v, x), 3.0), order)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_autograd_off(mode):
    a = double(8.0, True)
    with mode():
        assert by_closure(a).item() == by_args(a).item() == pytest.approx(2)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it at a graph break.
def test_it_breaks_a_compiled_graph():
    a = double(8.0, True)
    torch.compile(lambda a: 12 * by_closure(a + 0), backend="eager")(a).backward()
    assert a.grad.item() == pytest.approx(1)


def test_a_tracer_is_refused():
    with pytest.raises(RuntimeError, match="cannot be exported or traced"):
        make_fx(by_closure)(double(8.0))


def test_a_jacobian_of_your_own():
    seen = []
    jac = lambda x, a: seen.append(x) or 3 * x**2  # noqa: E731
    assert root(lambda x, a: x**3 - a, 1.0, (8.0,), jac=jac).item() == 2
    assert seen and all(isinstance(x, torch.Tensor) for x in seen)


def test_the_graph_is_freed():
    x = by_closure(a := double(8.0, True) * 1)
    reference = weakref.ref(a)
    del x, a
    gc.collect()
    assert reference() is None


@pytest.mark.filterwarnings("ignore:(divide by zero|invalid value)")  # within SciPy
@pytest.mark.parametrize("method", ["hybr", "lm", "df-sane"])
@pytest.mark.parametrize("start", [0.0, 1.0, 1e6])
def test_a_solve_that_fails_raises(method, start):
    with pytest.raises(RuntimeError, match="did not converge"):
        root(lambda x: x**2 + 1, start, method=method)


def test_a_singular_root_has_no_derivative():
    a = double(0.0, True)
    with pytest.raises(torch.linalg.LinAlgError, match="no derivative"):
        root(lambda x: x**3 - a, double(0.0)).backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: root(3, 1.0), "callable"),
        (lambda: root(torch.sum, torch.ones(2)), "returned 1 real values, but x0 has 2"),
        (lambda: root(torch.sin, torch.tensor(1)), "needs floating point"),
        (lambda: root(torch.sin, {"a": "b"}), r'x0\["a"\] is a str'),
        (lambda: root(torch.sin, torch.ones(0)), "empty"),
        (lambda: root(torch.log, -1.0), "not finite at the start"),
        (lambda: root(torch.sin, torch.ones(1).half()), "Half precision"),
        (lambda: root(torch.sin, functools.reduce(lambda x, _: [x], range(5000), 1.0)), "root: x0"),
        (lambda: root(torch.sin, torch.ones(2), batch_dims=2), "batch_dims=2"),
        (lambda: root(torch.sin, torch.ones(2), batch_dims=-1), "0 or more"),
        (lambda: root(torch.t, torch.ones(2, 3), batch_dims=1), "does not start with the batch"),
        (lambda: root(lambda x: x - x.mean() / 9 - 1, torch.ones(3), batch_dims=1), "independent"),
        (lambda: root(torch.sin, 1.0, maxfev=3), "options="),
        (lambda: root(torch.sin, 1.0, jac=True), "jac must be callable"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.gpu
@FORMS
def test_on_a_device(solve):
    a = torch.tensor([8.0], device="cuda", requires_grad=True)
    x = solve(a)
    x.sum().backward()
    torch.testing.assert_close((x, a.grad), (a.new_tensor([2]), a.new_tensor([1 / 12])))
