"""Which dtypes a device has."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from torchferry._rules.dtypes import on_device

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


class Full(TorchFunctionMode):
    """The device has no memory left."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cuda:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result


def test_a_device_without_float64_gets_single_precision(without_float64):
    assert on_device(torch.float64, CUDA) is torch.float32
    assert on_device(torch.complex128, CUDA) is torch.complex64


def test_a_device_that_is_full_is_not_taken_for_one_without_float64():
    with Full(), pytest.raises(torch.OutOfMemoryError):
        on_device(torch.float64, CUDA)
    assert on_device(torch.float64, CUDA) is torch.float64
