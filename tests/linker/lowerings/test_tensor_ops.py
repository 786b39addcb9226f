"""Reductions, shapes and indexing, against the Python backend."""

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
import torch
from pytensor.raise_op import Assert
from pytensor.tensor import extra_ops, fft, signal
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import ProdWithoutZeros

from tests.linker.oracle import (
    PYTHON,
    SORTER,
    check,
    function,
    normal,
    plain,
    reference,
    symbols,
    table,
)
from torchferry.pytensor import mode

V, M, T = normal(6), normal(4, 5), normal(3, 4, 5)
INTS = np.array([[3, 0, -2], [3, 7, 100]])
WITH_NAN = np.array([2.0, np.nan, -1.0, 2.0, np.nan, np.inf])


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "uint32", "int64", "float32", "float64"]
)
def test_reductions(dtype):
    reductions = [pt.sum, pt.prod, pt.max, pt.any, pt.all, pt.argmax, pt.mean]
    axes = [None, 0, -1, (0, 2)]
    values = (np.abs(T) * 2).astype(dtype)
    check(lambda x: [f(x, axis=axis) for f in reductions for axis in axes], values)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint16", "uint64", "int32", "float16", "complex64"]
)
def test_data_moves_in_any_dtype(dtype):
    def moves(x):
        return [
            x[::-1, 1:],
            x[[2, 0]],
            x.T.ravel(),
            x[[1, 1]].set(x[0]),
            x[1:].inc(x[:1]),
            x[[0, 0]].inc(x[1]),
            pt.concatenate([x, x]),
            pt.repeat(x, pt.constant([1, 0, 2, 1]), 0),
            x.diagonal(),
            x.cumsum(0),
            x @ x.T,
            pt.alloc(x, 2, 4, 5),
            pt.switch(pt.eye(4, 5), x, x[::-1]),
            *x.nonzero(),
        ]

    check(moves, (np.abs(M) * 3).astype(dtype))


