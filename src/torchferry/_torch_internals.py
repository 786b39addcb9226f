"""Every private torch name that torchferry uses. tests/internals checks that each still behaves.

Names are looked up late, or have a safe stand-in, so that one that disappears breaks only the
feature that needs it.
"""

import dis
import functools
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch


@functools.cache
def private(name: str, feature: str) -> Any:
    """The object called `name`, such as ``"torch._C._is_tracing"``, imported if need be."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"torchferry needs {name} for {feature}, and torch {torch.__version__} does not "
            "have it. Upgrade torchferry, or install a torch that it supports."
        ) from error


# ---- Fast paths, structures and building ---------------------------------------------------------


def _or_yes(owner: Any, name: str) -> Any:
    # These only guard fast paths, so where torch cannot be asked, "yes" is the safe answer.
    return getattr(owner, name, lambda: True)


# Left as torch's own C functions, since the C core calls them on every conversion.
INTERCEPTION_PROBES: tuple[Callable[[], object], ...] = (
    _or_yes(torch._C, "_are_functorch_transforms_active"),
    _or_yes(torch._C, "_len_torch_dispatch_stack"),
    _or_yes(torch._C, "_len_torch_function_stack"),
    _or_yes(torch._C, "_is_tracing"),
)
forward_ad_level: Callable[[], int] = functools.partial(
    getattr, torch.autograd.forward_ad, "_current_level", 0
)


def is_intercepted() -> bool:
    """Whether a transform, a tracer or a mode sees the torch calls of this thread."""
    transforms, dispatch_modes, function_modes, jit = INTERCEPTION_PROBES
    return bool(transforms() or dispatch_modes() or function_modes() or jit())


def pytree_node(cls: type) -> Any:
    """The entry of `cls` in torch's pytree registry, or None."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)


def custom_collate_functions() -> list[tuple[Any, Callable[[Any], Any]]]:
    """The types that users have registered with default_collate, each with its function."""
    module = "torch.utils.data._utils.collate"
    registry = getattr(sys.modules.get(module), "default_collate_fn_map", {})
    return [
        (types, functools.partial(function, collate_fn_map=registry))
        for types, function in registry.items()
        if getattr(function, "__module__", None) != module
    ]


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """`size` bytes that reach another process with no copy."""
    new = private("torch.UntypedStorage._new_shared", "collating into shared memory")
    storage: torch.UntypedStorage = new(size)
    return storage


def jagged_view() -> Callable[..., torch.Tensor]:
    """What ``torch.nested.nested_tensor_from_jagged`` calls for values and offsets."""
    name = "torch.nested._internal.nested_tensor:nested_view_from_values_offsets"
    view: Callable[..., torch.Tensor] = private(name, "layout=torch.jagged")
    return view


# ---- Converting one tensor -----------------------------------------------------------------------


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is one of autograd's tensors of zeros, which have no memory."""
    return bool(private("torch:Tensor._is_zerotensor", "to_numpy")(tensor))


def subclass_overrides_disabled() -> AbstractContextManager[None]:
    """A context in which the ``__torch_function__`` of a tensor subclass is not called."""
    guard: AbstractContextManager[None] = private(
        "torch._C:DisableTorchFunctionSubclass", "tensor subclasses"
    )()
    return guard


def flatten_and_join(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The elements of dense tensors of one dtype, end to end, with no Python call for each."""
    flat: torch.Tensor = private("torch._utils:_flatten_dense_tensors", "devices")(tensors)
    return flat


# ---- Copy on write -------------------------------------------------------------------------------

_SHARING = "sharing read-only memory"


def storage_impl_getter() -> Callable[[torch.Tensor], int]:
    """A function that gives the address of a tensor's ``c10::StorageImpl``."""
    getter: Callable[[torch.Tensor], int] = private("torch._C._storage_id", _SHARING)
    return getter


def dispatch_mode_count() -> int:
    """How many dispatch modes, tracers among them, see the torch calls of this thread."""
    return int(private("torch._C._len_torch_dispatch_stack", _SHARING)())


def write_count(tensor: torch.Tensor) -> int:
    """How many in-place ops autograd has seen on `tensor` and its views."""
    return tensor._version


# ---- Reading values under transforms and tracers -------------------------------------------------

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


def constant_under_dynamo(fn: _F) -> _F:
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


# ---- numpy_op and debug_callback -----------------------------------------------------------------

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


# ---- From FX to Inductor, without Dynamo ---------------------------------------------------------

_LINKING = "compiling PyTensor graphs"


def is_traced_or_transformed() -> bool:
    """Whether something must see each op that this thread runs, which compiled code would hide."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    """The rewrites that Inductor expects a graph to have been through."""
    return dict(private("torch._inductor.decomposition.select_decomp_table", _LINKING)())


def trace_without_data(
    fn: Callable[..., Any], inputs: Sequence[torch.Tensor], decompositions: Mapping[Any, Any]
) -> torch.fx.GraphModule:
    """The ATen graph of `fn`, free of mutation. Reading a value while tracing raises."""
    make_fx = private("torch.fx.experimental.proxy_tensor.make_fx", _LINKING)
    fake_mode = private("torch._subclasses.FakeTensorMode", _LINKING)
    shape_env = private("torch.fx.experimental.symbolic_shapes.ShapeEnv", _LINKING)
    # Inductor caches a graph only if it has a shape environment.
    mode = fake_mode(
        allow_non_fake_inputs=True,
        static_shapes=True,
        shape_env=shape_env(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False),
    )
    fakes = [mode.from_tensor(tensor) for tensor in inputs]
    with mode, private("torch._dispatch.python.enable_python_dispatcher", _LINKING)():
        # In two passes, because under functionalize `.numpy()` gives garbage and does not raise.
        functional = torch.func.functionalize(make_fx(fn)(*fakes))
        graph: torch.fx.GraphModule = make_fx(functional, decompositions)(*fakes)
    return graph


def inductor_compile(
    graph: torch.fx.GraphModule, options: Mapping[str, Any]
) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    """Inductor's code for a traced graph. It checks nothing, and empties the list it is given."""
    compile_graph = private("torch._inductor.compile_fx.compile_fx_inner", _LINKING)
    config = private("torch._inductor.config", _LINKING)
    state = private("torch._inductor.virtualized.V", _LINKING)
    tracing = private("torch._guards.tracing", _LINKING)
    tracing_context = private("torch._guards.TracingContext", _LINKING)
    fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    mode = fakes[0].fake_mode
    with config.patch(dict(options)), state.set_fake_mode(mode), tracing(tracing_context(mode)):
        compiled = compile_graph(graph, fakes, is_inference=True)
    call: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]] = compiled.current_callable
    return call


def with_own_allocators(
    code: Callable[..., Any],
    wrap_allocate: Callable[[Any], Any],
    wrap_view: Callable[[Any], Any],
) -> Callable[..., Any]:
    """A copy of Inductor's `code` that wraps its two ways of making a CPU buffer.

    Code that makes its buffers in some other way just goes on doing so.
    """
    function = getattr(code, "__func__", code)
    names = dict(function.__globals__)
    for name, wrap in (("empty_strided_cpu", wrap_allocate), ("reinterpret_tensor", wrap_view)):
        if name in names:
            names[name] = wrap(names[name])
    copy = types.FunctionType(function.__code__, names, closure=function.__closure__)
    return types.MethodType(copy, code.__self__) if isinstance(code, types.MethodType) else copy
