"""spsolve: a sparse linear system, factored once and differentiated implicitly."""

import weakref
import zlib
from collections.abc import Sized
from typing import TypeAlias

import numpy as np
import scipy.sparse
import torch

from torchferry._api import to_torch
from torchferry._compat import modes
from torchferry._errors import a_type
from torchferry._op.api import numpy_op
from torchferry._rules.dtypes import number_kind
from torchferry.scipy._sparse.entries import entries
from torchferry.scipy._sparse.superlu import SuperLU

_Triplet: TypeAlias = tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor] | torch.Tensor]

_LinAlgError: type[RuntimeError] = torch.linalg.LinAlgError  # type: ignore[attr-defined]

# Rounding leaves a relative residual of about 1e-16 times the condition number.
_MAX_RESIDUAL = 1e-2


def spsolve(a: torch.Tensor | _Triplet, b: torch.Tensor) -> torch.Tensor:
    """Solve ``a @ x = b`` for a sparse matrix, with SciPy's SuperLU.

    The matrix is factored once, in double precision on the CPU. Derivatives of every order reuse
    the factors, and so does `torch.vmap` over `b`.

    Parameters
    ----------
    a : Tensor or tuple
        A square sparse matrix in COO, CSR or CSC layout. Its gradient is sparse, with the same
        entries. Or ``(values, (rows, columns))``, in which repeated entries add up. Only this
        form allows forward mode and `torch.vmap` over the values.
    b : Tensor
        Dense, of shape ``(n,)`` or ``(n, k)``.

    Returns
    -------
    Tensor
        `x`, with the shape of `b`.

    Raises
    ------
    torch.linalg.LinAlgError
        If `a` is singular to working precision, or is not finite.

    Examples
    --------
    >>> import torch
    >>> from torchferry.scipy import spsolve
    >>> a = torch.tensor([[2.0, 0.0], [1.0, 4.0]]).to_sparse().requires_grad_()
    >>> x = spsolve(a, torch.tensor([2.0, 9.0]))
    >>> x.tolist()
    [1.0, 2.0]
    >>> x[0].backward()
    >>> a.grad.to_dense()[0]
    tensor([-0.5000,  0.0000])
    """
    is_triplet = isinstance(a, (tuple, list))
    if not is_triplet and (torch.compiler.is_dynamo_compiling() or modes.is_dynamo_waiting()):
        # Dynamo cannot trace sparse tensors.
        outside: torch.Tensor = torch.compiler.disable(spsolve)(a, b)
        return outside
    b = _as_tensor(b, "b")
    if b.layout != torch.strided or b.ndim not in (1, 2):
        raise ValueError(
            f"spsolve: b must be a dense vector or matrix, but has layout {b.layout} and shape "
            f"{tuple(b.shape)}. Use .to_dense() for a sparse b, and torch.vmap for a batch."
        )
    values, rows, columns = _triplet(a) if isinstance(a, (tuple, list)) else _matrix(a, len(b))
    dtype = torch.promote_types(values.dtype, b.dtype)
    dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
    sides = b[:, None] if b.ndim == 1 else b
    x: torch.Tensor = _solve(values.to(dtype), rows, columns, sides.to(dtype))
    return x[:, 0] if b.ndim == 1 else x


def _as_tensor(x: object, name: str) -> torch.Tensor:
    tensor = x if isinstance(x, torch.Tensor) else to_torch(x)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"spsolve: {name} is {a_type(x)}. Pass a tensor.")
    return tensor


