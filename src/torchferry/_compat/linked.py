"""Autograd and torch.func, as the PyTensor linker needs them."""

from contextlib import AbstractContextManager

from torchferry._compat.names import PrivateNames

_torch = PrivateNames(
    "transforms of PyTensor functions",
    interpreters="torch._C:_functorch.get_interpreter_stack",
    set_forward_grad="torch.autograd.forward_ad:_set_fwd_grad_enabled",
)


def active_transforms() -> list[str]:
    """The running torch.func transforms, outermost first: Grad, Jvp, Vmap or Functionalize."""
    return [interpreter.key().name for interpreter in _torch.interpreters() or ()]


def forward_grad_enabled() -> AbstractContextManager[None]:
    """Turn forward mode on. torch turns it off inside the methods of an autograd.Function."""
    context: AbstractContextManager[None] = _torch.set_forward_grad(True)
    return context
