"""to_numpy, to_torch, tensor and collate.

Each asks once whether Dynamo is at work, offers the call to the C core, and turns a Refusal into
an error that names the function.
"""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch.compiler import is_dynamo_compiling

from torchferry._build import batches, nested, plain_samples
from torchferry._build.eager import EAGER, Eager
from torchferry._build.selection import Selection
from torchferry._compat.modes import is_dynamo_waiting
from torchferry._convert import encoding, records
from torchferry._convert import to_numpy as numpy_path
from torchferry._convert import to_torch as torch_path
from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry._rules.fill import Number
from torchferry._rules.layout.flattening import Flat
from torchferry._rules.layout.padding import Pad
from torchferry._rules.options import Options, parse

AnyDType: TypeAlias = torch.dtype | DTypeLike
DTypeOption: TypeAlias = AnyDType | Mapping[Any, AnyDType] | None
DeviceOption: TypeAlias = torch.device | str | int | None
FillOption: TypeAlias = Number | np.generic | torch.Tensor | Mapping[Any, Any] | None
PadOption: TypeAlias = Number | np.generic | Pad | Mapping[Any, Any] | None
FlatOption: TypeAlias = Flat | Mapping[Any, Any] | None
StackOption: TypeAlias = Mapping[Any, Sequence[Hashable]] | None
Categories: TypeAlias = (
    Literal["values", "codes"] | list[Any] | tuple[Any, ...] | NDArray[Any] | Mapping[Any, Any]
)

# The default of categories=, compared by identity since an array of categories has no truth value.
# An equal string that is not interned only misses the shortcut.
_VALUES = "values"

_Key = TypeVar("_Key")
# The overloads take their argument through a TypeVar, even the last. An array's type contains
# Any, and mypy gives Any for such an argument if it matches overloads with different parameters.
_Array = TypeVar("_Array", bound=torch.Tensor | np.ndarray)
_Other = TypeVar("_Other")


class _NumpyKeywords(TypedDict, total=False):
    dtype: DTypeOption
    copy: bool | None


class _TorchKeywords(_NumpyKeywords, total=False):
    device: DeviceOption
    fill_value: FillOption
    pad: PadOption
    dtypes: Mapping[Any, Any] | None
    categories: Categories
    nan_is_missing: bool
    flat: FlatOption
    stack: StackOption


@overload
def to_numpy(x: _Array, /, **options: Unpack[_NumpyKeywords]) -> NDArray[Any]: ...
@overload
def to_numpy(
    x: dict[_Key, _Array], /, **options: Unpack[_NumpyKeywords]
) -> dict[_Key, NDArray[Any]]: ...
@overload
def to_numpy(x: list[_Array], /, **options: Unpack[_NumpyKeywords]) -> list[NDArray[Any]]: ...
@overload
def to_numpy(x: _Other, /, **options: Unpack[_NumpyKeywords]) -> Any: ...
def to_numpy(x: object, /, *, dtype: DTypeOption = None, copy: bool | None = None) -> Any:
    """Convert every tensor, and every other array, in a structure to NumPy.

    Tensors may be on any device, require grad, or be under ``grad``, ``jvp`` or
    ``functionalize``. A view of memory that autograd, a transform or a read-only owner depends
    on is read-only.

    Parameters
    ----------
    x
        A tensor or an array of any library, or a structure of them. Other leaves pass through.
    dtype
        A NumPy or torch dtype, its name, or a mapping from source to target dtype. By default
        dtypes are kept bit for bit, but bfloat16 and float8 become float32. Naming one, as in
        ``{"bfloat16": "bfloat16"}``, keeps its bits in an `ml_dtypes` type.
    copy
        None shares memory where that is safe, True always copies, and False shares or raises
        ValueError.

    Returns
    -------
    Any
        The structure of `x`, with the same container types.

    Raises
    ------
    RuntimeError
        If a tensor is batched by ``vmap`` or is being traced. See `numpy_op`.

    Examples
    --------
    >>> import torch, torchferry
    >>> torchferry.to_numpy({"name": "a", "w": torch.ones(2, requires_grad=True)})
    {'name': 'a', 'w': array([1., 1.], dtype=float32)}
    """
    if is_dynamo_compiling() or is_dynamo_waiting():
        from torchferry._compile import conversion

        return conversion.to_numpy(x, {"dtype": dtype, "copy": copy})
    try:
        result = native.to_numpy(x, dtype, copy)
        if result is not NotImplemented:
            return result
        return numpy_path.structure(x, parse("to_numpy", {"dtype": dtype, "copy": copy}))
    except Refusal as refusal:
        raise refusal.error("to_numpy", "x") from None


