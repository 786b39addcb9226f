"""root: a system of nonlinear equations, differentiated implicitly."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.optimize
import torch

from torchferry import _tree
from torchferry._api import tensor, to_numpy, to_torch
from torchferry._compat import modes
from torchferry._errors import a_type, format_path
from torchferry._op.api import numpy_op
from torchferry._op.debug import debug_callback
from torchferry.scipy import _checks, _closures
from torchferry.scipy._objective import Objective
from torchferry.scipy._packing import Vector, real_entries, widened
from torchferry.scipy._variables import checked_variable

# These take a Jacobian, and stop when their steps get short, whether at a root or not.
_MINPACK = ("hybr", "lm")
# How far from a root, relative to x, a result may be when SciPy reports success.
_PLAUSIBLE_STEP = 1e-2


def root(fn: Callable[..., Any], x0: Any, args: Any = (), **scipy_options: Any) -> Any:
    """Solve ``fn(x, *args) == 0`` with `scipy.optimize.root`, and return `x` with its derivatives.

    The derivatives come from the implicit function theorem, to any order, so they cost a dense
    Jacobian and a linear solve however many iterations SciPy took. `torch.vmap` solves the
    problems one by one.

    Parameters
    ----------
    fn : callable
        A torch function that returns as many values as `x` has. The backward pass calls it again.
    x0 : Tensor or structure of tensors
        The start.
    args : tuple, optional
        Further arguments. `x` is differentiable by the tensors in them, and by those that `fn`
        reads from elsewhere, such as the parameters of a module.
    **scipy_options
        `method`, `tol`, `options` and `callback` go to SciPy, which works on flat arrays. `jac`
        is a torch function like `fn`, and by default comes from autograd.

    Returns
    -------
    Tensor or structure of tensors
        The root, with the structure, dtypes and device of `x0`.

    Raises
    ------
    RuntimeError
        If the solver does not find a root.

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
        return torch.compiler.disable(root)(fn, x0, args, **scipy_options)
    if modes.is_recording_graph():
        raise RuntimeError(
            "root cannot be exported or traced, since a graph cannot hold fn. Call it outside the "
            "graph, or use torch.compile, which leaves it out."
        )
    if not callable(fn):
        raise TypeError(f"root: fn must be callable, but is {a_type(fn)}.")
    if unknown := scipy_options.keys() - {"method", "jac", "tol", "callback", "options"}:
        raise TypeError(
            f"root got the unexpected keyword {min(unknown)!r}. "
            'Options of a method go in options=, such as options={"maxfev": 100}.'
        )
    if not (scipy_options.get("jac") is None or callable(scipy_options["jac"])):
        raise TypeError("root: jac must be callable. Leave it out to get the exact Jacobian.")
    system = _System(fn, x0, args if isinstance(args, tuple) else (args,), scipy_options)
    x = _solve(system.start, *system.parameters, system=system)
    system.fn = _closures.frozen(fn)
    return system.unflatten(x)


