"""The equations of `root`, and the order in which the solvers are tried on them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.optimize
import torch

from torchferry import _tree
from torchferry._api import to_torch
from torchferry._rules import rehearsal, vmap
from torchferry.scipy._implicit.problem import Problem
from torchferry.scipy._implicit.unknowns import Unknowns, join
from torchferry.scipy._optimize import checks, derivatives
from torchferry.scipy._optimize.objective import Objective
from torchferry.scipy._optimize.packing import Packing, widened
from torchferry.scipy._roots import newton
from torchferry.scipy._roots.newton import Array, Iterate

_MINPACK = ("hybr", "lm")  # the methods that take a Jacobian
_MAX_DENSE = (
    2000  # With more unknowns, another method was chosen because the Jacobian is too large.
)
_TOLERANCE = 1e-5  # of each unknown, where noise in the equations stops Newton's method


class System(Problem):
    name = "root"

    def __init__(
        self,
        fn: Callable[..., Any],
        unknowns: Unknowns,
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        self.options = {key: value for key, value in options.items() if value is not None}
        self.jac = self.options.pop("jac", None)
        super().__init__(fn, unknowns, args)
        self.needs_grad = torch.is_grad_enabled()
        self._largest_residuals = np.zeros(unknowns.start.shape[-1])

    def inspect(self, result: object) -> None:
        values, start = self._joined(result), self.unknowns.start
        if values.shape != start.shape:
            raise ValueError(
                f"root: fn returned {values.numel()} real values, but x0 has {start.numel()}. "
                "Return one for each, or give an Objective to scipy.optimize.least_squares."
            )
        self.epsilon = max(self.unknowns.epsilon, torch.finfo(values.dtype).eps)

    def _joined(self, result: object) -> torch.Tensor:
        batch = self.unknowns.batch
        leaves = [result] if isinstance(result, torch.Tensor) else _tree.flatten(result).leaves
        parts = [checks.as_tensor(leaf) for leaf in leaves]
        for part in parts:
            if part.shape[: len(batch)] != batch:
                raise ValueError(
                    f"root: fn returned shape {tuple(part.shape)}, which does not start with the "
                    f"batch, {tuple(batch)}. Keep the first batch_dims axes of x in front."
                )
        return join(parts, len(batch)) if parts else torch.empty(0)

    def residual(self, x: torch.Tensor, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._joined(self.call(self.fn, x, parameters)).to(x)

    def solve(self, start: Array, parameters: Sequence[Array]) -> Array:
        if rehearsal.is_on():
            return start
        loop = start.shape[: start.ndim - self.unknowns.start.ndim]
        with np.errstate(all="ignore"):
            return self._solve(start, parameters, loop)

    def _solve(self, start: Array, parameters: Sequence[Array], loop: tuple[int, ...]) -> Array:
        size = start.shape[-1]
        x0 = start.reshape(-1, size).astype(np.float64)
        x, values = x0.copy(), np.zeros_like(x0)
        unsolved = np.ones(len(x), bool)
        if self.options.keys() <= {"tol"}:
            batch = _Batch(self, start.shape, parameters, loop)
            first = Iterate.of(batch.equations, x0, self.epsilon)
            point, found = self._newton(batch.equations, first, first)
            x, values, unsolved = point.x.copy(), point.values.copy(), ~found
        for row in np.flatnonzero(unsolved):
            index = tuple(map(int, np.unravel_index(row, start.shape[:-1])))
            outer, inner = index[: len(loop)], index[len(loop) :]
            member = _Member(self, start[outer], inner, self.tensors_at(outer, parameters))
            try:
                x[row], values[row] = self._with_scipy(member, x0[row])
            except (RuntimeError, ValueError) as error:
                if index and error.args:
                    error.args = (f"{error.args[0]} This is problem {list(index)} of the batch.",)
                raise
        self._largest_residuals = np.maximum(self._largest_residuals, abs(values).max(0))
        self._check_whole(x.reshape(start.shape), parameters, loop)
        return x.reshape(start.shape)

    def _newton(
        self, equations: newton.Equations, point: Iterate, start: Iterate
    ) -> tuple[Iterate, Array]:
        """The last point, and whether each of its rows is a root."""
        tolerance = max(_TOLERANCE, 4 * self.epsilon**0.5, self.options.get("tol", 0))
        dtype = np.float32 if self.unknowns.start.dtype == torch.float32 else np.float64
        point = newton.iterate(equations, point, dtype)
        found = newton.is_root(equations, point, start, tolerance)
        if not found.all():
            other = newton.with_zeros(equations, point, start, ~found)
            if other is not point:
                mended = ~found & newton.is_root(equations, other, start, tolerance)
                point, found = point.replaced(mended, other), found | mended
        return point, found

    def _with_scipy(self, member: "_Member", x0: Array) -> tuple[Array, Array]:
        """The root of one problem, and its residual. SciPy's flag does not decide."""
        objective, options = member.objective, dict(self.options)
        values = objective.fun(x0)
        for method in [options.pop("method")] if "method" in options else _MINPACK:
            name = str(method).lower()
            result = scipy.optimize.root(
                objective.fun,
                x0.copy(),
                method=method,
                jac=member.jacobian if name in _MINPACK else None,
                **{**options, "options": self._settings(name, values)},
            )
            x = np.asarray(result.x, np.float64).reshape(-1)
            if name in _MINPACK or (len(x) <= _MAX_DENSE and member.has_jacobian(x0)):
                first, last = (Iterate.of(member.equations, p[None], self.epsilon) for p in (x0, x))
                point, found = self._newton(member.equations, last, first)
                if found[0]:
                    return point.x[0], point.values[0]
            elif result.success and self._changes_nearby(objective, x, x0):
                return x, objective.fun(x)
            if "options" in options:  # They were meant for the first method.
                break
        message = " ".join(str(result.message).split())
        raise RuntimeError(
            f"root: method={method!r} did not converge to a root. The largest residual is "
            f'{abs(objective.fun(x)).max():.3g}, and SciPy says "{message}" Try another x0 or '
            "method."
        )

    def _settings(self, method: str, values: Array) -> dict[str, Any]:
        """The options of a method. Some of SciPy's defaults suit float64 alone."""
        given = dict(self.options.get("options", {}))
        if method in (*_MINPACK, "df-sane") or self.epsilon == np.finfo(float).eps:
            return given
        if method == "krylov":
            given["jac_options"] = {"rdiff": self.epsilon**0.5, **given.get("jac_options", {})}
        if "tol" not in self.options:  # SciPy's own rule, with this epsilon
            given.setdefault("fatol", self.epsilon ** (2 / 3) * max(abs(values).max(), 1))
        return given

    def _changes_nearby(self, objective: Objective, x: Array, x0: Array) -> bool:
        """Without a Jacobian: whether each equation changes by more than its residual."""
        values, rng = objective.fun(x), np.random.default_rng(0)
        sizes = max(1e-2, self.options.get("tol", 0)) * np.maximum(abs(x), abs(x0))
        moves = rng.uniform(-1, 1, (4, len(x))) * sizes  # Several, since one may cancel.
        changes = np.fmax.reduce([abs(objective.fun(x + move) - values) for move in moves])
        return bool((abs(values) <= changes).all())

    def _check_whole(self, x: Array, parameters: Sequence[Array], loop: tuple[int, ...]) -> None:
        """Refuse a function whose derivatives would be wrong."""
        batch = self.unknowns.batch
        if not (self.needs_grad or batch):
            return
        outer = (0,) * len(loop)
        point = torch.tensor(x[outer], dtype=self.unknowns.start.dtype)
        tensors = self.tensors_at(outer, parameters)
        values = self.residual(point.requires_grad_(), tensors)
        if self.needs_grad and derivatives.other_leaves(values, [point]):
            raise RuntimeError(
                "root: fn uses a tensor that requires grad in a way that root cannot follow, such "
                "as in an autograd.Function or only for some x. Pass that tensor through args=."
            )
        if math.prod(batch) > 1 and self._is_coupled(point, values):
            raise ValueError(
                f"root: with batch_dims={len(batch)} the problems must be independent, but the "
                "equations of one depend on the unknowns of another. Pass a smaller batch_dims."
            )

    def _is_coupled(self, x: torch.Tensor, values: torch.Tensor) -> bool:
        """Whether the gradient of half of the problems reaches the unknowns of the others."""
        if not values.requires_grad:
            return False
        rng = np.random.default_rng(0)
        chosen = rng.integers(2, size=(*x.shape[:-1], 1), dtype=bool)
        chosen.flat[:2] = True, False
        weights = torch.from_numpy(rng.uniform(1, 2, x.shape[-1])).to(x)
        for half in (torch.from_numpy(chosen), torch.from_numpy(~chosen)):
            (grad,) = torch.autograd.grad(values, x, half * weights, retain_graph=True)
            if (grad.nan_to_num() * ~half).any():
                return True
        return False

    def check(self, *arrays: Array) -> None:
        x, values, jacobian = arrays
        reach = (abs(jacobian) * abs(x)[..., None, :]).sum(-1)
        if (abs(values) > 10 * self._largest_residuals + self.epsilon**0.5 * reach).any():
            raise RuntimeError(
                "root: fn has changed since the solve, so its derivatives would be wrong. Pass the "
                "values that change through args=, and do not modify them in place."
            )


