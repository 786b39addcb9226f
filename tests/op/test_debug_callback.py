import functools

import numpy as np
import pytest
import torch
from torch.func import functionalize, grad, jacfwd, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from tests.modules import Calls
from tests.platforms import needs_compiler
from torchferry import debug_callback


def compiled(f, backend="aot_eager"):
    return torch.compile(lambda x: f(x), backend=backend, fullgraph=True)


def with_backward(f):
    return lambda x: f(x.clone().requires_grad_()).backward()


TRANSFORMS = {
    "eager": lambda f: f,
    "backward": with_backward,
    "grad": grad,
    "jacfwd": jacfwd,
    "functionalize": functionalize,
    "make_fx": lambda f: make_fx(f, tracing_mode="symbolic")(torch.zeros(2)),
    "jit.trace": lambda f: torch.jit.trace(f, torch.zeros(2), check_trace=False),
    "export": lambda f: torch.export.export(Calls(f), (torch.zeros(2),)).module(),
    "export, decomposed": lambda f: (
        torch.export.export(Calls(f), (torch.zeros(2),)).run_decompositions().module()
    ),
    "compile": compiled,
    "compile(grad)": lambda f: compiled(grad(f)),
    "inductor": lambda f: with_backward(compiled(f, "inductor")),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "transform",
    [pytest.param(name, marks=[needs_compiler] * (name == "inductor")) for name in TRANSFORMS],
)
def test_every_call_happens_once_and_in_order(transform):
    seen = []

    def f(x):
        y = x + 1
        debug_callback(lambda value: seen.append(value), y)
        y[0].mul_(10)
        for _ in range(2):
            debug_callback(lambda *, value: seen.append(value), value=y)
        debug_callback(lambda: seen.append(np.array(0)))
        debug_callback(lambda constant: seen.append(constant), torch.tensor(7))
        return (y * y).sum()

    run = TRANSFORMS[transform](f)
    if transform == "jit.trace":  # which traces by running
        seen.clear()
    for step in range(2):
        run(torch.tensor([1.0, 2.0]) + step)
    assert [value.tolist() for value in seen] == [
        *([2, 3], [20, 3], [20, 3], 0, 7),
        *([3, 4], [30, 4], [30, 4], 0, 7),
    ]


@pytest.mark.parametrize("wrap", [lambda f: f, compiled, functionalize])
def test_once_per_example_under_vmap(wrap):
    seen = []

    def record(data, label):
        seen.append((data["a"].item(), data["b"].item(), label))

    def f(a, b):
        debug_callback(record, {"a": a, "b": b}, label="x")
        return a * b

    wrap(lambda x: vmap(vmap(grad(f), (None, 0)), (0, None))(x, 10 * x))(torch.tensor([1.0, 2.0]))
    assert seen == [(1, 10, "x"), (1, 20, "x"), (2, 10, "x"), (2, 20, "x")]


class Log:
    def __init__(self):
        self.seen = []

    def add(self, value):
        self.seen.append(value)


def append_to(target, value):
    target.append(value)


@pytest.mark.parametrize(
    "report",
    [
        lambda log, x: debug_callback(log.add, x),
        lambda log, x: debug_callback(log.seen.append, x),
        lambda log, x: debug_callback(lambda v: log.add(v), x),
        lambda log, x: debug_callback(lambda v, to=log: to.add(v), x),
        lambda log, x: debug_callback(functools.partial(append_to, log.seen), x),
        lambda log, x: debug_callback(append_to, log.seen, x),
    ],
    ids=["method", "builtin method", "closure", "default", "partial", "argument"],
)
def test_compiled_callback_reaches_the_real_object(report):
    f = torch.compile(report, backend="aot_eager", fullgraph=True)
    first, second = Log(), Log()
    for log, value in [(first, 1), (second, 2), (first, 3)]:
        f(log, torch.tensor(value))
    assert (first.seen, second.seen) == ([1, 3], [2])


def test_callback_that_closes_over_a_traced_tensor_breaks_the_graph():
    seen = []

    def f(x):
        y = x + 1
        debug_callback(lambda v: seen.append(v + y.item()), x)

    run = torch.compile(f, backend="aot_eager")
    run(torch.tensor(1))
    run(torch.tensor(2))
    assert seen == [3, 5]


def test_callback_may_assign_to_an_outer_variable():
    total = 0

    def f(x):
        def add(value):
            nonlocal total
            total += value.item()

        debug_callback(add, x + 1)

    run = torch.compile(f, backend="aot_eager")
    run(torch.tensor(1))
    run(torch.tensor(2))
    assert total == 5


def test_values_are_copies_that_numpy_can_compute_on():
    seen = []
    x = torch.ones(2, dtype=torch.bfloat16)
    debug_callback(seen.append, x)
    x.zero_()
    assert (seen[0].dtype.name, seen[0].tolist()) == ("float32", [1, 1])


def test_errors_reach_the_caller():
    with pytest.raises(ZeroDivisionError):
        vmap(lambda x: debug_callback(lambda v: 1 / v.item(), x) or x)(torch.zeros(2))
    with pytest.raises(TypeError, match="fn must be callable"):
        debug_callback("x is", torch.ones(1))
