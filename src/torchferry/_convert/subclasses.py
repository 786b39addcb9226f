"""The plain tensor that an instance of a tensor subclass stands for."""

import sys
from typing import Any

import torch

from torchferry._convert.options import Options
from torchferry._errors import Refusal, type_name
from torchferry._torch_internals import convert as internals


def plain_tensor(tensor: Any, options: Options) -> tuple[torch.Tensor, bool]:
    """An exact torch.Tensor with the values of `tensor`, and whether it is a copy."""
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        raise Refusal(ValueError, "is not initialised, so it has no values. Run its module first.")
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with internals.subclass_overrides_disabled():
            return torch.Tensor.detach(tensor), False
    if isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        return _full_value(tensor.detach(), options)
    if isinstance(tensor, torch.masked.MaskedTensor):  # type: ignore[attr-defined]
        return _unmasked(tensor), False
    options.allow_copy(f"is a {type_name(tensor)}, which keeps its values in a form of its own")
    try:
        out = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        with torch.no_grad():
            out.copy_(tensor)
    except (AssertionError, NotImplementedError, RuntimeError, TypeError) as error:
        raise Refusal(
            TypeError,
            f"is a {type_name(tensor)} that cannot be copied into a plain tensor ({error}). "
            "Unwrap it first.",
        ) from error
    return out, True


def _full_value(tensor: Any, options: Options) -> tuple[torch.Tensor, bool]:
    if not all(placement.is_replicate() for placement in tensor.placements):
        options.allow_copy("is a DTensor that is spread over several ranks")
    full = tensor.full_tensor()
    # Even a gather can give back the local memory, on a mesh of one rank.
    return (full if type(full) is torch.Tensor else full.wait()), False


def _unmasked(tensor: Any) -> torch.Tensor:
    present = tensor.get_mask().to_dense()
    if not present.all():
        raise Refusal(
            ValueError,
            f"is a MaskedTensor with {int((~present).sum())} missing values, and an array "
            "cannot hold them. Fill them first, with its to_tensor method.",
        )
    data: torch.Tensor = tensor.get_data().detach()
    return data
