"""What differs between versions of Python."""

import inspect
import sys
import types
from collections.abc import Callable


def signature(function: Callable[..., object]) -> inspect.Signature:
    """`inspect.signature`, which tolerates annotations imported only for type checkers."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def copy_function(function: types.FunctionType) -> types.FunctionType:
    """A copy whose annotations can be read, even those imported only for type checkers."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    if sys.version_info >= (3, 14):
        import annotationlib

        copy.__annotations__ = annotationlib.get_annotations(
            function, format=annotationlib.Format.STRING
        )
    else:
        copy.__annotations__ = function.__annotations__
    return copy
