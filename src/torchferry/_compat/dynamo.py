"""What conversions need from Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

_F = TypeVar("_F", bound=Callable[..., Any])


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
