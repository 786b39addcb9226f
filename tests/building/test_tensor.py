import array
import collections
import decimal
import enum
import fractions
import math

import ml_dtypes
import numpy as np
import pandas as pd
import PIL.Image
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch

from tests.building.strategies import assert_identical
from torchferry import tensor

f32, f64, i64 = torch.float32, torch.float64, torch.int64


class Level(enum.IntEnum):
    HIGH = 2


def objects(*items):
    made = np.empty(len(items), object)
    made[:] = items
    return made


@pytest.mark.parametrize(
    ("data", "values", "dtype"),
    [
        ([], [], f32),
        ([[], []], [[], []], f32),
        ([np.zeros(0, bool), []], [[], []], f32),
        (3, 3, i64),
        ([True, 2], [1, 2], i64),
        ([1, 2.5], [1, 2.5], f32),
        ([2**70, 1.0], [2.0**70, 1], f32),
        ([np.array(1.0), np.array(2.0)], [1, 2], f64),
        (np.uint64(7), 7, torch.uint64),
        ([np.uint8(200), np.int8(-1)], [200, -1], torch.int16),
        ([np.uint32(7), -1], [7, -1], i64),
        ([np.uint64(7), -1, 0.5], [7, -1, 0.5], f32),
        ([torch.ones(2), torch.ones(2)], [[1, 1], [1, 1]], f32),
        ([torch.ones(1), torch.ones(1)], [[1], [1]], f32),
        ([torch.tensor([1, 2]), np.array([3.0, 4]), (5, True)], [[1, 2], [3, 4], [5, 1]], f64),
        ([torch.ones(1), torch.ones(1).to_sparse()], [[1], [1]], f32),
        ([torch.tensor([1j]).conj()], [[-1j]], torch.complex64),
        ([torch.eye(2).to_sparse()], [[[1, 0], [0, 1]]], f32),
        ([np.arange(3, dtype="i8")[::-1]], [[2, 1, 0]], i64),
        (np.arange(6, dtype="i8").reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]], i64),
        (np.array([1, 2], ">f4"), [1, 2], f32),
        ([np.ones(1, ml_dtypes.bfloat16)], [[1]], torch.bfloat16),
        ([ml_dtypes.bfloat16(1.5), ml_dtypes.bfloat16(2)], [1.5, 2], torch.bfloat16),
        ([np.ones(1, ml_dtypes.float8_e5m2)] * 2, [[1], [1]], torch.float8_e5m2),
        (objects(np.ones(3), np.zeros(3)), [[1] * 3, [0] * 3], f64),
        (objects(0.1, 2.0), [0.1, 2], f64),
        ([objects(0.1, 2.0)], [[0.1, 2]], f64),
        (range(5, 0, -2), [5, 3, 1], i64),
        ([range(2), collections.deque([3, 4])], [[0, 1], [3, 4]], i64),
        (torch.Size([2, 3]), [2, 3], i64),
        ([Level.HIGH], [2], i64),
        (array.array("h", [1, 2]), [1, 2], torch.int16),
        ([bytearray(b"ab")], [[97, 98]], torch.uint8),
        ([PIL.Image.new("L", (2, 1), 9)], [[[9, 9]]], torch.uint8),
        ([pd.Series([1, 2], index=[7, 5]), pl.Series([3, 4])], [[1, 2], [3, 4]], i64),
        (pa.chunked_array([[1.0], [2.0]]), [1, 2], f64),
        (pa.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]], i64),
        (scipy.sparse.csr_array(np.eye(2)), [[1, 0], [0, 1]], f64),
        (torch.tensor([1, 2], dtype=torch.uint8).untyped_storage(), [1, 2], torch.uint8),
    ],
)
def test_values_shape_and_dtype(data, values, dtype):
    made = tensor(data)
    assert type(made) is torch.Tensor
    assert (made.tolist(), made.dtype) == (values, dtype)


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        ([2**63 + 1], torch.uint64, [2**63 + 1]),
        ([1.9, -1.9], "int8", [1, -1]),
        ([1, 2], np.float16, [1, 2]),
        ([1.0, 3.0], torch.float8_e4m3fn, [1, 3]),
        ([decimal.Decimal("0.5"), fractions.Fraction(1, 4)], f64, [0.5, 0.25]),
        ([np.ones(1, np.longdouble)], f64, [[1]]),
        (torch.tensor([1.5], dtype=f64).untyped_storage(), f64, [1.5]),
    ],
)
def test_dtype_given(data, dtype, values):
    assert tensor(data, dtype=dtype).tolist() == values


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_a_typed_storage_keeps_its_dtype():
    source = torch.arange(3, dtype=f64)
    assert_identical(tensor(source.storage()), source)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ([[], [1, 2]], {}, ValueError, r"data\[1\] has shape \(2,\).*pad="),
        ([[1, 2], []], {}, ValueError, r"data\[1\] has shape \(0,\)"),
        ([[[1], [2]], [[3], [4, 5]]], {}, ValueError, r"data\[1\]\[1\]"),
        ([np.ones(2), np.ones(1)], {}, ValueError, r"data\[1\]"),
        ([torch.ones(1), 1.0], {}, ValueError, r"data\[1\] is a scalar"),
        ([1, [2]], {"pad": 0}, ValueError, r"data\[1\].*number of dimensions"),
        (pa.array([[1], [2, 3]]), {}, ValueError, r"data\[1\].*pad="),
        ([2**63 + 1], {}, OverflowError, r"data\[0\].*dtype=torch.uint64"),
        ([10**400], {"dtype": f64}, OverflowError, r"data\[0\]"),
        ([[1, -1]], {"dtype": torch.uint8}, OverflowError, r"data\[0\]\[1\] is -1"),
        ([np.array([1, 300])], {"dtype": torch.uint8}, OverflowError, r"data\[0\]\[1\] is 300"),
        ([torch.tensor(300)], {"dtype": torch.uint8}, OverflowError, r"data\[0\] is 300"),
        ([math.nan], {"dtype": i64}, ValueError, r"data\[0\] is nan"),
        ([1j], {"dtype": f32}, TypeError, "imaginary"),
        ([np.uint64(1), -1], {}, TypeError, "dtype="),
        ([1, "2"], {}, TypeError, r"data\[1\] is a str"),
        ([np.array(["a"])], {}, TypeError, r"data\[0\] has dtype <U1"),
        ({1: 2}, {}, TypeError, "is a dict"),
        ({1, 2}, {}, TypeError, "is a set"),
        ([decimal.Decimal(1)], {}, TypeError, "dtype="),
        ([1, None], {}, TypeError, r"data\[1\] is None.*fill_value="),
        ([np.ma.array([1, 2], mask=[0, 1])], {}, ValueError, r"data\[0\].*fill_value="),
        ([[1], [2]], {"pad": 0.5}, ValueError, "pad=0.5"),
        ([np.ones(1, np.uint8)], {"pad": -100}, ValueError, "pad=-100"),
        ([[1]], {"pad": "0"}, TypeError, "pad must be a number"),
        ([[1]], {"pad": 0, "layout": torch.jagged}, ValueError, "exclude"),
        ([1], {"layout": torch.jagged}, ValueError, "rows"),
        ([[[1]], [[2, 3]]], {"layout": torch.jagged}, ValueError, r"data\[1\]"),
        ([1], {"layout": torch.sparse_coo}, ValueError, "layout"),
        ([1], {"requires_grad": True}, TypeError, "dtype="),
        ([1], {"dtype": torch.qint8}, TypeError, "qint8"),
        ([1], {"dtype": "text"}, TypeError, "dtype='text'"),
    ],
)
def test_bad_input_names_the_place_and_the_fix(data, options, error, message):
    with pytest.raises(error, match=f"^tensor: .*{message}"):
        tensor(data, **options)


