"""Runs a JAX function on the arrays of an op, and traces it again when what it reads changes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torchferry import _tree
from torchferry._op.calls.readings import Reading
from torchferry._rules import captured, dtypes
from torchferry._rules.watch import Watch
from torchferry.jax._derivatives import pull, push

_MAX_FORMS = 64
_ARRAYS = (np.ndarray, torch.Tensor, jax.Array)


class Form:
    """The function for one structure, one set of static values, and one shape of each array."""

    def __init__(self, function: Any, watch: Watch | None, places: list[int], result: Any) -> None:
        """`function` takes the leaves at `places`, which are the arrays and floats.

        It is compiled if there is a `watch` on what it reads.
        """
        self.watch = watch
        self._compile = jax.jit if watch else lambda function: function
        self.function, self._places = function, places
        self.result = jax.tree.map(_meta_tensor, result)
        tensors, self.result_tree = jax.tree.flatten(self.result)
        self.inexact = [i for i, x in enumerate(tensors) if x.is_floating_point() or x.is_complex()]
        self._variants: dict[Hashable, Callable[..., Any]] = {}
        # One serves all calls of a compiled form, which is dropped when its variables change.
        self.reading: Reading | None = None

    def _variant(self, key: Hashable, make: Callable[[], Any]) -> Callable[..., Any]:
        if (variant := self._variants.get(key)) is None:
            if len(self._variants) > _MAX_FORMS:
                self._variants.clear()
            variant = self._variants[key] = self._compile(make())
        return variant

    def pullback(self, varied: tuple[int, ...]) -> Callable[..., Any]:
        """From the values and the cotangents to the gradients of the leaves at `varied`."""

        def make() -> Any:
            among_values = [*map(self._places.index, varied)]
            return functools.partial(pull, self.function, varied=among_values, keywords={})

        return self._variant(varied, make)

    def run_batch(self, batch: tuple[int, ...], values: list[Any]) -> Any:
        """The result under ``jax.vmap``. An array that was only broadcast is passed once."""
        axes = tuple(
            tuple(
                0 if isinstance(x, np.ndarray) and (x.strides[d] or not size) else None
                for x in values
            )
            for d, size in enumerate(batch)
        )
        for i, value in enumerate(values):
            if isinstance(value, np.ndarray):
                values[i] = value[*(0 if row[i] is None else slice(None) for row in axes), ...]

        def make() -> Any:
            function = self.function
            for size, row in zip(reversed(batch), reversed(axes), strict=True):
                function = jax.vmap(function, row, axis_size=size)
            return function

        return self._variant((batch, axes), make)(*values)


class Jitted:
    """`fn`, whose arrays and floats are traced. All its other leaves are static."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn, self._name = fn, name
        self._forms: dict[Hashable, Form] = {}
        self._watch: Watch | None = None

    @property
    def rerun_function(self) -> Callable[..., Any]:
        """The user's function, which a derivative runs again."""
        fn = self._fn
        while isinstance(fn, functools.partial) and fn.func in (pull, push):
            fn = fn.args[0]
        return fn

    def declare(self, marker: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """The result as meta tensors, for arguments that are such."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        return self.form(leaves, tree, 0).result

    def __call__(self, marker: np.ndarray, /, *args: Any, **kwargs: Any) -> Any:
        """The result as arrays. `marker` has the dimensions that vmap has put before each."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        if marker.ndim:
            leaves = _all_batched(leaves, args, marker.shape)
        form, values = self.form(leaves, tree, marker.ndim), self.values(leaves)
        result = form.run_batch(marker.shape, values) if marker.ndim else form.function(*values)
        return jax.tree.map(np.asarray, result)

    def form(self, leaves: Sequence[Any], tree: Any, batch: int) -> Form:
        """The form of ``(args, kwargs)``, flattened, whose arrays have `batch` more dimensions."""
        traits = tuple([_traits(leaf, batch) for leaf in leaves])
        key = tree, traits, jax.enable_x64.value
        if self._watch is None or self._watch.has_changed() or len(self._forms) > _MAX_FORMS:
            self._forms = {}
        forms = self._forms
        try:
            form = forms.get(key)
        except TypeError as error:
            raise TypeError(
                f"{self._name}: an argument is no array, and cannot be static ({error}). Pass "
                "data as a tensor or an array, and options as values that have a hash."
            ) from None
        if form is None:
            form = forms[key] = self._trace(tree, leaves, traits)
        return form

    def values(self, leaves: Sequence[Any]) -> list[Any]:
        """What the function of a form takes. Raises OverflowError if JAX would change one."""
        values = traced(leaves)
        for value in values:
            if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
                self._check_integers(value)
        return values

    def _trace(self, tree: Any, leaves: Sequence[Any], traits: Sequence[Any]) -> Form:
        fn, places = self._fn, [i for i, leaf in enumerate(leaves) if _is_traced(leaf)]
        statics = [None if _is_traced(leaf) else leaf for leaf in leaves]

        def function(*values: Any) -> Any:
            given = dict(zip(places, values, strict=True))
            args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(statics)])
            return fn(*args, **kwargs)

        jitted = jax.jit(function)
        examples = [0.0 if traits[i] is float else self._example(*traits[i]) for i in places]
        with captured.Reading([], lambda tensor: True) as reading:
            result = jitted.eval_shape(*examples)
        # After the trace, since that may fill a cache of the function's own.
        watch = self._watch = Watch.of(fn, tensor_values=bool(reading.captured))
        # With too much state to compare on each call, the function runs op by op.
        return Form(jitted if watch else function, watch, places, result)

    def _example(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        kept = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        if kept != dtype and dtype.kind in "fc":
            raise TypeError(
                f"{self._name}: an argument is {dtype}, which JAX would narrow to {kept}. Call "
                'jax.config.update("jax_enable_x64", True), or cast the argument.'
            )
        return jax.ShapeDtypeStruct(shape, kept)

    def _check_integers(self, value: Any) -> None:
        kept = jax.dtypes.canonicalize_dtype(value.dtype)
        if kept != value.dtype and (value.astype(kept) != value).any():
            raise OverflowError(
                f"{self._name}: an argument has integers beyond {kept}, to which JAX would narrow "
                'it. Call jax.config.update("jax_enable_x64", True).'
            )


def _all_batched(leaves: list[Any], args: tuple[Any, ...], batch: tuple[int, ...]) -> list[Any]:
    """`leaves`, with the dimensions `batch` before the arrays that vmap has not seen.

    Those are passed by keyword, or lie in a pytree that only JAX can open.
    """
    seen = set(map(id, _tree.flatten(args).leaves))
    return [
        np.broadcast_to(x, (*batch, *x.shape), subok=True)  # so that JAX refuses a masked one
        if isinstance(x, np.ndarray) and id(x) not in seen
        else x
        for x in leaves
    ]


def traced(leaves: Sequence[Any]) -> list[Any]:
    """The arrays and floats among `leaves`."""
    return [leaf for leaf in leaves if _is_traced(leaf)]


def _is_traced(leaf: object) -> bool:
    return type(leaf) is float or isinstance(leaf, _ARRAYS)


def _traits(leaf: Any, batch: int) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.shape[batch:], leaf.dtype
    if isinstance(leaf, jax.Array):  # such as a random key, which vmap never batches
        return leaf.shape, leaf.dtype
    if isinstance(leaf, torch.Tensor):
        return tuple(map(int, leaf.shape)), dtypes.TO_NUMPY[leaf.dtype]
    return float if type(leaf) is float else (type(leaf), leaf)


def _meta_tensor(example: Any) -> torch.Tensor:
    return torch.empty(example.shape, dtype=dtypes.torch_dtype(example.dtype), device="meta")
