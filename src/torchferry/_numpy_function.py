"""numpy_function: a torch function that NumPy code can call."""

import functools
import inspect
import pkgutil
import traceback
import types
from collections.abc import Callable
from typing import (
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    SupportsIndex,
    TypedDict,
    Unpack,
    overload,
)

import numpy as np
import torch
from torch import Tensor

from torchferry import _lost_steps, _tree
from torchferry._api import DeviceOption, DTypeOption, to_numpy, to_torch
from torchferry._compat import modes, python, wrappers
from torchferry._compat import storage as compat_storage
from torchferry._errors import Refusal, a_type
from torchferry._rules import options, pickling

_Function = Callable[..., Any]
_P = ParamSpec("_P")


class _Options(TypedDict, total=False):
    coerce_to_numpy: bool
    dtype: DTypeOption
    device: DeviceOption
    scalars: bool


# The wrapper keeps the parameters of the function, but up to three leading tensors take any array.
class _Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Tensor, Tensor, Tensor, _P], object], /
    ) -> Callable[Concatenate[Any, Any, Any, _P], Any]: ...
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Tensor, Tensor, _P], object], /
    ) -> Callable[Concatenate[Any, Any, _P], Any]: ...
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Tensor, _P], object], /
    ) -> Callable[Concatenate[Any, _P], Any]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, Tensor, _P], object], /
    ) -> Callable[Concatenate[Any, Any, _P], Any]: ...
    @overload
    def __call__(self, fn: Callable[_P, object], /) -> Callable[_P, Any]: ...


@overload
def numpy_function(fn: torch.nn.Module, /, **options: Unpack[_Options]) -> _Function: ...
@overload
def numpy_function(
    fn: Callable[Concatenate[Tensor, Tensor, Tensor, _P], object], /, **options: Unpack[_Options]
) -> Callable[Concatenate[Any, Any, Any, _P], Any]: ...
@overload
def numpy_function(
    fn: Callable[Concatenate[Tensor, Tensor, _P], object], /, **options: Unpack[_Options]
) -> Callable[Concatenate[Any, Any, _P], Any]: ...
@overload
def numpy_function(
    fn: Callable[Concatenate[Tensor, _P], object], /, **options: Unpack[_Options]
) -> Callable[Concatenate[Any, _P], Any]: ...
@overload
def numpy_function(
    method: Callable[Concatenate[Any, Tensor, _P], object], /, **options: Unpack[_Options]
) -> Callable[Concatenate[Any, Any, _P], Any]: ...
@overload
def numpy_function(
    fn: Callable[_P, object], /, **options: Unpack[_Options]
) -> Callable[_P, Any]: ...
@overload
def numpy_function(fn: None = None, /, **options: Unpack[_Options]) -> _Decorator: ...
def numpy_function(
    fn: _Function | None = None,
    /,
    *,
    coerce_to_numpy: bool = True,
    dtype: DTypeOption = None,
    device: DeviceOption = None,
    scalars: bool = False,
) -> _Function:
    """Wrap a torch function or module so that NumPy code can call it.

    Parameters
    ----------
    fn : callable, optional
        The function or module. Without it, the result is a decorator.
    coerce_to_numpy : bool, default True
        If True, `fn` runs under `torch.no_grad`, and every tensor in its result comes back as a
        NumPy array that nothing else holds, from whatever device. If False, the result comes back
        as `fn` returned it.
    dtype, device : optional
        Passed to `to_torch`, which converts the arrays in the arguments.
    scalars : bool, default False
        Whether Python floats among the positional arguments become float64 tensors too. SciPy's
        `quad` and `brentq` pass such floats.

    Returns
    -------
    callable
        It has the name and signature of `fn`, and can be pickled if `fn` can.

    Notes
    -----
    A call raises RuntimeError if it is one of the finite differences of `scipy.optimize`, and `fn`
    computes in a dtype that rounds their step away.

    Examples
    --------
    >>> import numpy as np, torch
    >>> from torchferry import numpy_function
    >>> @numpy_function
    ... def softmax(x):
    ...     return torch.softmax(x, dim=-1)
    >>> softmax(np.zeros(4))
    array([0.25, 0.25, 0.25, 0.25])
    """
    for name, flag in (("coerce_to_numpy", coerce_to_numpy), ("scalars", scalars)):
        if not isinstance(flag, bool):
            raise TypeError(f"numpy_function: {name} must be True or False, not {flag!r}.")
    if fn is None:
        return functools.partial(
            numpy_function,
            coerce_to_numpy=coerce_to_numpy,
            dtype=dtype,
            device=device,
            scalars=scalars,
        )
    if not callable(fn):
        raise TypeError(f"numpy_function: fn must be callable, but is {a_type(fn)}.")
    options.parse("numpy_function", {"device": device})  # Fail now, and not inside a solver.
    return NumpyFunction(fn, coerce_to_numpy, dtype, device, scalars)


