"""Gets the real Python object behind a value that Dynamo is tracing."""

import dis
import functools
import types
from typing import Any

import torch

from torchferry._compat.names import PrivateNames

_torch = PrivateNames(
    "static arguments in compiled code",
    comptime="torch._dynamo.comptime:comptime",
    unsupported="torch._dynamo.exc:Unsupported",
    guard_scope="torch._dynamo.guards:_get_closure_vars",
    install_guard="torch._dynamo.guards:install_guard",
    same_object="torch._dynamo.guards:GuardBuilder.ID_MATCH",
)
# Dynamo cannot trace a lookup, so it is made now. Only `_compile` imports this module.
_comptime = _torch.comptime

# The objects that `capture` found, by name. Compiled graphs refer to them.
CAPTURES: dict[str, object] = {}
_unclaimed: list[str] = []


def capture(value: object) -> str:
    """In code that Dynamo traces: keep the real `value`, and return its name in CAPTURES."""
    _comptime(_capture_value)
    return str(_claim_capture())


@torch.compiler.assume_constant_result
def _claim_capture() -> str:
    return _unclaimed.pop()


# Dynamo's context, tracer, variables and sources have no stable types, hence Any.


def _capture_value(ctx: Any) -> None:
    tracer = ctx._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    value = _real_object(tracer, tracer.symbolic_locals["value"])
    CAPTURES[str(id(value))] = value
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
        raise _torch.unsupported(
            "torchferry cannot pass on an object that exists only inside compiled code. "
            "Pass tensors and arrays by position, and make other objects outside."
        )
    return variable.as_python_constant()


def _guarded_value(tracer: Any, source: Any) -> Any:
    if type(source).__name__ == "NumpyTensorSource":  # the array, not Dynamo's tensor of it
        source = source.base
    scope = {"L": tracer.output.local_scope, "G": tracer.output.global_scope}
    expression = source.name() if callable(source.name) else source.name
    value = eval(expression, {**_torch.guard_scope(), **scope})
    if getattr(value, "__self__", None) is not None and hasattr(source, "member"):
        owner = _guarded_value(tracer, source.base)
        if value.__self__ is owner:  # a bound method, which is a new object at every access
            return value
    _torch.install_guard(source.make_guard(_torch.same_object))
    return value


def _assigns_nonlocal(code: types.CodeType) -> bool:
    # The rebuilt function has cells of its own, so the caller would never see the assignment.
    instructions = dis.get_instructions(code)
    return any(i.opname == "STORE_DEREF" and i.argval in code.co_freevars for i in instructions)


def _real_cell(tracer: Any, cell: Any) -> types.CellType:
    return types.CellType(_real_object(tracer, tracer.output.side_effects.load_cell(cell)))
