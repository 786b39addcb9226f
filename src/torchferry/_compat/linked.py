"""Autograd and torch.func, as the PyTensor linker needs them."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from torchferry._compat.names import PrivateNames

_torch = PrivateNames(
    "transforms of PyTensor functions",
    interpreters="torch._C:_functorch.get_interpreter_stack",
    set_forward_grad="torch.autograd.forward_ad:_set_fwd_grad_enabled",
)
_keys = PrivateNames(
    "PyTensor functions under torch.compile",
    force="torch._C:_ForceDispatchKeyGuard",
    included="torch._C:_dispatch_tls_local_include_set",
    key="torch._C:DispatchKey",
    key_set="torch._C:DispatchKeySet",
)


def active_transforms() -> list[str]:
    """The running torch.func transforms, outermost first: Grad, Jvp, Vmap or Functionalize."""
    return [interpreter.key().name for interpreter in _torch.interpreters() or ()]


def forward_grad_enabled() -> AbstractContextManager[None]:
    """Turn forward mode on. torch turns it off inside the methods of an autograd.Function."""
    context: AbstractContextManager[None] = _torch.set_forward_grad(True)
    return context


@contextmanager
def full_dispatch() -> Iterator[None]:
    """Turn autograd and torch.func on, and autocast off. An operator's kernel runs below them."""
    with torch.inference_mode(False), _keys.force(_keys.included(), _autocast_keys()):
        yield


@functools.cache
def _autocast_keys() -> object:
    keys = [key for name, key in _keys.key.__members__.items() if name.startswith("Autocast")]
    return functools.reduce(lambda found, key: found.add(key), keys, _keys.key_set(keys[0]))
