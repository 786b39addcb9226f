"""A variable that is rebound between the passes: the gradient follows the value, or raises."""

import types

import numpy as np
import pytest
import torch

from torchferry import numpy_op

GAIN = 1.0


def gain():
    return GAIN


def set_global(value):
    global GAIN
    GAIN = value


def scaling(function, rule, **options):
    op = numpy_op(lambda x: function() * x, signature="()->()", vectorized=True)
    op.register_vjp(lambda x, y, g: g * rule(), **options)
    return op


def in_a_closure():
    k = 1.0

    def rebind(value):
        nonlocal k
        k = value

    return scaling(lambda: k, lambda: k), rebind


def in_an_attribute():
    box = types.SimpleNamespace(k=1.0)
    return scaling(lambda: box.k, lambda: box.k), lambda value: setattr(box, "k", value)


def in_a_dict():
    box = {"k": np.array(1.0)}
    op = scaling(lambda: box["k"], lambda: box["k"], numpy=True)
    return op, lambda value: box.update(k=np.array(value))


class Model:
    k = 1.0

    @numpy_op
    def scale(self, x):
        return self.k * x

    @scale.register_vjp
    def _(self, inputs, output, grad_output):
        return self.k * grad_output


def in_an_instance():
    model = Model()
    return lambda x: model.scale(x), lambda value: setattr(model, "k", value)


def through_the_op():
    op = numpy_op(lambda x: GAIN * x)
    op.register_vjp(lambda x, y, g: op(g))
    return op, set_global


SHARED = {
    "global": lambda: (scaling(gain, lambda: GAIN), set_global),
    "differences": lambda: (numpy_op(lambda x: GAIN * x, finite_differences=True), set_global),
    **{f.__name__: f for f in (in_a_closure, in_an_attribute, in_a_dict, in_an_instance)},
    "op": through_the_op,
}


def gradient(op, rebind, values, is_compiled=False):
    torch.compiler.reset()
    f = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True) if is_compiled else op
    x, loss = torch.tensor(1.0, requires_grad=True), 0
    for value in values:
        rebind(value)
        loss = loss + f(x)
    return torch.autograd.grad(loss, x)[0].item()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", SHARED)
def test_a_variable_that_the_derivative_reads_too_may_not_be_rebound(name, is_compiled):
    op, rebind = SHARED[name]()
    assert gradient(op, rebind, np.array([3.0, 3.0]).tolist(), is_compiled) == 6
    with pytest.raises(RuntimeError, match="another value since the forward pass"):
        gradient(op, rebind, [1.0, 2.0], is_compiled)


def test_a_variable_that_only_the_function_reads_may_be_rebound():
    op = numpy_op(lambda x: GAIN * x)
    op.register_vjp(lambda x, y, g: g * y / x[0])
    assert gradient(op, set_global, [1.0, 2.0]) == gradient(op, set_global, [1.0, 2.0], True) == 3


def test_a_state_carries_the_variable_unless_it_must_be_made_again():
    buffer = np.empty(())
    fresh = numpy_op(lambda x: (GAIN * x, GAIN), state=True)
    reused = numpy_op(lambda x: (GAIN * x, np.positive(GAIN, out=buffer)), state=True)
    for op in (fresh, reused):
        op.register_vjp(lambda x, y, g, state: g * state, numpy=True)
    assert gradient(fresh, set_global, [1.0, 2.0]) == 3
    for op, is_compiled in ((fresh, True), (reused, False)):
        with pytest.raises(RuntimeError, match="variable GAIN"):
            gradient(op, set_global, [1.0, 2.0], is_compiled)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_counters_and_caches_do_not_count(is_compiled):
    calls, table, cache, log, tally = 0, None, {}, [], [0]
    stats, box = {"calls": 0}, types.SimpleNamespace(calls=0)

    def two():
        nonlocal calls, table
        calls += 1
        stats["calls"] += 1
        box.calls += 1
        tally[0] += 1
        table = np.full(1, calls)
        cache[calls] = table[0], stats["calls"], box.calls, tally[0]
        log.append(calls)
        return 2.0 + 0 * log[-1]

    assert gradient(scaling(two, two), lambda _: None, [1, 2], is_compiled) == 4
