"""numpy_function: torch functions called from NumPy code."""

import copy
import dataclasses
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import torch

from torchferry import numpy_function


def affine(x, scale=2.0, *, shift=0.0):
    """Scale and shift."""
    return torch.mul(x, scale) + shift


@numpy_function(dtype="float32")
def decorated(x):
    return torch.neg(x)


@dataclasses.dataclass
class Scaler:
    factor: np.ndarray

    @numpy_function
    def apply(self, x):
        assert isinstance(self.factor, np.ndarray)
        return torch.mul(x, self.factor.item())


def test_arrays_go_in_as_tensors_and_come_out_as_arrays():
    @numpy_function
    def f(batch, *, self):
        assert batch["name"] == "a"
        return {"sum": torch.sum(batch["x"][0]), "rest": (torch.neg(self), None, 3)}

    result = f({"x": [np.arange(3)[::-1]], "name": "a"}, self=np.float32(2))
    np.testing.assert_array_equal(result["sum"], np.array(3), strict=True)
    np.testing.assert_array_equal(result["rest"][0], np.array(-2, "f4"), strict=True)
    assert result["rest"][1:] == (None, 3)


def test_a_module_builds_no_graph_for_numpy_callers():
    model = torch.nn.Linear(2, 1)
    recorded = []
    model.register_forward_hook(lambda module, args, output: recorded.append(output.requires_grad))
    x = np.array([[1.0, 2.0]])
    result = numpy_function(model, dtype={"float64": "float32"})(x)
    expected = x @ model.weight.detach().numpy().T + model.bias.item()
    np.testing.assert_allclose(result, expected, atol=1e-6)
    assert recorded == [False]
    assert torch.is_grad_enabled()


def test_without_coercion_the_result_is_untouched():
    weight = torch.ones(2, requires_grad=True)
    made = []

    @numpy_function(coerce_to_numpy=False)
    def f(x):
        made.append([weight * x, torch.empty(1, device="meta"), np.ones(1)])
        return made[0]

    assert f(np.array([2.0, 3.0])) is made[0]
    made[0][0].sum().backward()
    assert weight.grad.tolist() == [2, 3]


def test_device_is_where_the_arguments_go():
    assert numpy_function(torch.neg, coerce_to_numpy=False, device="meta")(np.ones(1)).is_meta


@pytest.mark.parametrize(
    "expose", [lambda t: t, lambda t: t[:], torch.Tensor.detach, torch.nn.Parameter]
)
@pytest.mark.parametrize("make", [torch.zeros, lambda n: torch.from_numpy(np.zeros(n))])
def test_a_result_never_changes_afterwards(make, expose):
    buffer = make(1)
    f = numpy_function(lambda x: expose(buffer.copy_(x)))
    first, second = f(np.array([1.0])), f(np.array([2.0]))
    second += 1
    assert (first.item(), second.item(), buffer.item()) == (1, 3, 2)


def test_arguments_and_new_results_cross_without_a_copy():
    addresses = []

    @numpy_function
    def f(x):
        y = x + 1
        addresses.extend([x.data_ptr(), y.data_ptr()])
        return y, x

    x = np.ones(4)
    new, same = f(x)
    assert addresses == [x.ctypes.data, new.ctypes.data]
    assert not np.shares_memory(same, x)


def test_a_write_does_not_reach_a_read_only_argument():
    x = np.frombuffer(np.ones(2).tobytes())
    assert numpy_function(lambda t: t.mul_(2))(x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


def test_gradients_can_be_taken_inside():
    def slope(x):
        return torch.autograd.grad(x.requires_grad_().square().sum(), x)[0]

    x = np.array([1.0, 2.0])
    assert numpy_function(torch.func.grad(lambda x: x.square().sum()))(x).tolist() == [2, 4]
    assert numpy_function(torch.enable_grad()(slope))(x).tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="enable_grad"):
        numpy_function(slope)(x)


