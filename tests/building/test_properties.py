"""The C core against its Python twin, and both against torch and NumPy."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from torch.utils.data import default_collate

import torchferry
from tests.building.strategies import (
    LAYOUTS,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    assert_identical,
    collate_twin,
    nested,
    outcome,
    twin,
)

dtypes = st.none() | st.sampled_from(TORCH_DTYPES)
Pair = collections.namedtuple("Pair", "left right")


@settings(max_examples=400)
@given(nested(min_dims=1), dtypes)
def test_core_matches_twin(data, dtype):
    data = [data]
    assert_identical(
        outcome(torchferry.tensor, data, dtype=dtype), outcome(twin, data, dtype=dtype)
    )


@settings(max_examples=400)
@given(nested(ragged=True, min_dims=1), dtypes, st.sampled_from([None, 0, 1, -100, 0.5]))
def test_core_matches_twin_on_ragged_rows(data, dtype, pad):
    data = [data]
    assert_identical(
        outcome(torchferry.tensor, data, dtype=dtype, pad=pad),
        outcome(twin, data, dtype=dtype, pad=pad),
    )


@settings(max_examples=150)
@given(nested(ragged=True, min_dims=2), dtypes)
def test_core_matches_twin_on_jagged_rows(data, dtype):
    def parts(made):
        return (made.values(), made.offsets()) if isinstance(made, torch.Tensor) else made

    assert_identical(
        parts(outcome(torchferry.tensor, data, dtype=dtype, layout=torch.jagged)),
        parts(outcome(twin, data, dtype=dtype, jagged=True)),
    )


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400)
@given(nested(arrays=False), dtypes)
def test_tensor_matches_torch_wherever_both_give_a_result(data, dtype):
    ours = outcome(torchferry.tensor, data, dtype=dtype)
    try:
        theirs = torch.tensor(data, dtype=dtype)
    except (RuntimeError, TypeError, ValueError, OverflowError):
        return
    if isinstance(ours, type):
        # torch wrapped a value, dropped an imaginary part, or rounded an integer.
        assert dtype is not None or theirs.dtype not in (torch.float32, torch.complex64)
    else:
        assert_identical(ours, theirs)


@given(st.data(), st.sampled_from(NUMPY_DTYPES), hnp.array_shapes(min_dims=0, min_side=0))
def test_arrays_are_stacked_bit_for_bit(data, dtype, shape):
    size = 3 * int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(data.draw(st.binary(min_size=size, max_size=size)), np.uint8)
    whole = (raw % 2 if dtype.kind == "b" else raw).view(dtype).reshape(3, *shape)
    rows = [data.draw(st.sampled_from(LAYOUTS))(whole[i, ...]) for i in range(3)]
    for build in (torchferry.tensor, twin):
        made = build(rows).numpy()
        assert (made.dtype, made.shape) == (dtype, whole.shape)
        assert made.tobytes() == np.array(rows, dtype).tobytes()


@given(st.lists(st.lists(st.integers(-9, 9), max_size=6), min_size=1).filter(any))
def test_padding_matches_a_numpy_loop(rows):
    expected = np.full((len(rows), max(map(len, rows))), -100)
    for index, row in enumerate(rows):
        expected[index, : len(row)] = row
    for as_row in (list, lambda r: np.array(r, int), lambda r: torch.tensor(r, dtype=torch.int64)):
        made = torchferry.tensor([as_row(row) for row in rows], pad=-100)
        np.testing.assert_array_equal(made.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_and_its_neighbours_round_as_in_torch(dtype):
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).double().nan_to_num(0)
    middle = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, middle, middle * (1 + 1e-7), middle * (1 - 1e-7)]).tolist()
    made = torchferry.tensor(values, dtype=dtype)
    assert torch.equal(made.view(torch.int16), torch.tensor(values, dtype=dtype).view(torch.int16))


def test_every_float16_is_read_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    made = torchferry.tensor([halves], dtype=torch.float32)
    with np.errstate(invalid="ignore"):  # Arm flags the cast of a signalling NaN
        np.testing.assert_array_equal(made[0].numpy(), halves.astype(np.float32))


@st.composite
def array_makers(draw):
    # By name, since default_collate knows only one of the C types of each layout.
    dtype = draw(st.sampled_from([np.dtype(d.name) for d in NUMPY_DTYPES if d != np.uint64]))
    arrays = hnp.arrays(dtype, draw(hnp.array_shapes(min_dims=0, max_dims=2, max_side=3)))
    return draw(st.sampled_from([arrays, arrays.map(torch.from_numpy), hnp.from_dtype(dtype)]))


leaf_makers = array_makers() | st.sampled_from(
    [st.integers(-9, 9), st.floats(), st.booleans(), st.text(max_size=2), st.binary(max_size=2)]
)
sample_makers = st.recursive(
    leaf_makers,
    lambda inner: st.one_of(
        st.dictionaries(st.sampled_from(["a", "b", "c", 1]), inner).map(st.fixed_dictionaries),
        st.lists(inner, max_size=3).map(lambda parts: st.tuples(*parts)),
        st.lists(inner, max_size=3).map(lambda parts: st.tuples(*parts).map(list)),
        st.tuples(inner, inner).map(lambda parts: st.builds(Pair, *parts)),
    ),
    max_leaves=6,
)


@settings(max_examples=250)
@given(sample_makers.flatmap(lambda sample: st.lists(sample, min_size=1, max_size=4)))
def test_collate_and_its_twin_match_default_collate(samples):
    expected = default_collate(samples)
    assert_identical(torchferry.collate(samples), expected)
    assert_identical(collate_twin(samples), expected)
