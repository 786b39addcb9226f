"""The plain tensor that an instance of a tensor subclass stands for."""

import sys
from typing import Any

import torch

from torchferry._errors import Refusal, a_type
from torchferry._rules.options import Options


def plain_tensor(tensor: Any, options: Options) -> tuple[torch.Tensor, bool]:
    """An exact torch.Tensor with the values of `tensor`, and whether it is a copy."""
    if torch.nn.parameter.is_lazy(tensor):
        raise Refusal(ValueError, "is not initialised, so it has no values. Run its module first.")
    if not _is_wrapper(tensor):
        return _as_plain(tensor), False
    if _is_distributed(tensor):
        return _full_value(tensor.detach(), options)
    if isinstance(tensor, torch.masked.MaskedTensor):
        return _unmasked(tensor), False
    options.allow_copy(f"is {a_type(tensor)}, which keeps its values in a form of its own")
    try:
        out = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        with torch.no_grad():
            out.copy_(tensor)
    except (AssertionError, NotImplementedError, RuntimeError, TypeError) as error:
        raise Refusal(
            TypeError,
            f"is {a_type(tensor)} that cannot be copied into a plain tensor ({error}). "
            "Unwrap it first.",
        ) from error
    return out, True


def local_tensor(tensor: Any) -> torch.Tensor | None:
    """The values of `tensor` that this process can see with no copy, if there are any."""
    if type(tensor) is torch.Tensor or tensor.is_nested:
        return tensor  # type: ignore[no-any-return]
    if _is_distributed(tensor):
        return local_tensor(tensor.to_local())
    return None if _is_wrapper(tensor) else _as_plain(tensor)


def _is_wrapper(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _as_plain(tensor: Any) -> torch.Tensor:
    return torch.Tensor.as_subclass(tensor, torch.Tensor).detach()


def _full_value(tensor: Any, options: Options) -> tuple[torch.Tensor, bool]:
    if not all(placement.is_replicate() for placement in tensor.placements):
        options.allow_copy("is a DTensor that is spread over several ranks")
    full = tensor.full_tensor()
    full = full if type(full) is torch.Tensor else full.wait()
    # A replica, or a mesh of one rank, gives back the local memory.
    return full, full.untyped_storage() is not tensor.to_local().untyped_storage()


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
