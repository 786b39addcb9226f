"""The two forms of a PyTensor value: a tensor on the device, or a Python object on the host."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from pytensor.scalar.basic import ScalarType
from pytensor.tensor.type import DenseTensorType
from torch.autograd import forward_ad

from torchferry._api import to_numpy, to_torch
from torchferry._compat import modes, wrappers
from torchferry._rules import dtypes
from torchferry.pytensor._core.types import Value, Var

CPU = torch.device("cpu")
# The common dtypes, whose plain arrays need none of the checks of `to_torch`.
_SIMPLE = {dtypes.TO_NUMPY[dtype]: dtype for dtype in (torch.float64, torch.float32, torch.int64)}


def is_dense(variable: Var) -> bool:
    """Whether a tensor can hold `variable`. Slices, generators and sparse matrices stay on host."""
    return isinstance(variable.type, ScalarType) or is_array(variable)


def is_array(variable: Var) -> bool:
    """Whether the host form of `variable` is a NumPy array."""
    # Importing the type of arrays with named axes would warn that it is experimental.
    return (
        isinstance(variable.type, DenseTensorType) or type(variable.type).__name__ == "XTensorType"
    )


def is_compilable(variable: Var) -> bool:
    """Whether Inductor generates code for the type of `variable`."""
    if not is_dense(variable):
        return False
    dtype = dtype_of(variable)
    return not dtype.is_complex and dtype not in dtypes.WIDE_UNSIGNED


def dtype_of(variable: Var) -> torch.dtype:
    return dtypes.torch_dtype(variable.type.dtype)


def fits(shape: Sequence[int], declared: Sequence[int | None]) -> bool:
    """Whether a value of `shape` may have a type of the `declared` shape."""
    if len(shape) != len(declared):
        return False
    return all(want is None or want == have for have, want in zip(shape, declared, strict=True))


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`, several times faster when there is nothing to do."""
    if tensor.dtype is dtype:
        return tensor
    if tensor.is_complex() and not dtype.is_complex and dtype is not torch.bool:
        tensor = tensor.real
    return tensor.to(dtype)


def as_tensor(value: Value, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor with the contents of an array, a number or a tensor. It may share memory."""
    if isinstance(value, torch.Tensor):
        return cast(value if value.device == device else value.to(device), dtype)
    if type(value) is np.ndarray and _SIMPLE.get(value.dtype) is dtype and device == CPU:
        # NumPy's flags ignore the strides of axes with one element, and torch does not.
        plain = value.flags.carray and all(s > 0 and s % value.itemsize == 0 for s in value.strides)
        if plain:
            return dtypes.view_as_tensor(value)
    tensor: torch.Tensor = to_torch(np.asarray(value), dtype=dtype, device=device)
    return tensor


def literal(value: Value, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor for a host value, made so that a trace keeps it as a constant."""
    array = np.asarray(value)
    if array.size == 1 and dtype is not torch.uint64:
        return torch.full(array.shape, array.item(), dtype=dtype, device=device)
    return torch.tensor(np.array(array, dtypes.TO_NUMPY[dtype], order="C"), device=device)


def as_host(value: Value, variable: Var) -> Value:
    """`value` as the `perform` of an Op expects it."""
    if isinstance(value, torch.Tensor):
        value = with_settable_flags(to_numpy(value))
    return np.asarray(value)[()] if isinstance(variable.type, ScalarType) else value


def read_on_host(tensor: torch.Tensor, variable: Var) -> Value:
    """The host form of a size, a bound or the like, through which no gradient can pass."""
    if carries_gradient(tensor):
        raise NotImplementedError(
            f"torchferry.pytensor: {variable} requires grad, but is used as a size or a bound, "
            "which has no gradient. Detach the input that it comes from."
        )
    return as_host(tensor, variable)


def carries_gradient(value: Value) -> bool:
    """Whether autograd, in either mode, follows what is computed from `value`."""
    return isinstance(value, torch.Tensor) and (
        (value.requires_grad and torch.is_grad_enabled())
        or (wrappers.forward_ad_level() >= 0 and _has_tangent(value))
    )


def _has_tangent(tensor: torch.Tensor) -> bool:
    # unpack_dual has no batching rule.
    if modes.has_transforms() and wrappers.is_batch(tensor):
        return _has_tangent(wrappers.unwrap_once(tensor))
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_recorded(values: Iterable[Value]) -> bool:
    """Whether autograd, a transform or a tracer must see each op applied to `values`."""
    return modes.is_traced_or_transformed() or any(map(carries_gradient, values))


def detached(value: Value) -> Value:
    return value.detach() if isinstance(value, torch.Tensor) else value


def with_settable_flags(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """A view of a tensor's array whose writeable flag can be set, as SciPy does to indices."""
    # NumPy allows that only if the base exports a buffer, which a tensor does not.
    return np.asarray(array.data)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with memory of its own."""
    return tensor.clone(memory_format=torch.contiguous_format)
