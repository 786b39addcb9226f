"""Inputs and comparisons that the conversion tests share."""

import numpy as np
import pytest
import torch

from torchferry._rules import dtypes

DTYPES = list(dtypes.TO_NUMPY.items())

# Torch warns once, as it makes the first tensor of each of these kinds.
quiet_torch = pytest.mark.filterwarnings(
    "ignore:ComplexHalf support",
    "ignore:Sparse .* (is in beta|implicitly disabled)",
    "ignore:The PyTorch API of (nested tensors|MaskedTensors)",
    "ignore:.*quantize.*deprecated",
)


def objects(*items):
    """A 1-D object array of `items`, even if they are sequences of one length."""
    return np.fromiter(items, object, len(items))


def bits(tensor):
    """The bytes of `tensor` in C order, read by torch alone."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return bytes(flat.view(torch.uint8).tolist()) if tensor.numel() else b""


def assert_tensor(actual, values, dtype):
    assert type(actual) is torch.Tensor
    expected = torch.tensor(values, dtype=dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_array(actual, values, dtype):
    assert type(actual) is np.ndarray
    np.testing.assert_array_equal(actual, np.array(values, dtype), strict=True)
