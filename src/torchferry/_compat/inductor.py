"""From FX to Inductor, without Dynamo."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchferry._compat.names import PrivateNames

# Inductor's Python wrapper around its kernels. It checks nothing, and empties the list it is given.
Code: TypeAlias = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
Decompositions: TypeAlias = dict[Any, Callable[..., Any]]

_torch = PrivateNames(
    "compiling PyTensor graphs",
    compile_graph="torch._inductor.compile_fx:compile_fx_inner",
    config="torch._inductor.config",
    decompositions="torch._inductor.decomposition:select_decomp_table",
    detect_fake_mode="torch._guards:detect_fake_mode",
    python_dispatcher="torch._dispatch.python:enable_python_dispatcher",
    state="torch._inductor.virtualized:V",
    tracing="torch._guards:tracing",
    tracing_context="torch._guards:TracingContext",
)


def inductor_decompositions() -> Decompositions:
    """The rewrites that Inductor expects a graph to have been through."""
    return dict(_torch.decompositions())


def trace_without_data(
    fn: Callable[..., Sequence[torch.Tensor]],
    inputs: Sequence[torch.Tensor],
    decompositions: Decompositions,
) -> torch.fx.GraphModule:
    """The ATen graph of `fn`, free of mutation. Raises if `fn` reads the values in a tensor."""

    def trace(fn: Callable[..., Any], table: Decompositions) -> torch.fx.GraphModule:
        # Inside Dynamo, make_fx would take over the fake mode of the graph that is being traced.
        with _torch.tracing(None), _torch.python_dispatcher():
            return make_fx(fn, table, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)

    # In two passes, because under functionalize `.numpy()` gives garbage and does not raise
    # (torch 2.13).
    module = trace(fn, {})
    if not all(map(_has_static_result, module.graph.nodes)):
        raise RuntimeError("the traced function reads the values in a tensor.")
    return trace(torch.func.functionalize(module), decompositions)


def writes_to_a_tensor(graph: torch.fx.GraphModule) -> bool:
    """Whether a graph from `trace_without_data` writes to a tensor that it did not make."""
    schemas = (getattr(node.target, "_schema", None) for node in graph.graph.nodes)
    return any(schema.is_mutable for schema in schemas if schema is not None)


def _has_static_result(node: torch.fx.Node) -> bool:
    value = node.meta.get("val")
    numbers = value.shape if isinstance(value, torch.Tensor) else [value]
    return not any(isinstance(n, (torch.SymInt, torch.SymFloat, torch.SymBool)) for n in numbers)


def inductor_compile(graph: torch.fx.GraphModule, options: Mapping[str, object]) -> Code:
    """Inductor's code for a traced graph."""
    fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    mode = _torch.detect_fake_mode(fakes)
    with (
        _torch.config.patch(dict(options)),
        _torch.state.set_fake_mode(mode),
        _torch.tracing(_torch.tracing_context(mode)),
    ):
        code: Code = _torch.compile_graph(graph, fakes, is_inference=True).current_callable
    return code


def with_wrapped_kernels(
    code: Code, wrap: Callable[[Callable[..., None]], Callable[..., None]]
) -> Code:
    """A copy of `code` that wraps each of its C++ kernels. They write into their arguments."""
    function: Any = getattr(code, "__func__", code)
    names = {
        name: wrap(value) if name.startswith("cpp_") else value
        for name, value in function.__globals__.items()
    }
    copy = types.FunctionType(function.__code__, names, closure=function.__closure__)
    return types.MethodType(copy, code.__self__) if isinstance(code, types.MethodType) else copy
