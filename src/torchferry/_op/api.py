"""numpy_op."""

import copy
import copyreg
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np
import torch

from torchferry._errors import type_name
from torchferry._op import arguments, dispatch, layout, pickling
from torchferry._op import call as calls
from torchferry._op import definition as definitions
from torchferry._op.call import Call
from torchferry._op.definition import Definition
from torchferry._op.fingerprint import is_importable
from torchferry._op.signature import parse
from torchferry._rules import dtypes as _dtypes

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class NumpyOp:
    """A NumPy function that takes and returns tensors. `numpy_op` makes one."""

    def __init__(self, definition: Definition) -> None:
        dispatch.install(definition)
        arguments.hide_from_dynamo()
        self._definition = definition
        count = len(definition.signature.inputs) if definition.signature else -1
        self._tensors_only = Call(definition, ("tuple", *[layout.TENSOR] * count))
        self._count = count
        self.__qualname__ = definition.name
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = definition.name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return arguments.call_under_dynamo(self._definition, args, kwargs)
        if len(args) == self._count and not kwargs:
            result = dispatch.invoke_on_tensors(self._tensors_only, args)
            if result is not NotImplemented:
                return result
        return arguments.call(self._definition, args, kwargs)

    def register_vjp(self, rule: _Rule, /) -> _Rule:
        """Set the rule for reverse mode. Forward mode follows from it.

        Parameters
        ----------
        rule : callable
            ``rule(inputs, output, grad_output, **kwargs)`` returns one gradient per
            positional argument, or None for one that it cannot differentiate by. It is
            written with tensors, for one core slice, and may call other ops.

        Examples
        --------
        >>> import numpy as np, torch, torchferry
        >>> exp = torchferry.numpy_op(np.exp)
        >>> @exp.register_vjp
        ... def _(inputs, output, grad_output):
        ...     return grad_output * output
        >>> torch.func.grad(exp)(torch.tensor(0.0))
        tensor(1.)
        """
        self._definition.vjp = _require_callable("register_vjp: the rule", rule)
        definitions.revise(self._definition)
        return rule

    def register_jvp(self, rule: _Rule, /) -> _Rule:
        """Set the rule for forward mode. Reverse mode follows from it.

        Parameters
        ----------
        rule : callable
            ``rule(inputs, output, tangents, **kwargs)`` returns the tangent of the output.
            `tangents` has the structure of `inputs`, with zeros for inputs held constant.
            It is written with tensors, for one core slice, and may call other ops.

        Examples
        --------
        >>> import numpy as np, torch, torchferry
        >>> exp = torchferry.numpy_op(np.exp)
        >>> @exp.register_jvp
        ... def _(inputs, output, tangents):
        ...     return tangents[0] * output
        >>> torch.func.grad(exp)(torch.tensor(0.0))
        tensor(1.)
        """
        self._definition.jvp = _require_callable("register_jvp: the rule", rule)
        definitions.revise(self._definition)
        return rule

    def __repr__(self) -> str:
        return f"<numpy_op {self._definition.name}>"

    def _fields(self) -> dict[str, Any]:
        return {f.name: getattr(self._definition, f.name) for f in dataclasses.fields(Definition)}

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A worker has a __main__ of its own.
        by_value = self.__module__ == "__main__" and pickling.can_pickle_by_value()
        if is_importable(self) and not by_value:
            return self.__qualname__
        fields = {name: pickling.portable(value) for name, value in self._fields().items()}
        return copyreg.__newobj__, (type(self),), fields  # type: ignore[attr-defined]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        NumpyOp.__init__(self, Definition(**fields))

    def __copy__(self) -> "NumpyOp":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "NumpyOp":
        # Like a function, an op is its own copy. One that wraps a method follows the instance.
        fields = self._fields()
        if all(not callable(v) or _is_plain_function(v) for v in fields.values()):
            return self
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(fields, memo))
        return clone


