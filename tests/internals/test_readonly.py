import torch
from torch.utils.flop_counter import FlopCounterMode

from torchferry import _torch_internals as internals


def test_storage_impl_getter_gives_the_address_of_the_storage():
    storage_of = internals.storage_impl_getter()
    tensor = torch.ones(4)
    assert storage_of(tensor) == storage_of(tensor[1:]) == tensor.untyped_storage()._cdata
    assert storage_of(tensor) != storage_of(torch.from_numpy(tensor.numpy()))


def test_dispatch_mode_count_counts_dispatch_modes_only():
    with torch.device("cpu"):
        assert internals.dispatch_mode_count() == 0
    with FlopCounterMode(display=False):
        assert internals.dispatch_mode_count() == 1


def test_write_count_sees_writes_through_views():
    tensor = torch.ones(4)
    assert internals.write_count(tensor) == 0
    tensor[1:].zero_()
    assert internals.write_count(tensor) == 1
