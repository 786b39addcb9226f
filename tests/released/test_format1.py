"""The files that release 0.1 wrote still load, and still give their results."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import torchferry
import torchferry.scipy
from tests.platforms import needs_ray
from tests.released import subjects

FOLDER = Path(__file__).with_name("format1")
X = torch.tensor([0.5, 2.0], dtype=torch.float64)

needs_same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a function pickled by value holds 3.11's bytecode"
)


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved the programs")
@pytest.mark.parametrize(
    ("name", "expected"), [("default_version", 2 * X.sin()), ("explicit_version", X**3)]
)
def test_a_saved_program_runs(name, expected):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    torch.testing.assert_close(program.module()(X), expected)


def test_an_op_of_a_ufunc_keeps_its_options():
    op = load("ufunc_op")
    assert torch.func.grad(lambda x: op(x, 4.0))(X[1] + 1).item() == pytest.approx(0.6)


def test_an_op_of_an_importable_function():
    assert load("named_op")(X).tolist() == [0.125, 8]


@needs_same_bytecode
def test_an_op_of_a_lambda_keeps_its_rule():
    op = load("lambda_op")
    torch.testing.assert_close(torch.func.grad(torch.func.grad(op))(X[0]), X[0].exp())


def test_a_numpy_function_keeps_its_options():
    result = load("function")(np.zeros(2))
    np.testing.assert_array_equal(result, np.array([0.5, 0.5], np.float32), strict=True)
    assert load("decorated_function") is subjects.doubled


def test_public_functions_load_as_themselves():
    for name, function in load("public_functions").items():
        assert function is getattr(torchferry, name)


@needs_ray
def test_the_functions_of_integrations_load_as_themselves():
    assert load("integrations") == [
        torchferry.scipy.minimize,
        torchferry.scipy.Objective,
        torchferry.ray.iter_torch_batches,
        torchferry.ray.map_batches,
    ]


def test_collate_functions_keep_their_options():
    assert load("collate")([[1], [2, 3]]).tolist() == [[1, 0], [2, 3]]


@needs_ray
def test_rays_collate_keeps_its_options():
    batch = load("ray_collate")(pa.table({"x": [[1], [2, 3]], "y": [None, 5]}))
    assert (batch["x"].tolist(), batch["x"].dtype) == ([[1, 9], [2, 3]], torch.int16)
    assert batch["y"].tolist() == [0, 5]


@pytest.mark.filterwarnings("ignore")  # PyTensor remarks on its installation
@pytest.mark.parametrize(
    ("name", "cls"),
    [("pytensor_function", np.ndarray), ("pytensor_function_of_tensors", torch.Tensor)],
)
def test_a_pytensor_function_keeps_its_linker_and_its_state(name, cls):
    if not pytest.importorskip("pytensor").__version__.startswith("2."):
        pytest.skip("PyTensor 2 wrote the pickle")
    result = load(name)([1.0, 2.0])
    assert (type(result), result.item()) == (cls, 9)
