import collections
import collections.abc
import dataclasses
import types
import typing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.building.strategies import map_leaves_twin
from torchferry import _tree, to_numpy, to_torch
from torchferry._errors import Refusal

walkers = pytest.mark.parametrize("walk", [_tree.map_leaves, map_leaves_twin], ids=["C", "Python"])


@dataclasses.dataclass(frozen=True)
class Checked:
    x: object
    size: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        assert isinstance(self.x, torch.Tensor)


@dataclasses.dataclass(slots=True, kw_only=True)
class Slotted:
    x: object


class Named(typing.NamedTuple):
    x: object


class TaggedList(list):
    def __init__(self, tag, x):
        super().__init__([x])
        self.tag = tag


class TaggedTuple(tuple):
    def __new__(cls, tag, x):
        made = super().__new__(cls, [x])
        made.tag = tag
        return made


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Record(collections.abc.Mapping):
    def __init__(self, tag, x):
        self.tag, self._items = tag, {"x": x}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Box:
    def __init__(self, x):
        self.x = x


torch.utils._pytree.register_pytree_node(Box, lambda b: ([b.x], None), lambda xs, _: Box(*xs))


def item(c):
    return c["x"]


def first(c):
    return c[0]


def attribute(c):
    return c.x


@pytest.mark.parametrize(
    ("make", "get"),
    [
        (lambda x: {"x": x}, item),
        (lambda x: [x], first),
        (lambda x: (x,), first),
        (lambda x: collections.deque([x], 3), first),
        (lambda x: collections.OrderedDict(x=x), item),
        (lambda x: collections.defaultdict(list, x=x), item),
        (lambda x: collections.UserDict(x=x), item),
        (lambda x: collections.ChainMap({"x": x}), item),
        (lambda x: types.MappingProxyType({"x": x}), item),
        (lambda x: x.view(1, 2).max(0), first),
        (lambda x: TaggedList("t", x), first),
        (lambda x: TaggedTuple("t", x), first),
        (lambda x: AttributeDict(x=x), attribute),
        (lambda x: FrozenDict(x=x), item),
        (lambda x: Record("t", x), item),
        (lambda x: Slotted(x=x), attribute),
        (Checked, attribute),
        (Named, attribute),
        (Box, attribute),
    ],
)
def test_containers_come_back_as_the_same_type_and_unmodified(make, get):
    source = make(torch.ones(2))
    converted = to_numpy(source)
    back = to_torch(converted)
    assert type(converted) is type(back) is type(source)
    assert [type(get(c)) for c in (source, converted, back)] == [
        torch.Tensor,
        np.ndarray,
        torch.Tensor,
    ]
    for name in ("tag", "default_factory", "maxlen", "size"):
        assert getattr(converted, name, None) == getattr(source, name, None)


def test_a_mapping_that_views_a_file_becomes_a_dict(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(2))
    with np.load(tmp_path / "a.npz") as archive:
        assert to_torch(archive)["x"].tolist() == [0, 1]


def test_other_leaves_pass_through():
    leaves = ["a", b"b", None, 1, 2.0, 3j, True, object(), Checked, torch.Size([1]), {1}]
    for convert in (to_numpy, to_torch):
        assert all(a is b for a, b in zip(convert(leaves), leaves, strict=True))


@walkers
def test_an_object_that_appears_twice_comes_back_as_one(walk):
    arrays = [np.ones(1) for _ in range(100)]
    result = walk(np.copy, {"a": arrays, "b": [Named(a) for a in arrays], "c": arrays})
    assert result["a"] is result["c"]
    assert all(a is b.x for a, b in zip(result["a"], result["b"], strict=True))
    assert len({id(a) for a in result["a"] + arrays}) == 200


@walkers
def test_a_refusal_gains_its_path(walk):
    def refuse(leaf):
        raise Refusal(ValueError, "is bad.")

    with pytest.raises(Refusal) as caught:
        walk(refuse, {"obs": [0, (Slotted(x={3: Named(object())}),)]})
    assert str(caught.value.error("f", "x")) == 'f: x["obs"][1][0].x[3].x is bad.'


@walkers
def test_a_leaf_function_may_empty_the_containers(walk):
    tree = {"a": [np.ones(1) for _ in range(9)], "b": np.ones(1)}
    inner = tree["a"]
    result = walk(lambda leaf: (inner.clear(), tree.clear(), 1)[-1], tree)
    assert result == {"a": [1] * 9, "b": 1}


trees = st.recursive(
    st.none() | st.integers() | st.text(max_size=1) | st.integers(0, 9).map(np.int64),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(st.integers(0, 3) | st.text(max_size=1), inner),
        inner.map(Named),
        inner.map(lambda x: Slotted(x=x)),
    ),
)


@given(trees)
def test_the_walkers_and_flatten_agree(tree):
    flat = _tree.flatten(tree)
    expected = flat.unflatten(f"<{x}>" if isinstance(x, np.int64) else x for x in flat.leaves)
    for walk in (_tree.map_leaves, map_leaves_twin):
        assert repr(walk(lambda x: f"<{x}>", tree)) == repr(expected)
