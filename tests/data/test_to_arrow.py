"""to_arrow."""

import dataclasses
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from torchferry.data import to_arrow

X = torch.tensor([[1, 2], [3, 4]])
PAIRS, LISTS = pa.list_(pa.int64(), 2), pa.list_(pa.int64())
TEXT = pd.Series(["a", None])
CASES = {
    "vector": (X[:, 1], pa.int64(), [2, 4]),
    "bool": (X[0] > 1, pa.bool_(), [False, True]),
    "gradient": (torch.ones(2, requires_grad=True) * 2, pa.float32(), [2, 2]),
    "bfloat16": (X[0].bfloat16(), pa.float32(), [1, 2]),
    "float8": (X.to(torch.float8_e4m3fn), pa.list_(pa.float32(), 2), X.tolist()),
    "transposed": (X.T, PAIRS, [[1, 3], [2, 4]]),
    "three dimensions": (X[:, None], pa.list_(PAIRS, 1), [[[1, 2]], [[3, 4]]]),
    "sparse": (X.to_sparse(), PAIRS, X.tolist()),
    "swapped": (X.numpy().astype(">i8"), PAIRS, X.tolist()),
    "masked": (np.ma.array(X.numpy(), mask=X.numpy() == 2), PAIRS, [[1, None], [3, 4]]),
    "ragged": ([X[0], X[1, :1]], LISTS, [[1, 2], [3]]),
    "rows that agree": (list(X), LISTS, X.tolist()),
    "missing row": ([None, X[0].bfloat16()], pa.list_(pa.float32()), [None, [1, 2]]),
    "boxes": ([X, X[:0]], pa.list_(PAIRS), [X.tolist(), []]),
    "images": ([X, X[:1, :1]], pa.list_(LISTS), [X.tolist(), [[1]]]),
    "jagged": (
        torch.nested.nested_tensor([X[0], X[1, :1]], layout=torch.jagged),
        LISTS,
        [[1, 2], [3]],
    ),
    "0-d tensors": (list(X[0]), pa.int64(), [1, 2]),
    "text": (["a", None], pa.string(), ["a", None]),
    "text from a tuple sample": (("a", "b"), pa.string(), ["a", "b"]),
    "constant": (X.sum(), pa.int64(), [10, 10]),
    "nested": ({"a": X, "b": None}, pa.struct({"a": PAIRS}), [{"a": [1, 2]}, {"a": [3, 4]}]),
    "dicts": ([{"a": X[0]}, None], pa.struct({"a": LISTS}), [{"a": [1, 2]}, None]),
    "pandas": (pd.Series([1, None], dtype="Int64"), pa.int64(), [1, None]),
    "pandas text": (TEXT, pa.array(TEXT).type, ["a", None]),
    "pandas NaN": (pd.Series([1, np.inf], dtype="f4"), pa.float32(), [1, np.inf]),
    "polars": (pl.Series([[1], None]), pa.large_list(pa.int64()), [[1], None]),
}


@pytest.mark.parametrize("case", CASES)
def test_columns_survive_parquet(case):
    column, kind, rows = CASES[case]
    table = to_arrow({"id": np.arange(2), "x": column})
    table.validate(full=True)
    assert table["x"].type == kind
    pq.write_table(table, file := io.BytesIO())
    assert pq.read_table(file)["x"].to_pylist() == rows


def test_the_table_is_a_copy():
    batch = dataclasses.make_dataclass("Batch", ["t", "a", "s"])(
        torch.ones(2), np.ones((2, 1)), pd.Series([1, 1])
    )
    table = to_arrow(batch)
    batch.t[:], batch.a[:], batch.s[:] = 0, 0, 0
    assert table.to_pylist() == [{"t": 1, "a": [1], "s": 1}] * 2


def test_an_empty_batch_keeps_its_types():
    assert to_arrow({"x": X[:0]}).schema == pa.schema({"x": PAIRS})


@pytest.mark.gpu
def test_device_tensors():
    table = to_arrow({"x": X.cuda().bfloat16(), "rows": list(X.cuda())})
    assert table["x"].to_pylist() == table["rows"].to_pylist() == X.tolist()


@pytest.mark.parametrize(
    ("batch", "kind", "message"),
    [
        (X, TypeError, "Name its columns"),
        ({"a": X, "b": {"c": X[:1]}}, ValueError, '"a" has 2, "b.c" has 1'),
        ({"a": X * 1j}, TypeError, r'\["a"\] has no Arrow type'),
        ({"a": object()}, TypeError, r'\["a"\] is an object'),
        ({1: X, "1": X}, ValueError, "names repeat"),
    ],
)
def test_what_arrow_cannot_hold_is_refused(batch, kind, message):
    with pytest.raises(kind, match=f"^to_arrow: batch.*{message}"):
        to_arrow(batch)
