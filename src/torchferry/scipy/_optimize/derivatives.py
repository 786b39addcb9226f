"""Jacobians and Hessians, from the autograd graph of one forward pass."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from torchferry._rules import vmap
from torchferry.scipy._optimize.packing import Packing, Vector

# A batched backward pass holds every intermediate gradient once per row.
_ROWS_PER_PASS = 32

_Grads = Sequence[torch.Tensor | None]
_Join = Callable[[_Grads, int | None], torch.Tensor]


def gradient(output: torch.Tensor, leaves: Sequence[torch.Tensor], packing: Packing) -> Vector:
    """The gradient of a scalar. This frees the graph."""
    return packing.ravel(_pull_back(output, leaves))


def jacobian(output: torch.Tensor, leaves: Sequence[torch.Tensor], packing: Packing) -> Vector:
    """The Jacobian of a vector, with one pass per row or per column, whichever are fewer."""
    if len(output) > packing.size:
        matrix = _by_columns(output, leaves, packing)
        if matrix is not None:
            return matrix
    # This refuses an output that is cut off from every leaf, whose rows would all be zero.
    _pull_back(output, leaves, torch.ones_like(output), retain_graph=True)
    return by_rows(output, leaves, packing.join, packing.size)


def differentiable_gradient(
    output: torch.Tensor, leaves: Sequence[torch.Tensor], packing: Packing, weights: Vector
) -> torch.Tensor:
    """The gradient of the weighted sum of `output`, with a graph of its own."""
    seed = torch.from_numpy(weights).to(output).view_as(output).requires_grad_()
    cuts: list[bool] = []

    def watch(results: _Grads, cotangents: _Grads) -> None:
        # A backward is linear in its cotangents. If its result ignores them, it left autograd.
        if any(c is not None and c.requires_grad for c in cotangents):
            cuts.extend(_is_cut_off(result) for result in results if result is not None)

    hooks = [node.register_hook(watch) for node in _custom_nodes(output)]
    try:
        result = packing.join(_pull_back(output, leaves, seed, create_graph=True))
    finally:
        for hook in hooks:
            hook.remove()
    if any(cuts):
        raise RuntimeError(
            "fn has no second derivative: it uses an autograd.Function whose backward is not "
            "differentiable. Wrap that step in torchferry.numpy_op, or use a first-order method."
        )
    return result


def hessian(slope: torch.Tensor, leaves: Sequence[torch.Tensor], packing: Packing) -> Vector:
    """The Jacobian of a `differentiable_gradient`."""
    return by_rows(slope, leaves, packing.join, packing.size)


def hessian_product(
    slope: torch.Tensor, leaves: Sequence[torch.Tensor], packing: Packing, direction: Vector
) -> Vector:
    """The derivative of a `differentiable_gradient` along `direction`."""
    if not slope.requires_grad:
        return np.zeros(packing.size)
    seed = torch.from_numpy(direction)
    grads = torch.autograd.grad(slope, leaves, seed, retain_graph=True, allow_unused=True)
    return packing.ravel(grads)


def _pull_back(
    output: torch.Tensor,
    leaves: Sequence[torch.Tensor],
    seed: torch.Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> _Grads:
    if output.requires_grad:
        grads = torch.autograd.grad(
            output, leaves, seed, retain_graph, create_graph, allow_unused=True
        )
        for grad in grads:
            if grad is not None:
                return grads
    raise ValueError(
        "the result of fn does not depend on the parameters in x0, as far as autograd can see. "
        "Compute it from fn's argument, without .item(), .detach(), no_grad or torch.tensor. "
        "Wrap NumPy code in torchferry.numpy_op, or choose a method that needs no derivatives."
    )


def by_rows(
    output: torch.Tensor, inputs: Sequence[torch.Tensor], join: _Join, width: int
) -> Vector:
    """The Jacobian of a vector in reverse mode. `join` flattens the gradients of `inputs`."""
    matrix = np.zeros((len(output), width))
    if not output.requires_grad:
        return matrix

    def rows(values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        (seeds,) = values
        batched = seeds.ndim == 2
        grads = torch.autograd.grad(
            output, inputs, seeds, retain_graph=True, allow_unused=True, is_grads_batched=batched
        )
        return [join(grads, len(seeds) if batched else None)]

    for start in range(0, len(output), _ROWS_PER_PASS):
        block = matrix[start : start + _ROWS_PER_PASS]
        seeds = output.new_zeros(len(block), len(output))
        seeds.diagonal(start).fill_(1)
        # Autograd batches by itself. torch.vmap would warn of each backward that has no rule.
        (found,) = vmap.vectorised_or_looped(
            rows, [True], [seeds], vectorise=lambda _, __, values: rows(values)
        )
        block[:] = found.numpy()
    return matrix


def _by_columns(
    output: torch.Tensor, leaves: Sequence[torch.Tensor], packing: Packing
) -> Vector | None:
    """The Jacobian J in forward mode, or None where the graph does not allow it.

    The backward pass maps a seed u to J^T u, so its own derivative by u pushes tangents forward.
    Unlike dual numbers, that needs no further call of the function and no forward-mode rules.
    """
    noise = np.random.default_rng(0).uniform(1, 2, len(output))
    seed = torch.from_numpy(noise).to(output).requires_grad_()
    try:
        pulled = packing.join(_pull_back(output, leaves, seed, create_graph=True))
        transposed = by_rows(pulled, [seed], Packing([seed]).join, len(output))
    except RuntimeError:  # some backward has no derivative
        return None
    # A backward that leaves autograd, as one written in NumPy does, drops its share silently.
    tolerance = 64 * max(packing.epsilon, torch.finfo(output.dtype).eps, 1e-12)
    error = np.abs(transposed @ noise - pulled.detach().numpy())
    if np.all(error <= tolerance * (np.abs(transposed) @ noise)):
        return np.ascontiguousarray(transposed.T)
    return None


def _nodes(tensor: torch.Tensor) -> set[torch.autograd.graph.Node]:
    pending, seen = [tensor.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return seen


def _custom_nodes(tensor: torch.Tensor) -> list[torch.autograd.graph.Node]:
    """The nodes of autograd.Functions in the graph of `tensor`."""
    return [n for n in _nodes(tensor) if isinstance(n, torch.autograd.function.FunctionCtx)]


def other_leaves(output: torch.Tensor, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The leaves of the graph of `output` that are not among `leaves`."""
    own = set(map(id, leaves))
    found = [node.variable for node in _nodes(output) if node.name().endswith("AccumulateGrad")]  # type: ignore[attr-defined]
    return [leaf for leaf in found if id(leaf) not in own]


def _is_cut_off(gradient: torch.Tensor) -> bool:
    if gradient.grad_fn is None:
        return not gradient.requires_grad and bool(gradient.any())
    # The mark of once_differentiable. It would raise, but autograd.grad never gets to it.
    return gradient.grad_fn.name().endswith("::Error")


def has_second_derivative(attempt: Callable[[], object]) -> bool:
    """Whether autograd can carry out `attempt`. It cannot through compiled code, for one."""
    try:
        attempt()
    except RuntimeError:
        return False
    return True
