"""The dispatcher and its tracers, as numpy_op needs them."""

import contextvars
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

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
    "numpy_op under transforms and tracers",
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


def require_equal_sizes(a: int | torch.SymInt, b: int | torch.SymInt, message: str) -> None:
    """Compare symbolic sizes: now where they are known, else when the graph runs."""
    _tracing.check(a == b, lambda: message)


def redispatch_below_autograd(
    overload: torch._ops.OpOverload, keyset: torch.DispatchKeySet, *args: object
) -> list[torch.Tensor]:
    with _autograd.below_autograd():
        results: list[torch.Tensor] = overload.redispatch(
            keyset & _autograd.keys_below_autograd, *args
        )
    return results


def require_effects() -> None:
    """Fail before an operator is defined that could not be completed."""
    _effects.require()


def register_ordered_effect(overload: torch._ops.OpOverload) -> None:
    """Keep compilers from dropping or reordering calls of `overload`."""
    _effects.register(overload, _effects.ordered)


@contextmanager
def serving_library_ctx(ctx: object) -> Iterator[None]:
    """Make ``torch.library.get_ctx()`` return `ctx` in this thread."""
    # All threads share torch's getter. This one also gives None when idle, so it can stay.
    if _contexts.module.global_ctx_getter is _contexts.idle:
        _contexts.module.global_ctx_getter = _library_ctx.get
    token = _library_ctx.set(ctx)
    try:
        yield
    finally:
        _library_ctx.reset(token)
