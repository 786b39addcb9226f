"""An array from to_numpy keeps its memory, whatever happens to the tensor."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from torchferry import allow_numpy, numpy_op, tensor, to_numpy, to_torch

# Large enough that the allocator unmaps it when it is freed, so a stale read crashes.
SIZE = 9 << 20
VALUES = np.arange(SIZE, dtype=np.int32)


@pytest.fixture(autouse=True)
def usual_sharing():
    usual = torch.multiprocessing.get_sharing_strategy()
    yield
    torch.multiprocessing.set_sharing_strategy(usual)


def share_by_name(t):
    torch.multiprocessing.set_sharing_strategy("file_system")
    t.share_memory_()


def clone_lazily_and_write(t):
    clone = torch._lazy_clone(t)
    t.zero_()
    del clone


MOVES = {
    "share_memory_": torch.Tensor.share_memory_,
    "shared by name": share_by_name,
    "pickled for a queue": lambda t: pickle.loads(ForkingPickler.dumps(t)),
    "resize_": lambda t: t.resize_(2 * SIZE),
    "out=": lambda t: torch.arange(2 * SIZE, out=t.resize_(0)),
    "a freed storage": lambda t: t.untyped_storage().resize_(0),
    "set_": lambda t: t.set_(),
    "data": lambda t: setattr(t, "data", torch.zeros(1, dtype=t.dtype)),
    "swap_tensors": lambda t: torch.utils.swap_tensors(t, torch.zeros(1)),
    "a lazy clone": clone_lazily_and_write,
}


def under_a_mode(t):
    with torch.device("cpu"):
        return to_numpy(t)


def allowed(t):
    with allow_numpy():
        return t.numpy()


def kept_by_an_op(t):
    seen = []
    numpy_op(lambda x: seen.append(x) or x[0], signature="(n)->()")(t)
    return seen[0]


WAYS = {
    "alone": to_numpy,
    "in a dict": lambda t: to_numpy({"t": t})["t"],
    "copy=False": lambda t: to_numpy(t, copy=False),
    "a view": lambda t: to_numpy(t.view(-1, 2).T).T.reshape(-1),
    "under a mode": under_a_mode,
    "allow_numpy": allowed,
    "an op's input": kept_by_an_op,
    "and back": lambda t: to_torch(to_numpy(t)).numpy(),
}


def assert_intact(array):
    gc.collect(0)
    torch.zeros(SIZE, dtype=torch.int32)  # takes any memory that was freed
    assert np.array_equal(array[::1024], VALUES[::1024])


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("way", ["alone", "under a mode"])
def test_the_array_outlives_any_move(way, move):
    t = torch.tensor(VALUES)
    array = WAYS[way](t)
    move(t)
    del t
    assert_intact(array)


@pytest.mark.parametrize("convert", WAYS.values(), ids=WAYS)
def test_every_way_to_an_array_shares_and_keeps(convert):
    t = torch.tensor(VALUES)
    array = convert(t)
    assert array.ctypes.data == t.data_ptr()
    t.share_memory_().zero_()
    assert_intact(array)


def test_an_epoch_of_a_spawned_loader_leaves_the_array():
    t = torch.tensor(VALUES)
    array = to_numpy(t)
    loader = DataLoader(
        TensorDataset(t.view(2, -1)), num_workers=1, multiprocessing_context="spawn"
    )
    assert len(list(loader)) == 2
    assert_intact(array)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has both ways of sharing")
@pytest.mark.parametrize("way", ["alone", "under a mode"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_shared_tensor_stays_shared_and_may_be_shared_another_way(order, way):
    first, second = ["file_descriptor", "file_system"][::order]
    torch.multiprocessing.set_sharing_strategy(first)
    t = torch.tensor(VALUES).share_memory_()
    array = WAYS[way](t)
    assert t.is_shared() and t.share_memory_().data_ptr() == array.ctypes.data
    torch.multiprocessing.set_sharing_strategy(second)
    assert t.share_memory_().data_ptr() != array.ctypes.data
    assert_intact(array)
    later = to_numpy(t)
    torch.multiprocessing.set_sharing_strategy(first)
    t.share_memory_()
    assert_intact(later)


def test_a_lazy_clone_is_parted_from_its_twin():
    twin = torch.tensor(VALUES)
    clone, other = torch._lazy_clone(twin), torch._lazy_clone(twin)
    to_numpy(clone)[:] = 0
    assert tensor([other]).max() == SIZE - 1
    assert not clone.any() and not other.zero_().any()
    assert_intact(twin.numpy())


def test_slices_of_one_storage_are_held_together():
    whole = torch.tensor(VALUES).untyped_storage()
    halves = [whole[: 2 * SIZE], whole[2 * SIZE :]]
    tensors = [torch.empty(0, dtype=torch.int32).set_(half) for half in halves]
    arrays = to_numpy(tensors)
    for t in tensors:
        t.share_memory_()
    del whole, halves, tensors, t
    assert_intact(np.concatenate(arrays))


@pytest.mark.parametrize("last", ["array", "tensor", "array after a move"])
def test_memory_is_freed_with_its_last_user_on_any_thread(last):
    source = np.ones(4)
    alive = weakref.ref(source)
    users = {"tensor": torch.from_numpy(source)}
    users["array"] = to_numpy(users["tensor"])
    del source
    if last == "array after a move":
        users["tensor"].share_memory_()
    del users["array" if last == "tensor" else "tensor"]
    assert alive() is not None
    thread = threading.Thread(target=users.clear)
    thread.start()
    thread.join()
    assert alive() is None


def test_the_array_does_not_keep_the_graph():
    x = torch.ones(2, requires_grad=True)
    y = x * 2
    array, alive = to_numpy(y), weakref.ref(y)
    del y
    assert alive() is None and array.tolist() == [2, 2]


WITHOUT_HOLDS = """
import pytest, torch, torchferry
t = torch.arange(1 << 20)
array = torchferry.to_numpy(t)
assert array.ctypes.data != t.data_ptr() and array[-1] == t[-1]
assert torchferry.tensor([t])[0].equal(t)
with pytest.raises(ValueError, match="could lose its memory"):
    torchferry.to_numpy(t, copy=False)
"""


def test_without_the_mechanism_the_array_is_a_copy():
    environment = {**os.environ, "TORCHFERRY_DISABLE": "hold"}
    subprocess.run([sys.executable, "-c", WITHOUT_HOLDS], env=environment, check=True)