class NumpyFunction:
    """What `numpy_function` returns. Unlike a closure, it can be pickled."""

    __wrapped__: _Function

    def __init__(
        self,
        fn: _Function,
        coerce_to_numpy: bool,
        dtype: DTypeOption,
        device: DeviceOption,
        scalars: bool = False,  # which pickles of release 0.1 lack
    ) -> None:
        self._options = coerce_to_numpy, dtype, device, scalars
        options.parse("numpy_function", {"dtype": dtype})
        self._detector = _lost_steps.Detector()
        self.__name__ = self.__qualname__ = type(fn).__name__
        functools.update_wrapper(self, fn, updated=())
        if isinstance(fn, torch.nn.Module) and inspect.ismethod(fn.forward):
            self.__signature__ = python.signature(fn.forward)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        coerce_to_numpy, _, _, scalars = self._options
        if scalars:
            args = tuple(np.float64(x) if type(x) is float else x for x in args)
        is_compiling = torch.compiler.is_dynamo_compiling() or modes.is_dynamo_waiting()
        step = None if is_compiling else self._detector.step((args, kwargs))
        if not coerce_to_numpy:
            return self._call(args, kwargs, step)
        with torch.no_grad():
            if is_compiling:
                return to_numpy(self._call(args, kwargs, None), copy=True)
            try:
                result = _tree.map_leaves(_alias, self._call(args, kwargs, step))
            except Refusal as refusal:
                raise refusal.error(self.__name__, "the result") from None
            except RuntimeError as error:
                if _comes_from_autograd(error):
                    error.add_note(
                        f"numpy_function runs {self.__name__} under torch.no_grad(). "
                        "To use autograd within it, wrap that part in torch.enable_grad()."
                    )
                raise
            return to_numpy(_tree.map_leaves(_unshared, result))

    def _call(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        step: _lost_steps.Difference | None,
    ) -> object:
        _, dtype, device, _ = self._options
        try:
            args, kwargs = to_torch((args, kwargs), dtype=dtype, device=device)
        except (TypeError, ValueError) as error:
            error.add_note(f"Here x is the pair (args, kwargs) of a call of {self.__name__}.")
            raise
        try:
            if step is None:
                return self.__wrapped__(*args, **kwargs)
            return self._call_for_difference(args, kwargs, step)
        except (TypeError, AttributeError) as error:
            if any(type(x) is float for x in args):
                error.add_note(
                    f"{self.__name__} was given a Python float. To get a tensor in its place, pass "
                    "scalars=True to numpy_function."
                )
            raise

    def _call_for_difference(
        self, args: tuple[object, ...], kwargs: dict[str, object], step: _lost_steps.Difference
    ) -> object:
        leaves = _tree.flatten((args, kwargs)).leaves
        with _lost_steps.Precision([leaves[index] for index in step.leaves]) as precision:
            result = self.__wrapped__(*args, **kwargs)
        dtype = precision.of_result(result)
        if step.is_lost_in(dtype):
            raise RuntimeError(
                f"{self.__name__} computes in {dtype}, which rounds away SciPy's finite-difference "
                f"step of {step.size:.2g}, so the solver would get a wrong derivative. Compute in "
                "float64, or use torchferry.scipy.minimize or Objective, which supply exact "
                "derivatives."
            )
        return result

    def __get__(self, instance: object, owner: type | None = None) -> _Function:
        if instance is None or not inspect.isfunction(self.__wrapped__):
            return self
        # Bound first, so that an instance that is also a structure is not converted.
        bound = NumpyFunction(types.MethodType(self.__wrapped__, instance), *self._options)
        bound._detector = self._detector
        return bound

    def __repr__(self) -> str:
        return f"numpy_function({self.__wrapped__!r})"

    def __copy__(self) -> "NumpyFunction":
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        fn = self.__wrapped__
        if inspect.ismethod(fn) and _is_decorated(fn):
            return getattr, (fn.__self__, fn.__name__)
        if _named(self) is not self:
            return NumpyFunction, (pickling.portable(fn), *self._options)
        # As a decorator, the wrapper has taken the name by which pickle would find the function.
        if self.__module__ == "__main__" and inspect.isfunction(fn) and int(protocol) >= 4:
            # Another process may have another __main__. Give cloudpickle a function to send.
            return NumpyFunction, (self._twin, *self._options), {"__qualname__": self.__qualname__}
        return self.__qualname__

    @functools.cached_property
    def _twin(self) -> _Function:
        """A copy of the wrapped function, under a name by which pickle can find it."""
        fn = self.__wrapped__
        assert isinstance(fn, types.FunctionType)
        twin = python.copy_function(fn)
        twin.__qualname__ = f"{self.__qualname__}._twin"
        return twin


def _named(fn: NumpyFunction) -> object:
    """What the module and qualified name of `fn` lead to."""
    try:
        return pkgutil.resolve_name(f"{fn.__module__}:{fn.__qualname__}")
    except (ImportError, AttributeError, ValueError):
        return None


def _is_decorated(method: types.MethodType) -> bool:
    attribute = getattr(type(method.__self__), method.__name__, None)
    return isinstance(attribute, NumpyFunction) and attribute.__wrapped__ is method.__func__


def _alias(leaf: object) -> object:
    # Once the result is dropped, the alias is the only holder of memory that was made for it.
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _unshared(leaf: object) -> object:
    """`leaf`, copied if it is a parameter, an argument or a buffer that the next call may reuse."""
    if not isinstance(leaf, torch.Tensor) or not leaf.is_cpu:
        return leaf
    return leaf if _is_sole_holder(leaf) else to_torch(leaf, copy=True)


def _is_sole_holder(tensor: torch.Tensor) -> bool:
    if modes.is_intercepted() or wrappers.unwrap_once(tensor) is not tensor:
        return False
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    # Memory that torch did not allocate, such as an array's, cannot be resized.
    return compat_storage.holder_count(tensor) == 1 and tensor.untyped_storage().resizable()


def _comes_from_autograd(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "torch.autograd" for frame, _ in frames)
