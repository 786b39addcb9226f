"""What mypy sees of the public functions."""

import re

import pytest

from tests.snippets import ROOT

mypy = pytest.importorskip("mypy.api")

# A line that must be an error ends with its code. In strict mode, an ignore that is not needed is
# an error itself.
PROGRAM = """
from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray

from torchferry import Pad, collate, numpy_function, numpy_op, tensor, to_numpy, to_torch

t, a = torch.ones(2), np.ones(2)

assert_type(to_numpy(t), NDArray[Any])
assert_type(to_numpy(t, dtype="float32", copy=True), NDArray[Any])
assert_type(to_numpy({"x": t}), dict[str, NDArray[Any]])
assert_type(to_numpy([t, t]), list[NDArray[Any]])
to_numpy(t).cuda()  # attr-defined
to_numpy(t, device="cpu")  # call-overload

assert_type(to_torch(a), torch.Tensor)
assert_type(to_torch(np.asarray(object()), device="cpu", pad=Pad(0)), torch.Tensor)
assert_type(to_torch({"x": a}), dict[str, torch.Tensor])
assert_type(to_torch([a, a]), list[torch.Tensor])
assert_type(to_torch(to_numpy(t)), torch.Tensor)
assert_type(to_torch(("name", a)), Any)
to_torch(a).astype(float)  # attr-defined
to_torch(a, categories="names")  # call-overload

assert_type(tensor([[1], []], pad=0), torch.Tensor)
collate([{"x": 1}], keep=["x"], dtypes={"x": torch.int8})
Pad(0, side="up")  # arg-type


@numpy_op(
    signature="()->()",
    dtype="float64",
    vectorized=True,
    finite_differences=True,
    workers=2,
    name="scale",
    version="1",
    writable=True,
    state=False,
)
def scale(x: Any, *, factor: float = 2.0) -> Any:
    return x * factor


scale(t, factor=3.0)
scale(t, facter=3.0)  # call-overload
numpy_op(np.sin, vectorised=True)  # call-overload
numpy_op(np.sin, workers="two")  # call-overload


@numpy_function(scalars=True)
def loss(x: torch.Tensor, *, power: int = 2) -> torch.Tensor:
    return (x**power).sum()


loss(a, power=3)
loss(a, power="3")  # arg-type
"""


def test_mypy_sees_the_types_of_results_and_parameters(tmp_path):
    path = tmp_path / "program.py"
    path.write_text(re.sub(r"  # ([a-z-]+)$", r"  # type: ignore[\1]", PROGRAM, flags=re.MULTILINE))
    # With the project's settings and cache, mypy need not read torch again after `make lint`.
    settings = ["--config-file", str(ROOT / "pyproject.toml")]
    report, errors, status = mypy.run(
        [*settings, "--cache-dir", str(ROOT / ".mypy_cache"), str(path)]
    )
    assert status == 0, report + errors
