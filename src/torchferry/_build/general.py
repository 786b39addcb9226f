"""Builds a tensor from any data: whatever the C core declined, and all that is traced."""

from typing import Any

import torch

from torchferry._build import jagged, stacking, whole
from torchferry._build.assemble import Assembly, Constant, row_length, torch_constant
from torchferry._build.limits import check_size
from torchferry._build.options import Options
from torchferry._build.survey import Survey
from torchferry._build.values import check_pad, check_values
from torchferry._compat import modes
from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry._rules import transforms
from torchferry._rules.promotion import common_dtype


def build(data: Any, options: Options, *, use_core: bool = True) -> torch.Tensor:
    """A new tensor from `data`. Without `use_core`, only the Python twin runs."""
    if torch.compiler.is_dynamo_compiling():
        use_core = False
    elif use_core:
        made = _without_survey(data, options)
        if made is not None:
            made = made.to(_device(options.device, [made.device]))
            return jagged.from_values(made, data) if options.jagged else made

    survey = Survey(data, options)
    dtype = options.dtype
    if dtype is None:
        dtype = common_dtype(survey.dtypes, options.real_dtype())
    options = options._replace(dtype=dtype, device=_device(options.device, survey.devices))
    check_pad(options.pad, dtype)
    _check_shape(survey, options, dtype)
    made = _dense(survey, options, dtype, use_core)
    return jagged.from_values(made, survey.data) if options.jagged else made


def _without_survey(data: Any, options: Options) -> torch.Tensor | None:
    made = _with_core(data, options)
    if made is not None:
        return made
    if type(data) is list or type(data) is tuple:
        return stacking.stack_tensors(data, options)
    return whole.copy_whole(data, options)


def _dense(survey: Survey, options: Options, dtype: torch.dtype, use_core: bool) -> torch.Tensor:
    is_constant = not survey.devices and not survey.has_symbols
    if use_core and is_constant:
        made = _with_core(survey.data, options)
        if made is not None:
            return made.to(options.device)
    check_values(survey.data, dtype, set())
    if isinstance(survey.data, torch.Tensor) and not options.jagged:
        return survey.data.to(device=options.device, dtype=dtype, copy=True)
    if is_constant and 0 in (shape := _dense_shape(survey, options)):
        return torch.empty(shape, dtype=dtype, device=options.device)
    constant: Constant = _core_constant if use_core else torch_constant
    return Assembly(options, constant).build(survey.data, survey.shape)


def _with_core(data: Any, options: Options) -> torch.Tensor | None:
    """A CPU tensor from the C core, or None if that declines `data`."""
    dtype = options.dtype
    # The core does not write float8. It gives float32, which torch rounds to float8 from.
    is_float8 = dtype is not None and dtype.is_floating_point and dtype.itemsize == 1
    written = torch.float32 if is_float8 else dtype
    with transforms.suspended():
        made = native.build(data, written, options.pad, options.jagged, options.empty, options.real)
        if made is not None and is_float8:
            made = made.to(dtype)
    if made is not None and modes.is_intercepted():
        made = torch.ops.aten.lift_fresh(made)  # how torch.tensor shows a mode its result
    return made


def _core_constant(data: Any, dtype: torch.dtype) -> torch.Tensor:
    made = _with_core(data, Options(dtype))
    return torch_constant(data, dtype) if made is None else made


def _device(asked: torch.device | None, found: list[torch.device]) -> torch.device:
    """The device asked for, else a default that was set, else that of the tensor leaves."""
    if asked is not None:
        return asked
    if torch.compiler.is_dynamo_compiling() or modes.is_intercepted():
        default = _default_device()
        if default.type != "cpu":
            return default
    others = [device for device in found if device.type != "cpu"]
    if len(others) > 1:
        raise Refusal(
            ValueError, f"holds tensors on {others[0]} and {others[1]}. Pass device= to pick one."
        )
    return others[0] if others else torch.device("cpu")


def _default_device() -> torch.device:
    if torch.compiler.is_dynamo_compiling():
        return torch.empty(0).device  # Dynamo cannot trace get_default_device
    return torch.get_default_device()


def _dense_shape(survey: Survey, options: Options) -> tuple[int, ...]:
    """The shape of the output or, for a jagged one, of its rows end to end."""
    if not options.jagged:
        return survey.shape
    if len(survey.shape) < 2:
        raise Refusal(
            ValueError,
            f"has shape {survey.shape}, and layout=torch.jagged needs a list of one or more rows.",
        )
    return (sum(row_length(row) for row in survey.data), *survey.shape[2:])


def _check_shape(survey: Survey, options: Options, dtype: torch.dtype) -> None:
    shape = _dense_shape(survey, options)
    on_host = options.device is not None and options.device.type == "cpu"
    if on_host or not survey.devices:
        check_size(shape, dtype.itemsize)
