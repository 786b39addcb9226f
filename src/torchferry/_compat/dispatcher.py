"""The dispatcher and its tracers, as torchferry's operators need them."""

import contextvars
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from torchferry._compat import modes, wrappers
from torchferry._compat.names import PrivateNames, optional

_torch = PrivateNames(
    "numpy_op",
    # Only required: without it, a call would overlook a tangent and give a zero derivative.
    dual_level="torch.autograd.forward_ad:_current_level",
    frames="torch._C:_dynamo.eval_frame",
    set_frame_strategy="torch._C:_dynamo.eval_frame.set_code_exec_strategy",
)
_autograd = PrivateNames(
    "numpy_op under transforms and tracers, and arrays under torch.compile",
    below_autograd="torch._C:_AutoDispatchBelowAutograd",
    keys_below_autograd="torch._C:_after_autograd_keyset",
)
_tracing = PrivateNames(
    "tracing a numpy_op",
    fake_mode="torch._guards:active_fake_mode",
    compile_context="torch._guards:CompileContext.try_get",
    check="torch:_check_value",
)
_effects = PrivateNames(
    "debug_callback",
    ordered="torch._higher_order_ops.effects:_EffectType.ORDERED",
    register="torch._higher_order_ops.effects:_register_effectful_op",
)
_contexts = PrivateNames(
    "numpy_op with out=",
    module="torch._library:fake_impl",
    idle="torch._library.fake_impl:get_none",
)

is_profiling: Callable[[], bool] = optional("torch._C:_autograd._profiler_enabled", bool)

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_library_ctx: contextvars.ContextVar[object] = contextvars.ContextVar("ctx", default=None)
_library_ctx_users: list[object] = []
# A graph of TorchScript can hold no Python object, and nothing tells when it dies.
_kept_by_jit: dict[object, object] = {}


def is_needed(values: Sequence[object]) -> bool:
    """False if all are plain tensors, and no transform, tracer or profiler would see a call."""
    for x in values:
        if not isinstance(x, torch.Tensor) or type(x) not in _PLAIN or x.is_meta:
            return True
        # A wrapper can outlive its transform.
        if wrappers.unwrap_once(x) is not x or wrappers.is_legacy_batch(x):
            return True
    return modes.is_intercepted() or is_profiling()


def hide_from_dynamo(*functions: Callable[..., object]) -> None:
    """Keep Dynamo from compiling a frame of these, or of their callees. It may inline them."""
    skip = _torch.frames._FrameAction.SKIP
    for function in functions:
        assert isinstance(function, types.FunctionType)
        _torch.set_frame_strategy(function.__code__, _torch.frames._FrameExecStrategy(skip, skip))


def is_faking() -> bool:
    """Whether tensors have no values now."""
    return bool(modes.has_dispatch_modes()) and _tracing.fake_mode() is not None


def may_be_recording_graph() -> bool:
    """Whether an op that is called now could end up in a graph."""
    return is_faking() or modes.is_recording_graph()


def is_inside_torch_compile() -> bool:
    return _tracing.compile_context() is not None


def is_compiling_graph() -> bool:
    """Whether torch.compile traces this thread, for a graph that it alone will hold."""
    return is_inside_torch_compile() and not torch.compiler.is_exporting()


def kept_by_graph() -> dict[object, object]:
    """A dict that lives as long as the graph that is being recorded, if there is one."""
    if modes.has_jit_tracer():
        return _kept_by_jit
    if torch.compiler.is_exporting():
        _release_graph_after_export()
    # The example values in a graph, and in every copy of it, refer to their fake mode.
    holder = _tracing.fake_mode() if is_faking() else None
    if holder is None and modes.is_recording_graph():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # takes half a second

        holder = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
    return {} if holder is None else vars(holder).setdefault("torchferry_calls", {})


def _release_graph_after_export() -> None:
    """torch 2.13 holds the nodes of an exported graph until the next export, for a debugging aid.

    Those would keep what the graph keeps, such as a whole model.
    """
    nodes = optional(
        "torch.fx.experimental.proxy_tensor:_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}
    )
    is_needed = optional("torch._export.config:detect_non_strict_fake_tensor_leaks", False)
    context = optional("torch._guards:TracingContext.try_get", lambda: None)()
    if context is not None and not is_needed:
        weakref.finalize(context, nodes.clear)


def require_equal_sizes(a: int | torch.SymInt, b: int | torch.SymInt, message: str) -> None:
    """Compare symbolic sizes: now where they are known, else when the graph runs."""
    _tracing.check(a == b, lambda: message)


def redispatch_below_autograd(
    overload: torch._ops.OpOverload, keyset: torch.DispatchKeySet, *args: object
) -> Any:
    with _autograd.below_autograd():
        return overload.redispatch(keyset & _autograd.keys_below_autograd, *args)


def require_effects() -> None:
    """Fail before an operator is defined that could not be completed."""
    _effects.require()


def register_ordered_effect(overload: torch._ops.OpOverload) -> None:
    """Keep compilers from dropping or reordering calls of `overload`."""
    _effects.register(overload, _effects.ordered)


@contextmanager
def serving_library_ctx(ctx: object, lock: AbstractContextManager[object]) -> Iterator[None]:
    """Make ``torch.library.get_ctx()`` return `ctx` in this thread.

    All threads share torch's getter. Ours is in its place while any of them is in here, and
    gives the others None, as torch's does.
    """
    module = _contexts.module
    with lock:
        _library_ctx_users.append(ctx)
        if module.global_ctx_getter is _contexts.idle:
            module.global_ctx_getter = _library_ctx.get
    token = _library_ctx.set(ctx)
    try:
        yield
    finally:
        _library_ctx.reset(token)
        with lock:
            _library_ctx_users.remove(ctx)
            if not _library_ctx_users and module.global_ctx_getter == _library_ctx.get:
                module.global_ctx_getter = _contexts.idle
