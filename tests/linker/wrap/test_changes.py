"""The user's torch code as it is now, from any thread, whether it has been compiled or not."""

import copy
import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch
from pytensor.compile.mode import Mode
from torch import nn

from tests.linker.ops import Cbrt
from tests.linker.oracle import normal, table, versions
from tests.platforms import needs_compiler
from torchferry.pytensor import mode, register_lowering, wrap_torch

X, V = pt.tensor("x", shape=(3,)), normal(3)
SETTINGS = types.ModuleType("settings")
SETTINGS.gain = SHIFT = 1.0


@pytest.fixture(autouse=True)
def no_c():
    with pytensor.config.change_flags(cxx=""):
        yield


@pytest.fixture
def in_threads():
    """Maps a function over four threads, which take turns as often as Python allows."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield lambda function, items: list(pool.map(function, items))
    sys.setswitchinterval(interval)


def shifted(x):
    return x * SETTINGS.gain + SHIFT


class Net(nn.Module):
    power = 2

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.activation = nn.Linear(3, 3, dtype=torch.float64), nn.Tanh()
        self.register_buffer("offset", torch.zeros(3, dtype=torch.float64))
        self.scale, self.table, self.steps = 1.0, np.ones(3), [torch.sin]
        self.options = types.SimpleNamespace(flags={"negate": True})
        self.plain = torch.ones((), dtype=torch.float64)

    def forward(self, x):
        y = self.activation(self.layer(x) + self.offset) * self.scale * torch.tensor(self.table)
        y = functools.reduce(lambda y, step: step(y), self.steps, shifted(y)) * self.plain
        return (-y if "negate" in self.options.flags else y) ** (self.power + 1)


def rename_flag(net, value):
    flags = net.options.flags
    old, _ = flags.popitem()
    flags["keep" if old == "negate" else "negate"] = True


# Each takes the network and a number.
CHANGES = {
    "a weight, in place": lambda net, v: net.layer.weight.data.mul_(v),
    "the data of a weight": lambda net, v: setattr(net.layer.bias, "data", net.layer.bias.data + v),
    "a new weight": lambda net, v: setattr(net.layer, "weight", nn.Parameter(net.layer.weight * v)),
    "a new buffer": lambda net, v: setattr(net, "offset", net.offset + v),
    "a new plain tensor": lambda net, v: setattr(net, "plain", net.plain * v),
    "a number": lambda net, v: setattr(net, "scale", v),
    "an attribute over the class's": lambda net, v: setattr(net, "power", 3),
    "an array, in place": lambda net, v: net.table.fill(v),
    "a list": lambda net, v: net.steps.append(torch.cos),
    "a key": rename_flag,
    "a child": lambda net, v: setattr(net, "activation", nn.Softplus(v)),
    "a hook": lambda net, v: net.layer.register_forward_hook(lambda m, x, y: y * v),
    "a global": lambda net, v: globals().update(SHIFT=SHIFT + v / 10),
    "a setting": lambda net, v: setattr(SETTINGS, "gain", -SETTINGS.gain),
}


def eager(fn, point):
    x = torch.tensor(point, requires_grad=True)
    value = fn(x).sum()
    return value.detach().numpy(), torch.autograd.grad(value, x)[0].numpy()


def assert_as_eager(found, fn, point=V):
    for result, expected in zip(found, eager(fn, point), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("change", **table(CHANGES))
def test_a_change_ends_the_plan_that_compiled_code_rests_on(change):
    net = Net()
    f = pytensor.function([X], wrap_torch(lambda x: net(x))(X), mode=mode(False, compile=False))
    link, before = f.vm.graph.latest, f(V)
    assert link.program.traceable
    assert f.vm.graph.latest is link
    change(net, 0.5)
    found, expected = torch.vmap(f)(torch.tensor(V)[None])[0], net(torch.tensor(V))
    assert not torch.allclose(found, before)
    torch.testing.assert_close(found, expected)
    weights = list(net.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weights) for y in (found, expected)))
    keeps_tensors = change in (CHANGES["a weight, in place"], CHANGES["the data of a weight"])
    assert (f.vm.graph.latest is link) == keeps_tensors


@needs_compiler
def test_compiled_code_follows_a_new_weight_and_an_attribute():
    layer, scale = nn.Linear(3, 3).double(), [2.0]
    f = pytensor.function(
        [X], wrap_torch(lambda x: layer(x) * scale[0])(X), mode=mode(compile=True)
    )
    for _ in range(2):
        for _ in range(3):
            np.testing.assert_allclose(f(V), layer(torch.tensor(V)).detach() * scale[0])
        assert versions(f) == 1
        layer.weight, scale[0] = nn.Parameter(layer.weight + 1), 3.0


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 3), *(pytest.param(i, 12, marks=pytest.mark.slow) for i in (1, 2))]
)
def test_random_changes_between_calls_from_threads(seed, rounds, in_threads):
    pm = pytest.importorskip("pymc")
    from torchferry.pymc import LogDensity

    net, random = Net(), np.random.default_rng(seed)
    with pm.Model() as model:
        z = pm.Flat("z", shape=3)
        pm.Potential("p", (wrap_torch(net)(z) * pm.Data("data", np.ones(3))).sum())
    density = LogDensity(model, compile=True)
    for _ in range(rounds):
        for name in random.choice(list(CHANGES), 3):
            CHANGES[name](net, random.uniform(0.5, 1.5))
        model.set_data("data", data := random.normal(size=3))
        points = random.normal(size=(40, 3))
        for point, found in zip(points, in_threads(density.value_and_grad, points), strict=True):
            found = [result.detach() for result in found]
            assert_as_eager(found, lambda x, data=data: net(x) * torch.tensor(data), point)


def test_code_that_keeps_changing_is_called_as_it_stands():
    net = Net()
    y = wrap_torch(net)(X).sum()
    f = pytensor.function([X], [y, pytensor.grad(y, X)], mode=mode(compile=False))
    for step in range(12):
        net.scale = step / 10
        assert_as_eager(f(V), net)
    assert not f.vm.graph.latest.program.traceable


def test_a_function_with_side_effects_has_them_on_each_call():
    seen = {}
    f = pytensor.function(
        [X], wrap_torch(lambda x: seen.update(x=x) or x)(X), mode=mode(compile=True)
    )
    assert seen["x"].tolist() == [0.5] * 3
    for value in (1.0, 2.0, 3.0):
        f([value] * 3)
        assert seen["x"].tolist() == [value] * 3


def test_a_function_that_writes_to_its_own_tensor_does_so_on_each_call():
    count = torch.zeros((), dtype=torch.float64)
    f = pytensor.function(
        [X], wrap_torch(lambda x: x + 0 * count.add_(1))(X), mode=mode(compile=True)
    )
    count.zero_()
    assert [f(np.ones(3))[0] * count.item() for _ in range(4)] == [1, 2, 3, 4]


def test_an_equal_number_is_no_change():
    net = Net()
    f = pytensor.function([X], wrap_torch(net)(X), mode=mode(compile=False))
    link, net.scale = f.vm.graph.latest, float("1")
    assert f.vm.graph.current() is link


@needs_compiler
def test_a_lowering_follows_what_it_closes_over():
    class Scaled(Cbrt):
        pass

    factor, x = torch.tensor(2.0), pt.dvector()
    register_lowering(Scaled)(lambda node, context: lambda x: x * factor)
    f = pytensor.function([x], Scaled()(x), mode=mode(compile=True))
    assert ([f([1.0]).item() for _ in range(3)], versions(f)) == ([2] * 3, 1)
    factor.data += 1
    assert f([1.0]).item() == 3


def test_a_backward_pass_after_a_change_is_refused():
    net, x = Net(), torch.tensor(V, requires_grad=True)
    total = pytensor.function([X], wrap_torch(net)(X).sum(), mode=mode(False))(x)
    net.scale = 2.0
    with pytest.raises(RuntimeError, match="since the forward pass"):
        total.backward()


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(3)], ids=["dropout", "norm"])
def test_a_module_that_is_put_in_training_mode_later_is_refused(layer):
    rows = pt.tensor(shape=(2, 3))
    f = pytensor.function([rows], wrap_torch(layer.eval())(rows), mode=mode(compile=False))
    before = copy.deepcopy(layer.train().state_dict())
    with pytest.raises(ValueError, match=r"eval\(\)"):
        f(normal(2, 3))
    torch.testing.assert_close(layer.state_dict(), before)


@pytest.mark.parametrize("traceable", [True, False])
def test_gradients_reach_weights_that_are_unfrozen_or_read_on_other_shapes(traceable):
    short, long, v = nn.Linear(1, 1).double(), nn.Linear(1, 1).double(), pt.dvector()

    def fn(x):
        layer = long if len(x) > 4 else short
        return layer(x[:, None]).sum() * (1 if traceable else len([x.tolist()]))

    long.requires_grad_(False)
    f = torch.vmap(pytensor.function([v], wrap_torch(fn)(v), mode=mode(False, compile=False)))
    x = torch.tensor(normal(2, 5), requires_grad=True)
    f(x)
    long.requires_grad_(True)
    assert torch.autograd.grad(f(x).sum(), long.weight)[0].item() == pytest.approx(x.sum().item())


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, cotangent):
        x, weight = ctx.saved_tensors
        return cotangent * weight, cotangent * x


class Indirect(nn.Module):
    """Reads its weight through an autograd.Function, and through a hook on the original."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.register_forward_hook(self.add_weight)

    def add_weight(self, module, inputs, output):
        assert type(self._parameters["weight"]) is nn.Parameter
        return output + self.weight

    def forward(self, x):
        return Times.apply(x, self.weight)


