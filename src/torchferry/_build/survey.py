"""The shape and dtypes of nested data, or the place where it has none."""

from typing import Any, NamedTuple

import torch

from torchferry._build.eager import Eager
from torchferry._build.elements import NUMBERS, SYMBOLS, Constant, aligned, number_types
from torchferry._errors import Refusal
from torchferry._readers.alignment import Alignment
from torchferry._rules import fill, promotion
from torchferry._rules.options import Options
from torchferry._tree import MAX_DEPTH, refuse_nesting


class Stack(list[torch.Tensor]):
    """A row of dense tensors with one shape, dtype and device."""


class Part(NamedTuple):
    """Data that has been read, and its shape."""

    data: Any
    shape: tuple[int, ...]
    # With only empty lists and None at the bottom, the data could stand for more dimensions.
    is_open: bool = False
    # A missing value stands for any shape.
    is_missing: bool = False


class Survey:
    """One walk over the data, which reads each distinct object once."""

    def __init__(self, data: object, options: Options, steps: Eager) -> None:
        self._options = options
        self._steps = steps
        self.dtypes: list[torch.dtype] = []
        self._dtypes_of_empty_rows: list[torch.dtype] = []
        self.devices: list[torch.device] = []  # of the tensor leaves
        self.has_symbols = False
        self.has_missing = False
        # Each entry keeps its source alive, so that no later object can take its id.
        self._done: dict[tuple[int, bool], tuple[object, Part]] = {}
        self._alignment = Alignment()
        part = self._visit(data, ())
        if len(part.shape) > MAX_DEPTH:  # a part that was seen before is not walked again
            refuse_nesting(data, False)
        self.data, self.shape = part.data, part.shape
        self.dtypes = self.dtypes or self._dtypes_of_empty_rows

    def _visit(self, x: object, ancestors: tuple[object, ...]) -> Part:
        if not self._steps.has_identities or type(x) in NUMBERS:
            return self._describe(x, ancestors)
        key = id(x), self._options.jagged and len(ancestors) == 1
        if key not in self._done:
            self._done[key] = x, self._describe(x, ancestors)
        return self._done[key][1]

    def _describe(self, x: Any, ancestors: tuple[object, ...]) -> Part:
        element = x
        if isinstance(x, (list, tuple)):
            element = list(x)
        elif not (x is None or type(x) in NUMBERS or isinstance(x, SYMBOLS)):
            element = self._steps.read(self._aligned(x, len(ancestors)), self._options)
        if isinstance(element, list):
            return self._describe_row(element, self._steps.descend(ancestors, x))
        if isinstance(element, (torch.Tensor, Constant)):
            self._note(element)
            return Part(element, tuple(element.shape), self._is_bare(element))
        if element is None or (self._options.nan_is_missing and element != element):
            return self._describe_missing(x, ancestors)
        self._alignment.check_unit(None)
        self._note_numbers([element], [type(element)])
        return Part(element, ())

    def _aligned(self, x: object, depth: int) -> object:
        """An array-like as a description that agrees with those before it. Else `x` itself."""
        if isinstance(x, (torch.Tensor, range)):
            self._alignment.check_unit(None)
            return x
        if not self._steps.has_identities:
            return x
        return aligned(x, self._alignment.at_depth(depth), self._options)

    def _note(self, leaf: torch.Tensor | Constant) -> None:
        is_ragged = self._options.pad is not None or self._options.jagged
        has_no_say = is_ragged and self._steps.is_empty(leaf.shape)
        _add(self._dtypes_of_empty_rows if has_no_say else self.dtypes, leaf.dtype)
        if isinstance(leaf, torch.Tensor):
            _add(self.devices, leaf.device)

    def _is_bare(self, leaf: torch.Tensor | Constant) -> bool:
        """Whether `leaf` is an empty vector, which like ``[]`` says nothing of further axes."""
        return len(leaf.shape) == 1 and self._steps.is_empty(leaf.shape)

    def _note_numbers(self, numbers: list[Any], classes: list[type]) -> None:
        for cls in classes:
            _add(self.dtypes, promotion.dtype_of_number(cls, self._options.real_dtype()))
        self.has_symbols = self.has_symbols or bool(self._steps.symbol_positions(numbers))

    def _describe_missing(self, x: object, ancestors: tuple[object, ...]) -> Part:
        value = self._options.fill_value
        if value is None:
            remedy = "Pass fill_value=, for example fill_value=0."
            raise Refusal(
                ValueError if isinstance(x, (float, complex)) else fill.NoneError,
                f"is {x}, and a tensor cannot hold a missing value. "
                + (remedy if "fill_value" in self._options.keywords else "Replace it first.")
                + self._options.keep_advice(),
            )
        if not isinstance(value, NUMBERS):  # data of its own, such as a row
            # It stands in for an item, so it is taken to be in the unit of the others.
            alignment, self._alignment = self._alignment, Alignment()
            part = self._visit(value, ancestors)
            self._alignment = alignment
            return part
        if self._options.jagged and len(ancestors) == 1:
            return Part([], (0,), True)  # as under a Pad, a missing row has no real element
        self.has_missing = True
        # A list has no dtype of its own, so the value takes part in promotion, as a NaN would.
        self._note_numbers([value], [type(value), *number_types([x])])
        return Part(None, (), is_missing=True)

    def _describe_row(self, items: list[Any], ancestors: tuple[object, ...]) -> Part:
        if not items:
            if self._options.pad is None and not self._options.jagged:
                _add(self.dtypes, self._options.real_dtype())
            return Part(items, (0,), True)
        classes = number_types(items)
        if classes and not (self._options.nan_is_missing and any(x != x for x in items)):
            self._alignment.check_unit(None)
            self._note_numbers(items, classes)
            return Part(items, (len(items),))
        if isinstance(items[0], torch.Tensor) and self._steps.are_alike_tensors(items):
            self._alignment.check_unit(None)
            self._note(items[0])
            return Part(Stack(items), (len(items), *items[0].shape))

        rows_may_differ = self._options.jagged and len(ancestors) == 1
        data: list[Any] = []
        common = Part(None, (), is_missing=True)
        for index, item in enumerate(items):
            try:
                part = self._visit(item, ancestors)
                common = self._merge(common, part, rows_may_differ)
            except Refusal as refusal:
                refusal.inside(index)
                raise
            data.append(part.data)
        if (
            self._options.pad is not None
            and common.shape[:1] == (0,)
            and any(row is None for row in data)
        ):
            common = Part(None, (1, *common.shape[1:]))  # or nothing would show a missing row
        return Part(data, (len(data), *common.shape), common.is_open or common.is_missing)

    def _merge(self, before: Part, part: Part, rows_may_differ: bool) -> Part:
        """What the earlier items of a row and one more have in common."""
        if before.is_missing or part.is_missing:
            return part if before.is_missing else before
        padded = self._options.pad is not None
        a, b = before.shape, part.shape
        if padded or rows_may_differ:
            if before.is_open and (padded or len(a) == 1):
                a = (*a, *b[len(a) :])
            if part.is_open and (padded or len(b) == 1):
                b = (*b, *a[len(b) :])
        if len(a) != len(b):
            remedy = "All items of a row need the same number of dimensions."
            raise _mismatch(before, part, remedy + self._options.keep_advice())
        is_open = before.is_open and part.is_open
        if padded:
            return Part(None, tuple(self._longer(m, n) for m, n in zip(a, b, strict=True)), is_open)
        if rows_may_differ and a[1:] != b[1:]:
            rows = "Jagged" if self._options.flat is None else "Flat"
            raise _mismatch(before, part, f"{rows} rows may differ in length only; pad= pads more.")
        if not rows_may_differ and a != b:
            raise _mismatch(before, part, self._options.ragged_advice())
        return Part(None, a, is_open)

    def _longer(self, m: int, n: int) -> int:
        # max() would tie the graph to which one is longer.
        return torch.sym_max(m, n) if self._steps.symbol_positions([m, n]) else max(m, n)


def _add(seen: list[Any], item: object) -> None:
    if item not in seen:
        seen.append(item)


def _mismatch(before: Part, part: Part, remedy: str) -> Refusal:
    found = f"has shape {part.shape}" if part.shape else "is a scalar"
    expected = f"have shape {before.shape}" if before.shape else "are scalars"
    return Refusal(ValueError, f"{found}, but the items before it {expected}. {remedy}")
