"""The conversion options that all three entry points share."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from torchferry._errors import Refusal
from torchferry._rules import dtypes as _dtypes
from torchferry._rules.fill import as_number

# Public argument -> field. Each is one value, or a mapping from column name to value.
_PER_COLUMN = {"dtypes": "dtype", "pad": "pad", "fill_value": "fill_value"}


class Options(NamedTuple):
    """How to convert a batch or, after `for_column`, one of its columns."""

    dtype: Any
    pad: Any
    fill_value: Any
    copy: bool | None
    device: torch.device | None  # None leaves tensors on the CPU
    pin_memory: bool
    named: bool = False  # whether `dtype` was asked for this very column

    @property
    def moves(self) -> bool:
        """Whether tensors are pinned or sent to a device, either of which copies them."""
        return self.pin_memory or self.device is not None

    def for_column(self, name: str) -> "Options":
        return Options(
            _pick(self.dtype, name),
            _pick(self.pad, name),
            _pick(self.fill_value, name),
            self.copy,
            self.device,
            self.pin_memory,
            isinstance(self.dtype, dict) and name in self.dtype,
        )

    def check_names(self, columns: Collection[str]) -> None:
        """Refuse what looks like a misspelt column name."""
        for argument, field in _PER_COLUMN.items():
            given = getattr(self, field)
            # As in Ray, a mapping that covers every column may name more.
            if isinstance(given, dict) and not all(name in given for name in columns):
                for name in given:
                    if name not in columns:
                        raise Refusal(
                            ValueError,
                            f"has no column {name!r}, which {argument}= names. "
                            f"Its columns are {list(columns)}.",
                        )


def _pick(option: Any, name: str) -> Any:
    return option.get(name) if isinstance(option, dict) else option


def make_options(
    function: str,
    dtypes: Any,
    pad: Any,
    fill_value: Any,
    copy: bool | None,
    device: Any = None,
    pin_memory: bool = False,
) -> Options:
    """Check the arguments of `function`, before any work starts."""
    if copy not in (None, True, False):
        raise TypeError(f"{function}: copy must be None, True or False, not {copy!r}.")
    target = None if device is None else concrete_device(device)
    if copy is False and (pin_memory or target is not None):
        raise ValueError(
            f"{function}: copy=False, but pinning a batch or moving it to a device copies it. "
            "Pass copy=None."
        )
    if pin_memory and not torch.accelerator.is_available():
        raise RuntimeError(
            f"{function}: pin_memory=True needs an accelerator, and torch finds none. "
            "Pass pin_memory=False."
        )
    try:
        dtypes = _per_column(dtypes, _dtypes.torch_dtype)
    except TypeError as error:
        raise TypeError(f"{function}: in dtypes, {error}") from None
    pad = _per_column(pad, lambda value: as_number(function, "pad", value))
    fill = _per_column(fill_value, lambda v: as_number(function, "fill_value", v))
    return Options(dtypes, pad, fill, copy, target, pin_memory)


def _per_column(option: Any, read: Callable[[Any], Any]) -> Any:
    if isinstance(option, Mapping):
        return {name: _per_column(value, read) for name, value in option.items()}
    return None if option is None else read(option)


def concrete_device(device: Any) -> torch.device | None:
    """`device` with its index, or None for the CPU."""
    target = torch.device(device)
    if target.type == "cpu":
        return None
    # Without an index it means the current device of whichever thread converts the batch.
    if target.type == "cuda" and target.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return target
