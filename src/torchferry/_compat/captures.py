"""Gets the real Python object behind a value that Dynamo is tracing."""

import dis
import functools
import types
import weakref
from collections.abc import Callable, Sequence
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

# Gives the object that was captured. It holds an object from outside the compiled code weakly,
# since Dynamo keeps a graph until such objects die. It raises ReferenceError after that.
Capture = Callable[[], Any]

# The captures of the call that is being traced. Dynamo traces in one thread at a time.
_captures: list[Capture] = []


def capture(value: object) -> int:
    """In code that Dynamo traces: find the real `value`, and return a number for `take`."""
    _comptime(_capture_value)
    return int(_latest())


def take(numbers: Sequence[int]) -> list[Capture]:
    """The captures of one call. Any others are dropped."""
    taken = [_captures[number] for number in numbers]
    _captures.clear()
    return taken


@torch.compiler.assume_constant_result
def _latest() -> int:
    return len(_captures) - 1


# Dynamo's context, tracer, variables and sources have no stable types, hence Any.


def _capture_value(ctx: Any) -> None:
    tracer = ctx._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    _captures.append(_captured(tracer, tracer.symbolic_locals["value"]))


def _captured(tracer: Any, variable: Any) -> Capture:
    # Dynamo's own as_python_constant copies lists, so a callback would append to the copy.
    kind = type(variable.unwrap()).__name__
    if kind == "UserMethodVariable":
        return _made(types.MethodType, _strong(variable.fn), _captured(tracer, variable.obj))
    if kind == "GetAttrVariable":
        return _made(getattr, _captured(tracer, variable.obj), _strong(variable.name))
    if variable.source is not None:
        return _guarded(tracer, variable.source)
    if kind == "FunctoolsPartialVariable":
        parts = [_captured(tracer, part) for part in (variable.func, *variable.args)]
        keywords = {key: _captured(tracer, value) for key, value in variable.keywords.items()}
        return _made(functools.partial, *parts, **keywords)
    if kind == "NestedUserFunctionVariable" and not _assigns_nonlocal(variable.get_code()):
        return _nested_function(tracer, variable)
    if kind == "NestedUserFunctionVariable" or not variable.is_python_constant():
        raise _torch.unsupported(
            "torchferry cannot pass on an object that exists only inside compiled code. "
            "Pass tensors and arrays by position, and make other objects outside."
        )
    return _strong(variable.as_python_constant())


def _nested_function(tracer: Any, variable: Any) -> Capture:
    code, scope, load = (
        variable.get_code(),
        variable.f_globals,
        tracer.output.side_effects.load_cell,
    )
    closure = variable.closure.items if variable.closure else ()
    cells = [_captured(tracer, load(cell)) for cell in closure]
    defaults = [_captured(tracer, x) for x in variable.defaults.items] if variable.defaults else []
    keywords = _captured(tracer, variable.kwdefaults) if variable.kwdefaults else _strong(None)

    def make() -> types.FunctionType:
        function = types.FunctionType(
            code,
            scope,
            argdefs=tuple(default() for default in defaults) or None,
            closure=tuple(types.CellType(cell()) for cell in cells),
        )
        function.__kwdefaults__ = keywords()
        return function

    return make


def _guarded(tracer: Any, source: Any) -> Capture:
    if type(source).__name__ == "NumpyTensorSource":  # the array, not Dynamo's tensor of it
        source = source.base
    scope = {"L": tracer.output.local_scope, "G": tracer.output.global_scope}
    expression = source.name() if callable(source.name) else source.name
    value = eval(expression, {**_torch.guard_scope(), **scope})
    if getattr(value, "__self__", None) is not None and hasattr(source, "member"):
        owner = _guarded(tracer, source.base)
        if value.__self__ is owner():  # a bound method, which is a new object at every access
            return _made(getattr, owner, _strong(source.member))
    _torch.install_guard(source.make_guard(_torch.same_object))
    is_weak = type(value).__weakrefoffset__ and not isinstance(value, type)
    return functools.partial(_alive, weakref.ref(value)) if is_weak else _strong(value)


def _strong(value: object) -> Capture:
    return lambda: value


def _alive(reference: Capture) -> object:
    if (value := reference()) is None:
        raise ReferenceError("A compiled graph passes torchferry an object that no longer exists.")
    return value


def _made(make: Callable[..., object], /, *args: Capture, **kwargs: Capture) -> Capture:
    return lambda: make(*[arg() for arg in args], **{k: v() for k, v in kwargs.items()})


def _assigns_nonlocal(code: types.CodeType) -> bool:
    # The rebuilt function has cells of its own, so the caller would never see the assignment.
    instructions = dis.get_instructions(code)
    return any(i.opname == "STORE_DEREF" and i.argval in code.co_freevars for i in instructions)
