"""The files that release 0.2 wrote still load, and still give their results."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import scipy.special
import scipy.stats
import torch

import torchferry
from tests.platforms import needs_ray
from tests.released import subjects, write

FOLDER = Path(__file__).with_name("format2")
X = torch.tensor([0.5, 2.0], dtype=torch.float64)

needs_same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a function pickled by value holds 3.11's bytecode"
)
pytestmark = pytest.mark.filterwarnings("ignore")  # PyTensor remarks on its installation


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def load_with_pytensor(name):
    if not pytest.importorskip("pytensor").__version__.startswith("2."):
        pytest.skip("PyTensor 2 wrote the pickle")
    return load(name)


def gammainc(x):
    return torch.from_numpy(scipy.special.gammainc(x.numpy(), x.numpy() + 1))


PROGRAMS = {
    "default_version": 2 * X.sin(),
    "explicit_version": X**3,
    "with_rules": X**2,
    "numpy_vjp": 2 * X,
    "numpy_jvp": 2 * X,
    "differences": X.cos(),
    "directional_difference": X.new_tensor([1, 2]),
    "batched": X.sin(),
    "special": gammainc(X),
    "special_gradient": (gammainc(X + 1e-5) - gammainc(X - 1e-5)) / 2e-5,
    "building": X.new_tensor([[0.5, 9], [2, 1]]),
}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved the programs")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_saved_program_runs(name):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    torch.testing.assert_close(program.module()(X), PROGRAMS[name])


@pytest.mark.parametrize("package", write.PACKAGES)
def test_public_names_load_as_themselves(package):
    if package in (".pytensor", ".pymc", ".ray"):
        pytest.importorskip(package[1:])
    stored = load(f"names{package.replace('.', '_')}")
    assert stored and stored.items() <= write.public_names(package).items()


@pytest.mark.parametrize(
    ("name", "value", "slope"),
    [
        ("op_with_rules", X**2, 2 * X),
        ("op_with_state", X.exp(), X.exp()),
        ("op_with_step", X**3, 3 * X**2),
        pytest.param("lambda_op", X.exp(), X.exp(), marks=needs_same_bytecode),
    ],
)
def test_an_op_keeps_its_derivative(name, value, slope):
    op = load(name)
    torch.testing.assert_close(op(X), value)
    torch.testing.assert_close(torch.func.grad(lambda x: op(x).sum())(X), slope)


def test_ops_of_a_ufunc_and_of_an_importable_function():
    hypot = load("ufunc_op")
    assert torch.func.grad(lambda x: hypot(x, 4.0))(X[1] + 1).item() == pytest.approx(0.6)
    assert load("named_op")(X).tolist() == [0.125, 8]


def test_methods_keep_their_instance():
    scaled, divided, shifted, unbound = load("methods")
    assert (scaled(X).tolist(), shifted(X).tolist()) == ([2, 8], [4.5, 6])
    assert divided(X.numpy()).tolist() == [0.125, 0.5]
    owner = type("Owner", (subjects.Scaler,), {"op": unbound})
    assert owner(1.0).op(X).tolist() == [1.5, 3]


def test_a_numpy_function_keeps_its_options():
    result = load("function")(np.zeros(2))
    np.testing.assert_array_equal(result, np.array([0.5, 0.5], np.float32), strict=True)
    torch.testing.assert_close(load("function_of_tensors")(np.zeros(2)), X.new_full([2], 0.5))
    assert load("decorated_function") is subjects.doubled


def test_padding_keeps_its_options():
    pad = torchferry.Pad(7, side="left", multiple_of=2, length=4, mask="mask", lengths="n")
    assert (load("pad"), repr(load("pad"))) == (pad, repr(pad))
    batch = load("collate")([{"ids": [1]}, {"ids": [2, 3]}])
    assert (batch["ids"].tolist(), batch["n"].tolist()) == ([[7, 7, 7, 1], [7, 7, 2, 3]], [1, 2])


@needs_ray
def test_rays_collate_keeps_its_options():
    batch = load("ray_collate")(pa.table({"x": [[1], [2, 3]], "y": [None, 5]}))
    assert (batch["x"].tolist(), batch["x"].dtype) == ([[1, 9], [2, 3]], torch.int16)
    assert batch["y"].tolist() == [0, 5]


def test_an_objective_keeps_its_start_and_its_arguments():
    objective = load("objective")
    assert objective.x0.tolist() == [1, 2]
    assert (objective.fun(objective.x0), objective.jac(objective.x0).tolist()) == (13, [-4, -6])


PLAIN = {"x": [1, 2, 3], "y": [0.5, 1.5, 2.5]}
MIXED = PLAIN | {"ids": [[7, 8], [], [9]], "name": ["a", None, "c"]}
TABLES = {
    **dict.fromkeys(["arrays", "tensors", "structured"], PLAIN),
    **dict.fromkeys(["lists", "arrow", "pandas", "polars"], MIXED),
    "masked": {"x": [1, None, 3]},
    "nested": {"inner": [{"x": 1}, {"x": 2}, {"x": 3}]},
    "some_columns": {"y": PLAIN["y"], "x": PLAIN["x"]},
    "hugging_face": {name: values[::-2] for name, values in MIXED.items()},
    "hugging_face_images": {"image": [[[5, 5]], [[6, 6]]]},
}


@pytest.mark.parametrize("source", TABLES)
def test_rows_keep_their_values(source):
    rows = load(f"rows_of_{source}")
    found = {name: [np.asarray(row[name]).tolist() for row in rows] for name in rows[0]}
    assert list(found.items()) == list(TABLES[source].items())


def test_a_reference_to_a_mapped_file(tmp_path):
    # It holds a path and an inode, so no file in the repository could stand for it.
    path = tmp_path / "column"
    np.arange(4, dtype=np.int16).tofile(path)
    map_array = pickle.loads(b"ctorchferry.data._pickling\n_map_array\n.")
    array = map_array(str(path), path.stat().st_ino, 8, 2, np.dtype("int16"), (2,), (4,))
    assert array.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("name", "cls"),
    [("pytensor_function", np.ndarray), ("pytensor_function_of_tensors", torch.Tensor)],
)
def test_a_pytensor_function_keeps_its_linker_and_its_state(name, cls):
    result = load_with_pytensor(name)([1.0, 2.0])
    assert (type(result), result.item()) == (cls, 9)


def test_a_function_with_a_scan_makes_its_updates():
    sums = load_with_pytensor("pytensor_scan")
    assert [sums([1.0, 2.0]).tolist() for _ in range(2)] == [[1, 5], [1, 6]]


def test_wrapped_torch_code_keeps_its_weights_and_its_transforms():
    inputs, outputs = load_with_pytensor("wrapped_graph")
    relinked = sys.modules["pytensor"].function(inputs, outputs, mode="FAST_COMPILE")
    for function in (relinked, load("wrapped_function")):
        results = function([3.0, 1.0], [[1.0, 0.0], [0.0, 3.0]], [[1.0, 1.0]])
        assert [result.tolist() for result in results] == [25, [20, -10], [4, 9], [4]]


def test_a_mode_and_a_kernel_keep_their_options():
    linker = load_with_pytensor("mode").linker
    assert (linker.coerce_to_numpy, linker.compile) == (False, False)
    kernel = torchferry.pytensor.Kernel(subjects.softmax, host_inputs=(1,), traceable=False)
    assert load("kernel") == kernel


@needs_same_bytecode
def test_a_log_density_keeps_its_model_and_its_data_names():
    pytest.importorskip("pymc")
    value, gradient = load_with_pytensor("log_density").value_and_grad([1.0], seen=[3.0, 5.0])
    assert value.item() == pytest.approx(scipy.stats.norm.logpdf([1, 1, 3]).sum())
    assert gradient.tolist() == [7]
