"""From a tensor to a tensor of another dtype, with its gradient and with no wrapped value."""

import functools
from itertools import count
from typing import Any

import torch

from torchferry._compat import modes, wrappers
from torchferry._compat import tensors as compat_tensors
from torchferry._convert import subclasses
from torchferry._errors import Refusal, each
from torchferry._readers import tensor_memory
from torchferry._rules import casts, dtypes, fill, promotion, transforms
from torchferry._rules.options import CPU, Options


def cast(tensor: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
    """A copy of `tensor` in `dtype`."""
    tensor_memory.check_memory(tensor)
    if dtype == tensor.dtype:
        return tensor_memory.copy_as(tensor, dtype)
    if tensor.is_quantized or tensor.is_mkldnn:  # which have few dtypes
        tensor = tensor_memory.to_dense(tensor)
    dtypes.holder(tensor.dtype)  # refuses packed bits
    if options.device is not None and dtypes.on_device(dtype, tensor.device) != dtype:
        tensor = tensor.to(options.device)
    if casts.limits_of_cast(tensor.dtype, dtype) is None:
        return tensor_memory.copy_as(tensor, dtype)
    try:
        plain = transforms.plain_values(tensor)
    except Refusal:  # under vmap or a tracer
        prepare_for_vmap()
        return _cast_in_graph(tensor, dtype, options)
    result = tensor_memory.copy_as(tensor, dtype)
    with transforms.suspended():
        local = subclasses.local_tensor(plain)
        if local is not None and not local.is_meta:
            _check_values(local.detach(), dtype)
    return result


def promote(tensor: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
    """Integers in the inexact `dtype` that promotion gave them. Refuses one that it rounds."""
    tensor_memory.check_memory(tensor)
    try:
        plain = transforms.plain_values(tensor)
    except Refusal:  # under vmap or a tracer
        prepare_for_vmap()
        return promote_in_graph(tensor, dtype, options)
    with transforms.suspended():
        local = subclasses.local_tensor(plain)
        if local is not None and not local.is_meta:
            values = tensor_memory.peek(tensor_memory.to_dense(local).cpu())
            promotion.check_exact(values, dtype, options.keywords)
    return cast(tensor, dtype, options)


def promote_in_graph(tensor: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
    """`promote`, where the values cannot be read yet. They are checked once they can."""
    if not _takes_check(tensor):
        return tensor.to(dtype)
    if not modes.is_exporting() or compat_tensors.assert_in_graph is None:
        checked: torch.Tensor = _CHECKED_CAST(tensor, dtype, options.function)
        return checked
    result = tensor.to(dtype)
    compat_tensors.assert_in_graph(
        (torch.real(result).to(tensor.dtype) == tensor).all(),
        f"{options.function}: a tensor has an integer that {dtypes.name(dtype)} would round.",
    )
    return result


def move(
    tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype, options: Options
) -> torch.Tensor:
    """`tensor` on `device` and in `dtype`. It is `tensor` itself if it is both already."""
    if tensor.device == device and tensor.dtype == dtype:
        return tensor
    tensor_memory.check_memory(tensor)
    # In two steps, since either device may lack one of the dtypes.
    return (tensor if tensor.dtype == dtype else cast(tensor, dtype, options)).to(device)


def without_nan(tensor: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
    """`tensor` if it has no NaN, else a copy in `dtype` with ``options.fill_value`` for each."""
    if dtypes.number_kind(tensor.dtype) not in ("f", "c") or tensor.is_meta:
        return tensor
    tensor_memory.check_memory(tensor)
    if tensor.layout != torch.strided:
        raise Refusal(TypeError, "is not dense, and nan_is_missing=True needs a dense tensor.")
    is_nan = tensor != tensor
    can_fill = fill.holds(dtype, options.fill_value)
    try:
        found = transforms.plain_values(is_nan)
    except Refusal:  # under vmap or a tracer, any element may be NaN
        if not can_fill:
            raise
    else:
        with transforms.suspended():
            places = found.nonzero().tolist()
        if not places:
            return tensor
        if options.fill_value is None:
            raise fill.missing_values(len(places), tuple(places[0]), dtype, True)
        fill.check("fill_value", options.fill_value, dtype)
    options.allow_copy("has missing values")
    values = cast(torch.where(is_nan, tensor.new_zeros(()), tensor), dtype, options)
    return torch.where(is_nan, values.new_full((), options.fill_value), values)


def _check_values(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    if tensor.is_nested:
        each(lambda row: _check_values(row, dtype), count(), tensor.unbind())
    elif tensor.layout != torch.strided:
        try:
            _check_values((tensor.coalesce() if tensor.is_sparse else tensor).values(), dtype)
        except Refusal as refusal:  # whose index is among the stored values, not in the tensor
            raise Refusal(refusal.kind, f"has an element that {refusal.problem}") from None
    elif tensor.numel() and (tensor.is_cpu or not _extremes_fit(tensor, dtype)):
        casts.check_array(tensor_memory.peek(tensor.cpu()), dtype)


def _extremes_fit(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether two numbers from a device show a cast to be sound, so that the rest may stay."""
    try:
        casts.check_array(tensor_memory.peek(torch.stack(torch.aminmax(tensor)).cpu()), dtype)
    except (Refusal, RuntimeError):  # some dtypes have no aminmax
        return False
    return True


def move_in_graph(tensor: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
    """`move` and `without_nan` for Dynamo, which has no values to read."""
    is_nan = None
    if options.nan_is_missing and dtypes.number_kind(tensor.dtype) in ("f", "c"):
        if options.fill_value is None or dtypes.number_kind(dtype) not in ("f", "c"):
            raise Refusal(ValueError, "may have missing values, which a graph cannot look for.")
        is_nan = tensor != tensor
    if options.device == CPU and not tensor.is_cpu:  # the host has every dtype, a device may not
        tensor = tensor.cpu()
    if tensor.dtype != dtype:
        tensor = _cast_in_graph(tensor, dtype, options)
    if options.device is not None and tensor.device != options.device:
        tensor = tensor.to(options.device)
    return (
        tensor
        if is_nan is None
        else tensor.masked_fill(is_nan.to(tensor.device), options.fill_value)
    )


def _cast_in_graph(tensor: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
    """`tensor` in `dtype`, where its values cannot be read yet. They are checked once they can."""
    limits = casts.limits_of_cast(tensor.dtype, dtype)
    if limits is None or not _takes_check(tensor):
        return tensor.to(dtype)
    if not modes.is_exporting() or compat_tensors.assert_in_graph is None:
        checked: torch.Tensor = _CHECKED_CAST(tensor.detach(), dtype, options.function)
        return checked
    # An exported program may run where there is no Python, so it gets only torch's own operators.
    whole = tensor.detach().double().trunc()
    compat_tensors.assert_in_graph(
        ((whole >= float(limits[0])) & (whole < float(limits[1] + 1))).all(),
        f"{options.function}: a tensor has an element outside the range of {dtypes.name(dtype)}.",
    )
    return tensor.to(dtype)


def _takes_check(tensor: torch.Tensor) -> bool:
    """Whether the operator `checked_cast` takes `tensor`. A subclass would not know it."""
    if tensor.layout != torch.strided:
        return False
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) or wrappers.is_tracer_stand_in(tensor)


def _checked_cast(tensor: torch.Tensor, dtype: torch.dtype, function: str) -> torch.Tensor:
    try:
        tensor_memory.check_memory(tensor)
        if dtypes.number_kind(dtype) == "i":
            _check_values(tensor, dtype)
        else:
            promotion.check_exact(tensor_memory.peek(tensor.cpu()), dtype)
    except Refusal as refusal:  # whose index would count the dimensions that vmap hides
        raise refusal.kind(f"{function}: an element of a tensor {refusal.problem}") from None
    return _unchecked_cast(tensor, dtype, function)


def _unchecked_cast(tensor: torch.Tensor, dtype: torch.dtype, function: str) -> torch.Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format)


def _batched_cast(
    info: object, in_dims: tuple[int, ...], tensor: torch.Tensor, *options: Any
) -> tuple[torch.Tensor, int]:
    return _CHECKED_CAST(tensor, *options), in_dims[0]


@functools.cache
def prepare_for_vmap() -> None:
    """Register the batching rule. That loads parts of torch.func, which plain casts do without."""
    torch.library.register_vmap("torchferry::checked_cast", _batched_cast, lib=_LIBRARY)


_LIBRARY = torch.library.Library("torchferry", "FRAGMENT")
_LIBRARY.define(
    "checked_cast(Tensor tensor, ScalarType dtype, str function) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_LIBRARY.impl("checked_cast", _checked_cast, "CompositeExplicitAutograd")
_LIBRARY.impl("checked_cast", _unchecked_cast, "Meta")
_CHECKED_CAST = torch.ops.torchferry.checked_cast.default
