"""The private facts about storages that the library relies on."""

import torch

from torchferry._compat import storage


def test_views_have_one_storage_and_copies_another():
    storage_of, tensor = storage.storage_impl_getter(), torch.ones(4)
    assert storage_of(tensor) == storage_of(tensor[1:]) == storage_of(tensor.detach())
    assert storage_of(tensor) != storage_of(tensor.clone())


def test_writes_through_views_are_counted_and_reads_are_not():
    tensor = torch.ones(4)
    tensor.sum()
    assert storage.write_count(tensor) == 0
    tensor[1:].neg_()
    assert storage.write_count(tensor) == 1


def test_every_tensor_on_a_storage_is_counted():
    tensor = torch.ones(4)
    others = [tensor[1:], tensor.detach(), tensor.numpy()]
    assert storage.holder_count(tensor) == 4
    others.clear()
    assert storage.holder_count(tensor) == 1


def test_a_new_shared_storage_is_not_moved_by_sharing_it():
    shared = storage.new_shared_storage(24)
    address = shared.data_ptr()
    assert (shared.is_shared(), shared.nbytes()) == (True, 24)
    assert shared.share_memory_().data_ptr() == address
