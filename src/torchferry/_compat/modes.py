"""Whether a transform, a tracer or a mode sees this thread's torch calls, and stepping outside."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchferry._compat.names import PrivateNames, optional

# Each is a C function, because the C core calls them all on every conversion. Where the first
# choice is gone, the second notices the same thing, and the feature then reports what it lacks.
has_transforms: Callable[[], object] = optional(
    "torch._C:_are_functorch_transforms_active",
    optional("torch._C:_functorch.peek_interpreter_stack", bool),
)
has_dispatch_modes: Callable[[], object] = optional("torch._C:_len_torch_dispatch_stack", bool)
has_function_modes = functools.partial(torch.overrides.has_torch_function, (None,))
has_jit_tracer: Callable[[], object] = optional(
    "torch._C:_is_tracing", optional("torch._C:_get_tracing_state", bool)
)
PROBES = (has_transforms, has_dispatch_modes, has_function_modes, has_jit_tracer)

# Truthy while Dynamo waits to compile the next Python frame, as it does after a graph break.
is_dynamo_waiting: Callable[[], object] = optional(
    "torch._C:_dynamo.eval_frame.get_eval_frame_callback", bool
)

_torch = PrivateNames(
    "working under modes and tracers",
    count_function_modes="torch._C:_len_torch_function_stack",
    pop_function_mode="torch._C:_pop_torch_function_stack",
    push_function_mode="torch._C:_push_on_torch_function_stack",
    disable_dispatch_modes="torch.utils._python_dispatch:_disable_current_modes",
    is_key_included="torch._C:_dispatch_tls_is_dispatch_key_included",
    pre_dispatch_key="torch._C:DispatchKey.PreDispatch",
    get_jit_state="torch._C:_get_tracing_state",
    set_jit_state="torch._C:_set_tracing_state",
)
_keys = PrivateNames(
    "autograd inside an operator",
    force="torch._C:_ForceDispatchKeyGuard",
    included="torch._C:_dispatch_tls_local_include_set",
    key="torch._C:DispatchKey",
    key_set="torch._C:DispatchKeySet",
)
# What entering and leaving a TorchFunctionMode call, in a fifth of the time.
function_modes = PrivateNames(
    "numpy_op of a Python function",
    push="torch._C:_push_on_torch_function_stack",
    pop="torch._C:_pop_torch_function_stack",
)


def is_intercepted() -> bool:
    """Whether a transform, a tracer or a mode sees the torch calls of this thread."""
    return bool(
        has_transforms() or has_dispatch_modes() or has_function_modes() or has_jit_tracer()
    )


def values_are_read(tensor: torch.Tensor) -> None:
    """Let each torch function mode see that values leave torch, as it sees ``Tensor.numpy``."""
    if has_function_modes():
        torch.overrides.handle_torch_function(values_are_read, (), tensor)


def is_traced_or_transformed() -> bool:
    """Whether something must see each op that this thread runs, which compiled code would hide."""
    return bool(has_transforms() or has_dispatch_modes() or has_jit_tracer())


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which the Dynamo of torch 2.9 and 2.10 takes to be true.

    `_compile` tells Dynamo to run this, and not to trace it.
    """
    return torch.compiler.is_exporting()


def is_recording_graph() -> bool:
    """Whether jit.trace, make_fx or export records the torch calls of this thread."""
    if not is_intercepted():
        return False
    if not _has_any_dispatch_mode():
        return bool(has_jit_tracer())
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # takes half a second

    return get_proxy_mode() is not None or bool(has_jit_tracer())


def _has_any_dispatch_mode() -> bool:
    # All threads share the stack of pre-dispatch modes. Only the key is thread-local.
    return bool(has_dispatch_modes() or _torch.is_key_included(_torch.pre_dispatch_key))


@contextmanager
def lifted() -> Iterator[None]:
    """Step outside every mode and jit.trace. Tensor subclasses keep their behaviour."""
    with ExitStack() as stack:
        for _ in range(_torch.count_function_modes()):
            stack.callback(_torch.push_function_mode, _torch.pop_function_mode())
        if _has_any_dispatch_mode():
            stack.enter_context(_torch.disable_dispatch_modes())
        if (state := _torch.get_jit_state()) is not None:
            _torch.set_jit_state(None)
            stack.callback(_torch.set_jit_state, state)
        yield


@contextmanager
def full_dispatch() -> Iterator[None]:
    """Turn autograd and torch.func on, and autocast off. An operator's kernel runs below them."""
    with torch.inference_mode(False), _keys.force(_keys.included(), _autocast_keys()):
        yield


@functools.cache
def _autocast_keys() -> object:
    keys = [key for name, key in _keys.key.__members__.items() if name.startswith("Autocast")]
    return functools.reduce(lambda found, key: found.add(key), keys, _keys.key_set(keys[0]))