CASES = {
    "min": (lambda x: [x.min(), x.min(1), x.argmin(0), x.var(), x.std(0)], M),
    "extremes of NaN": (lambda x: [x.max(), x.min(), x.argmax(), x.argmin()], WITH_NAN),
    "no axes": (lambda x: [x.sum(axis=()), x.max(axis=())], INTS),
    "scalar": (lambda x: [x.sum(), x.max(), x.argmax(), x.shape], 2.5),
    "empty": (lambda x: [x.sum(0), x.prod(0), x.all(), x.any(), x.max(1)], np.zeros((0, 3))),
    "float32 sums in float64": (pt.sum, np.array([1e8, 1, -1e8] * 9, "float32")),
    "bitwise reductions": (
        lambda x: [CAReduce(op, axis=1)(x) for op in (ps.and_, ps.or_, ps.xor)],
        INTS,
    ),
    "product without zeros": (lambda x: ProdWithoutZeros(axis=1)(x), INTS * 1.0),
    "cumulative": (lambda x: [x.cumsum(), x.cumsum(1), x.cumprod(0)], INTS.astype("int8")),
    "softmax": (
        lambda x: [
            f(x, axis=a)
            for f in (pt.special.softmax, pt.special.log_softmax)
            for a in (None, 0, -1)
        ],
        T * 300,
    ),
    "softmax gradient": (lambda x: pytensor.grad(pt.special.softmax(x, axis=1)[0, 1], x), M),
    "logsumexp": (lambda x: pt.logsumexp(x, axis=0), M),
    "shape": (lambda x: [x.shape, x.shape[1] * 2, x.size, x.shape[::-1] / 2], T),
    "reshape": (lambda x, s: [x.reshape((-1, 2)), x.reshape(s, ndim=2), x.flatten(2)], T, [6, 10]),
    "dimshuffle": (lambda x: [x.dimshuffle(2, "x", 0), x.T, x.squeeze(1)], normal(2, 1, 3)),
    "specify_shape": (lambda x, n: pt.specify_shape(x, (n, None)), M, 4),
    "join": (lambda x, y: [pt.join(-1, x, y), pt.stack([x, x], 1)], INTS, normal(2, 2)),
    "split": (lambda x, s: pt.split(x, s, n_splits=3, axis=1), M, [2, 0, 3]),
    "join and split dims": (lambda x: [pt.join_dims(x, 0, 2), pt.split_dims(x, (2, 2), 1)], T),
    "alloc": (lambda x, n: [pt.alloc(x, n, 6), pt.zeros((n, 2), "int8"), pt.ones_like(x)], V, 3),
    "empty then filled": (lambda x: pt.empty((2, 6))[:].set(x), V),
    "make_vector": (lambda a, b: pt.stack([a, b, 1]), 2.5, 3),
    "arange": (
        lambda n, s: [pt.arange(n), pt.arange(n, -3, -2), pt.arange(0, n, s), pt.arange(n, 0)],
        5,
        0.3,
    ),
    "eye": (lambda n: [pt.eye(n), pt.eye(n, 5, 1, "int8"), pt.eye(2, n, -9), pt.tri(n, 4, -1)], 3),
    "triangles": (lambda x: [pt.tril(x), pt.triu(x, 1), pt.trace(x)], M),
    "diagonals": (lambda x, v: [x.diagonal(1, 2, 0), pt.diag(v), pt.diag(v, -2)], T, V),
    "fill_diagonal": (
        lambda x, c: [
            pt.fill_diagonal(x, 9.0),
            pt.fill_diagonal(x.T, 9.0),
            pt.fill_diagonal(c, 1.0),
            pt.fill_diagonal_offset(x, 7.0, -1),
        ],
        M,
        normal(3, 3, 3),
    ),
    "repeat": (
        lambda x, r: [pt.repeat(x, r, 0), pt.repeat(x, 2), pt.tile(x, (2, 1))],
        M,
        [1, 0, 3, 2],
    ),
    "roll and diff": (lambda x: [pt.roll(x, 2, 1), pt.diff(x, 2)], M),
    "pad": (lambda x: [pt.pad(x, 2, mode=m) for m in ("constant", "edge", "mean", "wrap")], V),
    "bartlett": (lambda n: [pt.bartlett(n), pt.bartlett(n - 5), pt.bartlett(n - 9)], 6),
    "sort": (
        lambda x, v: [x.sort(0), x.argsort(), v.sort(), v.argsort(kind="stable")],
        M,
        WITH_NAN,
    ),
    "searchsorted": (
        lambda x, v: [pt.searchsorted(x.sort(), v, side) for side in ("left", "right")],
        WITH_NAN,
        [2.0, np.nan, np.inf, -5],
    ),
    "searchsorted with sorter": (
        lambda x, v: pt.searchsorted(x, v, sorter=x.argsort().astype(SORTER)),
        V,
        INTS,
    ),
    "unique": (lambda x: pt.unique(x, True, True, True), WITH_NAN),
    "unique rows": (
        lambda x: [*pt.unique(x, True, True, True, axis=1), pt.unique(x)],
        np.tile(INTS, 2),
    ),
    "unique of nothing": (lambda x: pt.unique(x, return_counts=True), np.zeros(0)),
    "unravel_index": (
        lambda i: [*pt.unravel_index(i, (3, 4)), *pt.unravel_index(i, (3, 4), "F")],
        [0, 7, 11],
    ),
    "ravel_multi_index": (
        lambda i: [
            pt.ravel_multi_index((i, i + 1), (3, 4), m, o)
            for m, o in (("wrap", "C"), ("clip", "F"))
        ],
        [-1, 2, 5],
    ),
    "choose": (lambda i, x: [pt.choose(i, x, m) for m in ("wrap", "clip")], [0, 5, -1, 2, 1], M),
    "permute_row_elements": (
        lambda x, p: [pt.permute_row_elements(x, p), pt.inverse_permutation(p)],
        M,
        [2, 0, 4, 1, 3],
    ),
    "take_along_axis": (lambda x: pt.take_along_axis(x, x.argsort(1), 1), M),
    "bincount": (extra_ops.bincount, [1, 4, 1, 0]),
    "interp": (lambda x, y: pt.interp(x, pt.arange(6.0) - 3, y), M, V),
    "convolve1d": (
        lambda x, k: [
            signal.convolve1d(a, b, m)
            for m in ("full", "valid", "same")
            for a, b in ((x, k), (k, x))
        ],
        V,
        normal(3),
    ),
    "convolve1d of integers": (lambda x, k: signal.convolve1d(x, k), INTS, [1, -2]),
    "convolve2d": (
        lambda x, k: [signal.convolve2d(x, k, m) for m in ("full", "valid")],
        M,
        normal(2, 3),
    ),
    "fft": (lambda x: [fft.rfft(x), fft.irfft(fft.rfft(x), is_odd=True)], M),
    "assert": (lambda x: Assert()(x, x.sum() < 100, x.shape[0] > 1), V),
    "constants": (lambda x: [pt.constant([1, 2]), pt.constant(2.5), x, x], V),
}


@pytest.mark.parametrize("case", **table(CASES))
def test_op(case):
    check(*case)


