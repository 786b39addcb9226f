"""Between scipy.sparse and torch's sparse layouts."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry._convert import arrays, write
from torchferry._errors import Refusal
from torchferry._rules import casts, dtypes, transforms
from torchferry._rules.dtypes import native
from torchferry._rules.options import Options

_LAYOUTS = {"csr": torch.sparse_csr, "csc": torch.sparse_csc, "bsr": torch.sparse_bsr}
_SCIPY_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfdgFDG"))


def scipy_to_numpy(matrix: Any, options: Options) -> Any:
    """A sparse array needs no conversion, unless it is to have a dtype that SciPy lacks."""
    target = options.array_dtype(matrix.dtype)
    if target == matrix.dtype:
        return matrix.copy() if options.copy else matrix
    options.allow_cast(matrix.dtype, target)
    if target not in _SCIPY_DTYPES:
        return write.copy_array(matrix.toarray(), target)
    summed = _canonical(matrix, options)
    casts.check_array(summed.data, target, lambda position: _place(summed, position))
    with np.errstate(over="ignore"):
        return summed.astype(target).asformat(matrix.format)


def scipy_to_torch(matrix: Any, options: Options) -> Any:
    """The sparse tensor for a SciPy array or matrix, in the same format where torch has it."""
    target = native(options.array_dtype(matrix.dtype))
    if target not in dtypes.TO_TORCH:
        return matrix.copy() if options.copy else matrix
    summed = _canonical(matrix, options)
    casts.check_array(summed.data, target, lambda position: _place(summed, position))
    if summed is not matrix and summed.data.flags.writeable:
        options = options.copied()  # that was the one copy
    try:
        # Torch warns that its compressed layouts are in beta, which our caller cannot help.
        # torch.func cannot wrap them.
        with warnings.catch_warnings(), transforms.suspended():
            warnings.filterwarnings("ignore", "Sparse .* (is in beta|implicitly disabled)")
            return _sparse_tensor(summed, target, options)
    except RuntimeError as error:
        raise _malformed(error) from None


def _sparse_tensor(matrix: Any, target: np.dtype[Any], options: Options) -> torch.Tensor:
    def part(array: np.ndarray, dtype: np.dtype[Any]) -> torch.Tensor:
        if not array.flags.c_contiguous:
            options.allow_copy("is not contiguous")
            array = np.ascontiguousarray(array)
        return arrays.array_to_tensor(array, dtype, options)

    # Without the check of the invariants, a bad index crashes the process at its first use.
    if matrix.format == "coo":
        options.allow_copy("is in COO format, whose coordinates torch keeps in one array")
        indices = torch.from_numpy(np.array(matrix.coords, np.int64))
        values = part(matrix.data, target)
        return torch.sparse_coo_tensor(
            indices, values, matrix.shape, device="cpu", check_invariants=True, is_coalesced=True
        )
    count = int(matrix.indptr[-1])
    index_dtype = np.promote_types(matrix.indptr.dtype, matrix.indices.dtype)
    return torch.sparse_compressed_tensor(
        part(matrix.indptr, index_dtype),
        part(matrix.indices[:count], index_dtype),
        part(matrix.data[:count], target),
        matrix.shape,
        layout=_LAYOUTS[matrix.format],
        device="cpu",
        check_invariants=True,
    )


def _canonical(matrix: Any, options: Options) -> Any:
    """`matrix` or a copy, in a format that torch has, with sorted and distinct indices."""
    wanted = "coo" if matrix.ndim != 2 else matrix.format
    if wanted != "coo" and wanted not in _LAYOUTS:
        wanted = "csr"
    if matrix.format in _LAYOUTS and not _is_index_pointer(matrix.indptr, matrix.indices):
        raise _malformed("its indptr does not rise from 0 to the number of entries")
    if matrix.format != wanted:
        options.allow_copy(f"is in {matrix.format.upper()} format, which torch does not have")
        made = matrix.asformat(wanted, copy=True)
    elif _is_sorted(matrix):
        return matrix
    else:
        options.allow_copy("has indices that are unsorted or repeated")
        made = matrix.copy()
    made.has_canonical_format = False
    if wanted != "coo":
        made.has_sorted_indices = False
    made.sum_duplicates()
    return made


def _is_index_pointer(indptr: np.ndarray, indices: np.ndarray) -> bool:
    return bool(indptr[0] == 0 and indptr[-1] <= len(indices) and (indptr[1:] >= indptr[:-1]).all())


def _is_sorted(matrix: Any) -> bool:
    # SciPy's own flag is a cache, which goes stale when somebody assigns to the indices.
    if matrix.format == "coo":
        rising = np.zeros(max(0, matrix.nnz - 1), bool)
        for axis in reversed(matrix.coords):
            rising = (axis[1:] > axis[:-1]) | ((axis[1:] == axis[:-1]) & rising)
        return bool(rising.all())
    indices = matrix.indices[: matrix.indptr[-1]]
    rising = np.ones(len(indices) + 1, bool)
    np.greater(indices[1:], indices[:-1], out=rising[1:-1])
    rising[matrix.indptr] = True  # each row starts afresh
    return bool(rising.all())


def _place(matrix: Any, position: int) -> list[int]:
    return [axis[position] for axis in matrix.tocoo().coords]


def _malformed(cause: object) -> Refusal:
    return Refusal(ValueError, f"is not a well-formed sparse array: {cause}")


def scipy_for(tensor: torch.Tensor, target: np.dtype[Any]) -> Any:
    """The module scipy.sparse if it is installed and can hold `tensor` as `target`, else None."""
    if target not in _SCIPY_DTYPES or tensor.ndim == 0 or tensor.sparse_dim() != tensor.ndim:
        return None
    try:
        module = importlib.import_module("scipy.sparse")
        if tensor.ndim != 2:
            module.coo_array((1,) * tensor.ndim)  # before SciPy 1.15, at most two dimensions
    except (ImportError, TypeError, ValueError):
        return None
    return module


def tensor_to_scipy(
    tensor: torch.Tensor,
    scipy: Any,
    options: Options,
    convert: Callable[[torch.Tensor, Options], np.ndarray],
) -> Any:
    """The SciPy array for a sparse CPU tensor. `convert` makes an array of a dense part."""
    if tensor.layout == torch.sparse_coo and not tensor.is_coalesced():
        options.allow_copy("is not coalesced")
        tensor = tensor.coalesce()
    values = convert(tensor.values(), options)
    shape = tuple(tensor.shape)
    uncast = Options("to_numpy", copy=options.copy)
    if tensor.layout == torch.sparse_coo:
        return scipy.coo_array((values, tuple(convert(tensor.indices(), uncast))), shape=shape)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.col_indices(), tensor.crow_indices()
    else:
        indices = tensor.row_indices(), tensor.ccol_indices()
    parts = [convert(part, uncast) for part in indices]
    if tensor.layout == torch.sparse_bsc:
        options.allow_copy("is in BSC layout, which SciPy does not have")
        return scipy.bsr_array((values.swapaxes(1, 2), *parts), shape=shape[::-1]).T
    name = next(name for name, known in _LAYOUTS.items() if known == tensor.layout)
    return getattr(scipy, f"{name}_array")((values, *parts), shape=shape)
