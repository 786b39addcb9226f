"""The steps of a build that look at real objects and values.

`_compile.building` replaces them while Dynamo traces. All other code of this package runs either
way, and does not ask which.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry import _tree
from torchferry._build import elements, fields
from torchferry._build.elements import NUMBERS, Constant
from torchferry._compat import modes, registries
from torchferry._compat import tensors as compat_tensors
from torchferry._containers import Node
from torchferry._convert import tensor_casts
from torchferry._errors import Refusal
from torchferry._memory.batches import hand_over
from torchferry._native import core as native
from torchferry._readers import tensor_memory
from torchferry._rules import dtypes, fill, sharing, sizes, transforms
from torchferry._rules.layout import padding
from torchferry._rules.layout.flattening import Flattened
from torchferry._rules.layout.padding import Pad, Padded
from torchferry._rules.options import CPU, Options

_TENSORS = {torch.Tensor, torch.nn.Parameter}


class Eager:
    """The steps, as they run outside Dynamo."""

    # Whether objects have identities, so that one that appears twice can be visited once.
    has_identities = True

    def try_core(self, data: object, options: Options) -> torch.Tensor | Padded | None:
        """A CPU tensor from the C core, or None if that declines `data`.

        It is Padded, perhaps with no siblings, if the core has applied ``options.arrangement``.
        """
        if options.nan_is_missing:
            return None
        dtype = options.dtype or options.casts or None
        arrangement, widths = options.arrangement, None
        if arrangement is not None and not padding.is_along_first(arrangement):
            widths, arrangement = functools.partial(_padded_shape, arrangement), None
        elif options.device not in (None, CPU):
            arrangement = None
        pad, jagged, empty, real = options.pad, options.jagged, options.empty, options.real
        made = native.build(
            data,
            dtype=dtype,
            pad=pad,
            arrangement=arrangement,
            jagged=jagged,
            empty=empty,
            real=real,
            even=arrangement is not None and padding.needs_even_samples(arrangement),
            widths=widths,
        )
        if made is not NotImplemented:
            if options.flat is not None and made is not None and made.numel() == 0:
                return None  # Python gives a flat field with no elements its dtype
            return Padded(*made) if type(made) is tuple else made
        # The core has not looked at `data`: a mode is on, or it does not write this dtype.
        # For float8 it gives float32, which torch rounds from.
        is_float8 = (
            isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1
        )
        with transforms.suspended():
            written = torch.float32 if is_float8 else dtype
            made = native.build(
                data,
                dtype=written,
                pad=pad,
                jagged=jagged,
                empty=empty,
                real=real,
                declines_tensors=True,  # a mode must see each op on a tensor
            )
            if not isinstance(made, torch.Tensor):
                return None
            made = made.to(dtype) if is_float8 else made  # type: ignore[arg-type]
        # This is how torch.tensor shows a mode its result.
        return torch.ops.aten.lift_fresh(made) if modes.is_intercepted() else made

    def try_join(self, column: Sequence[object], options: Options) -> Flattened | None:
        """A flat field from the C core, or None if that declines `column`."""
        flat, dtype = options.flat, options.dtype or options.casts or None
        if flat is None or options.nan_is_missing:
            return None
        made = native.join_rows(column, axis=flat.axis, dtype=dtype, empty=options.empty)
        return None if made is None else Flattened(made[0], made[1], flat, made[2])

    def read(self, x: object, options: Options) -> object:
        return elements.read(x, options)

    def are_alike_tensors(self, row: list[Any]) -> bool:
        """Whether `row` can be stacked as it is, so that its items need no visit each."""
        if not set(map(type, row)) <= _TENSORS or any(t.is_nested or t.is_quantized for t in row):
            return False
        if len({(t.shape, t.dtype, t.device, t.layout) for t in row}) > 1 or modes.has_jit_tracer():
            return False
        return row[0].layout is torch.strided and tensor_memory.all_have_memory(row)

    def symbol_positions(self, row: Sequence[object]) -> list[int]:
        """Where the variables of a traced graph are, in a row of numbers and symbols."""
        return [i for i, x in enumerate(row) if type(x) not in NUMBERS]

    def is_symbol(self, number: object) -> bool:
        return bool(self.symbol_positions([number]))

    def is_empty(self, shape: Sequence[int]) -> bool:
        """Whether `shape` is known to have no elements."""
        return any(not self.is_symbol(size) and size == 0 for size in shape)

    def descend(self, ancestors: tuple[object, ...], container: object) -> tuple[object, ...]:
        return _tree.descend(ancestors, container)

    def check_size(self, shape: Sequence[int], itemsize: int) -> None:
        sizes.check_size(shape, itemsize)

    def holds(self, dtype: torch.dtype, value: object) -> bool:
        return fill.holds(dtype, value)

    def default_device(self) -> torch.device:
        return torch.get_default_device() if modes.has_function_modes() else CPU

    def numbers(self, numbers: list[Any], dtype: torch.dtype) -> torch.Tensor:
        """A CPU tensor of numbers that `dtype` is known to hold."""
        made = self.try_core(numbers, Options("", dtype=dtype))
        return made if isinstance(made, torch.Tensor) else numbers_by_torch(numbers, dtype)

    def constant(self, constant: Constant, dtype: torch.dtype, is_kept: bool) -> torch.Tensor:
        """A CPU tensor for `constant`. Unless it `is_kept`, it may be a view, only to be read."""
        held = dtypes.holder(dtype)
        array = constant.array
        if not (is_kept or array is None or array.dtype != held or modes.is_intercepted()):
            holdable = sharing.holdable(array)
            if not isinstance(holdable, str):
                return sharing.borrow(holdable).to(dtype)
        return dtypes.view_as_tensor(constant.write(held)).to(dtype)

    def move(self, tensor: torch.Tensor, options: Options, copy: bool = False) -> torch.Tensor:
        """`tensor` in the dtype and on the device of `options`."""
        dtype = options.tensor_dtype(tensor.dtype)
        given = tensor
        if options.nan_is_missing:
            tensor = tensor_casts.without_nan(tensor, dtype, options)
        tensor = tensor_casts.move(tensor, options.device, dtype, options)
        return tensor_memory.copy_as(tensor, dtype) if copy and tensor is given else tensor

    def promote(self, tensor: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
        return tensor_casts.promote(tensor, dtype, options)

    def jagged_constructor(self) -> Callable[..., torch.Tensor]:
        return compat_tensors.jagged_constructor()

    def split(self, column: Sequence[object], options: Options) -> Node | None:
        """The node of the first sample, with a column for each child. None for leaves."""
        return fields.split_quickly(column) or fields.split(column, options, fields.open_sample)

    def collate_functions(self) -> list[tuple[type, Callable[[Sequence[object]], object]]]:
        return registries.collate_functions()

    def allocator(self) -> Callable[..., torch.Tensor] | None:
        return hand_over.allocator()


def _padded_shape(pad: Pad, least: tuple[int, ...]) -> Sequence[int]:
    try:
        return padding.shape_for(pad, least)
    except Refusal:  # which is raised again once the elements are known to be sound
        return least


def numbers_by_torch(numbers: list[Any], dtype: torch.dtype) -> torch.Tensor:
    """As `Eager.numbers`, without the C core."""
    if dtypes.number_kind(dtype) == "i" and float in elements.number_types(numbers):
        numbers = [int(x) for x in numbers]  # torch 2.13 refuses some that fit once truncated
    return torch.tensor(numbers, dtype=dtype, device="cpu")


EAGER = Eager()
