"""Private torch names behind reading values under transforms and tracers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from torchferry._torch_internals.lookup import private

_READING = "reading tensors under transforms"
_F = TypeVar("_F", bound=Callable[..., Any])


def _functorch() -> Any:
    return private("torch._C._functorch", _READING)


def is_transform_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands in for another under some transform, running or ended."""
    functorch = _functorch()
    return bool(
        functorch.is_functorch_wrapped_tensor(tensor)
        or functorch.is_functionaltensor(tensor)
        or functorch.is_legacy_batchedtensor(tensor)
    )


def is_batched_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the outermost wrapper is that of vmap, or of autograd's older vmap."""
    functorch = _functorch()
    return bool(functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor))


def is_functional_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the outermost wrapper is that of functionalize."""
    return bool(_functorch().is_functionaltensor(tensor))


def wrapper_level(tensor: torch.Tensor) -> int:
    """The depth, from 1, of the transform that made the outermost wrapper."""
    return int(_functorch().maybe_get_level(tensor))


def wrapped_value(tensor: torch.Tensor) -> torch.Tensor:
    """What lies one wrapper down."""
    value: torch.Tensor = _functorch().get_unwrapped(tensor)
    return value


def apply_pending_writes(tensor: torch.Tensor) -> None:
    """Bring a functional wrapper up to date with writes to its aliases."""
    private("torch._sync", _READING)(tensor)


def is_tracer_stand_in(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is of a subclass that torch's compilers trace with."""
    return isinstance(
        tensor,
        (
            private("torch._subclasses.fake_tensor.FakeTensor", _READING),
            private("torch._subclasses.functional_tensor.FunctionalTensor", _READING),
        ),
    )


def is_recording_graph() -> bool:
    """Whether jit.trace, make_fx or export records the torch calls of this thread."""
    proxy = private("torch._C._TorchDispatchModeKey.PROXY", _READING)
    return bool(
        torch._C._is_tracing()
        or torch._C._get_dispatch_mode(proxy) is not None
        or (_has_early_modes() and torch._ops._get_dispatch_mode_pre_dispatch(proxy) is not None)
    )


def _has_early_modes() -> bool:
    # The stack of these modes is shared by all threads; only the key is thread-local.
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def is_forward_ad_open() -> bool:
    """Whether a level of forward AD is open, without which no tensor has a tangent."""
    return bool(private("torch.autograd.forward_ad", _READING)._current_level >= 0)


@contextmanager
def transforms_lifted_from(level: int) -> Iterator[None]:
    """Step outside the torch.func transforms of depth `level` and deeper."""
    functorch = _functorch()
    layers = []
    try:
        while (top := functorch.peek_interpreter_stack()) is not None and top.level() >= level:
            layers.append(functorch.pop_dynamic_layer_stack())
        yield
    finally:
        for layer in reversed(layers):
            functorch.push_dynamic_layer_stack(layer)


@contextmanager
def function_modes_lifted() -> Iterator[None]:
    """Step outside every TorchFunctionMode. Subclasses keep their behaviour."""
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def has_dispatch_modes() -> bool:
    """Whether a TorchDispatchMode sees the torch calls of this thread."""
    return torch._C._len_torch_dispatch_stack() > 0 or _has_early_modes()


def dispatch_modes_lifted() -> AbstractContextManager[Any]:
    """Step outside every TorchDispatchMode. Subclasses keep their behaviour."""
    lift = private("torch.utils._python_dispatch._disable_current_modes", _READING)
    context: AbstractContextManager[Any] = lift()
    return context


@contextmanager
def jit_trace_paused() -> Iterator[None]:
    """Keep jit.trace from recording."""
    state = torch._C._get_tracing_state()
    if state is None:
        yield
        return
    private("torch._C._set_tracing_state", _READING)(None)
    try:
        yield
    finally:
        private("torch._C._set_tracing_state", _READING)(state)


def is_func_transform_running() -> bool:
    """Whether this thread is inside a torch.func transform."""
    return torch._C._are_functorch_transforms_active()


def storage_holder_count(tensor: torch.Tensor) -> int:
    """How many tensors hold the storage of `tensor`, itself included."""
    storage = tensor.untyped_storage()  # which is a holder too
    return int(private("torch._C._storage_Use_Count", "numpy_function")(storage._cdata)) - 1


# Dynamo traces the functions from here on, so they cannot go through `private`, which is cached.
# It has been imported by the time any of them runs.


def break_graph(reason: str) -> None:
    """End Dynamo's graph here. Where one graph is required, it raises with `reason`."""
    torch._dynamo.graph_break(msg=reason)


def never_compile_alone(fn: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling `fn` when eager code calls it. It may still inline `fn`."""
    torch._dynamo.eval_frame.skip_code(fn.__code__)


def constant_to_dynamo(fn: _F) -> _F:
    """``torch.compiler.assume_constant_result``, without its import of Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def screened_input(x: Any, stand_in: Callable[[Any], torch.Tensor | None]) -> torch.Tensor | None:
    """While Dynamo traces: a tensor input on the memory of `x`, if `stand_in` gives an example.

    `stand_in` sees the real ndarray, if `x` is an input that Dynamo has not read yet. The graph is
    then tied to its exact type, which Dynamo's own guards confuse with subclasses.
    """
    tensor = None
    torch._dynamo.comptime.comptime(_screen_input)  # which may set `tensor`
    return tensor


def _screen_input(context: Any) -> None:
    dynamo = torch._dynamo
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    names = tracer.symbolic_locals
    x = names["x"]
    is_unread = issubclass(type(x), dynamo.variables.LazyVariableTracker) and not x.is_realized()
    if is_unread and type(x.peek_value()) is np.ndarray:
        dynamo.guards.install_guard(x.source.make_guard(dynamo.guards.GuardBuilder.TYPE_MATCH))
        example = names["stand_in"].get_function()(x.peek_value())
        if example is not None and tracer.output.export:  # where an array can only be a constant
            store = dynamo.variables.functions.invoke_and_store_as_constant
            names["tensor"] = store(tracer, example.clone, f"array_{id(x.peek_value())}", [], {})
        elif example is not None:
            source = dynamo.source.NumpyTensorSource(x.source)
            names["tensor"] = dynamo.variables.builder.VariableBuilder(tracer, source)(example)


# Truthy while Dynamo waits to compile the next Python frame. It is torch's own C function, since
# every conversion asks.
dynamo_frame_hook: Callable[[], object] = getattr(
    sys.modules.get("torch._C._dynamo.eval_frame"), "get_eval_frame_callback", lambda: None
)
