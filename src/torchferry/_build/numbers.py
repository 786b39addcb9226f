"""Python numbers, and the symbols that stand for them in a traced graph.

The functions on whole rows exist for speed. Dynamo takes a millisecond to follow one call.
"""

from collections.abc import Sequence
from typing import Any

import torch

NUMBERS: tuple[type, ...] = (bool, int, float, complex)
SYMBOLS = (torch.SymBool, torch.SymInt, torch.SymFloat)


def number_types(row: Sequence[Any]) -> list[type]:
    """The types in a row of nothing but numbers and symbols. Empty for any other row."""
    found = set(map(type, row))
    known: list[type] = [cls for cls in (*NUMBERS, *SYMBOLS) if cls in found]
    return known if len(known) == len(found) else []


def symbol_positions(row: Sequence[Any]) -> list[int]:
    """Where the symbols are in a row of numbers and symbols."""
    if not torch.compiler.is_dynamo_compiling():
        return [i for i, x in enumerate(row) if type(x) not in NUMBERS]
    # Dynamo passes symbols off as Python numbers.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return [i for i, x in enumerate(row) if type(x) is not complex and not has_static_value(x)]


def is_symbol(number: Any) -> bool:
    """Whether a number is a variable of the graph that is being traced."""
    return bool(symbol_positions([number]))