@overload
def to_torch(x: _Array, /, **options: Unpack[_TorchKeywords]) -> torch.Tensor: ...
@overload
def to_torch(
    x: dict[_Key, _Array], /, **options: Unpack[_TorchKeywords]
) -> dict[_Key, torch.Tensor]: ...
@overload
def to_torch(x: list[_Array], /, **options: Unpack[_TorchKeywords]) -> list[torch.Tensor]: ...
@overload
def to_torch(x: _Other, /, **options: Unpack[_TorchKeywords]) -> Any: ...
def to_torch(
    x: object,
    /,
    *,
    dtype: DTypeOption = None,
    device: DeviceOption = None,
    copy: bool | None = None,
    fill_value: FillOption = None,
    pad: PadOption = None,
    dtypes: Mapping[Any, Any] | None = None,
    categories: Categories = "values",
    nan_is_missing: bool = False,
    flat: FlatOption = None,
    stack: StackOption = None,
) -> Any:
    """Convert every array in a structure to a tensor.

    A table becomes a dict of columns. Read-only memory is shared copy-on-write: the tensor
    may be written to, and the source never changes.

    Parameters
    ----------
    x
        An array or table of any library, a tensor, or a structure of them. Other leaves,
        and arrays with no tensor form, pass through a structure.
    dtype
        A NumPy or torch dtype, its name, or a mapping from source to target dtype. By default
        dtypes are kept bit for bit.
    device
        Where the tensors go. By default each stays where its data is.
    copy
        None shares memory where that is safe, True always copies, and False shares or raises
        ValueError.
    fill_value
        What nulls and masked elements become, or a mapping from field name to that. Without it
        they raise ValueError.
    pad
        A number or a `Pad`, or a mapping from field name to one. It makes one tensor of a column
        whose rows differ in length.
    dtypes
        A mapping from field name to dtype, which wins over `dtype`.
    categories
        ``"codes"`` gives the int64 codes of categorical columns, and not their values. A mapping
        from field name to a list gives each value its place in that list, and an unlisted value
        is a missing one. A list alone is for all fields.
    nan_is_missing
        Whether NaN is a missing value too.
    flat, stack
        As in `collate`, where each row of a column is a sample.

    Returns
    -------
    Any
        The structure of `x`, with the same container types.

    Examples
    --------
    >>> import numpy as np, torchferry
    >>> batch = {"x": np.arange(3.0)[::-1], "label": np.array([0, 1, 1])}
    >>> torchferry.to_torch(batch, dtype={"float64": "float32"})
    {'x': tensor([2., 1., 0.]), 'label': tensor([0, 1, 1])}
    """
    is_compiled = is_dynamo_compiling() or is_dynamo_waiting()
    try:
        if (
            not (is_compiled or nan_is_missing)
            and device is fill_value is pad is dtypes is flat is stack is None
            and categories is _VALUES
        ):
            result = native.to_torch(x, dtype, copy)
            if result is not NotImplemented:
                return result
        arguments = {
            "dtype": dtype,
            "device": device,
            "copy": copy,
            "fill_value": fill_value,
            "pad": pad,
            "dtypes": dtypes,
            "categories": categories,
            "nan_is_missing": nan_is_missing,
            "flat": flat,
            "stack": stack,
        }
        if not is_compiled:
            return torch_path.structure(x, parse("to_torch", arguments))
    except Refusal as refusal:
        raise refusal.error("to_torch", "x") from None
    from torchferry._compile import conversion

    return conversion.to_torch(x, arguments)