ROWS, MASK = np.array([2, 0, -1, 2]), np.array([True, False, True])
# Each takes an integer, a vector of integers and a mask.
INDICES = {
    "integer": lambda i, rows, mask: (i,),
    "all integers": lambda i, rows, mask: (i, -1, 2),
    "slices": lambda i, rows, mask: np.s_[1:, :-1, ::2],
    "downward": lambda i, rows, mask: np.s_[::-1, 3:0:-2, i::-1],
    "bounds from an input": lambda i, rows, mask: np.s_[i:, :i, ::i],
    "past the end": lambda i, rows, mask: np.s_[-99:99, 7:, 1],
    "new axes": lambda i, rows, mask: np.s_[None, ..., i, None],
    "rows": lambda i, rows, mask: (rows,),
    "columns": lambda i, rows, mask: np.s_[::-1, rows],
    "adjacent arrays": lambda i, rows, mask: np.s_[:, rows, rows],
    "separated arrays": lambda i, rows, mask: np.s_[rows, 1:3, rows],
    "integer apart from an array": lambda i, rows, mask: np.s_[i, :, rows],
    "constant apart from an array": lambda i, rows, mask: np.s_[1, :, rows],
    "arrays around a new axis": lambda i, rows, mask: np.s_[:, rows, None, rows],
    "outer": lambda i, rows, mask: np.s_[rows[:, None], rows],
    "small integers": lambda i, rows, mask: (abs(rows).astype("uint8"),),
    "no rows": lambda i, rows, mask: (rows[:0],),
    "mask": lambda i, rows, mask: (mask,),
    "mask and array": lambda i, rows, mask: np.s_[mask, :, rows[:2]],
    "square mask": lambda i, rows, mask: (mask[:, None] & (rows > 0),),
}


@pytest.mark.parametrize("constant", [False, True], ids=["input", "constant"])
@pytest.mark.parametrize("index", **table(INDICES))
def test_indexing(index, constant):
    def build(x, *parts):
        part = x[index(*((-2, ROWS, MASK) if constant else parts))]
        y = pt.arange(part.size).reshape(part.shape) * 1.5
        once = pt.inc_subtensor(part, y, ignore_duplicates=True)
        return [part, part.set(y), part.inc(y), part.set(7), once]

    check(build, T, -2, ROWS, MASK)


@pytest.mark.parametrize("name", ["rows", "mask", "downward", "separated arrays"])
def test_indexing_after_rewrites(name):
    def build(x, *parts):
        return pytensor.grad((x[INDICES[name](*parts)] ** 3).sum(), x)

    check(build, T, -2, ROWS, MASK, mode=mode(compile=False, fallback="raise"))


@pytest.mark.parametrize("rows", [torch.tensor(V).unfold(0, 3, 1), torch.tensor(V).expand(4, 6)])
def test_a_write_reaches_one_element_of_rows_that_share_memory(rows):
    x = pt.dmatrix()
    parts = x[0], x[:1], x[1, 1:], x[:, -1], x[::-2], x[[0]]
    outputs = [write(10.0) for part in parts for write in (part.set, part.inc)]
    expected = reference([x], outputs, [rows.numpy().copy()])
    np.testing.assert_array_equal(function([x], outputs, plain())(rows), expected)


ERRORS = {
    "index": (IndexError, lambda x, i: x[i], V, 6),
    "constant index": (IndexError, lambda x: x[-7], V),
    "array index": (IndexError, lambda x, i: x[i], V, [0, -7]),
    "constant array index": (IndexError, lambda x: x[[0, 6]].inc(1), V),
    "index into nothing": (IndexError, lambda x, i: x[i], np.zeros(0), [0, 0]),
    "mask": (IndexError, lambda x, m: x[m], V, MASK),
    "assignment": (ValueError, lambda x, y: x[:2].set(y), V, V),
    "reshape": (ValueError, lambda x: x.reshape((4, -1)), V),
    "join": (ValueError, lambda x, y: pt.join(0, x, y), M, M.T),
    "split": (ValueError, lambda x, s: pt.split(x, s, n_splits=2), V, [1, 2]),
    "negative size": (ValueError, lambda n: pt.zeros((n,)), -1),
    "max of nothing": (ValueError, pt.max, np.zeros(0)),
    "product": (ValueError, lambda x: x @ x, M),
    "specify_shape": (AssertionError, lambda x: pt.specify_shape(x, 5), V),
    "assert": (AssertionError, lambda x: Assert("no")(x, x.sum() > 100), V),
    "assert on a shape": (AssertionError, lambda x: Assert("no")(x, x.shape[0] > 100), V),
    "unravel_index": (ValueError, lambda i: pt.unravel_index(i, (2, 2)), [4, 0]),
    "negative power": (ValueError, lambda x: x**x, [2, -1]),
    "singular": (np.linalg.LinAlgError, pt.linalg.inv, np.zeros((2, 2))),
}


@pytest.mark.parametrize("case", **table(ERRORS))
def test_bad_input_raises_what_pytensor_raises(case):
    error, build, *values = case
    values = [np.array(value) for value in values]
    inputs = symbols(values)
    for backend in (PYTHON, plain()):
        with pytest.raises(error):
            function(inputs, build(*inputs), backend)(*values)
