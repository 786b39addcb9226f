"""Random nested data, and ways to compare what is built from it."""

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from torchferry._build import general
from torchferry._build.options import Options
from torchferry._errors import Refusal

NUMPY_DTYPES = [np.dtype(code) for code in "?BHILbhilefdFD"]
TORCH_DTYPES = [torch.from_numpy(np.zeros(1, d)).dtype for d in NUMPY_DTYPES] + [torch.bfloat16]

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


def twin(data, **options):
    """`tensor` with no help from the C core."""
    try:
        return general.build(data, Options(**options), use_core=False)
    except Refusal as refusal:
        raise refusal.error("tensor", "data") from None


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