def tensor(
    data: object,
    /,
    *,
    dtype: DTypeOption = None,
    device: DeviceOption = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    pad: PadOption = None,
    layout: torch.layout = torch.strided,
    fill_value: object = None,
    categories: Categories = "values",
    nan_is_missing: bool = False,
) -> torch.Tensor:
    """Build one new tensor from nested data.

    The result has the values, shape and dtype that `torch.tensor` gives wherever that is
    right. Unlike it, this stacks tensor leaves and keeps their gradients, keeps symbolic sizes
    symbolic, and never lets ragged rows or an integer that does not fit pass in silence.

    Parameters
    ----------
    data
        Numbers, tensors, arrays of any library, storages or tables, alone or in nested
        sequences.
    dtype
        As in `to_torch`. By default, the promotion of the leaves' dtypes.
    device
        By default, torch's default device if one is set, else that of the tensor leaves.
    requires_grad
        If true, the result is a new leaf of the autograd graph.
    pin_memory
        If true, a CPU result is in page-locked memory.
    pad
        The number that fills out short rows, in every dimension, or a `Pad`.
    layout
        ``torch.jagged`` gives a nested tensor whose rows keep their own lengths.
    fill_value
        What None, nulls and masked elements become. For a table it may be a mapping by column.
    categories, nan_is_missing
        As in `to_torch`.

    Returns
    -------
    torch.Tensor
        A tensor that shares no memory with `data`.

    Raises
    ------
    ValueError
        If rows are ragged, values are missing, or a list contains itself.
    TypeError
        If a leaf is not numeric.
    OverflowError
        If a value is outside the range of an integer dtype.
    MemoryError
        If the result is too large to allocate.

    Examples
    --------
    >>> import torch, torchferry
    >>> torchferry.tensor([[1, 2, 3], [4]], pad=0)
    tensor([[1, 2, 3],
            [4, 0, 0]])
    >>> x = torch.tensor(2.0, requires_grad=True)
    >>> torchferry.tensor([x * x, 2 * x, 1]).sum().backward()
    >>> x.grad
    tensor(6.)
    """
    is_traced = is_dynamo_compiling()
    made = NotImplemented
    if not (is_traced or pin_memory or nan_is_missing) and (
        layout is torch.strided and fill_value is None and categories is _VALUES
    ):
        made = native.build(data, dtype=dtype, pad=pad)
        if made is not None and made is not NotImplemented:
            made = made if device is None else made.to(device=device)
            return _new_leaf(made) if requires_grad else made
    arguments = {
        "dtype": dtype,
        "device": device,
        "requires_grad": requires_grad,
        "pin_memory": pin_memory,
        "pad": pad,
        "layout": layout,
        "fill_value": fill_value,
        "categories": categories,
        "nan_is_missing": nan_is_missing,
    }
    if is_traced or is_dynamo_waiting():
        from torchferry._compile import building

        return building.call(_tensor, "tensor", data, arguments)
    return _tensor(data, arguments, EAGER, is_declined=made is None)


def _tensor(
    data: object, arguments: dict[str, Any], steps: Eager, is_declined: bool = False
) -> torch.Tensor:
    layout, value = arguments["layout"], arguments["fill_value"]
    if layout != torch.strided and layout != torch.jagged:
        raise ValueError(f"tensor: layout must be torch.strided or torch.jagged, not {layout}.")
    if layout == torch.jagged and arguments["pad"] is not None:
        raise ValueError("tensor: pad= and layout=torch.jagged exclude each other. Pass one.")
    # Here None may also give way to a whole row, or to a tensor with its gradient.
    if isinstance(value, (list, tuple)) or (
        isinstance(value, (np.ndarray, torch.Tensor))
        and (value.ndim or getattr(value, "requires_grad", False))
    ):
        options = parse("tensor", {**arguments, "fill_value": None})._replace(fill_value=value)
    else:
        options = parse("tensor", arguments)
    if layout == torch.jagged:
        options = options._replace(jagged=True)
    if arguments["pin_memory"]:
        options = options._replace(empty=functools.partial(torch.empty, pin_memory=True))
    try:
        if encoding.has_vocabulary(options):
            data = encoding.encoded(data, options)
        made: torch.Tensor = records.alone(nested.build(data, options, steps, is_declined))
        options.check_names()
    except Refusal as refusal:
        raise refusal.error("tensor", "data") from None
    if arguments["pin_memory"] and made.is_cpu:
        made = made.pin_memory()  # no copy, if it was built in pinned memory
    return _new_leaf(made) if arguments["requires_grad"] else made


def _new_leaf(made: torch.Tensor) -> torch.Tensor:
    if not (made.is_floating_point() or made.is_complex()):
        raise TypeError(
            f"tensor: data has dtype {made.dtype}, which cannot require gradients. "
            "Pass a floating-point dtype=."
        )
    return (made.detach() if made.requires_grad else made).requires_grad_()


