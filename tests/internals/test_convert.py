import torch

from torchferry import _torch_internals as internals


def test_only_a_tensor_without_memory_is_a_zero_tensor():
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not internals.is_zero_tensor(torch.zeros(2))


def test_subclass_overrides_can_be_disabled():
    class Tagged(torch.Tensor):
        pass

    tensor = torch.ones(2).as_subclass(Tagged)
    with internals.subclass_overrides_disabled():
        assert type(tensor.detach()) is torch.Tensor
    assert type(tensor.detach()) is Tagged


def test_tensors_are_joined_end_to_end():
    parts = [torch.tensor(1), torch.tensor([[2, 3], [4, 5]])]
    assert internals.flatten_and_join(parts).tolist() == [1, 2, 3, 4, 5]
