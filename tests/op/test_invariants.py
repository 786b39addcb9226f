"""What holds for any op: every route agrees, changes are followed, and nothing piles up."""

import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from torchferry import debug_callback, numpy_op

SCALE = 1.0
DECLARATIONS = [
    {"signature": "(n),(n)->(n)"},
    {"signature": "(n),(n)->(n)", "workers": 4},
    {"signature": "(),()->()", "vectorized": True},
    {"out": lambda x, w: x},
    {},
]
RULES = ["vjp", "jvp", "NumPy vjp", "NumPy jvp", "state"]


def twin(x, w):
    return SCALE * w * x * x


def make(options, rule):
    """`twin` as an op. Its formulas hold for arrays and tensors alike."""
    module = sys.modules[__name__]

    def vjp(inputs, output, g):
        x, w = inputs
        return 2 * module.SCALE * w * x * g, module.SCALE * x * x * g

    def push(inputs, output, t):
        x, w = inputs
        return module.SCALE * x * (2 * w * t[0] + x * t[1])

    if rule == "state":
        op = numpy_op(lambda x, w: (twin(x, w), (x, w)), state=True, **options)
        op.register_vjp(lambda inputs, output, g, state: vjp(state, output, g), numpy=True)
        return op
    op = numpy_op(lambda x, w: twin(x, w), **options)
    register = op.register_vjp if "vjp" in rule else op.register_jvp
    register(vjp if "vjp" in rule else push, numpy="NumPy" in rule)
    return op


def value_and_gradients(f, x, w):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    y = f(x, w)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), (x, w))


def points(seed, shape):
    return torch.from_numpy(np.random.default_rng(seed).uniform(-2, 2, (2, *shape)))


ops = st.builds(make, st.sampled_from(DECLARATIONS), st.sampled_from(RULES))
inputs = st.builds(points, st.integers(0, 99), st.tuples(st.integers(1, 3), st.integers(1, 4)))


@settings(max_examples=40)
@given(ops, inputs)
def test_every_route_agrees(op, point):
    x, w = point
    expected = value_and_gradients(twin, x, w)
    for f in (op, op, vmap(op), pickle.loads(pickle.dumps(op)), lambda x, w: op(x.T, w.T).T):
        assert_close(value_and_gradients(f, x, w), expected)
    assert_close(jvp(op, (x, w), (w, x)), jvp(twin, (x, w), (w, x)))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: value_and_gradients(op, k * x, w), range(4)))
    assert_close(found, [value_and_gradients(twin, k * x, w) for k in range(4)])


@settings(max_examples=8)
@given(ops, inputs, st.integers(-6, 2))
def test_a_changed_global_or_weight_is_followed(op, point, power):
    global SCALE
    torch.compiler.reset()
    x, w = point
    compiled = torch.compile(lambda x, w: op(x, w), backend="aot_eager", fullgraph=True)
    try:
        for SCALE in (1.0, 10.0**power):  # noqa: B007 (the op reads it)
            for f in (op, compiled):
                assert_close(value_and_gradients(f, x, w), value_and_gradients(twin, x, w))
            w.mul_(-0.5)
    finally:
        SCALE = 1.0


def with_callback(x, w):
    debug_callback(lambda value: None, x)
    return x * x * w


@pytest.mark.parametrize(
    "f",
    [
        make(DECLARATIONS[2], "vjp"),
        make(DECLARATIONS[0], "state"),
        vmap(make(DECLARATIONS[4], "NumPy vjp")),
        vmap(grad(with_callback)),
    ],
    ids=["plain", "state", "vmap", "callback"],
)
def test_a_thousand_calls_use_no_more_memory(f):
    x, w = points(0, (2,))

    def repeat(count):
        results = [f(x.clone().requires_grad_(), w) for _ in range(count)]
        for result in results[::10]:
            result.sum().backward()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(results.clear).result()
        gc.collect()
        return sys.getallocatedblocks()

    before = repeat(1000)  # which fills the caches of Python
    assert repeat(1000) - before < 500


@pytest.mark.parametrize("numpy", [False, True])
def test_thousands_of_arguments_get_their_gradients(numpy):
    op = numpy_op(lambda *xs: sum(k * x for k, x in enumerate(xs)))
    op.register_vjp(lambda xs, y, g: [k * g for k in range(len(xs))], numpy=numpy)
    leaves = [torch.ones((), requires_grad=True) for _ in range(2000)]
    assert [g.item() for g in torch.autograd.grad(op(*leaves), leaves)] == list(range(2000))
