"""Changes to the form of the data, or to the way of the call, that leave the result as it is."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from torchferry import collate, tensor, to_numpy, to_torch
from torchferry.data import concat, to_arrow, uncollate

DTYPES = st.sampled_from(["i1", "u1", "i2", "i4", "i8", "u8", "f4", "f8"]).map(np.dtype)
quickly = settings(max_examples=40)


def vectors(dtype, size):
    return hnp.arrays(dtype, size, elements={"allow_nan": False})


columns = DTYPES.flatmap(lambda dtype: vectors(dtype, st.integers(1, 8)))
ragged_rows = DTYPES.flatmap(lambda d: st.lists(vectors(d, st.integers(1, 4)), min_size=1))
ENTRIES = [to_torch, tensor, to_numpy, lambda x: collate([{"x": x}])["x"][0]]


def assert_same(found, expected):
    np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


def padded(rows):
    return np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])


def chunked(values, cut):
    return pa.chunked_array([pa.array(values[:cut]), pa.array(values[cut:])])


@quickly
@given(columns, st.integers(0, 8))
def test_chunking_slicing_wrapping_and_pickling_change_nothing(values, cut):
    forms = [
        chunked(values, cut),
        pl.from_arrow(chunked(values, cut), rechunk=False),
        pd.Series(pd.arrays.ArrowExtensionArray(chunked(values, cut))),
        pa.array([None, *values.tolist()], pa.from_numpy_dtype(values.dtype))[1:],
        np.repeat(values[::-1], 2)[::-2],
        values.astype(values.dtype.newbyteorder()),
        np.ma.array(values, mask=False),
        pd.Series(pd.array(values)),
        torch.from_numpy(values),
    ]
    for form in [*forms, *pickle.loads(pickle.dumps(forms[:-1]))]:
        for convert in ENTRIES:
            found = np.asarray(convert(form))
            assert_same(found.astype(found.dtype.newbyteorder("=")), values)


@quickly
@given(columns, st.data())
def test_a_null_changes_only_its_own_place(values, data):
    at = data.draw(st.integers(0, len(values)))
    expected = np.insert(values, at, 7)
    masked = np.ma.array(np.insert(values, at, 1), mask=np.arange(len(expected)) == at)
    for form in masked, chunked(masked, at), pl.from_arrow(pa.array(masked)):
        assert_same(to_torch(form, fill_value=7), expected)
        assert_same(tensor(form, fill_value=7), expected)
    samples = [*values[:at], None, *values[at:]]
    assert_same(collate(samples, fill_value=7), expected)


@quickly
@given(ragged_rows, DTYPES, st.data())
def test_an_empty_row_changes_only_its_own_place(rows, other, data):
    at = data.draw(st.integers(0, len(rows)))
    expected = np.insert(padded(rows), at, 0, axis=0)
    for empty in [], np.zeros(0, other), torch.from_numpy(np.zeros(0, other)):
        samples = [*rows[:at], empty, *rows[at:]]
        assert_same(collate(samples, pad=0), expected)
        assert_same(tensor(samples, pad=0), expected)
        assert_same(tensor(samples, layout=torch.jagged).values(), np.concatenate(rows))
        assert_same(to_torch(np.fromiter(samples, object), pad=0), expected)


@quickly
@given(ragged_rows, st.data())
def test_reordering_splitting_and_joining_samples_change_nothing(rows, data):
    order = data.draw(st.permutations(range(len(rows))))
    samples = [{"x": rows[i], "i": i} if i % 2 else {"i": i, "x": rows[i]} for i in order]
    cut = data.draw(st.integers(0, len(rows)))
    parts = [collate(part, pad=0) for part in (samples[:cut], samples[cut:]) if part]
    whole = collate(samples, pad=0)
    for batch in whole, concat(parts, pad=0), collate(uncollate(whole)), to_torch(to_arrow(whole)):
        assert batch["i"].tolist() == list(order)
        assert_same(batch["x"], padded(rows)[order])


@quickly
@given(st.lists(DTYPES.flatmap(lambda dtype: vectors(dtype, 2)), min_size=2, max_size=3))
def test_promotion_keeps_every_value_or_refuses(rows):
    for join in collate, tensor, lambda rows: concat([torch.from_numpy(r[None]) for r in rows]):
        try:
            made = join(rows)
        except (TypeError, ValueError):
            assert len({row.dtype for row in rows}) > 1
        else:
            assert made.tolist() == [row.tolist() for row in rows]


@pytest.mark.parametrize("seed", range(3))
def test_eager_compiled_batched_and_threaded_calls_agree(seed):
    rng = np.random.default_rng(seed)
    dtypes = rng.choice(["i2", "i8", "f4", "f8"], 3)
    lengths = [0, *rng.integers(1, 5, 2)]

    def build(rows):
        return collate([to_torch({"x": row}) for row in rows], pad=-1)["x"]

    torch.compiler.reset()
    fast = torch.compile(build, backend="eager", fullgraph=True)
    for _ in range(2):  # the second call has other values
        arrays = [
            rng.integers(99, size=(4, n)).astype(d) for n, d in zip(lengths, dtypes, strict=True)
        ]
        batched = [torch.from_numpy(array) for array in arrays]
        calls = [[array[i] for array in arrays] for i in range(4)]
        expected = [
            [[*row.tolist(), *[-1] * (max(lengths) - len(row))] for row in c] for c in calls
        ]
        with ThreadPoolExecutor(4) as pool:
            threaded = list(pool.map(build, calls))
        results = [*map(build, calls), *map(fast, calls), *torch.vmap(build)(batched), *threaded]
        assert [result.tolist() for result in results] == expected * 4
        assert {r.dtype for r in results} == {torch.promote_types(*(t.dtype for t in batched[1:]))}
