"""An empty row has no say in the dtype, and promotion rounds no integer."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from tests.building.strategies import collate_twin, twin
from torchferry import collate, tensor, to_torch
from torchferry.data import concat

BIG = 2**53 + 1
BUILDERS = [collate, collate_twin, tensor, twin]
ROWS = {
    "array": np.array,
    "tensor": lambda values, dtype: torch.from_numpy(np.array(values, dtype)),
    "series": lambda values, dtype: pd.Series(np.array(values, dtype)),
}


def compiled(fn):
    torch.compiler.reset()
    return torch.compile(fn, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize("empty", ["float64", "int64", "uint64", "complex128"])
@pytest.mark.parametrize("step", [1, -1])
def test_an_empty_row_has_no_say(build, row, empty, step):
    rows = [row([], empty), row([3, 4], "int16")][::step]
    made = build(rows, pad=-100)
    assert (made.dtype, made.tolist()) == (torch.int16, [[-100, -100], [3, 4]][::step])
    assert tensor(rows, layout=torch.jagged).dtype == torch.int16


@pytest.mark.parametrize("build", BUILDERS)
def test_rows_that_are_all_empty_keep_their_dtype(build):
    assert build([np.zeros((0, 4), "f2"), np.zeros((0, 4), "f2")], pad=0).dtype == torch.float16


def test_an_empty_row_has_no_say_anywhere_else():
    rows = [np.array([]), np.array([3, 4], "i2")]
    results = [
        compiled(lambda rows: collate(rows, pad=0))(rows),
        collate([*rows, None], pad=0, fill_value=0),
        to_torch(pd.Series(rows), pad=0),
        concat([torch.zeros(0), torch.from_numpy(rows[1])]),
        concat([torch.from_numpy(row[None]) for row in rows], pad=0),
        to_torch(concat([row[None] for row in rows], pad=0)),
    ]
    assert [result.dtype for result in results] == [torch.int16] * len(results)


ROUNDED = {
    "NumPy scalars": [np.int64(BIG), np.float64(0.5)],
    "negative": [np.float64(0.5), -BIG],
    "float16": [np.float16(1), 2049],
    "past the largest float16": [np.float16(1), 2**16],
    "complex": [np.complex128(1j), BIG],
    "arrays": [np.array([1, BIG]), np.array([0.5, 1])],
    "float32 arrays": [np.array([2**24 + 1], "i4"), np.array([0.5], "f4")],
    "tensors": [torch.tensor([0.5]), torch.tensor([2**24 + 1])],
    "0-d tensors": [torch.tensor(0.5), torch.tensor(2**24 + 1)],
    "bfloat16": [torch.ones(1, dtype=torch.bfloat16), torch.tensor([257])],
    "chunks": [pa.chunked_array([[1], [BIG]]), np.ones(2)],
}


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("data", ROUNDED.values(), ids=ROUNDED)
def test_an_integer_is_not_rounded_unless_a_dtype_is_asked_for(build, data):
    with pytest.raises(ValueError, match=r"\[[01]\] is -?\d+, which .* would round"):
        build(data)
    assert build(data, dtype=torch.complex64).dtype == torch.complex64


@pytest.mark.parametrize("build", [collate, collate_twin])
def test_collate_does_not_round_python_ints(build):
    with pytest.raises(ValueError, match=rf'batch\["id"\]\[0\] is {BIG}'):
        build([{"id": BIG}, {"id": 0.5}])
    with pytest.raises(ValueError, match="would round"):
        build([[BIG], [0.5, 1]], pad=0)
    with pytest.raises(ValueError, match="would round"):
        build([BIG, None], fill_value=np.nan)
    assert build([2**60, 2**53, 0.5, 1e300]).tolist() == [2**60, 2**53, 0.5, 1e300]


@pytest.mark.parametrize("build", [tensor, twin])
def test_tensor_rounds_numbers_to_the_default_dtype_as_torch_does(build):
    assert torch.equal(build([BIG, 0.5]), torch.tensor([BIG, 0.5]))


@pytest.mark.parametrize("other", [0.5, 1j])
def test_an_object_array_is_not_rounded(other):
    with pytest.raises(TypeError, match="Pass dtype="):
        to_torch(np.array([BIG, other], object))


class Module(torch.nn.Module):
    def forward(self, a, b):
        return tensor([a, b])


@pytest.mark.parametrize(
    "make",
    [
        lambda args: lambda a, b: concat([a, b]).reshape(2, 1),
        lambda args: compiled(lambda a, b: collate([a, b])),
        lambda args: lambda a, b: torch.vmap(Module())(a, b).T,
        lambda args: torch.export.export(Module(), args).module(),
    ],
    ids=["concat", "compile", "vmap", "export"],
)
def test_tensors_are_checked_when_their_values_arrive(make):
    args = torch.tensor([2**30]), torch.tensor([0.5])
    join = make(args)
    assert join(*args).tolist() == [[2**30], [0.5]]
    with pytest.raises((ValueError, RuntimeError), match="would round"):
        join(args[0] + 1, args[1])


def test_a_compiled_collate_checks_an_int_that_has_become_a_symbol():
    fast = compiled(lambda n: collate([n, 0.5]))
    assert [fast(n).tolist() for n in (2, 3)] == [[2, 0.5], [3, 0.5]]
    with pytest.raises(ValueError, match="would round"):
        fast(BIG)
