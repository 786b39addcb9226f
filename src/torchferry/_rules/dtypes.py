"""The dtypes that torch and NumPy share, and views across the two."""

import functools
from typing import Any, TypeAlias, TypeVar, cast

import ml_dtypes
import numpy as np
import torch

from torchferry._errors import Refusal

DType: TypeAlias = torch.dtype | np.dtype[Any]
_Values = TypeVar("_Values", bound=np.ndarray | np.generic)

_BUILT_IN = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
# NumPy has these through ml_dtypes, whose older versions lack complex32.
_EXTENDED = (
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu complex32"
)
_BY_NAME: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in f"{_BUILT_IN} {_EXTENDED}".split()
}
# The dtypes of tensors that hold plain numbers, as against quantized or packed ones.
PLAIN = tuple(_BY_NAME.values())

TO_NUMPY: dict[torch.dtype, np.dtype[Any]] = {
    dtype: np.dtype(getattr(ml_dtypes, name, name))
    for name, dtype in _BY_NAME.items()
    if name in _BUILT_IN.split() or hasattr(ml_dtypes, name)
}
TO_TORCH: dict[np.dtype[Any], torch.dtype] = {v: k for k, v in TO_NUMPY.items()}

# The integer type of each width, as which the bits of any other type can cross.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The single-precision form of each dtype of double precision.
SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}
# Torch has few kernels for these, and promotes them with no other integer type.
WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
# Torch's own bridge refuses the ml_dtypes types.
_CARRIERS = {_BY_NAME[name]: BITS[_BY_NAME[name].itemsize] for name in _EXTENDED.split()}
# The classes of the dtypes that `torch.from_numpy` takes. NumPy has a class for each C type, so
# equal dtypes can differ in class: ulonglong on Linux, and uintc and longdouble on Windows.
BRIDGED = frozenset(type(np.dtype(name)) for name in f"{_BUILT_IN} intc longlong".split())
_TWINS = {type(dtype) for dtype in map(np.dtype, "ILQgG") if dtype in TO_TORCH} - BRIDGED


def numpy_dtype(spec: Any) -> np.dtype[Any] | None:
    """The NumPy dtype that a torch dtype, a NumPy dtype or a name stands for, if any."""
    if isinstance(spec, str):
        spec = _BY_NAME.get(spec.removeprefix("torch."), spec)
    if isinstance(spec, torch.dtype):
        return TO_NUMPY.get(spec)
    try:
        return None if spec is None else np.dtype(spec)  # NumPy reads None as float64
    except (SyntaxError, TypeError, ValueError):
        return None


def torch_dtype(spec: object) -> torch.dtype:
    """The torch dtype that a torch dtype, a NumPy dtype or a name stands for."""
    if isinstance(spec, torch.dtype):
        return spec
    if isinstance(spec, str) and spec in _BY_NAME:
        return _BY_NAME[spec]
    dtype = numpy_dtype(spec)
    if dtype is None or native(dtype) not in TO_TORCH:
        raise TypeError(f"dtype={spec!r} is not a dtype that a tensor can have.")
    return TO_TORCH[native(dtype)]


def holder(dtype: torch.dtype) -> np.dtype[Any]:
    """The NumPy dtype that holds the values of a torch dtype."""
    if dtype in TO_NUMPY:
        return TO_NUMPY[dtype]
    if dtype == torch.complex32:
        return np.dtype(np.complex64)
    raise Refusal(
        TypeError,
        f"has dtype {dtype}, which NumPy does not have. "
        f"For its bits, convert its .view(torch.uint{8 * dtype.itemsize}).",
    )


def on_device(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, or its single-precision form on a device that has no float64, such as MPS."""
    if dtype not in SINGLE or device.type == "cpu":
        return dtype
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except torch.OutOfMemoryError:  # a RuntimeError that says nothing of the dtype
        raise
    except (TypeError, RuntimeError):
        return SINGLE[dtype]
    return dtype


def computable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype`, or for a float of ml_dtypes the NumPy dtype that holds its values exactly.

    NumPy adds in such a type itself, so the mean of 10,000 bfloat16 values of 0.7 is 0.026.
    """
    if dtype.type.__module__ != "ml_dtypes" or (kind := number_kind(dtype)) == "i":
        return dtype
    return np.dtype(np.complex64 if kind == "c" else np.float32)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype` in the byte order of this machine."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def canonical(values: _Values) -> _Values:
    """`values`, viewed with the class of dtype that other libraries know for their layout.

    A longdouble of 8 bytes, for one, has no Arrow type, and its ``item()`` is no float.
    """
    if type(values.dtype) not in _TWINS:
        return values
    return cast("_Values", values.view(values.dtype.str))


def name(dtype: DType) -> str:
    """``"float32"`` for the float32 of either library."""
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype.name


def number_kind(dtype: DType) -> str:
    """``"b"``, ``"i"``, ``"f"`` or ``"c"`` for a dtype of numbers, and ``""`` for any other."""
    if not isinstance(dtype, torch.dtype):
        return _numpy_kind(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return "c" if dtype.is_complex else "f"
    return "b" if dtype == torch.bool else "i"


@functools.lru_cache(maxsize=256)
def _numpy_kind(dtype: np.dtype[Any]) -> str:
    if dtype.type.__module__.startswith("ml_dtypes"):  # their `kind` tells nothing
        return "i" if "int" in dtype.name else "c" if "complex" in dtype.name else "f"
    return "i" if dtype.kind == "u" else dtype.kind if dtype.kind in "bifc" else ""


def view_as_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on the memory of a writable array whose layout torch can hold."""
    dtype = TO_TORCH[array.dtype]
    carrier = _CARRIERS.get(dtype)
    if carrier is None:
        return torch.from_numpy(canonical(array))
    return torch.from_numpy(array.view(TO_NUMPY[carrier])).view(dtype)


def view_as_array(tensor: torch.Tensor) -> np.ndarray:
    """An array on the memory of a dense CPU tensor of our own. Those of users go by `_readers`."""
    carrier = _CARRIERS.get(tensor.dtype)
    if carrier is None:
        return tensor.numpy()
    return tensor.view(carrier).numpy().view(TO_NUMPY[tensor.dtype])
