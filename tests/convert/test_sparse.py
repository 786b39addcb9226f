"""scipy.sparse and torch's sparse layouts."""

import sys

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
import torch

from tests.convert.support import assert_array, quiet_torch
from torchferry import to_numpy, to_torch

DENSE = np.array(
    [[0, 1, 0, 2], [3, 0, 0, 0], [0, 0, 0, 0], [0, 4, 5, 0], [0] * 4, [6, 0, 0, 7]], "f4"
)
LAYOUTS = {"coo": torch.sparse_coo, "csc": torch.sparse_csc, "bsr": torch.sparse_bsr}


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", ["csr", "csc", "bsr", "coo", "dia", "lil", "dok"])
def test_every_scipy_format_gives_a_sparse_tensor(name, kind):
    matrix = getattr(sp, f"{name}_{kind}")(DENSE)
    for tensor in (to_torch(matrix), to_torch({"a": matrix}, dtype="float64", copy=True)["a"]):
        assert tensor.layout == LAYOUTS.get(name, torch.sparse_csr)
        assert tensor.to_dense().tolist() == DENSE.tolist()
    assert to_torch(matrix).dtype == torch.float32
    assert to_numpy(matrix) is matrix
    cast = to_numpy(matrix, dtype="int8")
    assert (type(cast), cast.dtype, cast.toarray().tolist()) == (type(matrix), "i1", DENSE.tolist())


@pytest.mark.parametrize("copy", [None, False, True])
def test_compressed_formats_are_shared(copy):
    matrix = sp.csr_array(DENSE)
    back = to_numpy(to_torch(matrix, copy=copy), copy=copy)
    for name in ("data", "indices", "indptr"):
        assert np.shares_memory(getattr(back, name), getattr(matrix, name)) == (not copy)


def test_a_read_only_matrix_is_never_written_to():
    matrix = sp.csr_array(np.ones((200, 200)))
    matrix.data.flags.writeable = False
    assert to_torch(matrix).values().mul_(2).sum() == 80_000
    assert matrix.sum() == 40_000


def stale():
    matrix = sp.csr_array(([1.0, 2.0, 3.0], [0, 1, 2], [0, 3]), (1, 3))
    assert matrix.has_canonical_format
    matrix.indices[:] = [2, 0, 2]
    return matrix


@pytest.mark.parametrize(
    "make",
    [
        lambda: sp.csr_array(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3]), (1, 3)),
        lambda: sp.coo_array(([1.0, 2.0, 3.0], ([0, 0, 0], [2, 0, 2])), (1, 3)),
        lambda: sp.bsr_array((np.array([1.0, 2, 3]).reshape(3, 1, 1), [2, 0, 2], [0, 3]), (1, 3)),
        stale,
    ],
)
def test_unsorted_and_repeated_indices_are_summed_in_a_copy(make):
    matrix = make()
    tensor = to_torch(matrix)
    assert tensor.values().ravel().tolist() == [2, 4]
    assert tensor.to_dense().tolist() == [[2, 0, 4]]
    assert matrix.data.ravel().tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="unsorted or repeated"):
        to_torch(matrix, copy=False)


@pytest.mark.parametrize(
    "dense", [DENSE[0], DENSE.reshape(2, 3, 4), DENSE * 0, DENSE[:0], DENSE > 0]
)
def test_other_shapes_and_dtypes_make_the_round_trip(dense):
    back = to_numpy(to_torch(sp.coo_array(dense)))
    assert_array(back.toarray(), dense, dense.dtype)


@pytest.mark.parametrize(
    ("name", "index", "value"), [("indices", -1, 99), ("indices", 0, -5), ("indptr", 1, 99)]
)
def test_a_malformed_matrix_is_refused(name, index, value):
    matrix = sp.csr_array(DENSE)
    getattr(matrix, name)[index] = value
    with pytest.raises(ValueError, match="not a well-formed sparse array"):
        to_torch(matrix)


@pytest.mark.parametrize("name", ["csr", "csc", "bsr", "coo"])
def test_a_matrix_converts_under_torch_func(name):
    matrix, found = sp.csr_array([[1.0, 0], [2, 3]]).asformat(name), []
    torch.func.grad(lambda x: found.append(to_torch(matrix)) or x)(torch.ones(()))
    assert found[0].to_dense().tolist() == [[1, 0], [2, 3]]


def test_a_value_that_does_not_fit_is_named_by_row_and_column():
    with pytest.raises(OverflowError, match=r"x\[0\]\[3\] is 200"):
        to_torch(sp.csr_array(DENSE * 100), dtype="int8")


@quiet_torch
@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (torch.sparse_coo, "coo"),
        (torch.sparse_csr, "csr"),
        (torch.sparse_csc, "csc"),
        (torch.sparse_bsr, "bsr"),
        (torch.sparse_bsc, "bsr"),
    ],
)
def test_every_torch_layout_gives_a_scipy_array(layout, name):
    tensor = torch.tensor(DENSE).to_sparse(
        layout=layout, blocksize=(3, 2) if name == "bsr" else None
    )
    for result in (to_numpy(tensor), to_numpy([tensor.clone().requires_grad_()])[0]):
        assert type(result) is getattr(sp, f"{name}_array")
        assert_array(result.toarray(), DENSE, "f4")
    assert_array(to_numpy(tensor, dtype="int8").toarray(), DENSE, "i1")


@quiet_torch
def test_an_uncoalesced_tensor_is_summed():
    tensor = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (1, 2))
    assert_array(to_numpy(tensor).toarray(), [[0, 3]], "f4")
    assert not tensor.is_coalesced()


@quiet_torch
def test_values_that_autograd_depends_on_are_read_only():
    assert not to_numpy(torch.tensor(DENSE).to_sparse_csr().requires_grad_()).data.flags.writeable


@quiet_torch
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda t: t.to_sparse(1), DENSE),
        (lambda t: torch.stack([t, t]).to_sparse_csr(), np.stack([DENSE, DENSE])),
        (lambda t: t.half().to_sparse(), DENSE.astype("f2")),
        (lambda t: t.bfloat16().to_sparse_csr(), DENSE.astype(ml_dtypes.bfloat16)),
        (lambda t: t[0, 1].to_sparse(), DENSE[0, 1]),
    ],
    ids=["hybrid", "batched", "float16", "bfloat16", "0-d"],
)
def test_what_scipy_cannot_hold_is_dense(make, expected):
    dense = to_numpy(make(torch.tensor(DENSE)), dtype={"bfloat16": "bfloat16"})
    assert_array(dense, expected, expected.dtype)


@quiet_torch
def test_without_scipy_the_result_is_dense(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    assert_array(to_numpy(torch.tensor(DENSE).to_sparse()), DENSE, "f4")
