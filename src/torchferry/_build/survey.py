"""The shape and dtypes of nested data, or the place where it has none.

This is the Python twin of the C core's measuring. Dynamo traces it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._build.leaves import simplify
from torchferry._build.numbers import NUMBERS, is_symbol, number_types, symbol_positions
from torchferry._build.options import Options
from torchferry._errors import Refusal
from torchferry._rules import dtypes
from torchferry._tree import MAX_DEPTH, descend, refuse_nesting

_RAGGED = "Ragged rows need pad=, for example pad=0, or tensor's layout=torch.jagged."


class Part(NamedTuple):
    """Simplified data and its shape."""

    data: Any
    shape: tuple[int, ...]
    # With only empty lists at the bottom, the data could stand for more dimensions.
    is_open: bool = False


class Survey:
    """One walk over the data, which visits each distinct object once."""

    def __init__(self, data: Any, options: Options) -> None:
        self.options = options
        self.dtypes: list[torch.dtype] = []
        self.devices: list[torch.device] = []  # of the tensor leaves
        self.has_symbols = False
        # Each entry keeps its source alive, so that no later object can take its id.
        self._done: dict[tuple[int, bool], tuple[Any, Part]] = {}
        part = self._visit(data, ())
        if len(part.shape) > MAX_DEPTH:  # a part that was seen before is not walked again
            refuse_nesting(data, False)
        self.data, self.shape = part.data, part.shape

    def _visit(self, x: Any, ancestors: tuple[Any, ...]) -> Part:
        if torch.compiler.is_dynamo_compiling() or type(x) in NUMBERS:
            return self._describe(x, ancestors)
        key = id(x), len(ancestors) == 1
        if key not in self._done:
            self._done[key] = x, self._describe(x, ancestors)
        return self._done[key][1]

    def _describe(self, x: Any, ancestors: tuple[Any, ...]) -> Part:
        simple = simplify(x, self.options)
        if isinstance(simple, list):
            return self._describe_row(simple, descend(ancestors, x))
        if isinstance(simple, torch.Tensor):
            _add(self.devices, simple.device)
            _add(self.dtypes, simple.dtype)
            return Part(simple, tuple(simple.shape))
        if isinstance(simple, np.ndarray):
            _add(self.dtypes, dtypes.TO_TORCH[simple.dtype])
            return Part(simple, simple.shape)
        self.has_symbols = self.has_symbols or is_symbol(simple)
        _add(self.dtypes, self._number_dtype(type(simple)))
        return Part(simple, ())

    def _number_dtype(self, cls: type) -> torch.dtype:
        if cls is bool or cls is torch.SymBool:
            return torch.bool
        if cls is int or cls is torch.SymInt:
            return torch.int64
        real = self.options.real_dtype()
        if cls is not complex:
            return real
        return torch.complex128 if real == torch.float64 else torch.complex64

    def _describe_row(self, items: list[Any], ancestors: tuple[Any, ...]) -> Part:
        if not items:
            if self.options.pad is None and not self.options.jagged:
                _add(self.dtypes, self.options.real_dtype())
            return Part(items, (0,), True)
        classes = number_types(items)
        if classes:
            for cls in classes:
                _add(self.dtypes, self._number_dtype(cls))
            self.has_symbols = self.has_symbols or bool(symbol_positions(items))
            return Part(items, (len(items),))

        rows_may_differ = self.options.jagged and len(ancestors) == 1
        data: list[Any] = []
        common = Part(None, ())
        for index, item in enumerate(items):
            try:
                part = self._visit(item, ancestors)
                common = part if index == 0 else self._merge(common, part, rows_may_differ)
            except Refusal as refusal:
                refusal.inside(index)
                raise
            data.append(part.data)
        return Part(data, (len(data), *common.shape), common.is_open)

    def _merge(self, before: Part, part: Part, rows_may_differ: bool) -> Part:
        """What the earlier items of a row and one more have in common."""
        padded = self.options.pad is not None
        a, b = before.shape, part.shape
        if padded or rows_may_differ:
            if before.is_open and (padded or len(a) == 1):
                a = (*a, *b[len(a) :])
            if part.is_open and (padded or len(b) == 1):
                b = (*b, *a[len(b) :])
        if len(a) != len(b):
            raise _mismatch(before, part, "All items of a row need the same number of dimensions.")
        is_open = before.is_open and part.is_open
        if padded:
            return Part(None, tuple(_longer(m, n) for m, n in zip(a, b, strict=True)), is_open)
        if rows_may_differ and a[1:] != b[1:]:
            raise _mismatch(before, part, "Jagged rows may differ in length only; pad= pads more.")
        if not rows_may_differ and a != b:
            raise _mismatch(before, part, _RAGGED)
        return Part(None, a, is_open)


def _longer(m: Any, n: Any) -> Any:
    # max() would tie the graph to which one is longer.
    return torch.sym_max(m, n) if is_symbol(m) or is_symbol(n) else max(m, n)


def _add(seen: list[Any], item: Any) -> None:
    if item not in seen:
        seen.append(item)


def _mismatch(before: Part, part: Part, remedy: str) -> Refusal:
    found = f"has shape {part.shape}" if part.shape else "is a scalar"
    expected = f"have shape {before.shape}" if before.shape else "are scalars"
    return Refusal(ValueError, f"{found}, but the items before it {expected}. {remedy}")
