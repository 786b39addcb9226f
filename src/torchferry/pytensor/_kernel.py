"""Holding a kernel to the types that its node declares."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry import _errors
from torchferry.pytensor import _values
from torchferry.pytensor._registry import Kernel


def as_step_function(
    kernel: Kernel, node: Any, *, check_ndim: bool = True
) -> Callable[..., Sequence[Any]]:
    """`kernel.run`, made to return one value of the declared type for each output."""
    run = kernel.run
    declared = [
        (_values.dtype_of(out), out.type.ndim) if _values.is_dense(out) else None
        for out in node.outputs
    ]

    def conform(result: Any, expected: tuple[torch.dtype, int] | None) -> Any:
        if expected is None:
            return result
        dtype, ndim = expected
        if isinstance(result, torch.Tensor) and (result.ndim == ndim or not check_ndim):
            return _values.cast(result, dtype)
        found = f"{result.ndim}-D" if isinstance(result, torch.Tensor) else "of type"
        raise TypeError(
            f"torchferry.pytensor: the lowering of {node.op} must return a {ndim}-D tensor, "
            f"but its result is {found} {_errors.type_name(result)}."
        )

    def step(*values: Any) -> list[Any]:
        results = run(*values)
        if not isinstance(results, (list, tuple)) or declared == [None]:
            results = (results,)
        if len(results) != len(declared):
            raise TypeError(
                f"torchferry.pytensor: the lowering of {node.op} must return {len(declared)} "
                f"results, but returned {len(results)}."
            )
        return list(map(conform, results, declared))

    return step
