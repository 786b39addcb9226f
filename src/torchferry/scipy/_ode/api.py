"""solve_ivp: SciPy's integrators as ops, with derivatives from the sensitivity equations."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from torchferry._api import tensor
from torchferry._compat import modes
from torchferry._errors import a_type
from torchferry._op.api import numpy_op
from torchferry._rules import promotion
from torchferry.scipy._ode.dynamics import Array
from torchferry.scipy._ode.initial_value import InitialValueProblem
from torchferry.scipy._ode.integrate import METHODS, Settings
from torchferry.scipy._parametrised import refuse_tracing


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    *,
    t_eval: Any,
    args: Any = (),
    method: str = "RK45",
    rtol: float | None = None,
    atol: Any = None,
    max_step: float = np.inf,
    numpy: bool = False,
) -> torch.Tensor:
    """Integrate ``dy/dt = fun(t, y, *args)``, and return `y` with its first derivatives.

    The derivatives are by `y0`, the times, the tensors in `args`, and those that `fun` reads from
    elsewhere, in both modes and under `torch.vmap`. They come from the sensitivity equations, and
    are checked against a second solve.

    Parameters
    ----------
    fun : callable
        A torch function of a 0-d time and a 1-d state. The backward pass calls it again.
    t_span : pair of numbers or tensors
        The start and the end.
    y0 : Tensor or array_like
        The real state at the start.
    t_eval : Tensor or array_like
        The times at which `y` is wanted, within `t_span`, in any order.
    args : tuple, optional
        Further arguments.
    method : {"RK45", "RK23", "DOP853", "Radau", "BDF", "LSODA"}
        The last three suit stiff systems. LSODA is by far the fastest for small ones.
    rtol : float, optional
        By default 1e-8.
    atol : float or array_like, optional
        By default it follows the scale of each component, so that units do not matter.
    max_step : float, optional
        Set it below the length of any short pulse in `fun`, which a longer step could miss.
    numpy : bool
        Whether `fun` is a NumPy or Numba function, as SciPy takes it.

    Returns
    -------
    Tensor
        Of shape ``(len(y0), len(t_eval))``, with the promoted dtype of `y0` and the parameters.

    Raises
    ------
    RuntimeError
        If the integrator fails, or the derivatives fail their check.

    Examples
    --------
    >>> import torch
    >>> from torchferry.scipy import solve_ivp
    >>> def decayed(rate):
    ...     return solve_ivp(lambda t, y: -rate * y, (0, 1), torch.ones(1), t_eval=[1])[0, 0]
    >>> torch.func.grad_and_value(decayed)(torch.tensor(1.0))
    (tensor(-0.3679), tensor(0.3679))
    """
    if torch.compiler.is_dynamo_compiling() or modes.is_dynamo_waiting():
        options = {"method": method, "rtol": rtol, "atol": atol, "max_step": max_step}
        eager = torch.compiler.disable(solve_ivp)
        return eager(fun, t_span, y0, t_eval=t_eval, args=args, numpy=numpy, **options)  # type: ignore[no-any-return]
    refuse_tracing("solve_ivp")
    if not callable(fun):
        raise TypeError(f"solve_ivp: fun must be callable, but is {a_type(fun)}.")
    start, span, times = _vector("y0", y0), _vector("t_span", t_span), _vector("t_eval", t_eval)
    if len(span) != 2 or not len(start):
        raise ValueError("solve_ivp: t_span must be a pair of times, and y0 must not be empty.")
    settings = _settings(method, rtol, atol, max_step, len(start))
    args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    problem = InitialValueProblem(fun, span, start, times, args, settings, numpy)
    parts = [start, span, times, *problem.parameters]
    inputs = torch.cat([part.reshape(-1).cpu().double() for part in parts])
    states, _ = _solve(inputs, problem=problem)
    problem.freeze()
    if len(problem.varied):
        problem.note_data()
    typed = [y0, *problem.parameters] if isinstance(y0, torch.Tensor) else problem.parameters
    dtype = promotion.common_dtype([x.dtype for x in typed if x.is_floating_point()], start.dtype)
    result: torch.Tensor = states.T.to(dtype).to(start.device).contiguous()
    return result


def _vector(name: str, values: object) -> torch.Tensor:
    if isinstance(values, torch.Tensor) and (values.is_floating_point() or values.is_complex()):
        vector = values
    else:
        try:
            vector = tensor(values, dtype=torch.float64)
        except (TypeError, ValueError) as error:
            raise type(error)(f"solve_ivp: {name} must be real numbers. {error}") from None
    if vector.ndim != 1 or vector.is_complex():
        raise ValueError(
            f"solve_ivp: {name} must be a real vector, but has shape {tuple(vector.shape)} and "
            f"dtype {vector.dtype}. For a batch of problems, use torch.vmap."
        )
    return vector


def _settings(method: str, rtol: float | None, atol: Any, max_step: float, size: int) -> Settings:
    if method not in METHODS:
        raise ValueError(f"solve_ivp: method={method!r} must be one of {', '.join(METHODS)}.")
    # SciPy raises a smaller rtol to this, with a warning.
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 2.3e-14 <= rtol < 1):
        raise ValueError(f"solve_ivp: rtol={rtol!r} must be a number from 2.3e-14 to 1.")
    if atol is not None:
        atol = np.array(atol, np.float64)
        if atol.shape not in ((), (size,)) or not ((atol > 0) & (atol < np.inf)).all():
            raise ValueError(
                "solve_ivp: atol must be a positive number, or one for each component."
            )
    if not max_step > 0:
        raise ValueError(f"solve_ivp: max_step={max_step!r} must be positive.")
    return Settings(method, rtol and float(rtol), atol, float(max_step))


@numpy_op(
    out=lambda inputs, problem: (
        inputs.new_empty(problem.shape),
        inputs.new_empty(problem.shape[1]),
    ),
    name="ode_solution",
    version="1",
)
def _solve(inputs: Array, *, problem: InitialValueProblem) -> tuple[Array, Array]:
    """The states, and the absolute tolerance that they were found to."""
    return problem.solve(inputs)


@numpy_op(
    out=lambda inputs, states, atol, problem: states.new_empty(len(problem.varied), *states.shape),
    name="ode_jacobian",
    version="1",
)
def _jacobian(inputs: Array, states: Array, atol: Array, *, problem: InitialValueProblem) -> Array:
    return problem.derivatives(inputs, states, atol, None)


@numpy_op(
    out=lambda inputs, states, *rest: torch.empty_like(states), name="ode_tangent", version="1"
)
def _tangent(
    inputs: Array, states: Array, atol: Array, tangent: Array, *, problem: InitialValueProblem
) -> Any:
    return problem.derivatives(inputs, states, atol, tangent[None])[0]


@_solve.register_vjp
def _solve_vjp(
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    grads: Sequence[torch.Tensor],
    *,
    problem: InitialValueProblem,
) -> tuple[torch.Tensor]:
    problem.check_size(len(problem.varied))
    slopes = _jacobian(inputs[0], *outputs, problem=problem).flatten(1) @ grads[0].flatten()
    return (
        slopes.new_zeros(len(inputs[0])).index_add(0, torch.from_numpy(problem.varied), slopes),
    )


@_solve.register_jvp
def _solve_jvp(
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    tangents: Sequence[torch.Tensor],
    *,
    problem: InitialValueProblem,
) -> tuple[torch.Tensor, torch.Tensor]:
    return _tangent(inputs[0], *outputs, tangents[0], problem=problem), torch.zeros_like(outputs[1])


def _refuse(*arguments: object, problem: InitialValueProblem) -> NoReturn:
    raise NotImplementedError(
        "solve_ivp has first derivatives only. For a Hessian, take differences of the gradient, "
        "or use the Gauss-Newton form."
    )


for _op in (_jacobian, _tangent):
    _op.register_vjp(_refuse)
    _op.register_jvp(_refuse)
