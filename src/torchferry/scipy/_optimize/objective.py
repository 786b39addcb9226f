"""A torch function as the flat float64 callables that SciPy takes."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from torchferry._errors import a_type
from torchferry._rules import pickling
from torchferry.scipy._optimize import checks, derivatives
from torchferry.scipy._optimize.packing import Vector
from torchferry.scipy._optimize.variables import Binding, recording, variables_of

_T = TypeVar("_T")


@dataclass
class _Pass:
    """One call of the function, and what has been taken from it."""

    point: bytes
    binding: Binding
    output: Any = None  # a tensor once the function has run
    spent: set[str] = field(default_factory=set)
    slope: tuple[bytes, torch.Tensor] | None = None  # weights, and the gradient for them


class Objective:
    """A torch function and its exact derivatives, on flat float64 vectors.

    Every method takes a vector like `x0` and returns new float64 values. A module is left as it
    was, buffers and ``.grad`` included, by every method but `unravel`.

    Parameters
    ----------
    fn : callable
        Called as ``fn(x, *args)``, where `x` is of the same kind as `x0`. It returns a scalar
        tensor, or else a tensor or a structure of tensors, which is flattened into a vector.
    x0 : Tensor, structure of tensors, or Module
        The start. The variables are the tensors, or the module's parameters that require grad.
        A complex number takes two places in the vector, the real part first.
    args : tuple, optional
        Further arguments of `fn`, passed as they are.

    Examples
    --------
    >>> import scipy.optimize, torch
    >>> from torchferry.scipy import Objective
    >>> cubes = Objective(lambda x: x**3 - torch.tensor([8.0, 27.0]), torch.ones(2))
    >>> solution = scipy.optimize.least_squares(cubes.fun, cubes.x0, jac=cubes.jac)
    >>> cubes.unravel(solution.x)
    tensor([2., 3.])
    """

    def __init__(self, fn: Callable[..., Any], x0: object, *, args: tuple[Any, ...] = ()) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be callable, but is {a_type(fn)}.")
        self._fn, self._source = fn, x0
        self._args = args if isinstance(args, tuple) else (args,)
        self._variables = variables_of(x0)
        self._packing = self._variables.packing
        checks.check_variables(self._variables)
        self._last: _Pass | None = None
        self._vetted = False
        self._lock = threading.RLock()

    def __getstate__(self) -> object:
        return pickling.portable_together(self._fn, self._source, self._args, self._variables.start)

    def __copy__(self) -> "Objective":
        return self._copy(lambda state: state)

    def __deepcopy__(self, memo: dict[int, object]) -> "Objective":
        return self._copy(lambda state: copy.deepcopy(state, memo))

    def _copy(self, change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> "Objective":
        clone = object.__new__(type(self))
        clone.__setstate__(change((self._fn, self._source, self._args, self._variables.start)))
        return clone

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        fn, x0, args, start = state
        Objective.__init__(self, fn, x0, args=args)
        self._variables.start = start

    @property
    def x0(self) -> Vector:
        """The start, as a flat vector."""
        return self._variables.start.copy()

    def unravel(self, x: ArrayLike) -> Any:
        """The vector `x` in the structure, dtypes and devices of `x0`.

        A module has its parameters set to `x`, and is returned.
        """
        with self._lock:
            self._last = None
            return self._variables.unravel(checks.as_vector(x, "x", self._packing.size))

    def fun(self, x: ArrayLike) -> Any:
        """The value at `x`: a scalar, or a vector of length m."""
        return self._evaluate(x, {"value"}, _value)

    def jac(self, x: ArrayLike) -> Vector:
        """The gradient at `x`, or for a vector-valued function the (m, n) Jacobian.

        It reuses the forward pass of a `fun` at the same point just before.
        """
        return self._evaluate(x, {"graph"}, self._jac)

    def fun_and_jac(self, x: ArrayLike) -> tuple[Any, Vector]:
        """`fun` and `jac` together, for solvers that take ``jac=True``."""
        return self._evaluate(x, {"value", "graph"}, lambda at: (_value(at), self._jac(at)))

    def hess(self, x: ArrayLike, v: ArrayLike | None = None) -> Vector:
        """The (n, n) Hessian at `x`.

        For a vector-valued function it is that of ``dot(fun(x), v)``, as `NonlinearConstraint`
        asks.
        """

        def compute(at: _Pass) -> Vector:
            return derivatives.hessian(self._slope(at, v), at.binding.leaves, self._packing)

        return self._evaluate(x, {"graph"}, compute)

    def hessp(self, x: ArrayLike, p: ArrayLike) -> Vector:
        """The Hessian at `x` times the vector `p`. Products at one point share a forward pass."""
        direction = checks.as_vector(p, "p", self._packing.size)

        def compute(at: _Pass) -> Vector:
            slope = self._slope(at, None)
            return derivatives.hessian_product(slope, at.binding.leaves, self._packing, direction)

        return self._evaluate(x, {"graph"}, compute, spend=False)

    def _other_leaves(self, x: Vector) -> list[torch.Tensor]:
        """The leaves that require grad, beside the variables, on which the value at `x` depends."""
        return self._evaluate(
            x, {"graph"}, lambda at: derivatives.other_leaves(at.output, at.binding.leaves), False
        )

    def _jac(self, at: _Pass) -> Vector:
        derive = derivatives.jacobian if at.output.ndim else derivatives.gradient
        return derive(at.output, at.binding.leaves, self._packing)

    def _slope(self, at: _Pass, v: ArrayLike | None) -> torch.Tensor:
        size = at.output.numel()
        if v is None and size > 1:
            raise ValueError(
                f"a Hessian needs a scalar, but fn returned {size} values. "
                "Reduce them, or give their weights as hess(x, v)."
            )
        weights = np.ones(1) if v is None else checks.as_vector(v, "v", size)
        if at.slope is None or at.slope[0] != weights.tobytes():
            leaves = at.binding.leaves
            slope = derivatives.differentiable_gradient(at.output, leaves, self._packing, weights)
            at.slope = weights.tobytes(), slope
        return at.slope[1]

    def _evaluate(
        self, x: ArrayLike, needs: set[str], compute: Callable[[_Pass], _T], spend: bool = True
    ) -> _T:
        """`compute` of a forward pass at `x` whose `needs` have not been used yet.

        The value and the graph of a pass are each used once. A second request runs the function
        again, and so sees any change to the data that it reads.
        """
        vector = checks.as_vector(x, "x", self._packing.size)
        with self._lock, recording():
            if not self._vetted:
                self._vet(vector)
            # Removed first, so that a pass that fails below is not reused.
            at, self._last = self._last, None
            if at is None or at.point != vector.tobytes() or needs & at.spent:
                at = _Pass(vector.tobytes(), self._variables.bind(vector))
            with self._variables.using(at.binding):
                if at.output is None:
                    at.output = checks.as_output(self._fn(at.binding.argument, *self._args))
                result = compute(at)
            if spend:
                at.spent |= needs
            self._last = at
        return result

    def _vet(self, x: Vector, *, always_repeat: bool = False) -> None:
        """Make the checks that are needed only once. Their last pass serves the next request."""

        def fresh_value() -> Any:
            self._last = None
            return self._evaluate(x, set(), _value)

        self._vetted = True
        try:
            state = checks.random_state(self._variables)
            value = fresh_value()
            if always_repeat or np.array_equal(x, self._variables.start):
                checks.check_first_value(value)
            if always_repeat or checks.random_state(self._variables) != state:
                checks.check_repeatable(value, fresh_value(), self._packing.epsilon)
        except BaseException:
            self._vetted = False
            raise


def _value(at: _Pass) -> Any:
    if at.output.ndim == 0:
        return np.float64(at.output.item())
    return at.output.detach().cpu().to(torch.float64, copy=True).numpy()
