"""Buffers, DLPack, ``__array__``, images and JAX."""

import array
import ctypes

import numpy as np
import PIL.Image
import pytest
import torch

from tests.convert.support import assert_array, assert_tensor
from torchferry import to_numpy, to_torch


class Wrapper:
    def __init__(self, values):
        self.values = values


class DLPack(Wrapper):
    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class Interface(Wrapper):
    def __init__(self, values):
        self.values = values
        self.__array_interface__ = values.__array_interface__


class Method(Wrapper):
    def __array__(self, dtype=None, copy=None):
        return self.values


class Computed(Wrapper):
    def __array__(self, dtype=None, copy=None):
        return self.values * 1


@pytest.mark.parametrize("wrap", [DLPack, Interface, Method, memoryview])
def test_each_protocol_is_read_with_its_dtype_and_strides(wrap):
    values = np.arange(6, dtype="i2").reshape(2, 3)
    assert_tensor(to_torch(wrap(values.T)), values.T.tolist(), torch.int16)
    assert_tensor(to_torch([wrap(values[0, ::-1])])[0], [2, 1, 0], torch.int16)
    assert np.shares_memory(to_numpy(wrap(values), copy=False), values)
    assert not np.shares_memory(to_numpy(wrap(values), copy=True), values)
    to_torch(wrap(values), copy=True).zero_()
    assert values.sum() == 15


@pytest.mark.parametrize("wrap", [Interface, Method, memoryview])
def test_a_write_reaches_the_source_only_if_that_is_writable(wrap):
    values = np.zeros(2)
    to_torch(wrap(values)).add_(1)
    values.flags.writeable = False
    to_torch(wrap(values)).add_(1)
    assert values.tolist() == [1, 1]


def test_bfloat16_crosses_by_dlpack():
    assert_tensor(to_torch(DLPack(torch.ones(2, dtype=torch.bfloat16))), [1, 1], torch.bfloat16)


def test_an_array_made_on_request_is_not_passed_off_as_shared():
    assert_tensor(to_torch(Computed(np.ones(2))), [1, 1], torch.float64)
    with pytest.raises(ValueError, match="gives a new array each time"):
        to_torch(Computed(np.ones(2)), copy=False)


def test_masks_and_fields_come_through_a_protocol():
    with pytest.raises(ValueError, match="missing value"):
        to_torch(Method(np.ma.array([1, 2], mask=[0, 1])))
    assert_tensor(to_torch(Method(np.ones(1, [("a", "f4")])))["a"], [1], torch.float32)


@pytest.mark.parametrize(
    ("buffer", "values", "dtype"),
    [
        (bytearray(b"ab"), [97, 98], torch.uint8),
        (memoryview(b"ab"), [97, 98], torch.uint8),
        (array.array("f", [1.5]), [1.5], torch.float32),
        (array.array("Q", [2**63]), [2**63], torch.uint64),
        (array.array("d"), [], torch.float64),
        ((ctypes.c_int32 * 2 * 1)((1, 2)), [[1, 2]], torch.int32),
    ],
)
def test_the_buffers_of_the_standard_library(buffer, values, dtype):
    assert_tensor(to_torch(buffer), values, dtype)


def test_a_shared_buffer_cannot_be_resized_away():
    buffer = bytearray(4)
    tensor = to_torch(buffer)
    with pytest.raises(BufferError):
        buffer.extend(bytes(1000))
    assert tensor.tolist() == [0] * 4


def test_an_object_that_cannot_be_read_is_refused_with_its_place():
    released = memoryview(b"ab")
    released.release()
    with pytest.raises(ValueError, match=r"x\[0\] is a memoryview that cannot be read"):
        to_torch([released])
    with pytest.raises(TypeError, match=r"x\[0\] is a .*Method that cannot be read"):
        to_numpy([Method("no array")])


def test_an_object_that_answers_to_any_name_passes_through():
    class Anything:
        def __getattr__(self, name):
            return self

    value = Anything()
    assert to_torch([value])[0] is value


@pytest.mark.parametrize("size", [(3, 2), (301, 299), (0, 2)])
@pytest.mark.parametrize(
    "mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "HSV", "I", "F", "I;16", "I;16B"]
)
def test_an_image_has_the_pixels_that_numpy_sees(mode, size):
    image = PIL.Image.new(mode, size)
    if size[0]:
        image.frombytes(
            np.random.default_rng(0).integers(127, size=4 * 301 * 299, dtype="u1").tobytes()
        )
    expected = np.array(np.asarray(image).tolist() if mode == "1" else np.asarray(image))
    tensor = to_torch(image)
    assert tensor.shape == np.asarray(image).shape
    assert tensor.numpy().tobytes() == expected.astype(expected.dtype.newbyteorder("=")).tobytes()
    tensor.zero_()
    np.testing.assert_array_equal(to_numpy(image), np.asarray(image))


def test_an_image_file_is_loaded_and_cast(tmp_path):
    PIL.Image.new("RGB", (1, 1), (1, 2, 3)).save(tmp_path / "a.png")
    with PIL.Image.open(tmp_path / "a.png") as image:
        assert_tensor(to_torch(image, dtype="float32"), [[[1, 2, 3]]], torch.float32)
        with pytest.raises(ValueError, match="is a PIL image"):
            to_torch(image, copy=False)


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_jax_array_is_never_written_to(dtype, size):
    import jax

    values = jax.device_put(np.ones(size, dtype), jax.devices("cpu")[0])
    tensor = to_torch({"a": values})["a"]
    assert tensor.dtype == getattr(torch, dtype)
    assert tensor.add_(1).unique().tolist() == [2]
    view = to_numpy(values, dtype={"bfloat16": "bfloat16"}, copy=False)
    assert_array(view, np.ones(size), dtype)
    assert view.ctypes.data == values.unsafe_buffer_pointer()
    assert not view.flags.writeable


def test_a_jax_random_key_passes_through():
    import jax

    key = jax.random.key(0)
    assert to_torch({"key": key})["key"] is key


def test_an_xarray_is_an_array_though_it_can_export_a_table():
    xarray = pytest.importorskip("xarray")
    values = np.arange(6.0).reshape(2, 3)
    assert_tensor(to_torch(xarray.DataArray(values)), values.tolist(), torch.float64)
    assert np.shares_memory(to_numpy(xarray.DataArray(values), copy=False), values)
