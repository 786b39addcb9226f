"""Containers come back from compiled code as they do from eager code."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch

from tests.versions import HAS_OLD_DYNAMO, needs_lazy_inputs
from torchferry import collate, to_torch


class Doubling(namedtuple("Doubling", "x")):
    __slots__ = ()

    def __new__(cls, x):
        return super().__new__(cls, x * 2)


class Tagged(namedtuple("Tagged", "x")):
    def __new__(cls, x, tag):
        made = super().__new__(cls, x)
        made.tag = tag
        return made


@dataclasses.dataclass
class Scaled:
    x: object
    scale: dataclasses.InitVar[float]
    unset: object = dataclasses.field(init=False)

    def __post_init__(self, scale):
        self.x = self.x * 2
        self.tag = scale


class HasTag:
    __slots__ = ("tag",)


@dataclasses.dataclass(slots=True)
class Slotted(HasTag):
    x: object


class Steps(list):
    def __init__(self, x, tag):
        super().__init__([x * 2])
        self.tag = tag


class Fields(dict):
    def __init__(self, x, tag):
        super().__init__(x=x * 2)
        self.tag = tag


class Ordered(OrderedDict):
    pass


class Mirrored(dict):
    def __init__(self, x):
        super().__init__(x=x * 2)
        self.__dict__ = self


def tagged(container, tag):
    container.tag = tag
    return container


IN_ONE_GRAPH = {
    "named tuple that changes its field": lambda x, tag: Doubling(x),
    "named tuple with an attribute": lambda x, tag: Tagged(x * 2, tag),
    "dataclass with InitVar and an unset field": Scaled,
    "dataclass with an inherited slot": lambda x, tag: tagged(Slotted(x * 2), tag),
    "list": Steps,
    "dict": Fields,
    "OrderedDict": lambda x, tag: tagged(Ordered(x=x * 2), tag),
    "Counter": lambda x, tag: Counter({"x": x * 2}),
}
BETWEEN_GRAPHS = {
    "dict of attributes": lambda x, tag: Mirrored(x),
    "defaultdict": lambda x, tag: defaultdict(list, x=x * 2),
}


def child(container):
    if isinstance(container, dict):
        return container["x"]
    return container[0] if isinstance(container, list) else container.x


@pytest.mark.parametrize(
    "convert", [lambda c: to_torch(c, dtype="float32"), lambda c: collate([c], dtype="float32")]
)
@pytest.mark.parametrize("kind", [*IN_ONE_GRAPH, *BETWEEN_GRAPHS])
def test_no_constructor_runs_again_and_attributes_are_kept(kind, convert):
    def run(container):
        result = convert(container)
        return result, child(result) + 1

    torch.compiler.reset()
    fullgraph = kind in IN_ONE_GRAPH and not HAS_OLD_DYNAMO
    fast = torch.compile(run, backend="eager", fullgraph=fullgraph)
    for value, tag in [(1.0, "a"), (5.0, "b")]:
        given = (IN_ONE_GRAPH | BETWEEN_GRAPHS)[kind](np.array([value]), tag)
        for result, plus_one in (run(given), fast(given)):
            assert type(result) is type(given)
            assert child(result).dtype == torch.float32
            assert (child(result).item(), plus_one.item()) == (2 * value, 2 * value + 1)
            for name in ("tag", "default_factory"):
                assert getattr(result, name, None) == getattr(given, name, None)
        assert type(child(given)) is np.ndarray


@needs_lazy_inputs
@pytest.mark.parametrize("make", [Slotted, lambda x: Tagged(x, "a")])
def test_a_read_only_array_in_a_container_stays_read_only(make):
    array = np.ones(2)
    array.setflags(write=False)
    torch.compiler.reset()
    fast = torch.compile(lambda c: child(to_torch(c)).mul_(2), backend="eager", fullgraph=True)
    assert fast(make(array)).tolist() == [2, 2]
    assert array.tolist() == [1, 1]
    assert not array.flags.writeable
