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
        return torch.where(
            self._is_held(x, slope), x - torch.where(slope > 0, *self._limits(x)), slope
        )

    def _limits(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x.new_tensor(self._box.lb), x.new_tensor(self._box.ub)

    def _is_held(self, x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
        lower, upper = self._limits(x)
        return ((x <= lower) & (slope > 0)) | ((x >= upper) & (slope < 0)) | (lower == upper)

    def evidence(
        self,
        x: torch.Tensor,
        values: torch.Tensor,
        jacobian: torch.Tensor,
        parameters: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        """Newton's step, the Hessian at its end, and which unknowns meet or leave a bound on it."""
        slope = torch.func.grad(self.loss)
        is_held = self._is_held(x, slope(x, parameters))
        step = torch.where(is_held, 0, solved(jacobian, values))
        end = (x - step).clamp(*self._limits(x))
        switches = (end != x - step) | (self._is_held(end, slope(end, parameters)) != is_held)
        further = jacobian_and_value(lambda x: self.residual(x, parameters), end)[0]
        return [step, further, switches.to(x.dtype)]

    def check(self, *arrays: np.ndarray) -> None:
        x, _, hessian, step, further, switches = arrays
        # An unknown that is nearly zero is measured against the largest.
        if not (abs(step) <= _ACCURACY * np.maximum(abs(x), self.size / 10)).all():
            raise RuntimeError(
                "minimize: the gradient of the loss is not zero at x, so its derivatives would be "
                "wrong. The solver stopped early, the loss has a kink there, or it has changed "
                "since the solve. Lower tol=."
            )
        if switches.any():
            raise RuntimeError(
                "minimize: x is too near a bound to tell whether the bound holds it, and its "
                "derivative depends on that. Lower tol=, or move the bound."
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
