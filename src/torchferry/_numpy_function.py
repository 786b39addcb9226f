"""numpy_function: a torch function that NumPy code can call."""

import functools
import inspect
import pkgutil
import types
from collections.abc import Callable
from typing import Any, SupportsIndex, overload

import torch

from torchferry import _tree
from torchferry._api import to_numpy, to_torch
from torchferry._compat import modes, wrappers
from torchferry._compat import storage as compat_storage
from torchferry._errors import Refusal, type_name

_Function = Callable[..., Any]


@overload
def numpy_function(
    fn: _Function, /, *, coerce_to_numpy: bool = ..., dtype: Any = ..., device: Any = ...
) -> _Function: ...
@overload
def numpy_function(
    fn: None = ..., /, *, coerce_to_numpy: bool = ..., dtype: Any = ..., device: Any = ...
) -> Callable[[_Function], _Function]: ...
def numpy_function(
    fn: _Function | None = None,
    /,
    *,
    coerce_to_numpy: bool = True,
    dtype: Any = None,
    device: Any = None,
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

    Returns
    -------
    callable
        It has the name and signature of `fn`, and can be pickled if `fn` can.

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
    if not isinstance(coerce_to_numpy, bool):
        raise TypeError(
            f"numpy_function: coerce_to_numpy must be True or False, not {coerce_to_numpy!r}."
        )
    if fn is None:
        return functools.partial(
            numpy_function, coerce_to_numpy=coerce_to_numpy, dtype=dtype, device=device
        )
    if not callable(fn):
        raise TypeError(f"numpy_function: fn must be callable, but is a {type_name(fn)}.")
    to_torch((), dtype=dtype, device=device)  # Report a bad dtype now, not inside a solver.
    return NumpyFunction(fn, coerce_to_numpy, dtype, device)


class NumpyFunction:
    """What `numpy_function` returns. Unlike a closure, it can be pickled."""

    __wrapped__: _Function

    def __init__(self, fn: _Function, coerce_to_numpy: bool, dtype: Any, device: Any) -> None:
        self._options = coerce_to_numpy, dtype, device
        self.__name__ = self.__qualname__ = type(fn).__name__
        functools.update_wrapper(self, fn, updated=())
        if isinstance(fn, torch.nn.Module) and inspect.ismethod(fn.forward):
            self.__signature__ = inspect.signature(fn.forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._options[0]:
            return self._call(args, kwargs)
        with torch.no_grad():
            if torch.compiler.is_dynamo_compiling() or modes.is_dynamo_waiting():
                return to_numpy(self._call(args, kwargs), copy=True)
            try:
                result = _tree.map_leaves(_alias, self._call(args, kwargs))
            except Refusal as refusal:
                raise refusal.error(self.__name__, "the result") from None
            except RuntimeError as error:
                if "does not require grad" in str(error):
                    error.add_note(
                        f"numpy_function runs {self.__name__} under torch.no_grad(). "
                        "To use autograd within it, wrap that part in torch.enable_grad()."
                    )
                raise
            return to_numpy(_tree.map_leaves(_unshared, result))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, dtype, device = self._options
        try:
            args, kwargs = to_torch((args, kwargs), dtype=dtype, device=device)
        except (TypeError, ValueError) as error:
            error.add_note(f"Here x is the pair (args, kwargs) of a call of {self.__name__}.")
            raise
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> _Function:
        if instance is None or not inspect.isfunction(self.__wrapped__):
            return self
        # Bound first, so that an instance that is also a structure is not converted.
        return NumpyFunction(types.MethodType(self.__wrapped__, instance), *self._options)

    def __repr__(self) -> str:
        return f"numpy_function({self.__wrapped__!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        fn = self.__wrapped__
        if inspect.ismethod(fn) and _is_decorated(fn):
            return getattr, (fn.__self__, fn.__name__)
        if _named(self) is not self:
            return NumpyFunction, (fn, *self._options)
        # As a decorator we took over the function's name, by which pickle would look it up.
        if self.__module__ == "__main__" and inspect.isfunction(fn) and int(protocol) >= 4:
            # Another process may have another __main__. Give cloudpickle a function to send.
            return NumpyFunction, (self._twin, *self._options), {"__qualname__": self.__qualname__}
        return self.__qualname__

    @functools.cached_property
    def _twin(self) -> _Function:
        """A copy of the wrapped function, under a name that does lead to it."""
        fn: Any = self.__wrapped__
        twin = types.FunctionType(
            fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__
        )
        functools.update_wrapper(twin, fn)
        twin.__kwdefaults__ = fn.__kwdefaults__
        twin.__qualname__ = f"{self.__qualname__}._twin"
        return twin


def _named(fn: Any) -> object:
    """What the module and qualified name of `fn` lead to."""
    try:
        return pkgutil.resolve_name(f"{fn.__module__}:{fn.__qualname__}")
    except (ImportError, AttributeError, ValueError):
        return None


def _is_decorated(method: types.MethodType) -> bool:
    attribute = getattr(type(method.__self__), method.__name__, None)
    return isinstance(attribute, NumpyFunction) and attribute.__wrapped__ is method.__func__


def _alias(leaf: Any) -> Any:
    # Once the result is dropped, the alias is the only holder of memory that was made for it.
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _unshared(leaf: Any) -> Any:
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
