"""Chains of IfElse, in which each node is planned once and runs at most once."""

import itertools

import pytensor
import pytensor.tensor as pt
import pytest

from tests.linker.ops import Cbrt
from tests.linker.oracle import plain
from torchferry.pytensor import register_lowering

LINKS = {
    "both branches": lambda c, y, x: pytensor.ifelse(c, y + 1, y * 2),
    "a nested branch": lambda c, y, x: pytensor.ifelse(
        c, y + 1, pytensor.ifelse(y[0] > 3, y * 2, x)
    ),
}
EXPECTED = {
    "both branches": lambda c, y, x: y + 1 if c else y * 2,
    "a nested branch": lambda c, y, x: y + 1 if c else y * 2 if y > 3 else x,
}


@pytest.mark.parametrize("name", LINKS)
def test_a_long_chain(name):
    class Counted(Cbrt):
        pass

    planned, calls = [], []

    @register_lowering(Counted)
    def lower(node, context):
        planned.append(node)
        return lambda x: calls.append(x) or x

    x, conditions = pt.dvector(), pt.bvector()
    y = pytensor.ifelse(x[0] > 0, Counted()(x), x)
    for i in range(12):
        y = LINKS[name](conditions[i], y, x)
    f = pytensor.function([x, conditions], y, mode=plain())
    assert len(planned) == 1
    for pattern in itertools.product([0, 1], repeat=3):
        expected = 2.0
        for condition in pattern * 4:
            expected = EXPECTED[name](condition, expected, 2.0)
        calls.clear()
        assert f([2.0], list(pattern * 4)) == [expected]
        assert len(calls) == 1
