"""The copy that a graph makes of an array, so that its backward pass never reads the array.

The compiler would leave out a plain clone, or make it again in the backward pass. Autograd cannot
see a write to an array in between, such as that of the next batch into the same buffer.
"""

import torch

from torchferry._compat import autograd, dispatcher, modes


def take(tensor: torch.Tensor) -> torch.Tensor:
    """A clone of `tensor`, which lies on an array."""
    # An exported program holds its arrays as constants, and may run where there is no Python.
    copy: torch.Tensor = tensor.clone() if modes.is_exporting() else _COPY(tensor)
    return copy


def _under_autograd(keyset: torch.DispatchKeySet, tensor: torch.Tensor) -> object:
    # Dynamo lets gradients pass through the arrays that compiled code computes.
    if autograd.needs_node([tensor]):
        return tensor.clone()
    return dispatcher.redispatch_below_autograd(_COPY, keyset, tensor)


def _batched(info: object, dims: tuple[int], tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return _COPY(tensor), dims[0]


_LIBRARY = torch.library.Library("torchferry", "FRAGMENT")
_LIBRARY.define("copy_of_array(Tensor tensor) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.impl("copy_of_array", torch.clone, "CompositeExplicitAutograd")
_LIBRARY.impl("copy_of_array", _under_autograd, "Autograd", with_keyset=True)
torch.library.register_fake("torchferry::copy_of_array", lambda x: x.clone(), lib=_LIBRARY)
torch.library.register_vmap("torchferry::copy_of_array", _batched, lib=_LIBRARY)
_COPY = torch.ops.torchferry.copy_of_array.default