class _Method(NumpyOp):
    """An op whose function takes ``self``. The instance is a static argument."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, **{calls.RECEIVER: instance})


def _is_plain_function(x: Any) -> bool:
    return isinstance(x, (np.ufunc, types.FunctionType)) or is_importable(x)


def _require_callable(what: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{what} must be callable, but it is a {type_name(value)}.")
    return value


@overload
def numpy_op(fn: Callable[..., Any], /, **options: Any) -> NumpyOp: ...
@overload
def numpy_op(fn: None = None, /, **options: Any) -> Callable[[Callable[..., Any]], NumpyOp]: ...
def numpy_op(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    /,
    *,
    signature: str | None = None,
    out: Callable[..., Any] | None = None,
    dtype: Any = None,
    vectorized: bool = False,
    finite_differences: bool = False,
    workers: int = 1,
    name: str | None = None,
    version: str | None = None,
) -> NumpyOp | Callable[[Callable[..., Any]], NumpyOp]:
    """Make a NumPy function into an op that works under autograd, torch.func, compile and export.

    Parameters
    ----------
    fn : callable
        A pure function of read-only arrays. Keyword arguments of a call are static, and
        reach `fn` and the rules as they are. Leave `fn` out to get a decorator.
    signature : str, optional
        A gufunc signature, such as ``"(n,n),(n)->(n)"``. Leading dimensions broadcast.
        A NumPy ufunc brings its own.
    out : callable, optional
        Instead of `signature`: maps the arguments, with meta tensors for their arrays, to
        the result as meta tensors. Arguments and result may be nested. A size that depends
        on the data is ``torch.library.get_ctx().new_dynamic_size()``. With neither, `fn`
        gets whole arrays and returns one of their broadcast shape.
    dtype : dtype or tuple of dtypes, optional
        The dtype of the outputs, or of each. The default is the promoted dtype of the inputs.
    vectorized : bool
        Whether `fn` handles leading dimensions itself. If not, it is called once per slice.
    finite_differences : bool
        Whether to differentiate numerically where no rule applies.
    workers : int
        The number of threads that share the slices.
    name : str, optional
        The name in errors, profiles and graphs. The default is the name of `fn`.
    version : str, optional
        What a saved program knows the op by, beside its name. The default is a digest of
        `fn`, so a program refuses a function that has changed. Set it to allow changes.

    Returns
    -------
    NumpyOp
        A function of tensors, with the methods ``register_vjp`` and ``register_jvp``.

    Examples
    --------
    >>> import numpy as np, torch, torchferry
    >>> @torchferry.numpy_op(signature="(n)->()")
    ... def norm(x):
    ...     return np.linalg.norm(x)
    >>> @norm.register_vjp
    ... def _(inputs, output, grad_output):
    ...     return grad_output * inputs[0] / output
    >>> torch.vmap(torch.func.grad(norm))(torch.tensor([[3.0, 4.0], [0.0, 2.0]]))
    tensor([[0.6000, 0.8000],
            [0.0000, 1.0000]])
    """
    if signature is not None and out is not None:
        raise TypeError("numpy_op: signature= and out= both declare the outputs. Pass one of them.")
    if out is not None:
        _require_callable("numpy_op: out=", out)
    if not isinstance(workers, int) or workers < 1:
        raise ValueError(f"numpy_op: workers={workers!r} must be a positive integer.")
    for keyword, text in (("name", name), ("version", version)):
        if text is not None and not (isinstance(text, str) and text):
            raise TypeError(f"numpy_op: {keyword}={text!r} must be a string that is not empty.")
    parsed = None if signature is None else parse(signature)
    if isinstance(dtype, (tuple, list)):
        dtype = tuple(None if entry is None else _dtypes.torch_dtype(entry) for entry in dtype)
        if parsed and len(dtype) != len(parsed.outputs):
            raise ValueError(
                f"numpy_op: dtype= has {len(dtype)} entries for {len(parsed.outputs)} outputs."
            )
    elif dtype is not None:
        dtype = _dtypes.torch_dtype(dtype)

    def define(function: Callable[..., Any]) -> NumpyOp:
        _require_callable("numpy_op: the function", function)
        own = isinstance(function, np.ufunc) and parsed is None and out is None
        definition = Definition(
            name or _name_of(function),
            function,
            parse(_ufunc_signature(function)) if own else parsed,
            out,
            dtype,
            vectorized or own,
            finite_differences,
            workers,
            version=version or "",
        )
        return (_Method if calls.takes_self(function) else NumpyOp)(definition)

    if torch.compiler.is_dynamo_compiling():
        define = torch.compiler.disable(define)
    return define if fn is None else define(fn)


def _name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _ufunc_signature(ufunc: Any) -> str:
    elementwise = f"{','.join(['()'] * ufunc.nin)}->{','.join(['()'] * ufunc.nout)}"
    # np.matmul marks dimensions as optional, which makes no sense beside a batch.
    return str(ufunc.signature or elementwise).replace("?", "")
