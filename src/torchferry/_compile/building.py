"""tensor and collate for callers under torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from torchferry._build import elements, fields
from torchferry._build.eager import EAGER, Eager, numbers_by_torch
from torchferry._compat import dynamo
from torchferry._compile import inputs
from torchferry._containers import Node
from torchferry._convert import tensor_casts
from torchferry._rules import fill
from torchferry._rules.layout import stacking
from torchferry._rules.options import Options

_Result = TypeVar("_Result")

# Dynamo spends many Python frames on each of ours, so deeper data is built outside the graph.
_MAX_LEVELS = 12

torch.compiler.assume_constant_result(stacking.dtype_of)  # NumPy works it out


def call(
    build: Callable[[Any, dict[str, Any], Eager], _Result],
    name: str,
    data: object,
    arguments: dict[str, Any],
) -> _Result:
    """``build(data, arguments, steps)`` for the function `name`, within the graph if it can be."""
    if torch.compiler.is_dynamo_compiling():
        traced = inputs.map_tensors(_as_it_is, data, Options(name), _MAX_LEVELS)
        known = inputs.with_torch_dtypes(arguments)
        reason = (
            f"{name}: a graph can hold only numbers, tensors and plain arrays, in at most "
            f"{_MAX_LEVELS} levels of dicts, lists, tuples and dataclasses. "
            "Convert this input before the compiled code."
        )
        if not isinstance(arguments.get("categories", ""), str):
            reason = f"{name}: a graph cannot look up listed categories. Call it before the graph."
        elif known is not None and not isinstance(traced, inputs.NoGraph):
            try:
                return build(traced, known, _Traced())
            except (OverflowError, TypeError, ValueError) as error:
                reason = error.args[0]  # the ordinary code then raises it, or finds a way
        dynamo.break_graph(reason)
    hidden: Callable[..., _Result] = torch.compiler.disable(build)
    return hidden(data, arguments, EAGER)


def _as_it_is(tensor: torch.Tensor, options: Options, was_array: bool) -> torch.Tensor:
    return tensor  # a build only reads it


class _Traced(Eager):
    """The steps of a build on data that `inputs.map_tensors` has accepted."""

    has_identities = False

    def try_core(self, data: object, options: Options) -> None:
        return None

    def try_join(self, column: Sequence[object], options: Options) -> None:
        return None

    def read(self, x: object, options: Options) -> object:
        if isinstance(x, torch.Tensor):
            return list(x.unbind()) if x.is_nested else x.to_dense() if x.is_sparse else x
        if isinstance(x, range):
            return list(x)
        raise elements.not_numeric(x, options)

    def are_alike_tensors(self, row: list[Any]) -> bool:
        return False

    def symbol_positions(self, row: Sequence[Any]) -> list[int]:
        # Dynamo passes symbols off as Python numbers.
        return [i for i, x in enumerate(row) if type(x) is not complex and not has_static_value(x)]

    def descend(self, ancestors: tuple[object, ...], container: object) -> tuple[object, ...]:
        return (*ancestors, None)  # the data has been copied to a fixed depth, so it has no cycle

    def check_size(self, shape: Sequence[int], itemsize: int) -> None:
        pass

    def holds(self, dtype: torch.dtype, value: object) -> bool:
        return bool(_holds(dtype, value))

    def default_device(self) -> torch.device:
        return torch.empty(0).device  # Dynamo (torch 2.13) cannot trace get_default_device

    def numbers(self, numbers: list[Any], dtype: torch.dtype) -> torch.Tensor:
        return numbers_by_torch(numbers, dtype)

    def move(self, tensor: torch.Tensor, options: Options, copy: bool = False) -> torch.Tensor:
        result = tensor_casts.move_in_graph(tensor, options.tensor_dtype(tensor.dtype), options)
        return tensor.clone() if copy and result is tensor else result

    def promote(self, tensor: torch.Tensor, dtype: torch.dtype, options: Options) -> torch.Tensor:
        return tensor_casts.promote_in_graph(tensor, dtype, options)

    def jagged_constructor(self) -> Callable[..., torch.Tensor]:
        return torch.nested.nested_tensor_from_jagged

    def split(self, column: Sequence[object], options: Options) -> Node | None:
        return fields.split(column, options, lambda x: fields.open_sample(x, inputs.open_node))

    def collate_functions(self) -> list[Any]:
        return []

    def allocator(self) -> None:
        return None


@torch.compiler.assume_constant_result
def _holds(dtype: torch.dtype, value: object) -> bool:
    return fill.holds(dtype, value)
