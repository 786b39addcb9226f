"""wrap_jax. Each derivative of a wrapped function is another wrapped function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torchferry._compat import modes
from torchferry._errors import a_type
from torchferry._op.api import numpy_op
from torchferry._rules import pickling, transforms
from torchferry.jax import _derivatives, _direct
from torchferry.jax._jitted import Jitted

# vmap gives this argument its dimensions too, which tells the op how many there are.
with transforms.suspended(), torch.inference_mode(False):
    _MARKER = torch.zeros((), dtype=torch.bool, device="cpu")


def wrap_jax(
    fn: Callable[..., Any], /, *, name: str | None = None, version: str | None = None
) -> Callable[..., Any]:
    """Make a JAX function into a torch op, with derivatives of every order from JAX.

    It works under all the transforms that a `numpy_op` does. Shapes, dtypes and batching come from
    JAX too.

    Parameters
    ----------
    fn : callable
        A function of pytrees that ``jax.jit`` can trace. Tensors, arrays and floats reach it as JAX
        arrays. Other leaves, such as integers and strings, are static.
    name, version : str, optional
        As in `numpy_op`.

    Returns
    -------
    callable
        A function of tensors, which returns the pytree of `fn` with tensors as its leaves. It
        raises TypeError for a float64 argument that JAX would narrow.

    Examples
    --------
    >>> import jax.numpy as jnp, torch
    >>> from torchferry.jax import wrap_jax
    >>> cube = wrap_jax(lambda x: jnp.sum(x**3))
    >>> torch.func.hessian(cube)(torch.tensor([1.0, 2.0]))
    tensor([[ 6.,  0.],
            [ 0., 12.]])
    """
    if not callable(fn):
        raise TypeError(f"wrap_jax: fn must be callable, but is {a_type(fn)}.")
    return _Wrapped(fn, name or getattr(fn, "__name__", type(fn).__name__), version)


class _Wrapped:
    def __init__(self, fn: Callable[..., Any], name: str, version: str | None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name, self._version = fn, name, version
        jitted = self._jitted = Jitted(fn, name)
        self._op = numpy_op(jitted, out=jitted.declare, vectorized=True, name=name, version=version)
        # The rules do not refer to this object, so that no cycle keeps the function's weights.
        rules = self._rules = _Rules(fn, name)
        self._op.register_vjp(rules.vjp)
        self._op.register_jvp(rules.jvp)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # As a Python float, a NumPy one takes the precision of the arrays beside it.
        args = tuple([float(x) if type(x) is np.float64 else x for x in args])
        if not (torch.compiler.is_dynamo_compiling() or modes.is_dynamo_waiting()):
            result = _direct.call(
                self._jitted, self._op._definition, self._rules.pull, args, kwargs
            )
            if result is not NotImplemented:
                return result
        return self._op(_MARKER, *args, **kwargs)

    def __reduce__(self) -> str | tuple[object, ...]:
        if pickling.has_shared_name(self):
            return self.__qualname__  # type: ignore[attr-defined,no-any-return]
        wrap = functools.partial(wrap_jax, name=self._name, version=self._version)
        return wrap, (pickling.by_value(self._fn),)

    def __repr__(self) -> str:
        return f"<wrap_jax {self._name}>"


class _Rules:
    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn, self._name = fn, name

    @functools.cached_property
    def _pullback(self) -> _Wrapped:
        return _Wrapped(functools.partial(_derivatives.pull, self._fn), f"{self._name}_vjp", None)

    @functools.cached_property
    def _pushforward(self) -> _Wrapped:
        return _Wrapped(functools.partial(_derivatives.push, self._fn), f"{self._name}_jvp", None)

    def pull(self, /, *args: Any, **which: Any) -> Any:
        return self._pullback(*args, **which)

    def vjp(self, inputs: Sequence[Any], output: Any, grad_output: Any, /, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten(tuple(inputs[1:]))
        varied = _varied(leaves)
        cotangents = _at_varied(output, grad_output)
        grads = self._pullback(inputs[1:], cotangents, varied=varied, keywords=kwargs)
        found = dict(zip(varied, grads, strict=True))
        return None, *tree.unflatten([found.get(place) for place in range(len(leaves))])

    def jvp(self, inputs: Sequence[Any], output: Any, tangents: Any, /, **kwargs: Any) -> Any:
        varied = _varied(jax.tree.leaves(inputs[1:]))
        moves = _at_varied(tuple(inputs[1:]), tuple(tangents[1:]))
        changes = self._pushforward(inputs[1:], moves, varied=varied, keywords=kwargs)
        leaves, tree = jax.tree.flatten(output)
        found = dict(zip(_varied(leaves), changes, strict=True))
        return tree.unflatten([found.get(place) for place in range(len(leaves))])


def _varied(leaves: Sequence[object]) -> tuple[int, ...]:
    """The places of the tensors that can have a derivative."""
    return tuple(
        place
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())
    )


def _at_varied(values: Any, vectors: Any) -> list[torch.Tensor]:
    """Of `vectors`, which has the structure of `values`, those of the varied leaves."""
    leaves, tree = jax.tree.flatten(values)
    matching = tree.flatten_up_to(vectors)
    return [matching[place] for place in _varied(leaves)]
