"""What conversions need from Dynamo."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry._compat.names import PrivateNames

_torch = PrivateNames(
    "converting under torch.compile",
    graph_break="torch._dynamo:graph_break",
    skip_code="torch._dynamo.eval_frame:skip_code",
    skip_frame="torch._dynamo.exc:SkipFrame",
    comptime="torch._dynamo.comptime:comptime",
    lazy_variable="torch._dynamo.variables:LazyVariableTracker",
    variable_builder="torch._dynamo.variables.builder:VariableBuilder",
    store_constant="torch._dynamo.variables.functions:invoke_and_store_as_constant",
    install_guard="torch._dynamo.guards:install_guard",
    type_guard="torch._dynamo.guards:GuardBuilder.TYPE_MATCH",
    array_source="torch._dynamo.source:NumpyTensorSource",
)
# Dynamo cannot trace a lookup, so it is made now. Only `_compile` imports this module.
_graph_break, _comptime = _torch.graph_break, _torch.comptime


def break_graph(reason: str) -> None:
    """End Dynamo's graph here. Where one graph is required, it raises with `reason`."""
    _graph_break(msg=reason)


def never_compile_alone(fn: Callable[..., object]) -> None:
    """Keep Dynamo from compiling `fn` when eager code calls it. It may still inline `fn`."""
    _torch.skip_code(fn.__code__)


def screened_input(x: Any, stand_in: Callable[[Any], torch.Tensor | None]) -> torch.Tensor | None:
    """While Dynamo traces: a tensor input on the memory of `x`, if `stand_in` gives an example.

    `stand_in` sees the real ndarray, if `x` is an input that Dynamo has not read yet. The graph is
    then tied to its exact type, which Dynamo's own guards confuse with subclasses. If `stand_in`
    raises ValueError, the caller's frame is not compiled.
    """
    tensor = None
    _comptime(_screen_input)  # which may set `tensor`
    return tensor


def _screen_input(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    names = tracer.symbolic_locals
    x = names["x"]
    is_unread = issubclass(type(x), _torch.lazy_variable) and not x.is_realized()
    if is_unread and type(x.peek_value()) is np.ndarray:
        _torch.install_guard(x.source.make_guard(_torch.type_guard))
        try:
            example = names["stand_in"].get_function()(x.peek_value())
        except ValueError as error:
            # At a graph break, Dynamo would read the array all the same.
            raise _torch.skip_frame(str(error)) from None
        if example is not None and tracer.output.export:  # where an array can only be a constant
            store = _torch.store_constant
            names["tensor"] = store(tracer, example.clone, f"array_{id(x.peek_value())}", [], {})
        elif example is not None:
            source = _torch.array_source(x.source)
            names["tensor"] = _torch.variable_builder(tracer, source)(example)