def test_it_can_be_compiled():
    fast = torch.compile(numpy_function(affine), backend="eager")
    assert [fast(np.array([value])).tolist() for value in (1.0, 2.0)] == [[2], [4]]


def test_scipy_can_call_it():
    loss = numpy_function(lambda x: torch.sum((x - 3) ** 2))
    np.testing.assert_allclose(scipy.optimize.minimize(loss, np.zeros(2)).x, 3, rtol=1e-6)


def test_python_floats_become_tensors_on_request():
    exp = numpy_function(torch.exp, scalars=True)
    assert scipy.integrate.quad(exp, 0, 1)[0] == pytest.approx(np.e - 1, 1e-14)
    kinds = numpy_function(scalars=True, dtype="float32")(lambda *a, k: (a[0].dtype, *a[1:], k))
    assert kinds(1.0, 2, True, [3.0], k=4.0) == (torch.float32, 2, True, [3.0], 4.0)


@pytest.mark.parametrize("function", [torch.exp, lambda x: x.exp(), torch.nn.Linear(1, 1)])
def test_a_call_that_needs_scalars_says_so(function):
    with pytest.raises((TypeError, AttributeError), match="scalars=True"):
        scipy.integrate.quad(numpy_function(function), 0, 1)


def bowl(x):
    return (x - 3).square().sum()


def in_a_module(x):
    layer = torch.nn.Linear(2, 2)
    layer.weight.data, layer.bias.data = torch.eye(2), torch.full((2,), -3.0)
    return layer(x.to(layer.weight))


def through_a_buffer(x):
    buffer = torch.zeros(2)
    buffer[:] = x
    return buffer.double() - 3


# Each is x - 3.
COARSE = {
    "cast": lambda: numpy_function(lambda x: x.float() - 3),
    "cast and back": lambda: numpy_function(lambda x: x.float().double() - 3),
    "in part": lambda: numpy_function(lambda x: (0.9 * x).float() + 0.1 * x - 3),
    "module": lambda: numpy_function(in_a_module),
    "buffer": lambda: numpy_function(through_a_buffer),
    "numbers": lambda: numpy_function(lambda x: torch.tensor(x.tolist()) - 3),
    "torch.func": lambda: numpy_function(
        torch.func.grad(lambda x: (x.float() - 3).square().sum() / 2)
    ),
    "dtype": lambda: numpy_function(lambda x: x - 3, dtype="float32"),
    "float16": lambda: numpy_function(lambda x: x.half() - 3),
    "bfloat16": lambda: numpy_function(lambda x: (x.bfloat16() - 3).float()),
}


def squared(f):
    return lambda x: float(np.square(f(x), dtype=float).sum())


# Each gives 3 for both entries.
SOLVERS = {
    **{
        method: lambda f, x, m=method: scipy.optimize.minimize(squared(f), x, method=m).x
        for method in ("BFGS", "L-BFGS-B", "SLSQP")
    },
    "3-point": lambda f, x: scipy.optimize.minimize(squared(f), x, jac="3-point").x,
    "least_squares": lambda f, x: scipy.optimize.least_squares(f, x).x,
    "root": lambda f, x: scipy.optimize.root(f, x).x,
    "curve_fit": lambda f, x: scipy.optimize.curve_fit(
        lambda t, *p: np.tile(f(np.array(p)), 2), np.arange(4), np.zeros(4), x
    )[0],
    "approx_fprime": lambda f, x: 3 * scipy.optimize.approx_fprime(np.array(x), f).diagonal(),
}


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", COARSE)
def test_differences_of_a_coarse_function_are_right_or_refused(name, solver):
    for start in ([1.0, 1.0], [0.0, 0.1], [250.0, -7.0]):
        try:
            found = SOLVERS[solver](COARSE[name](), start)
        except RuntimeError as error:
            assert "rounds away SciPy's finite-difference step" in str(error)
        else:
            np.testing.assert_allclose(found, 3, 1e-2)


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
@pytest.mark.parametrize("solver", SOLVERS)
def test_float32_that_the_unknowns_do_not_pass_through_is_harmless(solver):
    def shifted(x):
        _logged = x.float().mean()
        return x * (x == x).float() - torch.full((2,), 3.0)

    np.testing.assert_allclose(SOLVERS[solver](numpy_function(shifted), [1.0, 1.0]), 3, 1e-4)