def collate(
    samples: Sequence[object],
    /,
    *,
    pad: PadOption = None,
    keep: Collection[Hashable] | int = (),
    dtype: DTypeOption = None,
    dtypes: Mapping[Any, Any] | None = None,
    fill_value: FillOption = None,
    categories: Categories = "values",
    nan_is_missing: bool = False,
    flat: FlatOption = None,
    stack: StackOption = None,
) -> Any:
    """Build a batch from a list of samples: a faster, stricter ``default_collate``.

    Pass it to a DataLoader as `collate_fn`, through `functools.partial` to set options.
    A field name is a key, an attribute or an index, at any depth, and covers all that is under it.

    Parameters
    ----------
    samples
        Numbers, strings, tensors or arrays of any library, alone or in structures that are
        alike.
    pad
        A number or a `Pad`, or a mapping from field name to one. In those fields, lists of
        numbers and arrays become one tensor, with short rows filled out.
    keep
        The names of fields that stay lists of the samples' own values.
    dtype, dtypes, fill_value, categories, nan_is_missing
        As in `to_torch`.
    flat
        A `Flat`, or a mapping from field name to one. The samples' values in those fields are
        joined end to end, with no padding.
    stack
        A mapping from the name of a new field to the fields of one dict that it replaces. They
        lie along its new last axis, and are promoted as the columns of a table are in `tensor`.

    Returns
    -------
    Any
        The structure of one sample, with a new first dimension on each leaf. A field that is
        None in every sample is None, unless `fill_value` names it.

    Examples
    --------
    >>> import torchferry
    >>> samples = [{"tokens": [7, 8, 9], "label": 1}, {"tokens": [5], "label": 0}]
    >>> torchferry.collate(samples, pad={"tokens": 0})
    {'tokens': tensor([[7, 8, 9],
            [5, 0, 0]]), 'label': tensor([1, 0])}
    """
    is_compiled = is_dynamo_compiling() or is_dynamo_waiting()
    is_selection = not is_compiled and type(samples) is Selection and samples.is_unread()
    is_plain = (
        not (is_selection or is_compiled or nan_is_missing)
        and fill_value is stack is None
        and type(keep) is tuple
        and not keep
        and categories is _VALUES
    )
    if is_plain and pad is dtypes is flat is None:
        options = _COLLATE_DEFAULTS
        if dtype is not None:
            options = _collate_options({**_COLLATE_ARGUMENTS, "dtype": dtype})
        try:
            batch = plain_samples.collate(samples, options)
            return batches.collate(samples, options, EAGER) if batch is None else batch
        except Refusal as refusal:
            raise refusal.error("collate", "batch") from None
    arguments = {
        "pad": pad,
        "keep": keep,
        "dtype": dtype,
        "dtypes": dtypes,
        "fill_value": fill_value,
        "categories": categories,
        "nan_is_missing": nan_is_missing,
        "flat": flat,
        "stack": stack,
    }
    if is_selection:
        return samples.batch(arguments)  # type: ignore[attr-defined]
    if is_compiled:
        from torchferry._compile import building

        return building.call(_collate, "collate", samples, arguments)
    if is_plain:
        try:
            batch = plain_samples.collate_laid_out(samples, arguments, _collate_options)
        except Refusal as refusal:
            raise refusal.error("collate", "batch") from None
        if batch is not None:
            return batch
    return _collate(samples, arguments, EAGER)


def _collate_options(arguments: dict[str, Any]) -> Options:
    # As in default_collate, a Python float is a float64.
    return parse("collate", arguments, real=torch.float64)


_COLLATE_ARGUMENTS = dict.fromkeys(collate.__kwdefaults__ or ())
_COLLATE_DEFAULTS = _collate_options(_COLLATE_ARGUMENTS)


def _collate(samples: object, arguments: dict[str, Any], steps: Eager) -> Any:
    options = _collate_options(arguments)
    try:
        return batches.collate(samples, options, steps)
    except Refusal as refusal:
        raise refusal.error("collate", "batch") from None


def exact_tensor(data: object, place: dict[str, Any], steps: Eager = EAGER) -> torch.Tensor:
    """`tensor` for an argument of another function, in which a Python float is a float64.

    `place` has the names of that ``"function"`` and that ``"argument"``.
    """
    try:
        made = nested.build(data, Options(place["function"], real=torch.float64), steps)
    except Refusal as refusal:
        raise refusal.error(place["function"], place["argument"]) from None
    assert isinstance(made, torch.Tensor)
    return made
