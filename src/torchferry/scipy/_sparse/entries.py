"""The entries of a sparse matrix as dense tensors, with derivatives of every order.

torch differentiates ``.values()`` and its sparse constructors only once. A second derivative
through them is zero, with no error.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd.graph import Node

from torchferry._compat import modes, sparse, wrappers

_SEEN = "torchferry.spsolve"


def entries(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and indices of `matrix`, without repeats."""
    # torch.func cannot wrap a compressed matrix, and need not wrap one that it does not track.
    is_outside = modes.has_transforms() and wrappers.unwrap_once(matrix) is matrix
    with wrappers.lifted_from(1) if is_outside else contextlib.nullcontext():
        level = matrix
        while True:
            _repair_constructors(level.grad_fn)
            if level is (level := wrappers.unwrap_once(level)):
                break
        values, indices = _gather(matrix, None)
    if matrix.layout == torch.sparse_csc and matrix.is_leaf and values.grad_fn:
        _repair_accumulation(matrix, values.grad_fn.next_functions[0][0])
    return values, indices


def _repair_accumulation(leaf: torch.Tensor, accumulator: Any) -> None:
    """Add gradients to ``leaf.grad`` in place of torch, which (2.13 at least) fails for CSC."""
    if _SEEN in accumulator.metadata:
        return
    accumulator.metadata[_SEEN] = True

    def accumulate(grads: Sequence[torch.Tensor | None]) -> tuple[None] | None:
        total = grads[0]
        if total is None or total.layout != torch.sparse_csc:
            return None
        if leaf.grad is not None:
            total = (leaf.grad.to_sparse_coo() + total.to_sparse_coo()).to_sparse_csc()
        leaf.grad = total
        return (None,)

    accumulator.register_prehook(accumulate)


def _repair_constructors(start: Node | None) -> None:
    """Make the backward pass of each sparse constructor behind `start` differentiable."""
    pending: list[Any] = [start]  # torch declares Node.metadata as a method, which it is not
    while pending:
        node = pending.pop()
        if node is None or _SEEN in node.metadata:
            continue
        node.metadata[_SEEN] = True
        indices = sparse.constructor_indices(node)
        if indices is None:
            pending += [parent for parent, _ in node.next_functions]
        else:
            node.register_hook(_Regather(indices))


class _Regather:
    def __init__(self, indices: torch.Tensor) -> None:
        self._indices = indices

    def __call__(
        self, results: Sequence[torch.Tensor | None], grads: Sequence[torch.Tensor | None]
    ) -> tuple[torch.Tensor] | None:
        if not torch.is_grad_enabled() or results[0] is None or grads[0] is None:
            return None
        return (_gather(grads[0], self._indices)[0],)


def _refuse_vmap(*_: object) -> NoReturn:
    raise RuntimeError(
        "spsolve: torch.vmap cannot batch a sparse tensor or its gradient. Pass a as "
        "(values, (rows, columns))."
    )


# The two functions are linear, and each is the transpose of the other. torch's type for `ctx`
# lacks most of its attributes.


class _Gather(torch.autograd.Function):
    """The entries of a matrix at `indices`, or else all that it stores, and their indices."""

    vmap = staticmethod(_refuse_vmap)

    @staticmethod
    def forward(
        matrix: torch.Tensor, indices: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        stored = matrix.to_sparse_coo().coalesce()
        if indices is None:
            return stored.values().clone(), stored.indices().clone()
        # The last key is past the end, and stands for every entry that is not stored.
        width, values = matrix.shape[1], stored.values()
        keys, wanted = (i[0] * width + i[1] for i in (stored.indices(), indices))
        keys = torch.cat([keys, keys.new_full([1], matrix.numel())])
        at = torch.searchsorted(keys, wanted)
        padded = torch.cat([values, values.new_zeros(1)])
        return torch.where(keys[at] == wanted, padded[at], 0), indices.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.save_for_backward(output[1])
        ctx.form = inputs[0].shape, inputs[0].layout, inputs[1] is None
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _scatter(grads[0], *ctx.saved_tensors, *ctx.form), None


class _Scatter(torch.autograd.Function):
    """A matrix with `values` at `indices`."""

    vmap = staticmethod(_refuse_vmap)

    @staticmethod
    def forward(
        values: torch.Tensor,
        indices: torch.Tensor,
        shape: torch.Size,
        layout: torch.layout,
        is_sorted: bool,
    ) -> torch.Tensor:
        matrix = torch.sparse_coo_tensor(
            indices, values.clone(), shape, is_coalesced=is_sorted, check_invariants=False
        ).coalesce()
        return matrix.to_dense() if layout == torch.strided else matrix.to_sparse(layout=layout)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _gather(grads[0], *ctx.saved_tensors)[0], None, None, None, None


_gather: Callable[..., tuple[torch.Tensor, torch.Tensor]] = _Gather.apply
_scatter: Callable[..., torch.Tensor] = _Scatter.apply