def _matrix(a: object, size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    a = _as_tensor(a, "a")
    if a.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise TypeError(
            "spsolve: a must be a sparse matrix in COO, CSR or CSC layout, but has layout "
            f"{a.layout}. Pass a.to_sparse(), or use torch.linalg.solve."
        )
    if a.shape != (size, size):
        raise ValueError(
            f"spsolve: a has shape {tuple(a.shape)}, but b has {size} rows, so it must have shape "
            f"{size, size}."
        )
    values, indices = entries(a)
    if len(indices) != 2:
        raise TypeError("spsolve: a has a dense dimension. Pass a.to_dense().to_sparse().")
    return values, indices[0], indices[1]


def _triplet(a: _Triplet) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if len(a) != 2 or not isinstance(a[1], (torch.Tensor, Sized)) or len(a[1]) != 2:
        raise TypeError("spsolve: a must be a sparse tensor, or (values, (rows, columns)).")
    values = _as_tensor(a[0], "values")
    rows, columns = _as_tensor(a[1][0], "rows"), _as_tensor(a[1][1], "columns")
    are_integers = number_kind(rows.dtype) == number_kind(columns.dtype) == "i"
    if not (values.ndim == 1 and values.shape == rows.shape == columns.shape and are_integers):
        raise ValueError(
            "spsolve: values, rows and columns must be vectors of one length, the last two of "
            f"integers. They have shapes {[tuple(x.shape) for x in (values, rows, columns)]}."
        )
    return values, rows.long(), columns.long()


class _Factors:
    """The LU factors of a matrix, and a copy of the entries that they were made from."""

    def __init__(self, triplet: tuple[np.ndarray, ...], size: int, epsilon: float) -> None:
        values, rows, columns = self.triplet = tuple(array.copy() for array in triplet)
        if not np.isfinite(values).all():
            raise _LinAlgError("spsolve: a holds NaN or infinity.")
        self._matrix = scipy.sparse.csc_array((values, (rows, columns)), (size, size))
        try:
            self._lu = SuperLU(self._matrix)
        except RuntimeError as error:
            raise _singular(str(error)) from None
        condition = self._condition()
        # The solve must keep two digits, and the rounding of the entries must not explain them all.
        if not condition * max(np.finfo(float).eps / _MAX_RESIDUAL, epsilon) < 1:
            raise _singular(f"Its condition number is about {condition:.0e}")

    def _condition(self) -> float:
        """An estimate of the spectral radius of |A^-1| |A|, which no choice of units changes."""
        sizes, rng = abs(self._matrix), np.random.default_rng(0)
        vector = np.ones(sizes.shape[0])
        with np.errstate(all="ignore"):
            for _ in range(2):  # The first finds the direction that is nearly lost.
                side = rng.random(len(vector)) * (sizes @ (vector / vector.max()))
                vector = abs(self._lu.solve(side.astype(self._matrix.dtype), "N"))
        return float(vector.max())

    def solve(self, b: np.ndarray, adjoint: bool) -> np.ndarray:
        x: np.ndarray = self._lu.solve(b, "H" if adjoint else "N")
        matrix = self._matrix.T.conj(copy=False) if adjoint else self._matrix
        with np.errstate(all="ignore"):
            residual = abs(matrix @ x - b)
            # The second test forgives equations that are merely in different units.
            if not (_is_small(residual, b, 1) or _is_small(residual, b, abs(matrix).sum(1))):
                raise _singular("The solution does not satisfy the equations")
        return x


def _is_small(residual: np.ndarray, b: np.ndarray, row_sizes: np.ndarray | int) -> bool:
    worst, scale = ((abs(x).T / row_sizes).max(1) for x in (residual, b))
    # NaN in b gives NaN, as in torch.linalg.solve.
    return bool(((worst <= _MAX_RESIDUAL * scale) | ~np.isfinite(scale)).all())


def _singular(evidence: str) -> Exception:
    return _LinAlgError(
        f"spsolve: a is singular to working precision. {evidence.strip()}. Look for an empty row "
        "or column, or a missing boundary condition. Compute float32 entries in float64."
    )


# A call keeps its factors alive as its state, until autograd frees its graph. The solves of the
# backward pass find them here.
_live: weakref.WeakValueDictionary[object, _Factors] = weakref.WeakValueDictionary()


def _rounding(values: np.ndarray) -> float:
    """The relative error of single-precision entries, or zero if they are wider or look exact."""
    if values.real.dtype != np.float32:
        return 0.0
    last_bits = np.ascontiguousarray(values).view(np.uint32) & 0xFF
    return float(np.finfo(np.float32).eps) if last_bits.any() else 0.0


def _factors_of(triplet: tuple[np.ndarray, ...], size: int, epsilon: float) -> _Factors:
    values = triplet[0]
    key = size, epsilon, values.dtype, zlib.crc32(np.ascontiguousarray(values).data)
    found = _live.get(key)
    if found is None or not all(map(np.array_equal, found.triplet, triplet)):
        found = _live[key] = _Factors(triplet, size, epsilon)
    return found


@numpy_op(
    signature="(m),(m),(m),(n,k)->(n,k)", vectorized=True, state=True, name="spsolve", version="1"
)
def _solve(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, b: np.ndarray, adjoint: bool = False
) -> tuple[np.ndarray, list[_Factors]]:
    dtype = complex if number_kind(b.dtype) == "c" else float
    x, used = np.empty(b.shape, dtype), []
    for at in np.ndindex(b.shape[:-2]) if b.size else ():
        triplet = np.asarray(values[at], dtype), rows[at], columns[at]
        used.append(_factors_of(triplet, b.shape[-2], _rounding(values[at])))
        x[at] = used[-1].solve(np.asarray(b[at], dtype), adjoint)
    return x, used


@_solve.register_vjp
def _solve_vjp(
    inputs: tuple[torch.Tensor, ...], x: torch.Tensor, grad: torch.Tensor, adjoint: bool = False
) -> tuple[torch.Tensor | None, ...]:
    values, rows, columns, _ = inputs
    grad_b = _solve(values, rows, columns, grad, adjoint=not adjoint)
    left, right = (x, grad_b) if adjoint else (grad_b, x)
    products = (
        left.index_select(0, rows.to(x.device)) * right.index_select(0, columns.to(x.device)).conj()
    )
    return -products.sum(1), None, None, grad_b
