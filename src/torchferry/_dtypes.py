"""The dtypes that torch and NumPy share, and views of one library's memory in the other."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

_BUILT_IN = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
_EXTENDED = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"

TO_NUMPY: dict[torch.dtype, np.dtype[Any]] = {
    **{getattr(torch, name): np.dtype(name) for name in _BUILT_IN.split()},
    **{getattr(torch, name): np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED.split()},
}
TO_TORCH: dict[np.dtype[Any], torch.dtype] = {v: k for k, v in TO_NUMPY.items()}

# torch's own bridge refuses the ml_dtypes types, so they cross as integers of their width.
_CARRIERS: dict[torch.dtype, torch.dtype] = {
    dtype: torch.int16 if dtype.itemsize == 2 else torch.uint8
    for dtype in (getattr(torch, name) for name in _EXTENDED.split())
}


def torch_dtype(spec: Any) -> torch.dtype:
    """The torch dtype that a torch dtype, a NumPy dtype or a name stands for."""
    if isinstance(spec, torch.dtype):
        return spec
    try:
        return TO_TORCH[np.dtype(spec).newbyteorder("=")]
    except (TypeError, KeyError):
        raise TypeError(f"dtype={spec!r} is not a dtype that a tensor can have.") from None


def view_as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A tensor on the memory of a writable array whose layout torch can hold."""
    dtype = TO_TORCH[array.dtype]
    carrier = _CARRIERS.get(dtype)
    if carrier is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(TO_NUMPY[carrier])).view(dtype)


def view_as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """An array on the memory of a plain, dense, detached CPU tensor."""
    carrier = _CARRIERS.get(tensor.dtype)
    if carrier is None:
        return tensor.numpy()
    return tensor.view(carrier).numpy().view(TO_NUMPY[tensor.dtype])
