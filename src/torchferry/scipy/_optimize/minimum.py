"""A minimum as the root of its gradient, which gives it derivatives by what the loss reads."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import Bounds, OptimizeResult

from torchferry.scipy._implicit.problem import LinAlgError, Problem
from torchferry.scipy._implicit.solution import jacobian_and_value, solved
from torchferry.scipy._implicit.unknowns import Unknowns
from torchferry.scipy._optimize import checks

# Takes x0 and args, and gives SciPy's result with a flat x, and the flat bounds.
Solver = Callable[[object, tuple[Any, ...]], tuple[OptimizeResult, Bounds]]

# How far x may be from the minimum, and its Hessian from the one there, for a derivative. SciPy's
# default tolerances leave about a hundredth of this.
_ACCURACY = 1e-2
_INSTEAD = (
    "Detach the tensors that the loss reads, or call minimize under torch.no_grad(), if they need "
    "no gradient."
)


def no_derivative(reason: str) -> str:
    return f"minimize: x has no derivative {reason}. {_INSTEAD}"


class Minimum(Problem):
    """The gradient is zero for each free unknown. The others stay on their bounds."""

    name = "minimize"

    def __init__(
        self, fn: Callable[..., Any], unknowns: Unknowns, args: tuple[Any, ...], solver: Solver
    ) -> None:
        super().__init__(fn, unknowns, args)
        self._solver = solver
        self.results: list[OptimizeResult] = []
        self.size = 0.0  # of the largest unknown, at the start or at the end

    def inspect(self, result: object) -> None:
        """The solver makes the checks."""

    def solve(self, start: np.ndarray, parameters: Sequence[np.ndarray]) -> np.ndarray:
        x = np.empty(start.shape)
        for index in np.ndindex(start.shape[:-1]):
            x0 = self.unknowns.unflatten(torch.tensor(start[index]))
            with self.at(self.tensors_at(index, parameters)) as args:
                result, self._box = self._solver(x0, args)
            x[index] = result.x
            self.results.append(result)
        self.size = max(self.size, abs(x).max(), abs(start).max())
        return x

    def loss(self, x: torch.Tensor, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        result = self.call(self.fn, x, parameters)
        is_pair = isinstance(result, tuple) and len(result) == 2  # as jac=True promises
        return checks.as_output(result[0] if is_pair else result).sum()

    def misses_a_tensor(self) -> bool:
        """Whether the loss still requires grad with every parameter that was found held fixed."""
        return self.loss(self.unknowns.start, [p.detach() for p in self.parameters]).requires_grad

    def residual(self, x: torch.Tensor, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        slope: torch.Tensor = torch.func.grad(self.loss)(x, parameters)
        lower, upper = (x.new_tensor(side) for side in (self._box.lb, self._box.ub))
        slack = 1e-12 * self.size  # SLSQP ends within rounding of a bound.
        is_held = ((x <= lower + slack) & (slope > 0)) | ((x >= upper - slack) & (slope < 0))
        return torch.where(
            is_held | (lower == upper), x - torch.where(slope > 0, lower, upper), slope
        )

    def evidence(
        self,
        x: torch.Tensor,
        values: torch.Tensor,
        jacobian: torch.Tensor,
        parameters: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        """Newton's step, and the Hessian at its end."""
        step = solved(jacobian, values)
        return [step, jacobian_and_value(lambda x: self.residual(x, parameters), x - step)[0]]

    def check(self, *arrays: np.ndarray) -> None:
        x, _, hessian, step, further = arrays
        # An unknown that is nearly zero is measured against the largest.
        if not (abs(step) <= _ACCURACY * np.maximum(abs(x), self.size / 10)).all():
            raise RuntimeError(
                "minimize: the gradient of the loss is not zero at x, so its derivatives would be "
                "wrong. The solver stopped early, the loss has a kink there, or it has changed "
                "since the solve. Lower tol=, or with bounds use L-BFGS-B, which ends on them."
            )
        # The eigenvalues below are the same in any units.
        changes = np.linalg.solve(hessian, further - hessian)
        if not (np.isfinite(changes).all() and abs(np.linalg.eigvals(changes)).max() <= _ACCURACY):
            raise LinAlgError(
                "minimize: the Hessian of fn is singular to the accuracy of the solve, so x has "
                "no derivative. Add a penalty that makes the minimum unique, or lower tol=."
            )
        diagonal = np.diagonal(hessian, 0, -2, -1)[..., None]
        if not ((diagonal > 0).all() and (np.linalg.eigvals(hessian / diagonal).real > 0).all()):
            raise RuntimeError("minimize: x is no minimum of the loss. Start from another x0.")


_guards: weakref.WeakKeyDictionary[torch.nn.Module, list[torch.utils.hooks.RemovableHandle]]
_guards = weakref.WeakKeyDictionary()


def guard(module: torch.nn.Module, depends_on_others: bool) -> None:
    """Make a backward pass raise if it would have to go on through the fit of `module`.

    Its parameters are leaves, at which the pass would end in silence. The guard lasts until they
    change.
    """
    for handle in _guards.pop(module, ()):
        handle.remove()
    if depends_on_others:
        trainable = [p for p in module.parameters() if p.requires_grad]
        _guards[module] = [p.register_hook(_Guard(p)) for p in trainable]


class _Guard:
    __torch_unserializable__ = True  # torch.save leaves out such a hook without a warning.

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._address, self._fitted = parameter.data_ptr(), parameter.detach().clone()

    def __call__(self, grad: torch.Tensor) -> None:
        parameter = self._parameter()
        # During another solve the parameter has other memory.
        if parameter is None or parameter.data_ptr() != self._address:
            return
        if torch.equal(parameter, self._fitted):
            raise RuntimeError(
                no_derivative(
                    "if x0 is a module, but the loss of this module's fit read other tensors that "
                    "require grad. Fit a dict of tensors with torch.func.functional_call"
                )
            )
