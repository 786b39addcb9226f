"""Reader of whatever offers DLPack, a buffer, ``__array_interface__`` or ``__array__``."""

import sys
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from torchferry._errors import Refusal, type_name
from torchferry._readers import ndarrays
from torchferry._readers.model import Fresh, Source
from torchferry._rules import dtypes, transforms
from torchferry._rules.sharing import read_only

# Their arrays never change, whatever the protocol that they cross by says.
_IMMUTABLE = ("jax", "jaxlib", "pyarrow", "tensorflow")
# DLPack's codes for memory that the CPU can read: plain, and pinned by CUDA or ROCm.
_HOST = (1, 3, 11)


def offers(x: Any) -> bool:
    """Whether `x` offers its elements by one of the protocols."""
    return (_offers_numpy(x) or hasattr(type(x), "__dlpack__")) and not _is_random_key(x)


def _is_random_key(x: Any) -> bool:
    """JAX's keys look like arrays, and refuse to be read."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(x, jax.Array):
        return False
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def _offers_numpy(x: Any) -> bool:
    return hasattr(type(x), "__array__") or _has_interface(x) or _buffer(x) is not None


def _has_interface(x: Any) -> bool:
    # Not by getattr, which a proxy or a lazy module answers whatever the name.
    cls = type(x)
    return (
        hasattr(cls, "__array_interface__")
        or hasattr(cls, "__array_struct__")
        or (bool(cls.__dictoffset__) and "__array_interface__" in vars(x))
    )


def _buffer(x: Any) -> memoryview | None:
    try:
        return memoryview(x)
    except (TypeError, BufferError):
        return None
    except ValueError as error:  # released, closed, or of a type that a buffer cannot name
        if hasattr(type(x), "__array__"):
            return None
        raise Refusal(ValueError, f"is a {type_name(x)} that cannot be read: {error}.") from None


def is_immutable(x: Any) -> bool:
    """Whether `x` belongs to a library that relies on its arrays never changing."""
    return type(x).__module__.partition(".")[0] in _IMMUTABLE


def is_on_device(x: Any) -> bool:
    """Whether `x` offers, by DLPack, memory that lies on an accelerator."""
    if not hasattr(type(x), "__dlpack_device__"):
        return False
    try:
        return x.__dlpack_device__()[0] not in _HOST
    except (BufferError, TypeError, AttributeError):  # sharded, say, or a tracer
        return False


def has_negative_stride(x: Any) -> bool:
    """Whether `x` has a negative stride, on which ``torch.from_dlpack`` aborts the process."""
    return any(stride < 0 for stride in getattr(x, "strides", None) or ())


def device_tensor(x: Any) -> torch.Tensor:
    """A tensor on the device memory of `x`. DLPack orders it after the work that makes `x`."""
    return from_dlpack(x.copy() if has_negative_stride(x) else x)


def read(x: Any) -> Source:
    """The elements of `x`."""
    if is_on_device(x):
        with transforms.suspended():
            return Fresh(dtypes.view_as_array(device_tensor(x).cpu()), "lies on a device")
    try:
        source = _read_on_host(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Refusal(TypeError, f"is a {type_name(x)} that cannot be read: {error}") from error
    return read_only(source) if isinstance(source, np.ndarray) and is_immutable(x) else source


def _read_on_host(x: Any) -> Source:
    if _has_interface(x):
        return np.asarray(x)
    if hasattr(type(x), "__array__"):
        return read_array_method(x)
    buffer = _buffer(x)
    return _read_dlpack(x) if buffer is None else np.asarray(buffer)


def _read_dlpack(x: Any) -> np.ndarray:
    try:
        return np.from_dlpack(x)
    except (BufferError, RuntimeError):
        # NumPy refuses bfloat16 and float8. Torch does not say whether it may write.
        with transforms.suspended():
            return read_only(dtypes.view_as_array(device_tensor(x)))


def read_array_method(x: Any) -> Source:
    """What ``x.__array__()`` gives, which may be a view or a new array."""
    holder = [np.asanyarray(x)]
    if type(holder[0]) is not np.ndarray:
        return ndarrays.read(holder[0])
    if _is_sole_owner(holder):
        return Fresh(holder[0], f"is a {type_name(x)}, which gives a new array each time")
    return holder[0]


def _is_sole_owner(holder: list[np.ndarray]) -> bool:
    """Whether nothing but `holder` refers to its array, and nothing else to the memory."""
    control = [np.empty(0)]
    return (
        holder[0].flags.owndata
        and holder[0].flags.writeable
        and sys.getrefcount(holder[0]) == sys.getrefcount(control[0])
    )