class _System:
    """The equations as a function of a real vector, and of every tensor that is tracked."""

    def __init__(
        self, fn: Callable[..., Any], x0: object, args: tuple[object, ...], options: dict[str, Any]
    ) -> None:
        self.fn, self._options = fn, options
        self._x0 = _tree.flatten(_as_tensors(x0))
        self._likes = [
            (checked_variable(f"root: x0{format_path(path)}", leaf).shape, leaf.dtype)
            for path, leaf in zip(self._x0.paths, self._x0.leaves, strict=True)
        ]
        self.start = torch.cat([real_entries(x.detach().reshape(-1)) for x in self._x0.leaves])
        self._args = _tree.flatten(args)
        given = {id(x): x for x in self._args.leaves if _closures.is_tracked(x)}
        self.parameters: list[torch.Tensor] = list(given.values())
        with _closures.Reading([self.start, *self.parameters]) as reading:
            values = _checks.as_output(fn(self.unflatten(self.start), *args))
        if values.numel() != len(self.start):
            raise ValueError(
                f"root: fn returned {values.numel()} real values, but x0 has {len(self.start)}. "
                "Return one for each, or give an Objective to scipy.optimize.least_squares."
            )
        self.parameters += reading.captured
        self._has_captures = bool(reading.captured)
        self._devices = [x.device for x in (self.start, *self.parameters)]
        self._epsilon = max(torch.finfo(d).eps for d in (values.dtype, *dict(self._likes).values()))
        self._needs_grad = torch.is_grad_enabled()
        self._largest_residual = 0.0

    def unflatten(self, x: torch.Tensor) -> Any:
        sizes = [shape.numel() * (2 if dtype.is_complex else 1) for shape, dtype in self._likes]
        leaves = []
        for part, (shape, dtype) in zip(x.split(sizes), self._likes, strict=True):
            part = torch.complex(part[::2], part[1::2]) if dtype.is_complex else part
            leaves.append(part.reshape(shape).to(dtype, copy=True))
        return self._x0.unflatten(leaves)

    def residual(self, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        return _checks.as_output(self._call(self.fn, x, parameters)).reshape(-1).to(x)

    def _call(
        self, fn: Callable[..., object], x: torch.Tensor, parameters: Sequence[torch.Tensor]
    ) -> object:
        new = {
            id(old): value.to(device)
            for old, value, device in zip(
                self.parameters, parameters, self._devices[1:], strict=True
            )
        }
        args = self._args.unflatten([new.get(id(leaf), leaf) for leaf in self._args.leaves])
        unknowns = self.unflatten(x.to(self._devices[0]))
        with _closures.Replacing(new) if self._has_captures else contextlib.nullcontext():
            return fn(unknowns, *args)

    def solve(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        start, *parameters = (to_torch(array, copy=True) for array in arrays)
        objective = Objective(self.residual, start, args=tuple(parameters))
        options = {"method": "hybr", **self._options}
        given = options.pop("jac", None)

        def jacobian(x: Vector) -> Vector:
            if given is None:
                return objective.jac(x)
            matrix = self._call(given, objective.unravel(x), parameters)
            return np.asarray(widened(matrix), np.float64).reshape(len(x), len(x))

        is_minpack = str(options["method"]).lower() in _MINPACK
        result = scipy.optimize.root(
            objective.fun, objective.x0, jac=jacobian if is_minpack else None, **options
        )
        x, message = result.x, " ".join(str(result.message).split())
        values = objective.fun(x)
        scale = max(abs(x).max(), min(abs(objective.x0).max(), 1))
        plausible = max(_PLAUSIBLE_STEP, options.get("tol") or 0)
        if is_minpack:
            step = self._newton_step(values, jacobian(x))
            # SciPy calls it a failure if the dtype has too few digits for its tolerance.
            is_root = abs(step).max() <= scale * (
                plausible if result.success else self._epsilon**0.5
            )
            if is_root and abs(objective.fun(x - step)).max() < abs(values).max():
                x = x - step
        else:
            # These methods may be chosen because the Jacobian is too large to form.
            step = np.random.default_rng(0).choice([-1, 1], len(x)) * plausible * (scale or 1)
            change = abs(objective.fun(x + step) - values).max()
            is_root = result.success and not abs(values).max() > change
        worst = float(abs(objective.fun(x)).max())
        if not (is_root and np.isfinite(worst)):
            raise RuntimeError(
                f"root: method={options['method']!r} did not converge to a root. The largest "
                f'residual is {worst:.3g}, and SciPy says "{message}" Try another x0 or method.'
            )
        self._largest_residual = max(self._largest_residual, worst)
        solution = objective.unravel(x)
        if self._needs_grad and self.residual(solution, *parameters).requires_grad:
            raise RuntimeError(
                "root: fn uses a tensor that requires grad in a way that root cannot follow, such "
                "as in an autograd.Function or only for some x. Pass that tensor through args=."
            )
        return to_numpy(solution)  # type: ignore[no-any-return]

    def _newton_step(self, values: Vector, jacobian: Vector) -> Vector:
        try:
            return np.linalg.solve(jacobian, values).astype(np.float64)
        except np.linalg.LinAlgError:
            return np.where(abs(values) <= self._epsilon**0.5, 0, np.inf)

    def check_unchanged(self, values: np.ndarray, reach: np.ndarray) -> None:
        """`reach` is how far the values would move if x doubled."""
        if (abs(values) > 10 * self._largest_residual + self._epsilon**0.5 * reach).any():
            raise RuntimeError(
                "root: fn has changed since the solve, so its derivatives would be wrong. Pass the "
                "values that change through args=, and do not modify them in place."
            )


def _as_tensors(x0: object) -> object:
    leaves = _tree.flatten(x0).leaves
    if all(isinstance(leaf, (int, float)) for leaf in leaves):
        x0 = tensor(x0, dtype=torch.float64)
    flat = _tree.flatten(to_torch(x0))
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"root: x0{format_path(path)} is {a_type(leaf)}, not a tensor. Pass constants "
                "through args=."
            )
    if not any(leaf.numel() for leaf in flat.leaves):
        raise ValueError("root: x0 is empty. Pass a start with one entry for each unknown.")
    return flat.unflatten(flat.leaves)


@numpy_op(out=lambda start, *parameters: torch.empty_like(start), name="root", version="1")
def _solve(*arrays: np.ndarray, system: _System) -> np.ndarray:
    with torch.inference_mode(False):  # An op runs below autograd, which this turns on again.
        return system.solve(arrays)


@_solve.register_vjp
def _solve_vjp(
    inputs: Sequence[torch.Tensor], x: torch.Tensor, grad: torch.Tensor, *, system: _System
) -> tuple[torch.Tensor | None, ...]:
    start, *parameters = inputs
    varied = [i for i, p in enumerate(parameters) if p.is_floating_point() or p.is_complex()]

    def residual(x: torch.Tensor, moved: dict[int, torch.Tensor]) -> torch.Tensor:
        return system.residual(x, *[moved.get(i, p) for i, p in enumerate(parameters)])

    point = {i: parameters[i] for i in varied}
    jacobian = torch.func.jacrev(residual)(x, point)
    values, pull_back = torch.func.vjp(functools.partial(residual, x), point)[:2]
    debug_callback(system.check_unchanged, values, jacobian.abs() @ x.abs())
    try:
        multipliers = torch.linalg.solve(jacobian.mT, grad)
    except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
        error.add_note("root: the Jacobian of fn is singular at the root, so x has no derivative.")
        raise
    grads = pull_back(-multipliers)[0]
    return torch.zeros_like(start), *[grads.get(i) for i in range(len(parameters))]
