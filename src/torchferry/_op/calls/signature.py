"""Generalised ufunc signatures, such as ``(n,n),(n)->(n)``."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchferry._compat import dispatcher

# Sizes are symbolic while a graph is traced.
Shape = tuple[Any, ...]
Core = tuple[str, ...]

_DIMENSION = r"(?:[A-Za-z_]\w*|[0-9]+)"
_CORE = rf"\((?:{_DIMENSION}(?:,{_DIMENSION})*,?)?\)"
_SIDE = rf"{_CORE}(?:,{_CORE})*"


class Signature(NamedTuple):
    """The core dimensions of each input and each output. Digits are fixed sizes."""

    inputs: tuple[Core, ...]
    outputs: tuple[Core, ...]

    def __str__(self) -> str:
        return "->".join(",".join(f"({','.join(core)})" for core in side) for side in self)

    def loop_shapes(self, name: str, shapes: Sequence[Shape]) -> list[Shape]:
        """What each input has ahead of its core dimensions."""
        for position, (shape, core) in enumerate(zip(shapes, self.inputs, strict=True)):
            if len(shape) < len(core):
                raise ValueError(
                    f"{name}: argument {position} has shape {tuple(shape)}, but the signature "
                    f"{self} needs at least {len(core)} dimensions there."
                )
        return [s[: len(s) - len(core)] for s, core in zip(shapes, self.inputs, strict=True)]

    def output_shapes(self, name: str, shapes: Sequence[Shape]) -> list[Shape]:
        """The core shape of each output."""
        sizes: dict[str, Any] = {}
        for position, (shape, core) in enumerate(zip(shapes, self.inputs, strict=True)):
            for dimension, size in zip(core, shape[len(shape) - len(core) :], strict=True):
                known = int(dimension) if dimension.isdigit() else sizes.setdefault(dimension, size)
                message = (
                    f"{name}: argument {position} has shape {tuple(shape)}, but the signature "
                    f"{self} needs size {known} for its dimension '{dimension}'."
                )
                if isinstance(size, torch.SymInt) or isinstance(known, torch.SymInt):
                    dispatcher.require_equal_sizes(size, known, message)
                elif size != known:
                    raise ValueError(message)
        return [tuple(int(d) if d.isdigit() else sizes[d] for d in core) for core in self.outputs]


def parse(text: str) -> Signature:
    compact = "".join(text.split()) if isinstance(text, str) else ""
    if not re.fullmatch(f"{_SIDE}->{_SIDE}", compact):
        raise ValueError(
            f"numpy_op: signature={text!r} is not a gufunc signature such as '(),()->()' or "
            "'(n,n),(n)->(n)'. For shapes that one cannot express, pass out= instead."
        )
    inputs, outputs = (
        tuple(tuple(re.findall(r"\w+", core)) for core in re.findall(_CORE, side))
        for side in compact.split("->")
    )
    known = {dimension for core in inputs for dimension in core}
    for dimension in (d for core in outputs for d in core):
        if not dimension.isdigit() and dimension not in known:
            raise ValueError(
                f"numpy_op: no input of signature={text!r} gives the size of '{dimension}'. "
                "Pass out= instead, which can compute a size or leave it to the data."
            )
    return Signature(inputs, outputs)


def broadcast(name: str, shapes: Sequence[Shape]) -> Shape:
    symbolic = any(isinstance(size, torch.SymInt) for shape in shapes for size in shape)
    try:
        return tuple(torch.broadcast_shapes(*shapes)) if symbolic else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(
            f"{name}: the leading dimensions of the arguments do not broadcast: {listed}."
        ) from None
