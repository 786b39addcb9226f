"""bfloat16 and float8 reach NumPy as float32, unless their bits are asked for."""

import ml_dtypes
import numpy as np
import pytest
import torch

from torchferry import allow_numpy, numpy_function, to_numpy, to_torch

NAMES = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e8m0fnu"]


def allowed(t):
    with allow_numpy():
        return np.asarray(t)


def under_grad(t):
    seen = []
    torch.func.grad(lambda x: seen.append(to_numpy(t)) or x)(torch.ones(()))
    return seen[0]


WAYS = {
    "alone": to_numpy,
    "in a list": lambda t: to_numpy([t])[0],
    "copied": lambda t: to_numpy(t, copy=True),
    "strided": lambda t: to_numpy(t.view(-1, 2).T).T.ravel(),
    "another dtype is named": lambda t: to_numpy(t, dtype={"float32": "float64"}),
    "allow_numpy": allowed,
    "under grad": under_grad,
    "compiled": lambda t: torch.compile(lambda x: to_numpy(x), backend="eager")(t),
    "numpy_function": lambda t: numpy_function(lambda: t)(),
}


@pytest.mark.parametrize("convert", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("name", NAMES)
def test_every_value_is_widened_exactly(name, convert):
    dtype = getattr(torch, name)
    bits = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])
    array = convert(bits.view(dtype))
    assert array.dtype == np.float32
    np.testing.assert_array_equal(array, bits.view(dtype).float().numpy())


@pytest.mark.parametrize("size", [10_000, 10_000_000])
def test_the_mean_is_right(size):
    mean = to_numpy(torch.full((size,), 0.7, dtype=torch.bfloat16)).mean()
    assert mean == pytest.approx(0.7, abs=0.002)


@pytest.mark.parametrize("name", NAMES)
def test_naming_the_dtype_shares_the_bits(name):
    t = torch.ones(4).to(getattr(torch, name))
    for dtype in ({name: name}, name, t.dtype):
        for copy in (None, False):
            array = to_numpy(t, dtype=dtype, copy=copy)
            assert (array.dtype, array.ctypes.data) == (getattr(ml_dtypes, name), t.data_ptr())
    assert to_torch(array).dtype == t.dtype
    with pytest.raises(ValueError, match=f'x\\["w"\\] .* dtype={{"{name}": "{name}"}}'):
        to_numpy({"w": t}, copy=False)


def test_the_arrays_of_other_libraries_are_widened_and_an_ndarray_is_itself():
    jnp = pytest.importorskip("jax.numpy")
    assert to_numpy(jnp.full(10_000, 0.5, "bfloat16")).sum() == 5000
    array = np.ones(2, ml_dtypes.bfloat16)
    assert to_numpy(array) is array


def test_sparse_and_nested_tensors_are_widened():
    t = torch.eye(2, dtype=torch.bfloat16)
    assert to_numpy(t.to_sparse()).dtype == np.float32
    rows = to_numpy(torch.nested.nested_tensor([t[0], t[0, :1]], layout=torch.jagged))
    assert [row.dtype for row in rows] == [np.float32] * 2
