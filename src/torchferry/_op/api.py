"""numpy_op."""

import copy
import copyreg
import dataclasses
import functools
import math
import numbers
import types
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Never,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    overload,
)

import numpy as np
import numpy.typing as npt
import torch

from torchferry._compat import dispatcher
from torchferry._errors import a_type
from torchferry._op import arguments
from torchferry._op.calls import structure
from torchferry._op.calls.call import RECEIVER, Call, Mode, parameters, takes_self
from torchferry._op.calls.definition import Definition, OnInaccurate
from torchferry._op.calls.signature import parse
from torchferry._op.dispatcher import entry, operators
from torchferry._rules import dtypes as _dtypes
from torchferry._rules import pickling

_Function = Callable[..., Any]
_F = TypeVar("_F", bound=_Function)
_Wrapped = TypeVar("_Wrapped", bound=_Function, covariant=True)
_P = ParamSpec("_P")
_DType = torch.dtype | npt.DTypeLike | None


def _rule_may_follow(method: _Function) -> _Function:
    """Called with no rule, the method gives a decorator that takes one."""

    @functools.wraps(method)
    def register(self: object, /, *rule: object, **options: object) -> object:
        if rule:
            return method(self, *rule, **options)
        return functools.partial(method, self, **options)

    return register


class NumpyOp(Generic[_Wrapped]):
    """A NumPy function that takes and returns tensors. `numpy_op` makes one."""

    def __init__(self, definition: Definition) -> None:
        operators.install(definition)
        # Dynamo may take a call into its graph, but must not compile parts of one that it left.
        dispatcher.hide_from_dynamo(NumpyOp.__call__)
        self._definition = definition
        count = len(definition.signature.inputs) if definition.signature else -1
        self._tensors_only = Call(definition, ("tuple", *[structure.TENSOR] * count))
        self._count = count
        # The calls with no keywords, by which of their operands are numbers.
        self._calls = {self._tensors_only.args: self._tensors_only}
        self.__qualname__ = definition.name
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = definition.name

    # Type checkers see the function's parameters, except that anything may be passed by position:
    # a tensor stands for an array. Functions such as torch.vmap see only the first overload that
    # fits, so those with no keywords come first.
    @overload
    def __call__(self: "_Of[[Never]]", a: object, /) -> Any: ...
    @overload
    def __call__(self: "_Of[[Never, Never]]", a: object, b: object, /) -> Any: ...
    @overload
    def __call__(self: "_Of[[Never, Never, Never]]", a: object, b: object, c: object, /) -> Any: ...
    @overload
    def __call__(
        self: "_Of[Concatenate[Never, Never, Never, Never, _P]]", /, *args: Any, **kwargs: Any
    ) -> Any: ...
    @overload
    def __call__(
        self: "_Of[Concatenate[Never, _P]]", a: object, /, *args: _P.args, **kwargs: _P.kwargs
    ) -> Any: ...
    @overload
    def __call__(
        self: "_Of[Concatenate[Never, Never, _P]]",
        a: object,
        b: object,
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> Any: ...
    @overload
    def __call__(
        self: "_Of[Concatenate[Never, Never, Never, _P]]",
        a: object,
        b: object,
        c: object,
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> Any: ...
    @overload
    def __call__(self: "_Of[_P]", /, *args: _P.args, **kwargs: _P.kwargs) -> Any: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from torchferry._op import traced

            return traced.call(self._definition, args, kwargs)
        if len(args) == self._count and not kwargs:
            result = entry.invoke_on_tensors(self._tensors_only, args)
            if result is not NotImplemented:
                return result
        definition, splitter = self._definition, structure.Splitter()
        positional = arguments.split_positional(definition, splitter, args)
        if definition.signature and not kwargs:
            call = self._calls.get(positional) or self._calls.setdefault(
                positional, Call(definition, positional)
            )
        else:
            keywords = arguments.split_keywords(definition.name, splitter, kwargs)
            call = Call(definition, positional, keywords, splitter.objects)
        tensors = arguments.to_save(splitter) if splitter.borrowed else splitter.tensors
        return entry.invoke(call, tensors)

    @overload
    def register_vjp(self, rule: _F, /, *, numpy: bool = False) -> _F: ...
    @overload
    def register_vjp(self, /, *, numpy: bool = False) -> Callable[[_F], _F]: ...
    @_rule_may_follow
    def register_vjp(self, rule: _Function, /, *, numpy: bool = False) -> _Function:
        """Set the rule for reverse mode. Forward mode follows from it.

        Parameters
        ----------
        rule : callable
            ``rule(inputs, output, grad_output, **kwargs)`` returns one gradient per
            positional argument, or None for one that it cannot differentiate by. It is
            written for one core slice. Leave it out to get a decorator.
        numpy : bool
            Whether the rule takes and returns arrays. If not, it is written with tensors and
            may call other ops, and it has derivatives of its own.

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
        return self._register("vjp", numpy, rule)

    @overload
    def register_jvp(self, rule: _F, /, *, numpy: bool = False) -> _F: ...
    @overload
    def register_jvp(self, /, *, numpy: bool = False) -> Callable[[_F], _F]: ...
    @_rule_may_follow
    def register_jvp(self, rule: _Function, /, *, numpy: bool = False) -> _Function:
        """Set the rule for forward mode. Reverse mode follows from it.

        Parameters
        ----------
        rule : callable
            ``rule(inputs, output, tangents, **kwargs)`` returns the tangent of the output.
            `tangents` has the structure of `inputs`, with zeros for inputs held constant.
            It is written for one core slice. Leave it out to get a decorator.
        numpy : bool
            Whether the rule takes and returns arrays. If not, it is written with tensors and
            may call other ops, and it has derivatives of its own.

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
        return self._register("jvp", numpy, rule)

    def _register(self, mode: Mode, numpy: bool, rule: _Function) -> _Function:
        _require_callable(f"register_{mode}: the rule", rule)
        if self._definition.state and not numpy and "state" in list(parameters(rule))[3:]:
            raise TypeError(
                f"register_{mode}: the rule takes state=, which only NumPy rules get. "
                "Write it for arrays, and pass numpy=True."
            )
        setattr(self._definition, mode, rule)
        setattr(self._definition, f"numpy_{mode}", bool(numpy))
        self._definition.rules_changed()
        return rule

    def register_finite_differences(
        self,
        *,
        step: float | None = None,
        noise: float | None = None,
        on_inaccurate: OnInaccurate = "raise",
    ) -> None:
        """Differentiate numerically where no rule applies, with these settings.

        Parameters
        ----------
        step : float, optional
            How far to move an input, in its own units. By default the step is chosen from the
            behaviour of the function.
        noise : float, optional
            The relative error of the function's values, such as the ``rtol`` of a solver.
        on_inaccurate : {"raise", "warn", "ignore"}
            What to do when the estimated error is large: raise a RuntimeError, give a
            RuntimeWarning, or neither.

        Examples
        --------
        >>> import numpy as np, torch, torchferry
        >>> rounded = torchferry.numpy_op(lambda x: np.round(x**2, 6))
        >>> rounded.register_finite_differences(step=0.5, noise=1e-6)
        >>> torch.func.grad(rounded)(torch.tensor(1.0))
        tensor(2.)
        """
        for keyword, value, limit in (("step", step, math.inf), ("noise", noise, 1)):
            if value is not None and not isinstance(value, numbers.Real):
                raise TypeError(
                    f"register_finite_differences: {keyword}= is {a_type(value)}. Pass a float."
                )
            if value is not None and not 0 < value < limit:
                raise ValueError(
                    f"register_finite_differences: {keyword}={value!r} must be greater than 0 "
                    f"and less than {limit}."
                )
        if on_inaccurate not in get_args(OnInaccurate):
            raise ValueError(
                f"register_finite_differences: on_inaccurate={on_inaccurate!r} must be 'warn', "
                "'raise' or 'ignore'."
            )
        definition = self._definition
        definition.finite_differences, definition.on_inaccurate = True, on_inaccurate
        definition.step, definition.noise = step and float(step), noise and float(noise)
        definition.rules_changed()

    if TYPE_CHECKING:  # `_Method` binds the instance.

        def __get__(self, instance: object, owner: type | None = None) -> "NumpyOp[_Function]": ...

    def __repr__(self) -> str:
        return f"<numpy_op {self._definition.name}>"

    def _fields(self) -> dict[str, Any]:
        definition = self._definition
        fields = {f.name: getattr(definition, f.name) for f in dataclasses.fields(definition)}
        # A copy may have no source code to compute a version from.
        return fields | {"version": definition.current_version()}

    def __reduce__(self) -> str | tuple[object, ...]:
        if pickling.has_shared_name(self):
            return self.__qualname__
        fields = {name: pickling.portable(value) for name, value in self._fields().items()}
        return copyreg.__newobj__, (type(self),), fields  # type: ignore[attr-defined]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        NumpyOp.__init__(self, Definition(**fields))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # Like a function, an op is its own copy. One that wraps a method follows the instance.
        definition = self._definition
        functions = definition.function, definition.out, definition.vjp, definition.jvp
        if all(function is None or _is_plain_function(function) for function in functions):
            return self
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self._fields(), memo))
        return clone