class _Batch:
    """All the problems of a call, those of vmap included, as rows."""

    def __init__(
        self,
        system: System,
        shape: tuple[int, ...],
        parameters: Sequence[Array],
        loop: tuple[int, ...],
    ) -> None:
        self._system, self._is_mapped = system, bool(loop)
        self._shape = (math.prod(loop), *shape[len(loop) :]) if loop else shape
        # A parameter that vmap does not batch has been broadcast.
        self._mapped = [any(array.strides[: len(loop)]) for array in parameters]
        self._tensors = [
            to_torch(
                array.reshape(math.prod(loop), *like.shape)
                if mapped
                else np.asarray(array[(0,) * len(loop)]),
                copy=True,
            ).to(like.dtype)
            for array, like, mapped in zip(parameters, system.parameters, self._mapped, strict=True)
        ]

    def _apply(self, function: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        if not self._is_mapped:
            return function(x, self._tensors)
        results: list[torch.Tensor] = vmap.vectorised_or_looped(
            lambda row: [function(row[0], row[1:])], [True, *self._mapped], [x, *self._tensors]
        )
        return results[0]

    def equations(self, x: Array) -> tuple[Array, Callable[[], Array]]:
        system, (rows, size) = self._system, x.shape
        leaf = torch.from_numpy(x).to(system.unknowns.start.dtype).requires_grad_()
        values = self._apply(system.residual, leaf.view(self._shape)).reshape(rows, size)

        def given(x: torch.Tensor, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
            matrix = system.call(system.jac, x, parameters)
            return matrix if isinstance(matrix, torch.Tensor) else torch.tensor(widened(matrix))

        def jacobian() -> Array:
            if system.jac:
                matrices = self._apply(given, leaf.detach().view(self._shape))
                return np.array(widened(matrices), np.float64).reshape(rows, size, size)
            if size == 1 and values.requires_grad:  # with none of the copies below
                seed = values.new_ones(()).expand_as(values)
                (slopes,) = torch.autograd.grad(values, leaf, seed, materialize_grads=True)
                return slopes.double().numpy()[..., None]
            # The problems are independent, so one pass gives a row of each one's Jacobian.
            matrix = derivatives.by_rows(values.sum(0), [leaf], Packing([leaf]).join, x.size)
            return matrix.reshape(size, rows, size).transpose(1, 0, 2)

        return values.detach().double().numpy(), jacobian


class _Member:
    """One problem of a batch, for SciPy. The other problems stay at their start."""

    def __init__(
        self, system: System, start: Array, index: tuple[int, ...], tensors: list[torch.Tensor]
    ) -> None:
        self._system, self._index, self._tensors = system, index, tensors
        self._start = torch.tensor(start)
        self.objective = Objective(
            lambda x: system.residual(self._whole(x), tensors)[index], self._start[index]
        )

    def _whole(self, x: torch.Tensor) -> torch.Tensor:
        whole = self._start.clone()
        whole[self._index] = x
        return whole

    def jacobian(self, x: Array) -> Array:
        system = self._system
        if not system.jac:
            return self.objective.jac(x)
        matrices = system.call(system.jac, self._whole(self.objective.unravel(x)), self._tensors)
        shape = (*system.unknowns.batch, len(x), len(x))
        return np.asarray(np.asarray(widened(matrices), np.float64).reshape(shape)[self._index])

    def has_jacobian(self, x: Array) -> bool:
        try:
            self.jacobian(x)
        except (RuntimeError, ValueError):  # fn leaves autograd
            return False
        return True

    def equations(self, x: Array) -> tuple[Array, Callable[[], Array]]:
        return self.objective.fun(x[0])[None], functools.partial(self._jacobians, x[0])

    def _jacobians(self, x: Array) -> Array:
        return self.jacobian(x)[None]
