"""Where each tensor lies in SciPy's flat float64 vector."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchferry._api import to_numpy
from torchferry._compat import tensors as compat_tensors
from torchferry._rules import dtypes
from torchferry.scipy._implicit.unknowns import real_entries

Vector = NDArray[np.float64]


# SciPy has no arithmetic for these dtypes, and NumPy's loses digits.
_TO_SINGLE = {
    dtype: torch.complex64 if dtype.is_complex else torch.float32
    for dtype in dtypes.PLAIN
    if dtype == torch.complex32 or (dtype.is_floating_point and dtype.itemsize < 4)
}


def widened(x: object, copy: bool | None = None) -> Any:
    """`to_numpy`, with at least single precision for floats."""
    return to_numpy(x, dtype=_TO_SINGLE, copy=copy)


class _Run(NamedTuple):
    """Adjacent tensors of one dtype and device, which are copied in one operation."""

    members: slice
    span: slice
    sizes: list[int]


class Packing:
    """Tensors end to end, each in row-major order. A complex number takes two places."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]
        widths = (t.numel() * (2 if t.is_complex() else 1) for t in self.tensors)
        ends = [0, *itertools.accumulate(widths)]
        self.spans = [slice(*pair) for pair in itertools.pairwise(ends)]
        self.size = ends[-1]
        self.epsilon = max(torch.finfo(tensor.dtype).eps for tensor in self.tensors)
        self._suits_numpy = all(
            t.is_cpu and t.dtype in (torch.float32, torch.float64) for t in self.tensors
        )
        self._runs = []
        for _, group in itertools.groupby(range(len(self.tensors)), self._kind):
            indices = list(group)
            first, stop = indices[0], indices[-1] + 1
            sizes = [self.tensors[i].numel() for i in indices]
            self._runs.append(_Run(slice(first, stop), slice(ends[first], ends[stop]), sizes))

    def _kind(self, index: int) -> object:
        tensor = self.tensors[index]
        # A tensor in another memory format cannot be a view of a flat buffer.
        return (tensor.dtype, tensor.device) if tensor.is_contiguous() else index

    def allocate(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Empty tensors like the originals, and the buffers through which `fill` sets them."""
        tensors, buffers = [], []
        for run in self._runs:
            members = self.tensors[run.members]
            if len(members) == 1:
                buffer = torch.empty_like(members[0])
                tensors.append(buffer)
            else:
                buffer = members[0].new_empty(sum(run.sizes))
                parts = buffer.split_with_sizes(run.sizes)
                tensors += [part.view_as(like) for part, like in zip(parts, members, strict=True)]
            buffers.append(torch.view_as_real(buffer) if buffer.is_complex() else buffer)
        return tensors, buffers

    def fill(self, buffers: Sequence[torch.Tensor], x: Vector) -> None:
        """Write `x`, which is contiguous and writable, into buffers from `allocate`."""
        for run, buffer in zip(self._runs, buffers, strict=True):
            buffer.copy_(torch.from_numpy(x[run.span].reshape(buffer.shape)))

    def split(self, x: Vector) -> list[torch.Tensor]:
        """New tensors like the originals that hold `x`. Neighbours may share a storage."""
        tensors, buffers = self.allocate()
        self.fill(buffers, x)
        return tensors

    def ravel(self, tensors: Sequence[Any]) -> Vector:
        """`join` as an array, for tensors (or None) that have no graph."""
        if self._suits_numpy:
            try:  # One call in all costs less than a call per tensor.
                return compat_tensors.flatten_and_join(tensors).numpy().astype(np.float64)
            except (AttributeError, TypeError, RuntimeError):  # None, sparse or lazily negated
                pass
        return self.join(tensors).numpy()

    def join(self, tensors: Sequence[torch.Tensor | None], rows: int | None = None) -> torch.Tensor:
        """The inverse of `split`, as a float64 tensor on the CPU. It is differentiable.

        None stands for zeros. With `rows`, each tensor has that leading dimension, which is kept.
        """
        batch = () if rows is None else (rows,)
        pieces = []
        for run in self._runs:
            parts = []
            for tensor, size in zip(tensors[run.members], run.sizes, strict=True):
                if tensor is None:
                    tensor = self.tensors[run.members.start].new_zeros(*batch, size)
                elif tensor.layout is not torch.strided:  # the gradient of a sparse embedding
                    tensor = tensor.to_dense()
                parts.append(tensor.flatten() if rows is None else tensor.reshape(rows, size))
            pieces.append(real_entries(torch.cat(parts, -1)).cpu().double())
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
