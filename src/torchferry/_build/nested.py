"""One tensor from nested data: by the C core, or else by a survey and an assembly."""

from itertools import accumulate
from typing import Any

import torch

from torchferry import _readers
from torchferry._build.assemble import Assembly, row_length
from torchferry._build.eager import Eager
from torchferry._build.elements import Constant
from torchferry._build.survey import Survey
from torchferry._convert import ragged
from torchferry._errors import Refusal
from torchferry._rules import casts, fill, promotion
from torchferry._rules.layout import padding
from torchferry._rules.layout.padding import Padded
from torchferry._rules.options import CPU, Options


def build(
    data: object, options: Options, steps: Eager, is_declined: bool = False
) -> torch.Tensor | Padded:
    """A new tensor from `data`. `is_declined` says that the C core has seen it already."""
    if options.jagged:
        return _jagged(*end_to_end(data, options, steps), steps)
    pad = options.arrangement
    if pad is not None:
        if pad.truncate and steps.has_identities and type(data) not in (list, tuple):
            data = _readers.read(data, options) or data  # a column, which can be cut in bulk
        data = ragged.truncated(data, pad)
    made, data = _write(data, options, steps, is_declined)
    if isinstance(made, Padded):
        return made if made.siblings else made.rows
    if pad is None or options.pad is None or (made.ndim < 2 and not _is_asked_of_field(options)):
        return made
    if made.ndim < 2:
        raise padding.no_rows()
    padding.axes_of(pad, made.ndim - 1)  # which refuses an axis that the samples lack
    if not padding.acts(pad):
        return made
    lengths = integers(ragged.sample_lengths(data, tuple(made.shape), pad), made.device, steps)
    return padding.arrange(made, lengths, pad, options.pad, options.fill_value)


def end_to_end(data: object, options: Options, steps: Eager) -> tuple[torch.Tensor, list[int]]:
    """The rows of `data` joined along their first axis, and their lengths. `options` are jagged."""
    values, data = _write(data, options, steps, False)
    assert isinstance(values, torch.Tensor)
    return values, _lengths(data)


def _write(
    data: object, options: Options, steps: Eager, is_declined: bool
) -> tuple[torch.Tensor | Padded, Any]:
    """The elements of `data`, and `data` as it was read."""
    made = None if is_declined else steps.try_core(data, options)
    if made is None:
        survey = Survey(data, options, steps)
        return _assemble(survey, options, steps), survey.data
    if isinstance(made, torch.Tensor) and (device := _device(options, [], steps)) is not CPU:
        made = made.to(device)
    return made, data


def _is_asked_of_field(options: Options) -> bool:
    """Whether the Pad is meant for this very data, and is not one for all fields of a batch."""
    return "pad" in options.named or "dtypes" not in options.keywords


def _assemble(survey: Survey, options: Options, steps: Eager) -> torch.Tensor:
    dtype, is_promoted = options.dtype, False
    if not isinstance(dtype, torch.dtype):
        # With no element to take a dtype from, the pad value gives it.
        filler = float if options.pad is None else type(options.pad)
        filler = filler if options.flat is None else int  # as ids, the usual flat field, are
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
    if len(survey.shape) < 2 and options.flat is not None:
        raise padding.no_rows("flat")
    if len(survey.shape) < 2:
        raise Refusal(
            ValueError,
            f"has shape {survey.shape}, and layout=torch.jagged needs a list of one or more rows.",
        )
    return (sum(_lengths(survey.data)), *survey.shape[2:])


def _lengths(rows: Any) -> list[int]:
    """The length of each row of jagged data."""
    if isinstance(rows, Constant):
        return [rows.shape[1]] * rows.shape[0]
    return [len(row) if type(row) is list else row_length(row) for row in rows]


def integers(sizes: list[int], device: torch.device, steps: Eager) -> torch.Tensor:
    """An int64 vector of integers, some of which may be symbols."""
    options = Options("", dtype=torch.int64, device=device)
    if steps.symbol_positions(sizes):
        return Assembly(options, steps).build(sizes, (len(sizes),), (len(sizes),))
    return steps.numbers(sizes, torch.int64).to(device)


def _jagged(values: torch.Tensor, lengths: list[int], steps: Eager) -> torch.Tensor:
    """The jagged tensor whose rows have `lengths`, and are joined in `values`."""
    if values.is_complex() and values.requires_grad:
        raise Refusal(
            TypeError,
            "is complex and requires grad, which a jagged tensor of torch cannot do. "
            "Pass pad= in place of layout=, or detach the rows.",
        )
    offsets = integers([0, *accumulate(lengths)], values.device, steps)
    if steps.symbol_positions(lengths):
        return torch.nested.nested_tensor_from_jagged(values, offsets)
    # Given the extremes, attention kernels need not read them back from the device.
    wrap = steps.jagged_constructor()
    return wrap(values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))
