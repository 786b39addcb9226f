"""NumPy arrays of every dtype, layout and class."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.convert.support import DTYPES, assert_array, assert_tensor, bits, quiet_torch
from torchferry import to_numpy, to_torch

pytestmark = quiet_torch


def at_offset(offset, dtype, count=3):
    """An array that starts `offset` bytes past a 64-byte boundary."""
    raw = np.zeros(256, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    array = raw[start : start + count * np.dtype(dtype).itemsize].view(dtype)
    array[:] = np.arange(count)
    return array


def packed_field():
    table = np.zeros(3, [("flag", "u1"), ("x", "f4")])
    table["x"] = [1, 2, 3]
    return table["x"]


def grid():
    return np.arange(12.0).reshape(3, 4)


SHARED = {
    "contiguous": grid,
    "fortran": lambda: grid().T,
    "stepped": lambda: grid()[::2, 1::2],
    "0-d": lambda: np.array(2.5),
    "reversed axis of length 1": lambda: grid()[:1][::-1],
    "odd stride on an axis of length 1": lambda: np.ndarray((1, 3), "f8", grid(), 0, (3, 8)),
    "zero stride": lambda: np.lib.stride_tricks.as_strided(grid(), (2, 4), (0, 8)),
    "ulonglong": lambda: np.arange(3, dtype=np.ulonglong),
    "longlong": lambda: np.arange(3, dtype=np.longlong),
    "aligned complex": lambda: at_offset(16, "c16"),
    "mask of nothing": lambda: np.ma.array([1.0, 2.0], mask=[0, 0]),
    "subclass": lambda: grid().view(type("Tagged", (np.ndarray,), {})),
    "matrix": lambda: grid().view(np.matrix),
}
COPIED = {
    "reversed": (lambda: np.arange(3)[::-1], "negative stride"),
    "flipped": (lambda: grid()[:, ::-1], "negative stride"),
    "big-endian": (lambda: np.array([1, 2], ">f4"), "byte order"),
    "big-endian complex": (lambda: np.array([1 + 2j], ">c16"), "byte order"),
    "packed field": (packed_field, "multiple of its element size"),
    "misaligned": (lambda: at_offset(3, "f4"), "not aligned"),
    "misaligned complex": (lambda: at_offset(3, "c16"), "not aligned"),
    "half-aligned complex": (lambda: at_offset(8, "c16"), "not aligned"),
    "scalar": (lambda: np.float32(2), "NumPy scalar"),
    "uint64 scalar": (lambda: np.uint64(2**63 + 1), "NumPy scalar"),
}


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("name", SHARED)
def test_a_layout_that_torch_holds_is_shared_unless_a_copy_is_asked_for(name, copy):
    array = SHARED[name]()
    for tensor in (to_torch(array, copy=copy), to_torch([array], copy=copy)[0]):
        assert type(tensor) is torch.Tensor
        assert tensor.tolist() == array.tolist()
        assert np.shares_memory(tensor.numpy(), array) == (not copy)


@pytest.mark.parametrize("name", COPIED)
def test_any_other_layout_is_copied_or_refused_with_the_reason(name):
    make, reason = COPIED[name]
    array = make()
    for tensor in (to_torch(array), to_torch({"a": array})["a"], to_torch(array, copy=True)):
        assert tensor.tolist() == array.tolist()
        assert tensor.numpy().dtype == array.dtype.newbyteorder("=")
        assert tensor.data_ptr() % array.itemsize == 0
    with pytest.raises(ValueError, match=rf'x\["a"\] cannot be shared.*{reason}.*copy=None'):
        to_torch({"a": array}, copy=False)


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("dtype", ["f4", ">i2", ml_dtypes.bfloat16])
def test_an_empty_array_needs_no_copy(dtype, copy):
    assert to_torch(np.empty((2, 0, 3), dtype)[::-1], copy=copy).shape == (2, 0, 3)


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_broadcast_array_gives_a_tensor_that_can_be_written_to(size):
    row = np.zeros(size)
    for array in (np.broadcast_to(row, (2, size)), np.broadcast_arrays(row, np.ones((2, 1)))[0]):
        tensor = to_torch(array)
        tensor[0] += 1
        assert (tensor[0].sum(), tensor[1].sum(), row.sum()) == (size, 0, 0)


def test_a_writable_memory_map_is_shared(tmp_path):
    mapped = np.memmap(tmp_path / "a", "f4", "w+", shape=3)
    to_torch(mapped).fill_(2)
    assert np.fromfile(tmp_path / "a", "f4").tolist() == [2, 2, 2]


def test_to_numpy_leaves_an_array_of_any_class_as_it_is():
    for array in (np.array([1], ">f4"), np.ma.array([1, 2], mask=[0, 1]), np.array(["a"])):
        assert to_numpy(array) is array
        copied = to_numpy(array, copy=True)
        assert (type(copied), copied.tolist()) == (type(array), array.tolist())
        assert not np.shares_memory(copied, array)
    assert_array(to_numpy(np.float32(2)), 2, "f4")


@pytest.mark.skipif(np.finfo(np.longdouble).bits == 64, reason="longdouble is float64 here")
def test_longdouble_needs_a_dtype():
    array = np.array([1.5], np.longdouble)
    with pytest.raises(TypeError, match="Pass dtype="):
        to_torch(array)
    assert to_torch({"a": array})["a"] is array
    assert_tensor(to_torch(array, dtype="float64"), [1.5], torch.float64)
    assert_tensor(to_torch(array, dtype={np.longdouble: "bfloat16"}), [1.5], torch.bfloat16)


@pytest.mark.parametrize(
    "array",
    [
        np.array(["a"]),
        np.array([b"a"]),
        np.array(["2020-01-01"], "M8[D]"),
        np.array([1], "m8[s]"),
        np.array([{}, 1]),
        np.array([None, None]),
        np.array([1, "2"], object),
        np.zeros(2, "V4"),
        np.ma.array(["a", "b"], mask=[0, 1]),
        np.datetime64("2020"),
    ],
    ids=lambda array: f"{type(array).__name__}-{array.dtype}",
)
def test_an_array_with_no_tensor_form_stays_in_a_structure_and_is_refused_alone(array):
    assert to_torch({"a": array})["a"] is array
    assert to_torch({"a": array}, dtype="float32", copy=False)["a"] is array
    with pytest.raises(TypeError, match=r"to_torch: x has dtype .* which a tensor cannot have"):
        to_torch(array)


@pytest.mark.parametrize("value", ["a", b"a", np.str_("a"), None, 1, 1.5, object(), np.ndarray, np])
def test_what_is_no_array_passes_through(value):
    for convert in (to_numpy, to_torch):
        assert convert(value, dtype="float32") is value
        assert convert([value])[0] is value


def test_a_result_too_large_to_allocate_is_refused():
    with pytest.raises(MemoryError, match=r"x\[0\] has shape"):
        to_torch([np.broadcast_to(1.0, (10**8, 10**8))], dtype="int8")
    with pytest.raises(MemoryError, match="has shape"):
        to_numpy(torch.ones(1).expand(10**8, 10**8), copy=True)


@pytest.mark.parametrize(("torch_dtype", "dtype"), DTYPES, ids=str)
@settings(max_examples=20)
@given(data=st.data())
def test_a_round_trip_keeps_every_bit(torch_dtype, dtype, data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    random = np.random.default_rng(data.draw(st.integers(0, 1000)))
    raw = random.integers(
        2 if dtype.kind == "b" else 256, size=np.prod(shape, dtype=int) * dtype.itemsize
    )
    whole = raw.astype(np.uint8).view(dtype).reshape(shape)
    array = whole[(*(data.draw(st.slices(length)) for length in shape), ...)]
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    array.flags.writeable = data.draw(st.booleans())
    copy = data.draw(st.sampled_from([None, True]))

    tensor = to_torch(array, copy=copy)
    assert (tensor.dtype, tensor.shape, bits(tensor)) == (torch_dtype, array.shape, array.tobytes())
    back = to_numpy(tensor, dtype={dtype: dtype}, copy=copy)
    assert (back.dtype, back.shape, back.tobytes()) == (dtype, array.shape, array.tobytes())


@pytest.mark.parametrize(("torch_dtype", "dtype"), DTYPES, ids=str)
def test_every_dtype_is_shared_both_ways(torch_dtype, dtype):
    array = np.ones((3, 4), dtype).T[::2]
    for copy in (None, False):
        back = to_numpy(to_torch(array, copy=copy), dtype={dtype: dtype}, copy=copy)
        assert np.shares_memory(back, array)
