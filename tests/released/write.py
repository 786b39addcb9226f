"""Writes the stored files of a release: ``python -m tests.released.write FOLDER``.

Run it once, on the commit that is released. The files are never written again.
"""

import functools
import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torchferry
from tests.modules import Calls
from tests.released import subjects
from torchferry.scipy import special

PACKAGES = ("", ".data", ".scipy", ".scipy.special", ".ray", ".testing", ".pytensor", ".pymc")


def programs():
    def along(op):
        return lambda x: torch.func.jvp(op, (x,), (torch.ones_like(x),))[1]

    def gradient(op):
        return torch.func.grad(lambda x: op(x).sum())

    return {
        "default_version": lambda x: subjects.by_default(x, scale=2.0),
        "explicit_version": subjects.by_version,
        "with_rules": subjects.with_rules,
        "numpy_vjp": gradient(subjects.with_rules),
        "numpy_jvp": along(subjects.with_rules),
        "differences": gradient(subjects.by_default),
        "directional_difference": along(subjects.running_sum),
        "batched": torch.vmap(subjects.by_default),
        "special": lambda x: special.gammainc(x, x + 1),
        "special_gradient": gradient(lambda x: special.gammainc(x, x + 1)),
        "building": lambda x: torchferry.tensor([[x[0]], [x[1], 1.0]], pad=torchferry.Pad(9)),
    }


def public_names(package):
    module = importlib.import_module(f"torchferry{package}")
    return {name: getattr(module, name) for name in module.__all__ if name != "special"}


def core_objects():
    with_rule = torchferry.numpy_op(lambda x: np.exp(x), signature="()->()", name="released_lambda")
    with_rule.register_vjp(lambda inputs, output, grad_output: grad_output * with_rule(inputs[0]))
    with_state = torchferry.numpy_op(
        subjects.exp_with_state, out=subjects.like, state=True, writable=True, workers=2
    )
    with_state.register_vjp(subjects.vjp_from_state, numpy=True)
    with_step = torchferry.numpy_op(subjects.cube, dtype="float64", vectorized=True)
    with_step.register_finite_differences(step=0.25, noise=1e-9, on_inaccurate="ignore")
    pad = torchferry.Pad(7, side="left", multiple_of=2, length=4, mask="mask", lengths="n")
    scaler = subjects.Scaler(4.0)
    return {
        "ufunc_op": torchferry.numpy_op(np.hypot, finite_differences=True),
        "named_op": subjects.by_version,
        "lambda_op": with_rule,
        "op_with_rules": subjects.with_rules,
        "op_with_state": with_state,
        "op_with_step": with_step,
        "methods": [
            scaler.scaled,
            scaler.divided,
            torchferry.numpy_op(scaler.shifted),
            torchferry.numpy_op(subjects.Scaler.shifted),
        ],
        "function": torchferry.numpy_function(subjects.softmax, dtype="float32"),
        "function_of_tensors": torchferry.numpy_function(subjects.softmax, coerce_to_numpy=False),
        "decorated_function": subjects.doubled,
        "pad": pad,
        "collate": functools.partial(torchferry.collate, pad={"ids": pad}),
        "objective": torchferry.scipy.Objective(
            subjects.distance, torch.tensor([1.0, 2.0]), args=(torch.tensor([3.0, 5.0]),)
        ),
    }


def table_objects():
    import datasets
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    from PIL import Image

    plain = {"x": [1, 2, 3], "y": [0.5, 1.5, 2.5]}
    mixed = plain | {"ids": [[7, 8], [], [9]], "name": ["a", None, "c"]}
    images = {"image": [Image.new("L", (2, 1), value) for value in (5, 6)]}
    sources = {
        "arrays": {name: np.array(values) for name, values in plain.items()},
        "tensors": {name: torch.tensor(values) for name, values in plain.items()},
        "structured": np.rec.fromarrays(plain.values(), names=list(plain)).view(np.ndarray),
        "masked": {"x": np.ma.array([1, 2, 3], mask=[0, 1, 0])},
        "nested": {"inner": {"x": np.array(plain["x"])}},
        "lists": mixed,
        "arrow": pa.concat_tables([pa.table(mixed)[:1], pa.table(mixed)[1:]]),
        "pandas": pd.DataFrame(mixed).astype({"x": "Int64", "name": "category"}),
        "polars": pl.DataFrame(mixed),
        "hugging_face": datasets.Dataset.from_dict(mixed).select([2, 0]),
        "hugging_face_images": datasets.Dataset.from_dict(images),
    }
    objects = {f"rows_of_{name}": torchferry.data.Rows(data) for name, data in sources.items()}
    objects["rows_of_some_columns"] = torchferry.data.Rows(pa.table(mixed), columns=["y", "x"])
    return objects


def ray_objects():
    options = {"dtypes": {"x": torch.int16}, "pad": torchferry.Pad(9), "fill_value": 0}
    return {"ray_collate": torchferry.ray.Collate(**options)}


def pytensor_objects():
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt
    from pytensor.graph.replace import vectorize_graph

    from torchferry.pytensor import Kernel, mode, wrap_torch

    x, weight = pt.dvector("x"), pytensor.shared(3.0, name="weight")
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[2.0, -1.0]])
    value = (wrap_torch(layer)(x) ** 2).sum()
    rows, matrix = pt.dmatrix("rows"), pt.dmatrix("matrix")
    replaced = wrap_torch(layer)(x, params={"weight": matrix})
    wrapped = [value, pytensor.grad(value, x), vectorize_graph(value, {x: rows}), replaced]
    sums = pytensor.scan(
        lambda item, total: weight * total + item, [x], [x[0] * 0], return_updates=False
    )
    with pm.Model() as model:
        mean = wrap_torch(torch.mul)(pm.Normal("mu"), 2.0)
        pm.Normal("y", mean, observed=pm.Data("seen", [0.0, 0.0]))
    of_tensors = mode(coerce_to_numpy=False, compile=False)
    return {
        "pytensor_function": pytensor.function([x], (weight * x).sum(), mode=mode()),
        "pytensor_function_of_tensors": pytensor.function([x], (weight * x).sum(), mode=of_tensors),
        "pytensor_scan": pytensor.function([x], sums, updates={weight: weight + 1}, mode=mode()),
        "wrapped_graph": ([x, rows, matrix], wrapped),
        "wrapped_function": pytensor.function([x, rows, matrix], wrapped, mode=mode()),
        "mode": of_tensors,
        "kernel": Kernel(subjects.softmax, host_inputs=(1,), traceable=False),
        "log_density": torchferry.pymc.LogDensity(model, data=["seen"], compile=False),
    }


def without_folders(data):
    """`data` with the writer's folders blanked out. A pickle counts its bytes, so they all stay."""
    for folder in (sys.prefix, sys.base_prefix, Path(torchferry.__file__).parents[2], Path.cwd()):
        data = data.replace(f"{folder}/".encode(), b"_" * len(str(folder).encode()) + b"/")
    return data


def main(folder):
    import pytensor

    for name, function in programs().items():
        # Traced first, since export cannot save a function that calls torch.func.
        x = torch.ones(2, dtype=torch.float64)
        program = torch.export.export(make_fx(Calls(function), tracing_mode="fake")(x), (x,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which names the writer's folders
        torch.export.save(program, folder / f"{name}.pt2")
    objects = {f"names{package.replace('.', '_')}": public_names(package) for package in PACKAGES}
    with pytensor.config.change_flags(traceback__limit=0):
        objects |= core_objects() | table_objects() | ray_objects() | pytensor_objects()
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(without_folders(pickle.dumps(value)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
