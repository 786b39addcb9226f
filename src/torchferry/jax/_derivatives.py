"""The derivatives of a JAX function as JAX functions, in torch's convention."""

from collections.abc import Callable, Sequence
from typing import Any

import jax


def pull(fn: Callable[..., Any], args: Any, cotangents: list[Any], **which: Any) -> list[Any]:
    """The gradient of each varied leaf of `args`, from a cotangent for each inexact result."""
    function, values = _restricted(fn, args, **which)
    results, vjp = jax.vjp(function, *values)
    # torch's gradient of a complex number is the conjugate of JAX's.
    pairs = zip(cotangents, results, strict=True)
    seeds = [jax.numpy.conj(seed).astype(result.dtype) for seed, result in pairs]
    return [grad.conj() for grad in vjp(seeds)]


def push(fn: Callable[..., Any], args: Any, tangents: list[Any], **which: Any) -> Any:
    """The tangent of each inexact result, from one for each varied leaf of `args`."""
    function, values = _restricted(fn, args, **which)
    return jax.jvp(function, values, tangents)[1]


def _restricted(
    fn: Callable[..., Any], args: Any, varied: Sequence[int], keywords: dict[str, Any]
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """`fn` from its varied leaves to its inexact results, and the values of those leaves."""
    leaves, tree = jax.tree.flatten(args)

    def function(*values: Any) -> list[Any]:
        given = dict(zip(varied, values, strict=True))
        result = fn(*tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)]), **keywords)
        arrays = map(jax.numpy.asarray, jax.tree.leaves(result))
        return [x for x in arrays if jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)]

    return function, [leaves[place] for place in varied]
