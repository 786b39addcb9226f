"""Random nested data, and ways to compare what is built from it."""

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from torchferry import _tree
from torchferry._build import batches, fields
from torchferry._build.eager import Eager
from torchferry._build.nested import build
from torchferry._errors import Refusal
from torchferry._rules.options import parse

NUMPY_DTYPES = [np.dtype(code) for code in "?BHILbhilefdFD"]
TORCH_DTYPES = [getattr(torch, dtype.name) for dtype in NUMPY_DTYPES] + [torch.bfloat16]

python_numbers = [
    st.booleans(),
    st.integers(-3, 300),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.complex_numbers(),
]
numpy_scalars = [hnp.from_dtype(dtype) for dtype in NUMPY_DTYPES]
LAYOUTS = [
    lambda a: a,
    lambda a: np.asarray(a, order="F"),
    lambda a: np.flip(np.flip(a).copy()) if a.ndim else a,
    lambda a: np.stack([a, a], -1)[..., 0],
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
]


@st.composite
def nested(draw, *, ragged=False, arrays=True, min_dims=0):
    """Lists, tuples and arrays of a few sorts of number."""
    shape = draw(st.lists(st.integers(0, 4), min_size=min_dims, max_size=3))
    sorts = draw(
        st.lists(st.sampled_from(python_numbers * 3 + numpy_scalars), min_size=1, max_size=3)
    )
    dtypes = draw(st.lists(st.sampled_from(NUMPY_DTYPES), min_size=1, max_size=2))

    def part(dims):
        if ragged:
            dims = [draw(st.integers(0, 4)) for _ in dims]
        if arrays and draw(st.integers(0, 3)) == 0:
            array = draw(hnp.arrays(draw(st.sampled_from(dtypes)), tuple(dims)))
            return draw(st.sampled_from(LAYOUTS))(array)
        if not dims:
            return draw(st.one_of(sorts))
        return draw(st.sampled_from([list, tuple]))(part(dims[1:]) for _ in range(dims[0]))

    return part(shape)


class WithoutCore(Eager):
    """Builds with no help from the C core."""

    def try_core(self, data, options):
        return None

    def try_join(self, column, options):
        return None

    def split(self, column, options):
        return fields.split(column, options, fields.open_sample)


def twin(data, jagged=False, **arguments):
    """`tensor` in Python alone."""
    try:
        options = parse("tensor", arguments)._replace(jagged=jagged)
        return build(data, options, WithoutCore())
    except Refusal as refusal:
        raise refusal.error("tensor", "data") from None


def collate_twin(samples, **arguments):
    """`collate` in Python alone."""
    try:
        return batches.collate(samples, parse("collate", arguments, torch.float64), WithoutCore())
    except Refusal as refusal:
        raise refusal.error("collate", "batch") from None


def map_leaves_twin(fn, tree):
    """The C core's `map_leaves` in Python."""
    return _tree.map_fields(
        lambda leaf, _: fn(leaf),
        tree,
        None,
        lambda _, keys: [None] * len(keys),
        lambda node, new, _: node.rebuild(new),
    )


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError, OverflowError) as error:
        return type(error)


def assert_identical(ours, theirs):
    """The same structure, types, dtypes and values. NaN equals NaN."""
    if ours is theirs:
        return
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert repr(ours.tolist()) == repr(theirs.tolist())
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_identical(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, (list, tuple)):
        for a, b in zip(ours, theirs, strict=True):
            assert_identical(a, b)
    else:
        assert repr(ours) == repr(theirs)
