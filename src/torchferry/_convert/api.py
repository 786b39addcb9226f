"""to_numpy and to_torch."""

from typing import Any

import numpy as np
import torch

from torchferry import _dtypes, _tree


def to_numpy(x: Any, /, *, dtype: Any = None, copy: bool | None = None) -> Any:
    """Convert the tensors in `x` to NumPy arrays."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            leaf = _dtypes.view_as_array(leaf.detach().cpu().resolve_conj().resolve_neg())
        if not isinstance(leaf, np.ndarray):
            return leaf
        target = leaf.dtype if dtype is None else _dtypes.TO_NUMPY[_dtypes.torch_dtype(dtype)]
        return leaf.astype(target, copy=bool(copy))

    return _tree.map_leaves(convert, x)


def to_torch(
    x: Any,
    /,
    *,
    dtype: Any = None,
    device: Any = None,
    copy: bool | None = None,
    fill_value: Any = None,
) -> Any:
    """Convert the arrays in `x` to tensors."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, (np.ndarray, np.generic)):
            leaf = _dtypes.view_as_tensor(np.require(leaf, requirements="CWA"))
        if not isinstance(leaf, torch.Tensor):
            return leaf
        target = None if dtype is None else _dtypes.torch_dtype(dtype)
        return leaf.to(device=device, dtype=target, copy=bool(copy))

    return _tree.map_leaves(convert, x)
