"""Comparing the linker with PyTensor's Python backend."""

import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

from torchferry.pytensor import TorchLinker

# With next to no rewrites, the Op under test is the Op that runs.
PYTHON = Mode("py", None)
# PyTensor refuses a sorter that is wider than a C long.
SORTER = np.dtype("l").name
TOLERANCE = {"float16": 2e-3, "float32": 2e-5, "complex64": 2e-5}


def plain(**options):
    return Mode(TorchLinker(**{"compile": False, "fallback": "raise", **options}), None)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def positive_definite(size):
    root = normal(size, size)
    return root @ root.T + np.eye(size)


def symbols(values):
    """A variable for each value, with no static shape but for axes of length one."""
    return [
        pt.tensor(dtype=v.dtype.name, shape=[1 if size == 1 else None for size in v.shape])
        for v in values
    ]


def function(inputs, outputs, mode):
    outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
    return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")


def reference(inputs, outputs, values, mode=PYTHON):
    with warnings.catch_warnings(), pytensor.config.change_flags(mode=mode, cxx=""):
        warnings.simplefilter("ignore")
        return function(inputs, outputs, mode)(*values)


def check(build, *values, mode=None, rtol=None, atol=None):
    """`build` gives the same values, shapes and dtypes in both backends. Returns our function."""
    values = [np.array(value) for value in values]
    inputs = symbols(values)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outputs = build(*inputs)
    ours = function(inputs, outputs, mode or plain())
    expected = reference(inputs, outputs, values)
    before = [value.copy() for value in values]
    # The second call is the one that runs compiled code, if there is any.
    for results in (ours(*values), ours(*values)):
        for result, want, declared in zip(
            results, expected, ours.maker.fgraph.outputs, strict=True
        ):
            assert type(result) is np.ndarray
            assert (result.dtype, result.shape) == (declared.type.dtype, np.shape(want))
            if result.dtype.kind in "biu":
                # CumOp's perform widens small integers, against its declared dtype.
                np.testing.assert_array_equal(result, np.asarray(want).astype(result.dtype))
            else:
                tolerance = rtol or TOLERANCE.get(result.dtype.name, 1e-11)
                floor = tolerance / 100 if atol is None else atol
                np.testing.assert_allclose(result, want, rtol=tolerance, atol=floor)
    for value, original in zip(values, before, strict=True):
        np.testing.assert_array_equal(value, original)
    return ours


def versions(f):
    """How many pieces of compiled code a plain call of `f` can choose from."""
    caches = [stretch.runner.caches.get(()) for stretch in f.vm.graph.latest.program.stretches]
    return sum(len(cache.versions) for cache in caches if cache)


def table(cases):
    """Arguments for `parametrize`, from a dict of named cases."""
    return {"argvalues": list(cases.values()), "ids": list(cases)}