def test_missing_values_become_fill_value():
    assert tensor([1, None, pd.NA], fill_value=-1).tolist() == [1, -1, -1]
    assert tensor([np.ma.array([1.0, 9], mask=[0, 1])], fill_value=0).tolist() == [[1, 0]]
    assert tensor(pa.array([1, None]), fill_value=0.5, dtype=f64).tolist() == [1, 0.5]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ([[], [1, 2]], [[9, 9], [1, 2]]),
        ([[], [[1], [2, 3]]], [[[9, 9], [9, 9]], [[1, 9], [2, 3]]]),
        ([np.ones((1, 2), "i8"), np.ones((2, 1), "i8")], [[[1, 1], [9, 9]], [[1, 9], [1, 9]]]),
        ([torch.tensor([[1, 2]]), [[3], [4]]], [[[1, 2], [9, 9]], [[3, 9], [4, 9]]]),
        (pa.array([[1], [2, 3]]), [[1, 9], [2, 3]]),
        (pd.Series([[1], [2, 3]]), [[1, 9], [2, 3]]),
    ],
)
def test_pad_fills_every_dimension(data, expected):
    assert_identical(tensor(data, pad=9), torch.tensor(expected))


@pytest.mark.parametrize("row", [list, np.int64, torch.tensor])
def test_jagged_rows_keep_their_lengths(row):
    made = tensor([row([[1, 2]]), [], row([[3, 4], [5, 6]])], layout=torch.jagged)
    assert (made.layout, made.dtype) == (torch.jagged, i64)
    assert [r.tolist() for r in made.unbind()] == [[[1, 2]], [], [[3, 4], [5, 6]]]
    assert tensor(made, pad=0)[0].tolist() == [[1, 2], [0, 0]]


