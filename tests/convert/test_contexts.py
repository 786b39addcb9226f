"""Conversions of memory that is shared copy on write, and inside transforms."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchferry import _memory, to_numpy, to_torch


@pytest.mark.parametrize(
    "read",
    [
        lambda t: to_numpy(t, copy=False),
        lambda t: to_numpy(t, copy=True),
        lambda t: to_numpy(t, dtype="float32"),
        lambda t: to_numpy(t, dtype="int8"),
        lambda t: to_numpy(torch.nn.Parameter(t)),
        lambda t: to_numpy(np.fromiter([t], object), dtype="float64"),
        lambda t: to_torch(t, copy=True),
        lambda t: to_torch(t, dtype="int8"),
    ],
)
def test_reading_a_shared_tensor_does_not_copy_its_storage(read):
    tensor = to_torch(pa.array(np.ones(100_000)))
    if _memory.shared_view(tensor) is None:
        pytest.skip("no copy-on-write mechanism is active")
    assert read(tensor).sum() == 100_000
    assert _memory.shared_view(tensor) is not None


SOURCES = {
    "backwards": lambda size: np.full(size, 3.0)[::-1],
    "integers": lambda size: np.full(size, 3),
    "read-only": lambda size: pa.array(np.full(size, 3.0)),
    "nulls": lambda size: pa.nulls(size, pa.float64()),
}


@pytest.mark.parametrize("size", [2, 20_000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_converted_array_is_a_constant_under_transforms_and_tracers(make, dtype, size):
    source = make(size)

    def scale(x):
        return x * to_torch(source, dtype=dtype, fill_value=3).add_(1)[-1]

    x = torch.tensor(2.0, dtype=torch.float64)
    assert torch.func.grad(scale)(x) == 4
    assert torch.func.functionalize(scale)(x) == 8
    assert torch.vmap(scale)(x.expand(2)).tolist() == [8, 8]
    for mode in ("real", "fake"):
        graph = make_fx(scale, tracing_mode=mode)(x)
        assert [graph(x + 1), graph(x + 1)] == [12, 12]
    assert np.nan_to_num(np.asarray(source), nan=3)[-1] == 3


def test_a_cast_under_grad_is_checked_and_differentiable():
    x = torch.tensor(300.0)
    assert torch.func.grad(lambda x: to_torch(x, dtype="float64") * 2)(x) == 2
    with pytest.raises(OverflowError, match="is 300"):
        torch.func.grad(lambda x: to_torch(x, dtype="int8") * x)(x)