def test_a_scalar_parameter_that_meets_float32_data_is_refused():
    t = torch.arange(5.0)
    model = numpy_function(lambda _, a, b: a * t + b)
    with pytest.raises(RuntimeError, match="float32"):
        scipy.optimize.curve_fit(model, t.numpy(), 3 * t.numpy() + 2, [1.0, 1.0])


def test_calls_of_your_own_may_be_as_close_as_they_like():
    predict = COARSE["cast"]()
    assert [predict(np.array([1 + h])) for h in (0, 1e-8, 0, 2.0**-26)] == [-2] * 4


def test_a_cast_suits_solvers_that_take_no_differences():
    loss = numpy_function(bowl, dtype="float32")
    slope = numpy_function(torch.func.grad(bowl), dtype="float32")
    for options in ({"method": "Nelder-Mead"}, {"jac": slope}):
        assert scipy.optimize.minimize(loss, [1.0], **options).x == pytest.approx(3, 1e-4)
    cubic = numpy_function(lambda x: x**3 - 2, dtype="float32", scalars=True)
    assert scipy.optimize.brentq(cubic, 0, 2) == pytest.approx(2 ** (1 / 3))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_name_what_only_a_type_checker_imports():
    class Negate(torch.nn.Module):
        def forward(self, x: Missing) -> Missing:  # noqa: F821
            return -x

    for function in (Negate(), Negate().forward):
        assert numpy_function(function)(np.ones(1)) == -1


def test_it_keeps_the_name_and_signature():
    wrapped = numpy_function(affine)
    assert (wrapped.__name__, wrapped.__doc__) == ("affine", "Scale and shift.")
    assert inspect.signature(wrapped) == inspect.signature(affine)
    module = numpy_function(torch.nn.Linear(1, 1))
    assert (module.__name__, list(inspect.signature(module).parameters)) == ("Linear", ["input"])
    assert list(inspect.signature(Scaler(np.ones(1)).apply).parameters) == ["x"]


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize(
    ("wrapped", "expected"),
    [
        (numpy_function(affine, dtype="int8"), np.array([-2], "f4")),
        (decorated, np.array([1], "f4")),
        (numpy_function(torch.nn.ReLU()), np.array([0.0])),
        (numpy_function(torch.abs), np.array([1.0])),
        (Scaler(np.array(3.0)).apply, np.array([-3.0])),
    ],
    ids=["function", "decorated", "module", "built-in", "method"],
)
def test_it_can_be_pickled(wrapped, expected, protocol):
    for clone in (pickle.loads(pickle.dumps(wrapped, protocol)), copy.deepcopy(wrapped)):
        np.testing.assert_array_equal(clone(np.array([-1.0])), expected, strict=True)
        assert clone.__name__ == wrapped.__name__


@pytest.mark.slow
def test_a_function_of_a_script_travels_by_value():
    cloudpickle = pytest.importorskip("cloudpickle")
    script = """
import cloudpickle, numpy, pickle, sys, torchferry

@torchferry.numpy_function
def triple(x, *, factor=3):
    return x.mul(factor)

for protocol in (2, 5):
    assert pickle.loads(pickle.dumps(triple, protocol))(numpy.ones(1)) == 3
sys.stdout.buffer.write(cloudpickle.dumps(triple))
"""
    sent = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    triple = cloudpickle.loads(sent)
    assert (triple.__name__, triple(np.array([2.0])).tolist()) == ("triple", [6])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: numpy_function(3), "callable"),
        (lambda: numpy_function(affine, coerce_to_numpy="cpu"), "True or False"),
        (lambda: numpy_function(affine, scalars=1), "True or False"),
        (lambda: numpy_function(affine, dtype="nonsense"), "dtype"),
    ],
)
def test_bad_options_are_refused_at_once(make, message):
    with pytest.raises(TypeError, match=message):
        make()


