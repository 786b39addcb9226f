"""to_numpy of a shared tensor, and how long shared memory lives."""

import gc
import weakref

import numpy as np
import pytest
import torch

from tests.memory.readonly.conftest import frozen
from torchferry import _memory, to_numpy, to_torch

VIEWS = {
    "whole": lambda x: x,
    "slice": lambda x: x[7:99:3],
    "transposed": lambda x: x.reshape(512, -1).T[5:],
    "scalar": lambda x: x[3, ...],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_to_numpy_is_a_read_only_view(source, values, view):
    tensor = to_torch(source)
    array = to_numpy(view(tensor), copy=False)
    np.testing.assert_array_equal(array, view(values), strict=True)
    assert np.shares_memory(array, _memory.shared_view(tensor))
    with pytest.raises(ValueError, match="cannot set WRITEABLE"):
        array.flags.writeable = True


def test_a_round_trip_ends_on_the_source(hook, values):
    tensor = to_torch(frozen(values))
    assert to_numpy(tensor[len(values) :]).shape == (0,)
    assert to_numpy(tensor).ctypes.data == values.ctypes.data


def test_to_numpy_is_writable_after_a_write(source, values):
    tensor = to_torch(source)
    tensor[0] = -1
    to_numpy(tensor)[1] = -2
    assert tensor[:3].tolist() == [-1, -2, 3]
    assert np.array_equal(source, values)


def test_inference_tensors_are_viewed_too(source):
    with torch.inference_mode():
        tensor = to_torch(source)
        assert not to_numpy(tensor).flags.writeable
        assert to_numpy(tensor.neg_())[0] == -1


def test_lazy_conjugation_is_applied(source):
    tensor = to_torch(source.view(np.complex64)).conj()
    assert to_numpy(tensor)[0] == 1 - 2j
    assert to_numpy(tensor.imag)[0] == -2


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t.clone(),
        lambda t: t.to("meta"),
        lambda t: t[:9].to_sparse(),
        lambda t: t.share_memory_(),
        lambda t: t.set_(torch.ones(3)),
    ],
)
def test_other_tensors_have_no_shared_view(source, make):
    assert _memory.shared_view(make(to_torch(source))) is None


@pytest.mark.parametrize(
    "event", [lambda t: None, torch.Tensor.numpy, torch.Tensor.share_memory_, torch.Tensor.set_]
)
def test_the_source_lives_as_long_as_a_tensor_or_array_needs_it(source, values, event):
    gc.collect()
    loans = len(_memory.ACTIVE)
    part = source[1:]
    alive = weakref.ref(part)
    tensor = _memory.share(part)
    del part
    assert alive() is not None
    assert len(_memory.ACTIVE) == loans + 1
    array = _memory.shared_view(tensor)
    event(tensor)
    del tensor
    assert len(_memory.ACTIVE) == loans
    assert alive() is not None
    assert np.array_equal(array, values[1:])
    del array
    assert alive() is None


def test_a_tensor_is_not_mistaken_for_a_dead_one_at_its_address(source):
    arrays = [to_numpy(to_torch(source)) for _ in range(20)]
    assert all(_memory.shared_view(torch.ones(2)) is None for _ in arrays)