def test_complex_jagged_rows_are_refused_if_they_require_grad():
    rows = [torch.ones(n, dtype=torch.cfloat, requires_grad=True) for n in (1, 2)]
    with pytest.raises(RuntimeError, match="complex dtype"):  # The refusal can go once this fails.
        torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    with pytest.raises(TypeError, match="^tensor: .*is complex and requires grad.*pad="):
        tensor(rows, layout=torch.jagged)
    with torch.no_grad():
        assert tensor(rows, layout=torch.jagged).values().tolist() == [1, 1, 1]


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
class TestTables:
    def test_a_table_is_one_contiguous_matrix(self, make):
        made = tensor(make({"b": [0.5, 1700000001.5], "a": [True, False], "n": [1, 2**53]}))
        assert made.is_contiguous()
        assert_identical(made, torch.tensor([[0.5, 1, 1], [1700000001.5, 0, 2**53]], dtype=f64))

    def test_an_id_that_would_be_rounded_asks_for_dtype(self, make):
        table = make({"id": [1, 2**53 + 1], "x": [0.5, 1.5]})
        with pytest.raises(ValueError, match=r'data\["id"\]\[1\].*dtype='):
            tensor(table)
        assert tensor(table, dtype=f64)[1, 0] == 2.0**53

    def test_a_text_column_is_named(self, make):
        with pytest.raises(TypeError, match=r'data\["name"\]'):
            tensor(make({"x": [1], "name": ["a"]}))


def test_a_fill_value_need_only_suit_the_common_dtype():
    frame = pd.DataFrame({"n": pd.array([1, None], "Int64"), "x": [0.5, 1.5]})
    assert tensor(frame, fill_value=0.25).tolist() == [[1, 0.5], [0.25, 1.5]]
    with pytest.raises(ValueError, match="fill_value=0.25"):
        tensor(frame[["n"]], fill_value=0.25)


def test_rows_of_a_memory_map(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(3, 2))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    assert tensor([mapped[2], mapped[0]]).tolist() == [[4, 5], [0, 1]]


def test_a_long_table_matches_numpy():
    frame = pd.DataFrame(np.random.default_rng(0).random((100_000, 3)))
    assert_identical(tensor(frame, dtype=f32), torch.tensor(frame.to_numpy(np.float32)))


def test_a_structured_array_is_a_table():
    assert tensor(np.array([(1, 0.5)], [("a", "u1"), ("b", "f4")])).tolist() == [[1, 0.5]]


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda n: [torch.zeros(n)]])
def test_the_result_shares_nothing(make):
    data = make(3)
    tensor(data).add_(1)
    assert not np.asarray(data[0]).any()


def test_the_result_can_be_resized():
    assert tensor([1.0]).resize_(100)[0] == 1


@pytest.mark.parametrize("dtype", [f64, torch.bfloat16])
def test_the_default_dtype_is_honoured(dtype):
    torch.set_default_dtype(dtype)
    try:
        for data in ([0.1], [], [1, 0.1], [torch.tensor(1), 0.1]):
            assert_identical(tensor(data), torch.tensor(data))
    finally:
        torch.set_default_dtype(f32)


@pytest.mark.parametrize("data", [[1], np.ones(1), [torch.ones(1)], pd.DataFrame({"a": [1]})])
def test_the_default_device_is_honoured(data):
    with torch.device("meta"):
        assert tensor(data).is_meta
        assert tensor(data, device="cpu").is_cpu
    assert tensor(data, device="meta").is_meta


def test_tensor_leaves_keep_their_device():
    assert tensor([torch.ones((), device="meta"), 1.0]).is_meta


@pytest.mark.gpu
def test_building_for_a_gpu():
    assert tensor([[1], [2, 3]], pad=0, device="cuda").tolist() == [[1, 0], [2, 3]]
    assert tensor([torch.ones((), device="cuda"), 2]).is_cuda
    assert tensor([1.0], pin_memory=True).is_pinned()


@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"layout": torch.jagged}])
def test_gradients_reach_tensor_leaves(options):
    x = torch.tensor([2.0, 3.0], requires_grad=True)
    made = tensor([x * x, [x[0], 5] if not options else [x[0]]], **options)
    (made.values() if made.is_nested else made).sum().backward()
    assert x.grad.tolist() == [5, 6]


def test_requires_grad_gives_a_fresh_leaf():
    x = torch.ones(2, requires_grad=True)
    made = tensor([x, x], requires_grad=True)
    made.sum().backward()
    assert made.is_leaf and made.grad is not None and x.grad is None