def test_a_bad_argument_is_located():
    with pytest.raises(ValueError, match=r'(?s)\["scale"\].*missing.*affine'):
        numpy_function(affine)(np.ones(1), scale=np.ma.array([1.0], mask=[1]))


@pytest.mark.gpu
def test_every_output_is_numpy_from_whatever_device():
    f = numpy_function(lambda x: (x.is_cuda, x * 2, x.cpu()), device="cuda")
    was_cuda, doubled, same = f(np.ones(2))
    assert was_cuda
    np.testing.assert_array_equal(np.stack([doubled, same]), [[2.0, 2.0], [1.0, 1.0]])
    assert type(doubled) is type(same) is np.ndarray


@pytest.mark.gpu
def test_without_coercion_nothing_is_moved():
    f = numpy_function(lambda x: (x * 2, x.cpu()), coerce_to_numpy=False, device="cuda")
    assert [t.device.type for t in f(np.ones(2))] == ["cuda", "cpu"]


TYPED = """
import numpy as np, torch
from torchferry import numpy_function

@numpy_function
def scale(x: torch.Tensor, *, by: float = 1.0) -> torch.Tensor: ...
@numpy_function(scalars=True)
def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor: ...
class Model:
    @numpy_function
    def predict(self, x: torch.Tensor) -> torch.Tensor: ...

scale(np.ones(1), by=2), add(np.ones(1), 2.0), Model().predict(np.ones(1))
numpy_function(torch.nn.ReLU())(np.ones(1))
scale(np.ones(1), factor=2)  # type: ignore[call-arg]
scale(np.ones(1), by="two")  # type: ignore[arg-type]
add(np.ones(1))  # type: ignore[call-arg]
"""


@pytest.mark.slow
def test_mypy_sees_the_parameters_of_the_function():
    api = pytest.importorskip("mypy.api")
    flags = ["--follow-imports=silent", "--disable-error-code=empty-body", "--warn-unused-ignores"]
    report, _, status = api.run(["--config-file=", *flags, "-c", TYPED])
    assert status == 0, report


T = np.linspace(1, 2, 20)


@pytest.mark.parametrize("start", [1.0, 0.0, 0.7, 1e-3, 30.0])
@pytest.mark.parametrize("move", [np.add, lambda t, s: t * np.exp(s)], ids=["shift", "scale"])
def test_unknowns_that_are_transformed_before_a_coarse_function_are_refused(move, start):
    double = numpy_function(lambda t: 2 * t, dtype="float32")
    with pytest.raises(RuntimeError, match="rounds away"):
        scipy.optimize.curve_fit(lambda t, s: double(move(t, s)), T, 2 * move(T, 0.5), [start])
    with pytest.raises(RuntimeError, match="rounds away"):
        scipy.optimize.fsolve(lambda s: double(move(T, s))[:1] - np.array([3.0]), [start])


@pytest.mark.parametrize("options", [{"epsfcn": 1e-6}, {"jac": lambda t, s: np.full((20, 1), 2.0)}])
def test_minpack_fits_a_coarse_function_with_a_longer_step_or_a_jacobian(options):
    double = numpy_function(lambda t: 2 * t, dtype="float32")
    for start in (1.0, 3.0):
        found = scipy.optimize.curve_fit(lambda t, s: double(t + s), T, 2 * T + 1, start, **options)
        assert found[0] == pytest.approx(0.5, 1e-5)
