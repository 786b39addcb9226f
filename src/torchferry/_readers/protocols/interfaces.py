"""Reader of whatever offers DLPack, a buffer, ``__array_interface__`` or ``__array__``."""

import sys
from typing import Any

import numpy as np

from torchferry._errors import Refusal, a_type
from torchferry._readers import indexing, ndarrays
from torchferry._readers.labels import attribute
from torchferry._readers.protocols import device_arrays, dlpack
from torchferry._readers.source import Dense, OnDevice, Table, view
from torchferry._rules import dtypes, transforms
from torchferry._rules.options import Options
from torchferry._rules.sharing import read_only

# Their arrays never change, whatever the protocol that they cross by says.
_IMMUTABLE = ("jax", "jaxlib", "pyarrow", "tensorflow")


def owns(cls: type) -> bool:
    """Any class may have instances that offer a protocol."""
    return True


def read(x: Any, options: Options) -> Dense | Table | OnDevice | None:
    """The elements of `x`, or None if it offers no protocol."""
    if isinstance(x, getattr(sys.modules.get("pyarrow"), "Scalar", ())) or _is_random_key(x):
        return None
    if dlpack.is_capsule(x):
        x = dlpack.Capsule(x)
    if device_arrays.is_on_device(x):
        return device_arrays.read(x, _is_immutable(x))
    # The __array__ of h5py 3 fails for a dtype with a shape, which adds axes to the dataset's.
    if _item_shape(x) or not (_offers_numpy(x) or hasattr(type(x), "__dlpack__")):
        return _read_by_indexing(x, options)
    try:
        source = _read_on_host(x)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Refusal(TypeError, f"is {a_type(x)} that cannot be read: {error}") from error
    if isinstance(source, Table) or source.reason or source.array is None:
        return source
    return view(read_only(source.array)) if _is_immutable(x) else source


def _read_by_indexing(x: Any, options: Options) -> Dense | Table | None:
    """The elements of an array that has a shape, a NumPy dtype and indexing, but no protocol."""
    if not hasattr(type(x), "__getitem__") or not isinstance(attribute(x, "dtype"), np.dtype):
        return None
    shape = attribute(x, "shape")
    if not isinstance(shape, tuple):
        return None
    for key in (..., slice(None)):
        whole = indexing.item(x, key)
        if isinstance(whole, np.ndarray) and whole.shape == shape + _item_shape(x):
            source = ndarrays.read(whole.copy(), options)
            if isinstance(source, Dense):
                source.reason = f"is {a_type(x)}, which can be read only by indexing"
            return source
    return None


def _item_shape(x: Any) -> tuple[int, ...]:
    dtype = attribute(x, "dtype")
    return dtype.shape if isinstance(dtype, np.dtype) else ()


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
        raise Refusal(ValueError, f"is {a_type(x)} that cannot be read: {error}.") from None


def _is_immutable(x: Any) -> bool:
    """Whether `x` belongs to a library that relies on its arrays never changing."""
    return type(x).__module__.partition(".")[0] in _IMMUTABLE


def _read_on_host(x: Any) -> Dense | Table:
    if _has_interface(x):
        return ndarrays.read_wrapped(x, np.asarray(x))
    if hasattr(type(x), "__array__"):
        return read_array_method(x)
    buffer = _buffer(x)
    stored = _read_dlpack(x) if buffer is None else np.asarray(buffer)
    return ndarrays.read_wrapped(x, stored)


def _read_dlpack(x: Any) -> np.ndarray:
    try:
        return np.from_dlpack(x)
    except (BufferError, RuntimeError):
        # NumPy refuses bfloat16 and float8. Torch does not say whether it may write.
        with transforms.suspended():
            return read_only(dtypes.view_as_array(device_arrays.read(x, _is_immutable(x)).tensor))


def read_array_method(x: object) -> Dense | Table:
    """The elements of `x`, whose ``__array__`` may give a view or a new array."""
    holder = [np.asanyarray(x)]
    is_private = is_sole_owner(holder)
    source = ndarrays.read_wrapped(x, holder[0])
    if is_private and isinstance(source, Dense) and source.array is not None:
        source.reason = f"is {a_type(x)}, which gives a new array each time"
    return source


def is_sole_owner(holder: list[Any]) -> bool:
    """Whether `holder` has a plain array, and nothing else refers to that or to its memory."""
    control = [np.empty(0)]
    return (
        type(holder[0]) is np.ndarray
        and holder[0].flags.owndata
        and holder[0].flags.writeable
        and sys.getrefcount(holder[0]) == sys.getrefcount(control[0])
    )
