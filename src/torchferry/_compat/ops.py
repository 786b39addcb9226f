"""The dispatcher, autograd, torch.func and Dynamo, as numpy_op needs them."""

import dis
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from torchferry._compat.modes import is_intercepted
from torchferry._compat.names import private

_F = TypeVar("_F", bound=Callable[..., Any])
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _op_name(name: str) -> Any:
    return private(name, "numpy_op")


def require_names_for_ops() -> None:
    """Fail clearly if a name is gone that the functions below spell out, for speed."""
    for module, names in {
        "torch": "_is_functional_tensor _from_functional_tensor _remove_batch_dim _add_batch_dim",
        "torch.autograd.forward_ad": "_current_level _set_fwd_grad_enabled",
        "torch._C": "_has_storage _is_fwd_grad_enabled _is_tracing "
        "_get_dispatch_mode _TorchDispatchModeKey _dispatch_tls_is_dispatch_key_included "
        "_autograd._profiler_enabled",
        "torch._C._functorch": "unwrap_if_dead maybe_get_level _wrap_for_grad _unwrap_for_grad "
        "_add_batch_dim _unwrap_batched is_legacy_batchedtensor",
    }.items():
        for name in names.split():
            _op_name(f"{module}:{name}")


# The dispatcher


def needs_dispatcher(values: Sequence[Any]) -> bool:
    """False if all are plain tensors, and no transform, tracer or profiler would see a call."""
    for x in values:
        if type(x) not in _PLAIN or x.is_meta:
            return True
        # A wrapper that outlives its transform has no storage, or a stale one.
        if not torch._C._has_storage(x) or torch._is_functional_tensor(x):
            return True
    return is_intercepted() or is_profiling()


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def may_be_recording_graph() -> bool:
    """Whether an op that is called now could end up in a graph."""
    return bool(
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or is_faking()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def is_faking() -> bool:
    """Whether tensors have no values now."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def redispatch_below_autograd(overload: Any, keyset: Any, *args: Any) -> Any:
    with _op_name("torch._C._AutoDispatchBelowAutograd")():
        return overload.redispatch(keyset & _op_name("torch._C._after_autograd_keyset"), *args)


def register_ordered_effect(overload: Any) -> None:
    """Keep compilers from dropping or reordering calls of `overload`."""
    ordered = _op_name("torch._higher_order_ops.effects:_EffectType").ORDERED
    _op_name("torch._higher_order_ops.effects:_register_effectful_op")(overload, ordered)


def serving_library_ctx(ctx: object) -> Any:
    """Make ``torch.library.get_ctx()`` return `ctx`, in every thread."""
    return _op_name("torch._library.fake_impl:set_ctx_getter")(lambda: ctx)


def require_equal_sizes(a: Any, b: Any, message: str) -> None:
    """Compare symbolic sizes: now where they are known, else when the graph runs."""
    _op_name("torch._check_value")(a == b, lambda: message)


# Autograd


def is_forward_grad_enabled() -> bool:
    return torch._C._is_fwd_grad_enabled()


def forward_grad_mode(enabled: bool) -> Any:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(enabled)


def single_level_function(name: str, **methods: Callable[..., Any]) -> Any:
    """Like a subclass of autograd.Function, but one that torch.func does not take over."""
    base = _op_name("torch.autograd.function:_SingleLevelFunction")
    members = {key: staticmethod(method) for key, method in methods.items()}
    key = torch.autograd.Function._compiled_autograd_key
    return type(name, (base,), {**members, "_compiled_autograd_key": staticmethod(key)})


def apply_at_one_level(function: Any, *args: Any) -> Any:
    """Apply a `single_level_function` to the innermost transform's wrappers as they are."""
    with _op_name("torch._functorch.utils:enable_single_level_autograd_function")():
        return function.apply(*args)


def backward_will_reach(node: Any) -> bool:
    """Whether the running backward pass uses the gradient that flows into `node`."""
    try:
        return bool(_op_name("torch._C._will_engine_execute_node")(node))
    except RuntimeError:  # torch's answer for a leaf that autograd.grad was asked about
        return True


# The levels of torch.func


def innermost_transform() -> Any:
    """An object with ``key().name``, ``level()`` and the context manager ``lower()``."""
    return _op_name("torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter")()


def without_dead_wrappers(tensor: torch.Tensor) -> torch.Tensor:
    return torch._C._functorch.unwrap_if_dead(tensor)


def wrap_for_autodiff(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._C._functorch._wrap_for_grad(tensor, level)


def unwrap_for_autodiff(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._C._functorch._unwrap_for_grad(tensor, level)


def wrap_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._C._functorch._add_batch_dim(tensor, 0, level)


def unwrap_batch(tensor: torch.Tensor, level: int) -> tuple[torch.Tensor, int | None]:
    return torch._C._functorch._unwrap_batched(tensor, level)


def wrap_for_functionalize(tensor: torch.Tensor, level: int) -> torch.Tensor:
    wrapped: torch.Tensor = _op_name("torch._C._functorch._wrap_functional_tensor")(tensor, level)
    return wrapped


def unwrap_for_functionalize(tensor: torch.Tensor) -> torch.Tensor:
    """The current value of a functional wrapper, with pending writes applied."""
    _op_name("torch._sync")(tensor)
    return torch._from_functional_tensor(tensor)


# The older vmap behind is_grads_batched= and vectorize=


def legacy_vmap_level() -> int:
    level: int = _op_name("torch._C._vmapmode_increment_nesting")() - 1
    _op_name("torch._C._vmapmode_decrement_nesting")()
    return level


def is_legacy_batch(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def unwrap_legacy_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._remove_batch_dim(tensor, level, 1, 0)


def wrap_legacy_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(tensor, 0, level)


# Dynamo


def constant_under_dynamo(fn: _F) -> _F:
    """``torch.compiler.assume_constant_result``, without its import of Dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling a frame of `function`, or any frame that it calls."""
    frames = _op_name("torch._C._dynamo.eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_inside_torch_compile() -> bool:
    return _op_name("torch._guards:CompileContext").try_get() is not None


# The objects that `capture_from_dynamo` found, by name. Compiled graphs refer to them.
DYNAMO_CAPTURES: dict[str, Any] = {}
_unclaimed: list[str] = []


def capture_from_dynamo(value: Any) -> Any:
    """In code that Dynamo traces: keep the real `value`, and return its name as a capture.

    After a graph break the rest may run uncompiled. The result is then `value` itself.
    """
    from torch._dynamo.comptime import comptime

    comptime(_capture_value)
    return _claim_capture() or value


@constant_under_dynamo
def _claim_capture() -> str:
    return _unclaimed.pop() if _unclaimed else ""


def _capture_value(ctx: Any) -> None:
    tracer = ctx._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    value = _real_object(tracer, tracer.symbolic_locals["value"])
    DYNAMO_CAPTURES[str(id(value))] = value
    _unclaimed[:] = [str(id(value))]


def _real_object(tracer: Any, variable: Any) -> Any:
    # Dynamo's own as_python_constant copies lists, so a callback would append to the copy.
    real = functools.partial(_real_object, tracer)
    kind = type(variable.unwrap()).__name__
    if kind == "UserMethodVariable":
        return types.MethodType(variable.fn, real(variable.obj))
    if kind == "GetAttrVariable":
        return getattr(real(variable.obj), variable.name)
    if variable.source is not None:
        return _guarded_value(tracer, variable.source)
    if kind == "FunctoolsPartialVariable":
        keywords = {key: real(value) for key, value in variable.keywords.items()}
        return functools.partial(real(variable.func), *map(real, variable.args), **keywords)
    if kind == "NestedUserFunctionVariable" and not _assigns_nonlocal(variable.get_code()):
        cells = variable.closure.items if variable.closure else ()
        function = types.FunctionType(
            variable.get_code(),
            variable.f_globals,
            argdefs=tuple(map(real, variable.defaults.items)) if variable.defaults else None,
            closure=tuple(_real_cell(tracer, cell) for cell in cells),
        )
        function.__kwdefaults__ = real(variable.kwdefaults) if variable.kwdefaults else None
        return function
    if kind == "NestedUserFunctionVariable" or not variable.is_python_constant():
        tracer_error = _op_name("torch._dynamo.exc:Unsupported")
        raise tracer_error(
            "torchferry cannot pass on an object that exists only inside compiled code. "
            "Pass tensors and arrays by position, and make other objects outside."
        )
    return variable.as_python_constant()


def _guarded_value(tracer: Any, source: Any) -> Any:
    if type(source).__name__ == "NumpyTensorSource":  # the array, not Dynamo's tensor of it
        source = source.base
    guards = _op_name("torch._dynamo.guards")
    scope = {"L": tracer.output.local_scope, "G": tracer.output.global_scope}
    expression = source.name() if callable(source.name) else source.name
    value = eval(expression, {**guards._get_closure_vars(), **scope})
    if getattr(value, "__self__", None) is not None and hasattr(source, "member"):
        owner = _guarded_value(tracer, source.base)
        if value.__self__ is owner:  # a bound method, which is a new object at every access
            return value
    guards.install_guard(source.make_guard(guards.GuardBuilder.ID_MATCH))
    return value


def _assigns_nonlocal(code: types.CodeType) -> bool:
    # The rebuilt function has cells of its own, so the caller would never see the assignment.
    instructions = dis.get_instructions(code)
    return any(i.opname == "STORE_DEREF" and i.argval in code.co_freevars for i in instructions)


def _real_cell(tracer: Any, cell: Any) -> Any:
    return types.CellType(_real_object(tracer, tracer.output.side_effects.load_cell(cell)))
