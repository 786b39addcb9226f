"""Making Inductor keep a result. Otherwise it repeats an expression wherever that is used."""

import torch


def stored(x: torch.Tensor) -> torch.Tensor:
    """`x`, which Inductor must compute into a buffer. It may still fuse the loops around that."""
    x = x.clone(memory_format=torch.contiguous_format)
    return x.as_strided(x.shape, x.stride())
