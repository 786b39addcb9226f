"""Writes the stored files of a release: ``python -m tests.released.write FOLDER``.

Run it once, on the commit that is released. The files are never written again.
"""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import torch

import torchferry
import torchferry.pytensor
import torchferry.ray
import torchferry.scipy
from tests.modules import Calls
from tests.released import subjects


def op_with_rule():
    op = torchferry.numpy_op(lambda x: np.exp(x), signature="()->()", name="released_lambda")
    op.register_vjp(lambda inputs, output, grad_output: grad_output * op(inputs[0]))
    return op


def linked(**options):
    x, weight = pt.dvector("x"), pytensor.shared(3.0, name="weight")
    return pytensor.function([x], (weight * x).sum(), mode=torchferry.pytensor.mode(**options))


def main(folder):
    programs = {
        "default_version": lambda x: subjects.by_default(x, scale=2.0),
        "explicit_version": subjects.by_version,
    }
    for name, function in programs.items():
        program = torch.export.export(Calls(function), (torch.ones(2, dtype=torch.float64),))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which names the writer's folders
        torch.export.save(program, folder / f"{name}.pt2")
    pickles = {
        "ufunc_op": torchferry.numpy_op(np.hypot, finite_differences=True),
        "named_op": subjects.by_version,
        "lambda_op": op_with_rule(),
        "function": torchferry.numpy_function(subjects.softmax, dtype="float32"),
        "decorated_function": subjects.doubled,
        "public_functions": {name: getattr(torchferry, name) for name in torchferry.__all__},
        "collate": functools.partial(torchferry.collate, pad=0),
        "ray_collate": torchferry.ray.Collate(dtypes={"x": torch.int16}, pad=9, fill_value=0),
        "integrations": [
            torchferry.scipy.minimize,
            torchferry.scipy.Objective,
            torchferry.ray.iter_torch_batches,
            torchferry.ray.map_batches,
        ],
        "pytensor_function": linked(),
        "pytensor_function_of_tensors": linked(coerce_to_numpy=False, compile=False),
    }
    for name, value in pickles.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
