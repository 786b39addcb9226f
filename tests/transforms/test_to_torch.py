"""to_torch inside transforms and tracers, against the same function in plain torch."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.func import functionalize, grad, hessian, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from tests.modules import Calls
from tests.versions import needs_lazy_inputs
from torchferry import to_torch

VALUES = [1.0, 2.0]
SOURCES = {
    "array": lambda: np.array(VALUES),
    "reversed": lambda: np.array(VALUES[::-1])[::-1],
    "read-only": lambda: np.frombuffer(np.array(VALUES).tobytes()),
    "large read-only": lambda: np.frombuffer(np.resize(VALUES, 1 << 16).tobytes()),
    "column": lambda: pd.Series(VALUES),
}


EXAMPLE = torch.tensor([5.0, 6.0])
TRANSFORMS = {
    "grad": grad,
    "jvp": lambda f: lambda x: jvp(f, (x,), (x,)),
    "hessian": hessian,
    "vmap": lambda f: lambda x: vmap(f)(torch.stack([x, 2 * x])),
    "functionalize": functionalize,
    "make_fx": lambda f: make_fx(f)(EXAMPLE),
    "symbolic make_fx": lambda f: make_fx(f, tracing_mode="symbolic")(EXAMPLE),
    "export": lambda f: torch.export.export(Calls(f), (EXAMPLE,)).module(),
    "jit.trace": lambda f: torch.jit.trace(f, EXAMPLE),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # that arrays become constants
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_arrays_are_constants_and_tensors_stay_traced(name, source):
    def f(x):
        both = to_torch({"x": x, "c": SOURCES[source]()}, dtype="float64")
        return (to_torch(both["x"], copy=True) ** 3 * (both["c"][:2] + 1)).sum()

    def twin(x):
        return (x.double() ** 3 * torch.tensor([2.0, 3.0])).sum()

    ours, theirs = TRANSFORMS[name](f), TRANSFORMS[name](twin)
    torch.testing.assert_close(ours(torch.tensor(VALUES)), theirs(torch.tensor(VALUES)))


@needs_lazy_inputs
def test_strict_export_keeps_the_values_of_an_array():
    array = np.array([3.0, 4.0])
    module = Calls(lambda x: to_torch(x, dtype="int64") * to_torch(array))
    program = torch.export.export(module, (EXAMPLE,), strict=True)
    assert program.module()(torch.tensor(VALUES)).tolist() == [3, 8]


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap", "functionalize"])
@pytest.mark.parametrize("source", ["read-only", "large read-only"])
def test_a_write_under_a_transform_never_reaches_read_only_memory(name, source):
    array = SOURCES[source]()
    TRANSFORMS[name](lambda x: (x * to_torch(array).mul_(2)[:2]).sum())(EXAMPLE)
    assert array[:2].tolist() == VALUES
