"""NumPy has a class for each C type, so two equal dtypes can be of different classes.

Which ones depends on the system. Each must give what the dtype of its name gives.
"""

import numpy as np
import pandas as pd
import pytest
import torch

from torchferry import Flat, Pad, collate, numpy_function, numpy_op, tensor, to_numpy, to_torch
from torchferry.data import Batches, Rows, concat, find_categories, to_arrow, uncollate
from torchferry.scipy import minimize, root, solve_ivp, special, spsolve

TWINS = [
    dtype
    for dtype in map(np.dtype, "ilqILQgG")
    if hasattr(torch, dtype.name) and dtype.type is not np.dtype(dtype.name).type
]
REAL_TWINS = [dtype for dtype in TWINS if dtype.kind != "c"]

identity = numpy_op(lambda x: x, signature="()->()", vectorized=True, name="twin_identity")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def compiled(function, array):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")(array)


def returning(array):
    op = numpy_op(lambda x: array, signature="(n)->(n)", dtype=array.dtype)
    return op(torch.ones(3))


def unshifted(array):
    batch = {"x": array + array, "offsets": np.array([0, 1, 3])}
    return uncollate(batch, flat={"x": Flat(offsets="offsets", shift_by="x")})


# Each takes the array [1, 2, 3].
CALLS = {
    "to_torch": to_torch,
    "to_torch, copied": lambda a: to_torch(a, copy=True),
    "to_torch, cast": lambda a: to_torch(a, dtype=torch.complex64),
    "to_torch, in a dict": lambda a: to_torch({"a": a}, copy=False),
    "to_torch, reversed": lambda a: to_torch(a[::-1]),
    "to_torch, swapped": lambda a: to_torch(a.astype(a.dtype.newbyteorder())),
    "to_torch, read-only": lambda a: to_torch(read_only(a)),
    "to_torch, large and read-only": lambda a: to_torch(read_only(a.repeat(100_000)))[::50_000],
    "to_torch, masked": lambda a: to_torch(np.ma.array(a, mask=[0, 1, 0]), fill_value=a[0]),
    "to_torch, a scalar": lambda a: to_torch(a[0]),
    "to_torch, objects": lambda a: to_torch(np.fromiter(a, object)),
    "to_torch, a buffer": lambda a: to_torch(memoryview(a)),
    "to_torch, records": lambda a: to_torch(a.view([("x", a.dtype)])),
    "to_torch, pandas": lambda a: to_torch(pd.DataFrame({"x": a})),
    "dtype=": lambda a: [to_torch(np.ones(2), dtype=d) for d in (a.dtype, a.dtype.type)],
    "dtype=, as a key": lambda a: to_torch(a.astype(a.dtype.name), dtype={a.dtype.type: "c8"}),
    "dtype=, of a key": lambda a: to_torch(a, dtype={a.dtype.name: "c8"}),
    "to_numpy": lambda a: to_numpy(torch.ones(2), dtype=a.dtype),
    "tensor of arrays": lambda a: tensor([a, a.astype(a.dtype.name)]),
    "tensor of scalars": lambda a: tensor([*a, True]),
    "tensor, padded": lambda a: tensor([a, a[:1]], pad=a[2]),
    "collate": lambda a: collate([{"x": a, "y": a[0]}] * 2),
    "collate, padded": lambda a: collate([{"x": a}, {"x": a[:1]}], pad={"x": Pad(a[2])}),
    "Rows": lambda a: collate(Rows({"x": a, "y": list(a), "z": [a, a, a]})[[2, 0]]),
    "Batches": lambda a: list(Batches({"x": a, "y": [a, a[:1], a]}, 2, pad=0)),
    "Batches, filled": lambda a: list(
        Batches({"x": np.ma.array(a, mask=[0, 1, 0])}, 2, fill_value=7, dtype="c8")
    ),
    "concat": lambda a: concat([{"x": a}, {"x": a}]),
    "uncollate": lambda a: to_torch(uncollate({"x": a[:, None]})),
    "an op's argument": identity,
    "an op's scalar": lambda a: identity(a[0]),
    "an op's result": returning,
    "numpy_function": lambda a: to_torch(numpy_function(lambda x: x.clone())(a)),
    "compiled to_torch": lambda a: compiled(lambda a: to_torch(a), a),
    "compiled to_torch, read-only": lambda a: compiled(lambda a: to_torch(a), read_only(a)),
    "compiled op": lambda a: compiled(lambda a: identity(a), a),
    "vmap": lambda a: torch.vmap(lambda x: to_torch(a))(torch.ones(2)),
}
REAL_CALLS = {
    "categories": lambda a: to_torch({"x": a}, categories={"x": list(a[::-1])}),
    "find_categories": lambda a: to_torch({"x": a}, categories=find_categories({"x": a}, ["x"])),
    "to_arrow": lambda a: to_torch(to_arrow({"x": a, "y": list(a), "z": a[:, None]})),
    "special": lambda a: special.jv(a, a),
    "spsolve": lambda a: spsolve((a, (np.arange(3), np.arange(3))), a.astype(float)),
    "minimize": lambda a: (
        minimize(lambda x: (x - 1).square().sum(), a.astype("g" if a.dtype.kind == "f" else "d")).x
    ),
    "solve_ivp": lambda a: solve_ivp(lambda t, y: -y, (a[0], a[1]), torch.ones(1), t_eval=a[:2]),
    "root": lambda a: root(lambda x, a: x - a.double(), torch.zeros(3), args=(to_torch(a),)),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in CALLS for dtype in TWINS]
    + [(name, dtype) for name in REAL_CALLS for dtype in REAL_TWINS],
    ids=lambda x: getattr(x, "char", None),
)
def test_a_twin_gives_what_the_dtype_of_its_name_gives(name, dtype):
    call = (CALLS | REAL_CALLS)[name]
    expected = call(np.array([1, 2, 3], dtype.name))
    torch.testing.assert_close(call(np.array([1, 2, 3], dtype)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", TWINS, ids=lambda dtype: dtype.char)
def test_a_twin_is_shared(dtype):
    array = np.array([1, 2, 3], dtype)
    shared = to_torch(array)
    assert (shared.dtype, shared.tolist()) == (getattr(torch, dtype.name), [1, 2, 3])
    assert shared.data_ptr() == array.ctypes.data


@pytest.mark.parametrize("dtype", [d for d in TWINS if d.kind in "iu"], ids=lambda d: d.char)
def test_indices_of_a_twin_are_shifted_back(dtype):
    samples = unshifted(np.array([1, 2, 3], dtype))
    assert [sample["x"].tolist() for sample in samples] == [[2], [3, 5]]
