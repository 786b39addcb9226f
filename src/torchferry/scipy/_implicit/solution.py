"""The solution of a problem, with derivatives of every order by the implicit function theorem."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry._op.api import numpy_op
from torchferry.scipy._implicit.problem import LinAlgError, Problem


def solution(problem: Problem) -> Any:
    """Solve `problem`, and give the result in the structure of x0."""
    x = _solve(problem.unknowns.start, *problem.parameters, problem=problem)
    problem.freeze()
    if problem.parameters:
        problem.note_data()
    return problem.unknowns.unflatten(x)


def jacobian_and_value(
    residual: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One matrix for each problem. They are independent, so one pass gives a row of each."""

    def summed(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = residual(x)
        return values.reshape(-1, x.shape[-1]).sum(0), values

    jacobian, values = torch.func.jacrev(summed, has_aux=True)(x)
    return jacobian.movedim(0, -2), values


def solved(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    # Pivoting goes by size, so equations in different units are brought to one size first.
    sizes = matrix.abs().amax(-1, keepdim=True)
    result: torch.Tensor = torch.linalg.solve_ex(matrix / sizes, vector[..., None] / sizes)[0]
    return result[..., 0]


@numpy_op(
    out=lambda start, *parameters: torch.empty_like(start),
    vectorized=True,
    name="implicit_solution",
    version="1",
)
def _solve(start: np.ndarray, *parameters: np.ndarray, problem: Problem) -> np.ndarray:
    if not start.size:
        return start
    with torch.inference_mode(False):  # An op runs below autograd, which this turns on again.
        return problem.solve(start, parameters)


@_solve.register_vjp
def _solve_vjp(
    inputs: Sequence[torch.Tensor], x: torch.Tensor, grad: torch.Tensor, *, problem: Problem
) -> tuple[torch.Tensor | None, ...]:
    if problem.refusal:
        raise RuntimeError(problem.refusal)
    start, *parameters = inputs
    varied = {i: p for i, p in enumerate(parameters) if p.is_floating_point() or p.is_complex()}

    def by_parameters(moved: dict[int, torch.Tensor]) -> torch.Tensor:
        return problem.residual(x, [moved.get(i, p) for i, p in enumerate(parameters)])

    jacobian, values = jacobian_and_value(lambda x: problem.residual(x, parameters), x)
    evidence = problem.evidence(x, values, jacobian, parameters)
    zero = _check(x, values, jacobian, *evidence, problem=problem)
    problem.check_data(lambda: problem.residual(x, parameters))
    multipliers = solved(jacobian.mT, grad) + zero
    grads = torch.func.vjp(by_parameters, varied)[1](-multipliers)[0]
    return torch.zeros_like(start), *[grads.get(i) for i in range(len(parameters))]


@numpy_op(
    out=lambda x, *others: torch.empty_like(x, dtype=torch.int8),
    vectorized=True,
    name="implicit_check",
    version="1",
)
def _check(*arrays: np.ndarray, problem: Problem) -> np.ndarray:
    """Zeros, or an error. As an op it sees the values under any transform, all in one call.

    The zeros are integers, so that nothing asks for their derivative.
    """
    x, values, jacobian, *evidence = (np.asarray(array, np.float64) for array in arrays)
    with np.errstate(all="ignore"):
        singular = ~(_condition(jacobian) * problem.unknowns.epsilon < 0.1)  # not one digit left
        if singular.any():
            where = f" of problem {np.argwhere(singular)[0].tolist()}" if singular.ndim else ""
            matrix = "Hessian" if problem.name == "minimize" else "Jacobian"
            raise LinAlgError(
                f"{problem.name}: the {matrix} of fn is singular or not finite at the solution"
                f"{where}, so x has no derivative."
            )
        problem.check(x, values, jacobian, *evidence)
    return np.zeros(x.shape, np.int8)


def _condition(matrices: np.ndarray) -> np.ndarray:
    """The spectral radius of |A^-1| |A|, which no choice of units changes."""
    if matrices.shape[-1] == 1:
        return np.asarray(matrices[..., 0, 0] / matrices[..., 0, 0])
    matrices = matrices / abs(matrices).max(-1, keepdims=True)
    inverse, failed = (x.numpy() for x in torch.linalg.inv_ex(torch.from_numpy(matrices)))
    vector = np.ones((*matrices.shape[:-1], 1))
    for _ in range(3):  # Near a singular matrix, one eigenvalue is far above the others.
        vector = abs(inverse) @ (abs(matrices) @ (vector / vector.max(-2, keepdims=True)))
    return np.where(failed, np.inf, vector.max((-2, -1)))
