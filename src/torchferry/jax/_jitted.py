"""Runs a JAX function on the arrays of an op, and traces it again when what it reads changes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torchferry._rules import dtypes
from torchferry._rules.watch import Watch

_MAX_FORMS = 64
_ARRAYS = (np.ndarray, torch.Tensor)


class _Form(NamedTuple):
    """The function for one structure, one set of static values, and one shape of each array."""

    function: Callable[..., Any]  # of the arrays and floats alone
    result: Any  # in meta tensors
    batched: dict[Hashable, Callable[..., Any]]


class Jitted:
    """`fn`, whose arrays and floats are traced. All its other leaves are static."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn, self._name = fn, name
        self._forms: dict[Hashable, _Form] = {}
        self._watch: Watch | None = None

    def declare(self, marker: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """The result as meta tensors, for arguments that are such."""
        return self._form(args, kwargs, 0)[0].result

    def __call__(self, marker: np.ndarray, /, *args: Any, **kwargs: Any) -> Any:
        """The result as arrays. `marker` has the dimensions that vmap has put before each."""
        form, values = self._form(args, kwargs, marker.ndim)
        for value in values:
            self._check_integers(value)
        function = form.function
        if marker.ndim:
            function, values = _batched(form, marker.shape, values)
        return jax.tree.map(np.asarray, function(*values))

    def _form(self, args: Any, kwargs: Any, batch: int) -> tuple[_Form, list[Any]]:
        """The form of this call, and the values that it takes."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        traits = tuple(_traits(leaf, batch) for leaf in leaves)
        key = tree, traits, jax.config.read("jax_enable_x64")
        if self._watch is None or self._watch.has_changed() or len(self._forms) > _MAX_FORMS:
            self._forms = {}
        forms = self._forms
        if (form := forms.get(key)) is None:
            form = forms[key] = self._trace(tree, leaves, traits)
        return form, [leaf for leaf in leaves if _is_traced(leaf)]

    def _trace(self, tree: Any, leaves: Sequence[Any], traits: Sequence[Any]) -> _Form:
        fn, places = self._fn, [i for i, leaf in enumerate(leaves) if _is_traced(leaf)]
        statics = [None if _is_traced(leaf) else leaf for leaf in leaves]

        def function(*values: Any) -> Any:
            given = dict(zip(places, values, strict=True))
            args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(statics)])
            return fn(*args, **kwargs)

        jitted = jax.jit(function)
        examples = [0.0 if traits[i] is float else self._example(*traits[i]) for i in places]
        result = jax.tree.map(_meta_tensor, jitted.eval_shape(*examples))
        # After the trace, since that may fill a cache of the function's own.
        self._watch = Watch.of(fn)
        # With too much state to compare on each call, the function runs op by op.
        return _Form(function if self._watch is None else jitted, result, {})

    def _example(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        kept = jax.dtypes.canonicalize_dtype(dtype)
        if kept != dtype and dtype.kind in "fc":
            raise TypeError(
                f"{self._name}: an argument is {dtype}, which JAX would narrow to {kept}. Call "
                'jax.config.update("jax_enable_x64", True), or cast the argument.'
            )
        return jax.ShapeDtypeStruct(shape, kept)

    def _check_integers(self, value: Any) -> None:
        if type(value) is float or value.dtype.kind not in "iu" or value.dtype.itemsize < 8:
            return
        kept = jax.dtypes.canonicalize_dtype(value.dtype)
        if kept != value.dtype and (value.astype(kept) != value).any():
            raise OverflowError(
                f"{self._name}: an argument has integers beyond {kept}, to which JAX would narrow "
                'it. Call jax.config.update("jax_enable_x64", True).'
            )


def _is_traced(leaf: object) -> bool:
    return type(leaf) is float or isinstance(leaf, _ARRAYS)


def _traits(leaf: Any, batch: int) -> Hashable:
    if isinstance(leaf, np.ndarray):
        return leaf.shape[batch:], leaf.dtype
    if isinstance(leaf, torch.Tensor):
        return tuple(map(int, leaf.shape)), dtypes.TO_NUMPY[leaf.dtype]
    return float if type(leaf) is float else (type(leaf), leaf)


def _meta_tensor(example: Any) -> torch.Tensor:
    return torch.empty(example.shape, dtype=dtypes.torch_dtype(example.dtype), device="meta")


def _batched(form: _Form, batch: tuple[int, ...], values: list[Any]) -> tuple[Any, list[Any]]:
    """The function under ``jax.vmap``. An array that was only broadcast is not copied for each."""
    axes = [
        [0 if type(x) is not float and (x.strides[level] or not size) else None for x in values]
        for level, size in enumerate(batch)
    ]
    for index, value in enumerate(values):
        if type(value) is not float:
            values[index] = value[*(0 if row[index] is None else slice(None) for row in axes), ...]
    key = batch, tuple(map(tuple, axes))
    if key not in form.batched:
        function = form.function
        for size, row in zip(reversed(batch), reversed(axes), strict=True):
            function = jax.vmap(function, tuple(row), axis_size=size)
        if len(form.batched) > _MAX_FORMS:
            form.batched.clear()
        form.batched[key] = jax.jit(function) if hasattr(form.function, "lower") else function
    return form.batched[key], values
