"""One tensor from nested data: by the C core, or else by a survey and an assembly."""

from itertools import accumulate
from typing import Any

import torch

from torchferry._build.assemble import Assembly, row_length
from torchferry._build.eager import Eager
from torchferry._build.elements import Constant
from torchferry._build.survey import Survey
from torchferry._errors import Refusal
from torchferry._rules import casts, fill, promotion
from torchferry._rules.layout import padding
from torchferry._rules.layout.padding import Padded
from torchferry._rules.options import CPU, Options


def build(
    data: object, options: Options, steps: Eager, is_declined: bool = False
) -> torch.Tensor | Padded:
    """A new tensor from `data`. `is_declined` says that the C core has seen it already."""
    made = None if is_declined else steps.try_core(data, options)
    if isinstance(made, Padded):
        return made if made.siblings else made.rows
    if made is None:
        survey = Survey(data, options, steps)
        made, data = _assemble(survey, options, steps), survey.data
    elif (device := _device(options, [], steps)) is not CPU:
        made = made.to(device)
    if options.jagged:
        return _jagged(made, _lengths(data), steps)
    pad = options.arrangement
    if pad is None or options.pad is None or (made.ndim < 2 and not _is_asked_of_field(options)):
        return made
    if made.ndim < 2:
        raise padding.no_rows()
    lengths = _as_tensor(_lengths(data), made.device, steps)
    return padding.arrange(made, lengths[:, None], pad, options.pad, options.fill_value)


def _is_asked_of_field(options: Options) -> bool:
    """Whether the Pad is meant for this very data, and is not one for all fields of a batch."""
    return "pad" in options.named or "dtypes" not in options.keywords


def _assemble(survey: Survey, options: Options, steps: Eager) -> torch.Tensor:
    dtype, is_promoted = options.dtype, False
    if not isinstance(dtype, torch.dtype):
        # With no element to take a dtype from, the pad value gives it.
        filler = float if options.pad is None else type(options.pad)
        otherwise = promotion.dtype_of_number(filler, options.real_dtype())
        common = promotion.common_dtype(survey.dtypes, otherwise)
        dtype = options.tensor_dtype(common)
        is_promoted = dtype == common
    device = _device(options, survey.devices, steps)
    options = options._replace(dtype=dtype, device=device)
    fill_value = options.fill_value if survey.has_missing else None
    for argument, value in (("pad", options.pad), ("fill_value", fill_value)):
        if not (value is None or steps.is_symbol(value) or steps.holds(dtype, value)):
            raise fill.misfit(argument, value, dtype)

    shape = _dense_shape(survey, options)
    if device.type == "cpu" or not survey.devices:
        steps.check_size(shape, dtype.itemsize)
    if not options.jagged and isinstance(survey.data, torch.Tensor):
        return steps.move(survey.data, options, copy=True)
    if not options.jagged and isinstance(survey.data, Constant):
        return steps.constant(survey.data, dtype, is_kept=True).to(device)
    if not survey.devices and not survey.has_symbols and 0 in shape:
        for source in survey.dtypes:
            casts.limits_of_cast(source, dtype)  # which refuses complex to real
        return torch.empty(shape, dtype=dtype, device=device)
    return Assembly(options, steps, is_promoted).build(survey.data, survey.shape, shape)


def _device(options: Options, found: list[torch.device], steps: Eager) -> torch.device:
    """The device asked for, else a default that was set, else that of the tensor leaves."""
    if options.device is not None:
        return options.device
    default = steps.default_device()
    if default is not CPU and default.type != "cpu":
        return default
    others = [device for device in found if device.type != "cpu"]
    if len(others) > 1:
        remedy = "Pass device= to pick one." if "device" in options.keywords else "Move them first."
        raise Refusal(ValueError, f"holds tensors on {others[0]} and {others[1]}. {remedy}")
    return others[0] if others else CPU


def _dense_shape(survey: Survey, options: Options) -> tuple[int, ...]:
    """The shape of the output or, for a jagged one, of its rows end to end."""
    if not options.jagged:
        return survey.shape
    if len(survey.shape) < 2:
        raise Refusal(
            ValueError,
            f"has shape {survey.shape}, and layout=torch.jagged needs a list of one or more rows.",
        )
    return (sum(abs(n) for n in _lengths(survey.data)), *survey.shape[2:])


def _lengths(rows: Any) -> list[int]:
    """The length of each row of data with two or more dimensions. A missing row has -1."""
    if isinstance(rows, Constant):
        return [rows.shape[1]] * rows.shape[0] if rows.lengths is None else rows.lengths.tolist()
    return [-1 if row is None else row_length(row) for row in rows]


def _as_tensor(sizes: list[int], device: torch.device, steps: Eager) -> torch.Tensor:
    """Integers, some of which may be symbols."""
    options = Options("", dtype=torch.int64, device=device)
    if steps.symbol_positions(sizes):
        return Assembly(options, steps).build(sizes, (len(sizes),), (len(sizes),))
    return steps.numbers(sizes, torch.int64).to(device)


def _jagged(values: torch.Tensor, lengths: list[int], steps: Eager) -> torch.Tensor:
    """The jagged tensor whose rows have `lengths`, and are joined in `values`."""
    lengths = [abs(length) for length in lengths]
    offsets = _as_tensor([0, *accumulate(lengths)], values.device, steps)
    if steps.symbol_positions(lengths):
        return torch.nested.nested_tensor_from_jagged(values, offsets)
    # Given the extremes, attention kernels need not read them back from the device.
    wrap = steps.jagged_constructor()
    return wrap(values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))
