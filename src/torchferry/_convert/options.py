"""The options of to_numpy and to_torch, checked once for a whole structure."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchferry._errors import Refusal, type_name
from torchferry._rules import dtypes as _dtypes
from torchferry._rules.dtypes import native

CPU = torch.device("cpu")
_SIMPLE = frozenset({type(None), bool, str, type, torch.dtype, torch.device})


class Options:
    """What the caller asked of every leaf."""

    def __init__(
        self,
        function: str,
        dtype: Any = None,
        copy: bool | None = None,
        fill_value: Any = None,
        device: Any = None,
    ) -> None:
        self.dtype: np.dtype[Any] | None = None
        self.mapping: dict[np.dtype[Any], np.dtype[Any]] = {}
        if isinstance(dtype, Mapping):
            self.mapping = {_source(function, k): _target(function, v) for k, v in dtype.items()}
        elif dtype is not None:
            self.dtype = _target(function, dtype)
        if copy is not None and not isinstance(copy, (bool, np.bool_)):
            raise TypeError(f"{function}: copy must be True, False or None, not {copy!r}.")
        self.copy = None if copy is None else bool(copy)
        self.fill_value = None if fill_value is None else _number(function, fill_value)
        self.device = None if device is None else _device(function, device)

    def target(self, source: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype that numbers of dtype `source` become."""
        if self.dtype is not None:
            return self.dtype
        return self.mapping.get(native(source), source) if self.mapping else source

    def allow_copy(self, reason: str) -> None:
        """Refuse under ``copy=False``. `reason` says why a copy is needed: "is read-only"."""
        if self.copy is False:
            raise Refusal(
                ValueError,
                f"cannot be shared, as copy=False asks: it {reason}. "
                "Pass copy=None to allow a copy.",
            )

    def allow_cast(self, source: Any, target: Any) -> None:
        """Refuse a change of dtype under ``copy=False``."""
        if self.copy is False and source != target:
            self.allow_copy(f"is {source}, and the dtype asked for is {target}")

    def replace(self, **changes: Any) -> "Options":
        """The same options, but for `changes`."""
        made = Options.__new__(Options)
        made.__dict__ = self.__dict__ | changes
        return made


def parse(function: str, dtype: Any, copy: Any, fill_value: Any, device: Any) -> Options:
    """``Options(...)``, remembered for the usual arguments."""
    simple = type(dtype) in _SIMPLE and type(copy) in _SIMPLE and type(device) in _SIMPLE
    # Any other device may mean another one the next time, as "cuda" does.
    if simple and fill_value is None and device in (None, "cpu", CPU):
        return _remembered(function, dtype, copy, None, device)
    return Options(function, dtype, copy, fill_value, device)


_remembered = functools.lru_cache(maxsize=256, typed=True)(Options)


def _target(function: str, spec: Any) -> np.dtype[Any]:
    dtype = _dtypes.numpy_dtype(spec)
    if dtype is not None:
        if function == "to_numpy" and _dtypes.number_kind(dtype):
            return dtype
        if native(dtype) in _dtypes.TO_TORCH:
            return native(dtype)
    raise TypeError(
        f"{function}: dtype={spec!r} is not a dtype that it can convert to. Pass a NumPy or torch "
        'dtype of numbers, a name such as "float32", or a mapping such as {"float64": "float32"}.'
    )


def _source(function: str, spec: Any) -> np.dtype[Any]:
    # NumPy reads "b" as int8, but as a key it is far more likely the name of a column.
    dtype = None if isinstance(spec, str) and len(spec) == 1 else _dtypes.numpy_dtype(spec)
    if dtype is None or not (_dtypes.number_kind(dtype) or dtype.kind == "O"):
        raise TypeError(
            f"{function}: the dtype mapping has the key {spec!r}, which is not a dtype of numbers. "
            'It maps source dtypes to target dtypes, as in {"float64": "float32"}.'
        )
    return native(dtype)


def _number(function: str, value: Any) -> Any:
    if isinstance(value, (np.generic, np.ndarray, torch.Tensor)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{function}: fill_value must be a number, not a {type_name(value)}.")
    return value


def _device(function: str, spec: Any) -> torch.device:
    try:
        device = torch.device(spec)
    except (TypeError, RuntimeError) as error:
        kind = ValueError if isinstance(spec, (str, int)) else TypeError
        raise kind(f"{function}: device={spec!r} is not a device: {error}") from None
    if device.type == "cpu":
        return CPU
    try:
        return torch.empty(0, device=device).device  # which knows the index of "cuda"
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise RuntimeError(f"{function}: device={spec!r} is not available: {cause}") from error
