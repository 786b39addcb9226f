"""Every kind of read-only memory is shared, and survives a write to its tensor."""

import warnings

import numpy as np
import pytest
import torch

from tests.memory.readonly.conftest import SIZE, frozen
from torchferry import _memory, to_numpy, to_torch
from torchferry._rules import dtypes


def from_bytes(values, folder):
    return np.frombuffer(values.tobytes(), values.dtype)


def from_npy(values, folder):
    np.save(folder / "a.npy", values)
    return np.load(folder / "a.npy", mmap_mode="r")


def from_arrow(values, folder):
    return pytest.importorskip("pyarrow").array(values.copy())


def from_arrow_file(values, folder):
    pa = pytest.importorskip("pyarrow")
    batch = pa.record_batch({"x": values})
    with pa.ipc.new_file(str(folder / "a.arrow"), batch.schema) as writer:
        writer.write(batch)
    with pa.memory_map(str(folder / "a.arrow")) as file:
        return pa.ipc.open_file(file).get_batch(0)["x"]


def from_pandas(values, folder):
    return pytest.importorskip("pandas", "3").DataFrame({"x": values, "y": values})["x"]


def from_polars(values, folder):
    return pytest.importorskip("polars").Series(values.copy())


def from_jax(values, folder):
    return pytest.importorskip("jax.numpy").array(values)


MAKERS = [from_bytes, from_npy, from_arrow, from_arrow_file, from_pandas, from_polars, from_jax]


@pytest.mark.parametrize("size", [3, SIZE // 8, SIZE])
@pytest.mark.parametrize("make", MAKERS)
def test_a_write_spares_the_source(make, size, values, tmp_path):
    source = make(values[:size], tmp_path)
    with warnings.catch_warnings(action="error"):
        tensor = to_torch(source)
    tensor += 1
    assert np.array_equal(tensor.numpy(), values[:size] + 1)
    assert np.array_equal(np.asarray(source), values[:size])


@pytest.mark.parametrize("make", [from_bytes, from_arrow, from_pandas, from_polars, from_jax])
def test_memory_is_shared_until_the_first_write(hook, make, values, tmp_path):
    source = make(values, tmp_path)
    tensor = to_torch(source)
    assert tensor.max() == SIZE
    assert tensor.const_data_ptr() == np.asarray(source).ctypes.data
    tensor[0] = 0
    assert tensor.const_data_ptr() != np.asarray(source).ctypes.data


@pytest.mark.parametrize("make", [from_npy, from_arrow_file])
def test_a_file_is_shared_without_the_hook(make, values, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHFERRY_DISABLE", "write-hook")
    source = make(values, tmp_path)
    (file,) = tmp_path.iterdir()
    content = file.read_bytes()
    assert np.array_equal(to_torch(source, copy=False).mul_(2).numpy(), 2 * values)
    assert file.read_bytes() == content


LAYOUTS = {
    "slice": lambda a: a[1001:9000],
    "gaps": lambda a: a[5::3],
    "transposed": lambda a: a.reshape(512, -1).T,
    "column": lambda a: a.reshape(512, -1)[:, -1],
    "new axis": lambda a: a[None, 7:],
    "broadcast": lambda a: np.broadcast_to(a[:5], (1000, 5)),
    "scalar": lambda a: a[-1, ...],
    "empty": lambda a: a[:0].reshape(0, 3),
}


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_are_kept_both_ways(source, values, arrange):
    tensor = to_torch(arrange(source), copy=False)
    np.testing.assert_array_equal(to_numpy(tensor), arrange(values), strict=True)
    tensor.fill_(-1)
    assert (tensor == -1).all()
    assert np.array_equal(source, values)


@pytest.mark.parametrize("dtype", dtypes.TO_TORCH, ids=str)
def test_dtypes_are_kept_bit_for_bit(source, values, dtype):
    tensor = to_torch(source.view(dtype), copy=False)
    assert tensor.dtype == dtypes.TO_TORCH[dtype]
    array = to_numpy(tensor, dtype={dtype: dtype})
    assert (array.dtype, array.flags.writeable) == (dtype, False)
    assert array.tobytes() == values.tobytes()
    tensor.view(torch.uint8).zero_()
    assert np.array_equal(source, values)


def test_a_slice_does_not_carry_its_block(source):
    assert to_torch(source[1000:1010], copy=False).untyped_storage().nbytes() == 40


@pytest.mark.parametrize(
    ("arrange", "expected"),
    [
        (lambda a: a[: 1 << 14], False),
        (lambda a: a[: 1 + (1 << 14)], True),
        (lambda a: a[::2], True),
        (lambda a: a.reshape(512, -1).T[::2, None], True),
        (lambda a: a[::20], False),
        (lambda a: np.broadcast_to(a, (2, SIZE)), False),
        (lambda a: np.lib.stride_tricks.sliding_window_view(a, 2), False),
    ],
)
def test_small_sparse_and_overlapping_arrays_are_not_worth_sharing(values, arrange, expected):
    assert _memory.worth_sharing(arrange(frozen(values))) is expected


def test_a_sparse_slice_of_a_file_is_worth_sharing(path):
    assert _memory.worth_sharing(np.load(path, mmap_mode="r")[::20])


def test_elements_of_a_broadcast_array_can_be_written_one_by_one(values):
    tensor = to_torch(np.broadcast_to(values, (2, SIZE)))
    tensor[0] += 1
    assert tensor[:, 0].tolist() == [2, 1]