@pytest.mark.parametrize("linked", [Mode("py", "fast_compile"), mode(compile=False)])
def test_threads_replace_a_weight_without_touching_the_module(linked, in_threads):
    module, w = Indirect(), pt.tensor(shape=(3,))
    original = module.weight
    y = wrap_torch(module)(X, params={"weight": w}) + wrap_torch(module)(X)

    def run(seed):
        f = functions[seed]
        for weight in normal(20, 3, seed=seed):
            np.testing.assert_allclose(f(V, weight), [(V + 1) * (weight + 1), V + 1])

    outputs = [y, pytensor.grad(y.sum(), w)]
    functions = [pytensor.function([X, w], outputs, mode=linked) for _ in range(4)]
    in_threads(run, range(4))
    assert module.weight is original and original.tolist() == [1, 1, 1]


def test_a_recurrent_module_computes_in_float64():
    lstm, rows = nn.LSTM(3, 2), pt.tensor(shape=(4, 3))
    f = pytensor.function([rows], wrap_torch(lstm)(rows)[0], mode=mode(compile=False))
    expected = copy.deepcopy(lstm).double()(torch.tensor(normal(4, 3)))[0]
    np.testing.assert_allclose(f(normal(4, 3)), expected.detach(), rtol=1e-12)
    assert {weight.dtype for weight in lstm._flat_weights} == {torch.float32}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_threads_share_a_density_with_a_fallback(in_threads):
    pm = pytest.importorskip("pymc")
    from torchferry.pymc import LogDensity

    with pm.Model() as model:
        pm.Potential("p", Cbrt()(pm.Flat("z", shape=3)).sum())
    points = normal(400, 3)
    found = in_threads(LogDensity(model, compile=False), points)
    np.testing.assert_allclose(torch.stack(found), np.cbrt(points).sum(1))
