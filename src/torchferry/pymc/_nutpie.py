"""A density in the form that nutpie samples."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import NDArray

# Makes a function from one point to a list of arrays. Each chain's thread gets its own.
Maker: TypeAlias = Callable[[], Callable[[NDArray[Any]], Sequence[NDArray[Any]]]]

# nutpie stores few dtypes. Those of each kind fit in these.
_STORED = {"f": np.float64, "i": np.int64, "u": np.uint64, "b": np.bool_}


def require() -> None:
    if importlib.util.find_spec("nutpie") is None:
        raise ImportError("LogDensity.to_nutpie needs nutpie. Install torchferry[nutpie].")


def compiled_model(
    model: pm.Model,
    start: NDArray[Any],
    value_and_gradient: Maker,
    names: Sequence[str],
    constrained: Maker,
) -> Any:
    """What `nutpie.sample` takes. `constrained` gives the variables that have `names`."""
    from nutpie.compiled_pyfunc import from_pyfunc

    dtype = start.dtype
    # These calls also compile, so that errors and warnings reach the caller's thread.
    value_and_gradient()(start)
    examples = dict(zip(names, constrained()(start), strict=True))
    for name, example in examples.items():
        if example.dtype.kind not in _STORED:
            raise TypeError(
                f"LogDensity: {name} has dtype {example.dtype}, which nutpie cannot store. "
                "Make deterministics of its real and imaginary parts."
            )
    stored = [np.dtype(_STORED[example.dtype.kind]) for example in examples.values()]

    def make_logp() -> Callable[[NDArray[Any]], tuple[float, NDArray[Any]]]:
        evaluate = value_and_gradient()

        def logp(x: NDArray[Any]) -> tuple[float, NDArray[Any]]:
            value, gradient = evaluate(x.astype(dtype, copy=False))
            return float(value), gradient.astype(np.float64, copy=False)

        return logp

    def make_expand(*seeds_and_chain: int) -> Callable[[NDArray[Any]], dict[str, NDArray[Any]]]:
        evaluate = constrained()
        return lambda x: {
            name: value.astype(kept, order="C", copy=False)
            for name, value, kept in zip(names, evaluate(x.astype(dtype)), stored, strict=True)
        }

    def jittered_start(seed: int) -> Any:
        # As in pm.sample. nutpie asks again if the density is not finite there.
        return start + np.random.default_rng(seed).uniform(-1, 1, len(start))

    dims = {name: _dims(model, name, example.ndim) for name, example in examples.items()}
    return from_pyfunc(
        len(start),
        make_logp,
        make_expand,
        stored,
        [example.shape for example in examples.values()],
        list(names),
        coords=_coords(model, dims, examples),
        dims=dims,
        make_initial_point_fn=jittered_start,
    )


def _dims(model: pm.Model, name: str, ndim: int) -> tuple[str, ...]:
    """A name for each axis of a variable. One that has none gets the name that ArviZ would give."""
    given = dict(enumerate(model.named_vars_to_dims.get(name, ())))
    return tuple(given.get(axis) or f"{name}_dim_{axis}" for axis in range(ndim))


def _coords(
    model: pm.Model, dims: dict[str, tuple[str, ...]], examples: dict[str, NDArray[Any]]
) -> dict[str, Any]:
    coords = {}
    for name, example in examples.items():
        for dim, length in zip(dims[name], example.shape, strict=True):
            labels = model.coords.get(dim)
            coords[dim] = pd.RangeIndex(length) if labels is None else pd.Index(labels)
            if len(coords[dim]) != length:
                raise ValueError(
                    f"LogDensity: {name} has length {length} along {dim!r}, which has "
                    f"{len(coords[dim])} coords. Change both with pm.set_data."
                )
    return coords
