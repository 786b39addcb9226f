"""Autograd, torch.func and modules, as the PyTensor linker needs them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch

from torchferry._compat.names import PrivateNames

_torch = PrivateNames(
    "transforms of PyTensor functions",
    interpreters="torch._C:_functorch.get_interpreter_stack",
    set_forward_grad="torch.autograd.forward_ad:_set_fwd_grad_enabled",
)


def module_with_tensors(
    module: torch.nn.Module, replaced: Mapping[int, torch.Tensor]
) -> torch.nn.Module:
    """A shallow copy of `module` and its children, with other tensors for those of some ids."""
    copies: dict[int, torch.nn.Module] = {}

    def copy(original: torch.nn.Module) -> torch.nn.Module:
        if isinstance(original, torch.jit.ScriptModule):
            if replaced.keys() & map(id, [*original.parameters(), *original.buffers()]):
                raise TypeError("wrap_torch: the weights of TorchScript code cannot be replaced.")
            return original
        if id(original) not in copies:
            copies[id(original)] = object.__new__(type(original))
            state = vars(copies[id(original)])
            state.update(vars(original))
            for table in ("_parameters", "_buffers"):
                state[table] = {name: replaced.get(id(x), x) for name, x in state[table].items()}
            children = state["_modules"].items()
            state["_modules"] = {name: None if x is None else copy(x) for name, x in children}
        return copies[id(original)]

    return copy(module)


def active_transforms() -> list[str]:
    """The running torch.func transforms, outermost first: Grad, Jvp, Vmap or Functionalize."""
    return [interpreter.key().name for interpreter in _torch.interpreters() or ()]


def forward_grad_enabled() -> AbstractContextManager[None]:
    """Turn forward mode on. torch turns it off inside the methods of an autograd.Function."""
    context: AbstractContextManager[None] = _torch.set_forward_grad(True)
    return context
