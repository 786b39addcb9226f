"""Arranging a graph for the loops that Inductor writes for the CPU.

It vectorises the last axis, but models have rows of a few categories or components. So work on
such a tall tensor is done on its transpose. It also repeats an expression wherever that is used,
so the results of costly functions are stored.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from torchferry.pytensor._inductor import series
from torchferry.pytensor._inductor.buffers import stored

aten = torch.ops.aten

# An axis shorter than this leaves much of its work to the scalar end of a vector loop.
_SHORT_AXIS = 32
# Larger tensors are read from main memory, where the order in which they are stored matters more.
CACHED_SIZE = 2**17
_MOST_COPIED_BYTES = 2**28

_COSTLY = {
    *(aten.acos, aten.asin, aten.atan, aten.atan2, aten.cos, aten.cosh, aten.sin, aten.sinh),
    *(aten.digamma, aten.erf, aten.erfc, aten.erfinv, aten.lgamma, aten.special_erfcx),
    *(aten.exp, aten.log, aten.log1p, aten.sigmoid, aten.tan, aten.tanh),
    aten.pow.Tensor_Tensor,
}
_CONVERT = torch.ops.prims.convert_element_type.default
_REDUCTIONS = (aten.sum.dim_IntList, aten.amax.default, aten.amin.default)


def long_axis(shape: Sequence[int]) -> int | None:
    """The axis that should be the innermost in place of a short one, if there is one."""
    last = next((size for size in reversed(shape) if size != 1), 1)
    if last >= _SHORT_AXIS or not 0 < torch.Size(shape).numel() <= CACHED_SIZE:
        return None
    longest = max(shape, default=0)
    return list(shape).index(longest) if longest >= max(16, 2 * last) else None


class Arranged(torch.fx.Interpreter):
    """Runs a graph with its tall tensors transposed. Its `constants` are the last inputs."""

    def __init__(self, module: torch.fx.GraphModule, constants: Sequence[torch.Tensor]) -> None:
        super().__init__(module)
        # These ops read memory in the layout that they were traced with.
        self._may_transpose = not any("as_strided" in str(n.target) for n in module.graph.nodes)
        self._copies: dict[Hashable, torch.Tensor] = {}
        inputs = module.graph.find_nodes(op="placeholder")
        pairs = zip(inputs[len(inputs) - len(constants) :], constants, strict=True)
        self.constants = [self._arranged_constant(node, x) for node, x in pairs]

    def _arranged_constant(self, node: torch.fx.Node, x: torch.Tensor) -> torch.Tensor:
        if not (self._may_transpose and node.users) or x.ndim < 2 or 0 in x.stride():
            return x
        if x.ndim == 2 and len(x) < x.shape[1]:
            # PyTensor folds the transpose of a constant into a view. They share one copy.
            return self._arranged_constant(node, x.T).T
        axis = long_axis(x.shape)
        # BLAS multiplies a tall matrix by a vector up to three times as fast by columns.
        is_design = all(user.target is aten.mm.default for user in node.users)
        if is_design and len(x) >= 2 * x.shape[1] and x.nbytes <= _MOST_COPIED_BYTES:
            axis = 0
        if axis is None:
            return x
        if (key := (x.data_ptr(), x.dtype, x.shape, x.stride())) not in self._copies:
            self._copies[key] = x.movedim(axis, -1).contiguous().movedim(-1, axis)
        return self._copies[key]

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in (aten.view.default, aten._unsafe_view.default):
            return args[0].reshape(args[1])
        if target is _CONVERT and args[0].dtype is torch.bool and args[1].is_floating_point:
            # A blend is quicker than Inductor's conversion of a vector of bool.
            one, zero = (args[0].new_full((), number, dtype=args[1]) for number in (1, 0))
            return self._pointwise(aten.where.self, (args[0], one, zero), {})
        is_pointwise = torch.Tag.pointwise in getattr(target, "tags", ())
        if is_pointwise and target is not aten.clone.default:
            return self._pointwise(target, args, kwargs)
        if target is aten.cat.default:
            return self._cat(*args, **kwargs)
        if target in _REDUCTIONS and len(args) > 1 and args[1]:
            return self._reduce(target, *args, **kwargs)
        return target(*args, **kwargs)

    def _axis(self, shape: Sequence[int]) -> int | None:
        return long_axis(shape) if self._may_transpose else None

    def _pointwise(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        shape = torch.broadcast_shapes(*[x.shape for x in args if isinstance(x, torch.Tensor)])
        axis = self._axis(shape)

        def moved(x: Any) -> Any:
            if axis is None or not isinstance(x, torch.Tensor) or x.ndim == 0:
                return x
            return x[(None,) * (len(shape) - x.ndim)].movedim(axis, -1)

        if not isinstance(result := series.replaced(op)(*map(moved, args), **kwargs), torch.Tensor):
            return op(*args, **kwargs)
        if op in _COSTLY or op.overloadpacket in _COSTLY:
            result = stored(result)
        return result if axis is None else result.movedim(-1, axis)

    def _cat(self, parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        whole = torch.cat(list(parts), dim)
        axis = self._axis(whole.shape)
        if axis is None or any(part.ndim != whole.ndim for part in parts):
            return whole
        moved = [part.movedim(axis, -1) for part in parts]
        return torch.cat(moved, _after_move(dim, axis, whole.ndim)).movedim(-1, axis)

    def _reduce(
        self, op: Any, x: torch.Tensor, dims: Sequence[int], keepdim: bool = False, **kwargs: Any
    ) -> Any:
        axis = self._axis(x.shape)
        if axis is None:
            return op(x, dims, keepdim, **kwargs)
        moved = [_after_move(dim, axis, x.ndim) for dim in dims]
        result = op(x.movedim(axis, -1), moved, True, **kwargs).movedim(-1, axis)
        return result if keepdim else result.squeeze(tuple(dims))


def _after_move(dim: int, axis: int, ndim: int) -> int:
    """Where `dim` is once `axis` has been moved to the end."""
    dim %= ndim
    return ndim - 1 if dim == axis else dim - (dim > axis)
