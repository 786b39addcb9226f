"""Each way into the library, as a function from one array-like to a tensor of its values."""

import numpy as np
import pytest

from torchferry import collate, numpy_op, tensor, to_numpy, to_torch

identity = numpy_op(np.copy, signature="()->()")

FILLING = {
    "to_torch": to_torch,
    "to_torch in a dict": lambda x, **options: to_torch({"x": x}, **options)["x"],
    "tensor": tensor,
    "tensor of a list": lambda x, **options: tensor([x, x], **options)[1],
    "collate": lambda x, **options: collate([{"x": x}, {"x": x}], **options)["x"][1],
}
ENTRIES = {**FILLING, "to_numpy": lambda x: to_torch(to_numpy(x)), "op": identity}
STACKING = {
    "tensor": tensor,
    "collate": collate,
    "collate of dicts": lambda items, **options: collate([{"x": x} for x in items], **options)["x"],
}
# Each gives a dict of columns.
TABLE_ENTRIES = {
    "to_torch": to_torch,
    "collate": lambda x, **options: {k: v[1] for k, v in collate([x, x], **options).items()},
}


def over(argument, cases):
    """Parametrize `argument` with the values of the dict `cases`, named by its keys."""
    return pytest.mark.parametrize(argument, cases.values(), ids=cases)
