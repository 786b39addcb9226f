"""From FX to Inductor, without Dynamo."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchferry._compat.names import private

_LINKING = "compiling PyTensor graphs"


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
