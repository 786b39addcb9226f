"""What the autograd node of a sparse constructor has saved."""

import torch
from torch.autograd.graph import Node

from torchferry._compat.names import PrivateNames

_torch = PrivateNames(
    "derivatives of spsolve",
    coo_node="torch._C:_functions.SparseCooTensorWithDimsAndTensorsBackward0",
    compressed_node="torch._C:_functions.SparseCompressedTensorBackward0",
    indices="torch:Tensor._indices",
)


def constructor_indices(node: Node) -> torch.Tensor | None:
    """The row and column of each value, if `node` made a sparse matrix from its values."""
    if not isinstance(node, (_torch.coo_node, _torch.compressed_node)):
        return None
    matrix = node._saved_result.detach()
    if matrix.ndim != 2 or matrix.dense_dim():
        return None
    if matrix.layout == torch.sparse_csc:
        return _indices(matrix.t()).flip(0)
    return _indices(matrix) if matrix.layout in (torch.sparse_coo, torch.sparse_csr) else None


def _indices(matrix: torch.Tensor) -> torch.Tensor:
    # Unlike .indices(), this keeps the order and the repeats of a matrix that is not coalesced.
    indices: torch.Tensor = _torch.indices(matrix.to_sparse_coo())
    return indices
