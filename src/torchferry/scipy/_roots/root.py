"""root: a system of nonlinear equations, differentiated implicitly."""

from collections.abc import Callable
from typing import Any

import torch

from torchferry import _tree
from torchferry._api import tensor, to_torch
from torchferry._compat import modes
from torchferry._errors import Refusal, a_type, format_path
from torchferry.scipy._implicit.solution import solution
from torchferry.scipy._implicit.unknowns import Unknowns
from torchferry.scipy._optimize.checks import check_precision
from torchferry.scipy._optimize.variables import checked_variable
from torchferry.scipy._parametrised import refuse_tracing
from torchferry.scipy._roots.system import System


def root(
    fn: Callable[..., Any], x0: Any, args: Any = (), *, batch_dims: int = 0, **scipy_options: Any
) -> Any:
    """Solve ``fn(x, *args) == 0``, and return `x` with its derivatives.

    The derivatives come from the implicit function theorem, to any order, so they cost a dense
    Jacobian and a linear solve however many iterations the solve took. `torch.vmap` solves its
    problems together.

    Parameters
    ----------
    fn : callable
        A torch function that returns as many values as `x` has. The backward pass calls it again.
    x0 : Tensor or structure of tensors
        The start.
    args : tuple, optional
        Further arguments. `x` is differentiable by the tensors in them, and by those that `fn`
        reads from elsewhere, such as the parameters of a module.
    batch_dims : int, optional
        How many leading axes of `x0`, and of the result of `fn`, are independent problems. `fn`
        gets the whole batch.
    **scipy_options
        By default Newton's method runs first, and `scipy.optimize.root` gets the problems that it
        leaves. With `method`, `options` or `callback`, SciPy gets each problem, as flat arrays.
        `tol` goes to SciPy too. `jac` is a torch function like `fn`, and by default comes from
        autograd.

    Returns
    -------
    Tensor or structure of tensors
        The root, with the structure, dtypes and device of `x0`.

    Raises
    ------
    RuntimeError
        If the solver does not find a root. In a batch, the error names the problem.

    Examples
    --------
    >>> import torch
    >>> from torchferry.scipy import root
    >>> def cube_root(a):
    ...     return root(lambda x, a: x**3 - a, torch.tensor(1.0), args=(a,))
    >>> torch.vmap(torch.func.grad_and_value(cube_root))(torch.tensor([1.0, 8.0]))
    (tensor([0.3333, 0.0833]), tensor([1., 2.]))
    """
    if torch.compiler.is_dynamo_compiling() or modes.is_dynamo_waiting():
        return torch.compiler.disable(root)(fn, x0, args, batch_dims=batch_dims, **scipy_options)
    refuse_tracing("root")
    if not callable(fn):
        raise TypeError(f"root: fn must be callable, but is {a_type(fn)}.")
    if unknown := scipy_options.keys() - {"method", "jac", "tol", "callback", "options"}:
        raise TypeError(
            f"root got the unexpected keyword {min(unknown)!r}. "
            'Options of a method go in options=, such as options={"maxfev": 100}.'
        )
    if not (scipy_options.get("jac") is None or callable(scipy_options["jac"])):
        raise TypeError("root: jac must be callable. Leave it out to get the exact Jacobian.")
    if type(batch_dims) is not int or batch_dims < 0:
        raise ValueError(f"root: batch_dims={batch_dims!r} must be an integer of 0 or more.")
    unknowns = Unknowns(_as_tensors(x0, batch_dims), batch_dims)
    return solution(
        System(fn, unknowns, args if isinstance(args, tuple) else (args,), scipy_options)
    )


def _as_tensors(x0: object, batch_dims: int) -> object:
    try:
        leaves = _tree.flatten(x0).leaves
    except Refusal as refusal:
        raise refusal.error("root", "x0") from None
    if all(isinstance(leaf, (int, float)) for leaf in leaves):
        x0 = tensor(x0, dtype=torch.float64)
    flat = _tree.flatten(to_torch(x0))
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        place = f"root: x0{format_path(path)}"
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"{place} is {a_type(leaf)}, not a tensor. Pass constants through args=."
            )
        check_precision(place, checked_variable(place, leaf))
        if leaf.ndim < batch_dims or leaf.shape[:batch_dims] != flat.leaves[0].shape[:batch_dims]:
            raise ValueError(
                f"{place} has shape {tuple(leaf.shape)}, but with batch_dims={batch_dims} every "
                "tensor of x0 must start with that many axes, of the same lengths."
            )
    if not any(leaf.shape[batch_dims:].numel() for leaf in flat.leaves):
        raise ValueError("root: x0 is empty. Pass a start with one entry for each unknown.")
    return flat.unflatten(flat.leaves)