_Of = NumpyOp[Callable[_P, object]]


class _Method(NumpyOp[_Wrapped]):
    """An op whose function takes ``self``. The instance is a static argument."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, **{RECEIVER: instance})


def _is_plain_function(x: object) -> bool:
    return isinstance(x, (np.ufunc, types.FunctionType)) or pickling.is_importable(x)


def _require_callable(what: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{what} must be callable, but it is {a_type(value)}.")


class _Options(TypedDict, total=False):
    signature: str | None
    out: _Function | None
    dtype: _DType | tuple[_DType, ...]
    vectorized: bool
    finite_differences: bool
    workers: int
    name: str | None
    version: str | None
    writable: bool
    state: bool


class _Decorator(Protocol):
    def __call__(self, fn: _F, /) -> NumpyOp[_F]: ...


@overload
def numpy_op(fn: np.ufunc, /, **options: Unpack[_Options]) -> NumpyOp[_Function]: ...
@overload
def numpy_op(fn: _F, /, **options: Unpack[_Options]) -> NumpyOp[_F]: ...
@overload
def numpy_op(fn: None = None, /, **options: Unpack[_Options]) -> _Decorator: ...
def numpy_op(
    fn: _Function | None = None,
    /,
    *,
    signature: str | None = None,
    out: _Function | None = None,
    dtype: _DType | tuple[_DType, ...] = None,
    vectorized: bool = False,
    finite_differences: bool = False,
    workers: int = 1,
    name: str | None = None,
    version: str | None = None,
    writable: bool = False,
    state: bool = False,
) -> NumpyOp[Any] | _Decorator:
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
    writable : bool
        Whether `fn` and NumPy rules get private copies, for code that refuses read-only arrays.
    state : bool
        Whether `fn` returns ``(output, state)``. NumPy rules get that object, such as a
        factorisation, as ``state=``. Where it cannot be kept, `fn` runs again.

    Returns
    -------
    NumpyOp
        A function of tensors, with the methods ``register_vjp``, ``register_jvp`` and
        ``register_finite_differences``.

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
    declared = _torch_dtypes(dtype)
    if parsed and isinstance(declared, tuple) and len(declared) != len(parsed.outputs):
        raise ValueError(
            f"numpy_op: dtype= has {len(declared)} entries for {len(parsed.outputs)} outputs."
        )

    def define(function: _Function) -> NumpyOp[Any]:
        _require_callable("numpy_op: the function", function)
        own = isinstance(function, np.ufunc) and parsed is None and out is None
        definition = Definition(
            name or _name_of(function),
            function,
            parse(_ufunc_signature(function)) if own else parsed,
            out,
            declared,
            vectorized or own,
            finite_differences,
            workers,
            version=version or "",
            writable=bool(writable),
            state=bool(state),
        )
        return (_Method if takes_self(function) else NumpyOp)(definition)

    if torch.compiler.is_dynamo_compiling():
        define = torch.compiler.disable(define)
    return define if fn is None else define(fn)


def _torch_dtypes(dtype: object) -> torch.dtype | tuple[torch.dtype | None, ...] | None:
    if isinstance(dtype, (tuple, list)):
        return tuple(None if one is None else _dtypes.torch_dtype(one) for one in dtype)
    return None if dtype is None else _dtypes.torch_dtype(dtype)


def _name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _ufunc_signature(ufunc: Any) -> str:
    elementwise = f"{','.join(['()'] * ufunc.nin)}->{','.join(['()'] * ufunc.nout)}"
    # np.matmul marks dimensions as optional, which makes no sense beside a batch.
    return str(ufunc.signature or elementwise).replace("?", "")
