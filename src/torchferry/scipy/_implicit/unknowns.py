"""The tensors of x0 as one real vector, differentiably and under any transform."""

import math

import torch

from torchferry import _tree


class Unknowns:
    """Converts between the structure of `x0` and a tensor of shape ``(*batch, n)``.

    Leaves that are no tensors are constants. With `tie`, a tensor that appears twice counts once.
    """

    def __init__(self, x0: object, batch_dims: int = 0, *, tie: bool = False) -> None:
        flat = _tree.flatten(x0)
        self._rebuild = flat.unflatten
        self._constants = [None if isinstance(x, torch.Tensor) else x for x in flat.leaves]
        keys = [id(x) if tie else i for i, x in enumerate(flat.leaves)]
        tensors = {
            k: x for k, x in zip(keys, flat.leaves, strict=True) if isinstance(x, torch.Tensor)
        }
        places = {key: place for place, key in enumerate(tensors)}
        self._slots = [places.get(key) for key in keys]
        self._likes = [(x.shape, x.dtype, x.device) for x in tensors.values()]
        self.batch = self._likes[0][0][:batch_dims]
        self.epsilon = max(torch.finfo(x.dtype).eps for x in tensors.values())
        self.start = join([x.detach() for x in tensors.values()], batch_dims)

    def unflatten(self, x: torch.Tensor) -> object:
        """New tensors like those of `x0`."""
        count = len(self.batch)
        sizes = [math.prod(s[count:]) * (2 if d.is_complex else 1) for s, d, _ in self._likes]
        tensors = []
        parts = x.split(sizes, -1) if len(sizes) > 1 else [x]  # The backward of a split copies.
        for part, (shape, dtype, device) in zip(parts, self._likes, strict=True):
            part = torch.complex(part[..., ::2], part[..., 1::2]) if dtype.is_complex else part
            tensors.append(part.reshape(shape).to(device, dtype, copy=True))
        pairs = zip(self._slots, self._constants, strict=True)
        return self._rebuild([constant if i is None else tensors[i] for i, constant in pairs])


def join(tensors: list[torch.Tensor], batch_dims: int) -> torch.Tensor:
    """The real entries of each problem end to end, on the device of the first tensor."""
    rows = [x.reshape((*x.shape[:batch_dims], math.prod(x.shape[batch_dims:]))) for x in tensors]
    parts = [real_entries(row).to(tensors[0].device) for row in rows]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def real_entries(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, with real and imaginary parts taking turns along its last dimension."""
    # The backward pass of view_as_real refuses a gradient at an odd offset.
    return (
        torch.stack([tensor.real, tensor.imag], -1).flatten(-2) if tensor.is_complex() else tensor
    )
