"""Each lowering refuses the shapes that PyTensor refuses, and agrees with it on all the others."""

import itertools
import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.tensor import fft, linalg, signal

from tests.linker.oracle import PYTHON, SORTER, function, plain, table
from torchferry.pytensor import mode

C = Mode("cvm", None)
# PyTensor 3 builds the gradient of softmax from elementwise Ops, which broadcast less.
USES_SOFTMAX_GRAD = pytensor.__version__.startswith("2.")


def gradient(build):
    return lambda *inputs: pytensor.grad((build(*inputs) ** 2).sum(), inputs[0])


# Each operand is a kind (f for float, i for index, b for mask) and a number of dimensions.
OPS = {
    "add": (pt.add, "f2 f2"),
    "switch": (pt.switch, "b1 f1 f1"),
    "second": (pt.second, "f2 f1"),
    "betainc": (pt.betainc, "f1 f1 f1"),
    "dot": (pt.dot, "f2 f2"),
    "dot of vectors": (pt.dot, "f1 f1"),
    "matmul": (pt.matmul, "f3 f3"),
    "gradient of matmul": (gradient(pt.matmul), "f3 f3"),
    "batched dot": (lambda x, y: pt.blas.BatchedDot()(x, y), "f3 f3"),
    "alloc": (lambda x, y: pt.alloc(x, *y.shape), "f2 f2"),
    "join": (lambda x, y: pt.join(0, x, y), "f2 f2"),
    "split": (lambda x, s: pt.split(x, s, n_splits=2), "f1 i1"),
    "reshape": (lambda x, y: x.reshape(y.shape), "f2 f2"),
    "squeeze": (lambda x: x.squeeze(0), "f2"),
    "reductions": (lambda x: [x.max(0), x.argmax(1), x.cumsum(0)], "f2"),
    "softmax": (lambda x: pt.special.softmax(x, axis=1), "f2"),
    "softmax gradient": (lambda x, y: pytensor.Lop(pt.special.softmax(x, axis=1), x, y), "f2 f2"),
    "take": (lambda x, i, j: x[i, j], "f2 i1 i1"),
    "mask": (lambda x, m: x[m], "f2 b1"),
    "set a slice": (lambda x, y: x[:2].set(y), "f2 f2"),
    "add to a slice": (lambda x, y: x[:2].inc(y), "f2 f2"),
    "add to rows": (lambda x, i, y: x[i].inc(y), "f2 i1 f2"),
    "set elements": (lambda x, i, j, y: x[i, j].set(y), "f2 i1 i1 f1"),
    "set by a mask": (lambda x, m, y: x[m].set(y), "f1 b1 f1"),
    "repeat": (lambda x, r: pt.repeat(x, r, 0), "f1 i1"),
    "choose": (pt.choose, "i1 f2"),
    "permute": (lambda x, p: pt.permute_row_elements(x, p.argsort()), "f2 f2"),
    "searchsorted": (lambda x, s: pt.searchsorted(x * 0, x, sorter=s.astype(SORTER)), "f1 i1"),
    "ravel_multi_index": (lambda i, j: pt.ravel_multi_index((i, j), (2, 2)), "i1 i1"),
    "fill_diagonal": (lambda x: pt.fill_diagonal(x, 1.0), "f3"),
    "convolve1d": (lambda x, k: signal.convolve1d(x, k, "valid"), "f1 f1"),
    "convolve2d": (lambda x, k: signal.convolve2d(x, k, "valid"), "f2 f2"),
    "rfft": (fft.rfft, "f2"),
    "irfft": (fft.irfft, "f3"),
    "cholesky": (linalg.cholesky, "f2"),
    "solve": (linalg.solve, "f2 f2"),
    "solve a stack": (lambda a, b: linalg.solve(a, b, b_ndim=1), "f3 f2"),
    "solve_triangular": (linalg.solve_triangular, "f2 f1"),
    "cho_solve": (lambda a, b: linalg.cho_solve((a, True), b), "f2 f1"),
    "lu": (linalg.lu, "f2"),
    "lu_factor": (linalg.lu_factor, "f2"),
    "qr": (lambda a: abs(linalg.qr(a, "r")), "f2"),
    "singular values": (lambda a: linalg.svd(a, compute_uv=False), "f2"),
    "eigenvalues": (lambda a: linalg.eigh(a)[0], "f2"),
    "inv": (linalg.inv, "f2"),
    "pinv": (linalg.pinv, "f2"),
    "det": (linalg.det, "f2"),
    "expm": (linalg.expm, "f2"),
}


def operand(kind, shape):
    counts = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    if kind == "f":
        return (counts + 1) / 40 + (np.eye(*shape[-2:]) if len(shape) > 1 else 0)
    return counts % 2 == 0 if kind == "b" else 1 - counts % 2


def shapes_to_try(ndims):
    """Every axis has length 2, but for one or two that have length 0, 1 or 3."""
    for sizes in itertools.product((2, 0, 1, 3), repeat=sum(ndims)):
        if sum(size != 2 for size in sizes) <= 2:
            rest = iter(sizes)
            yield [tuple(itertools.islice(rest, ndim)) for ndim in ndims]


def outcome(f, values):
    try:
        with warnings.catch_warnings(action="ignore"):
            return f(*values)
    except Exception:
        return None


def agree(ours, theirs, values):
    if ours is None or theirs is None:
        # PyTensor refuses some empty arrays that have a clear result, and accepts some that do not.
        return ours is theirs or any(value.size == 0 for value in values)
    pairs = zip(ours, theirs, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, equal_nan=True) for a, b in pairs)


def disagreements(build, operands, reference):
    kinds, ndims = zip(*[(word[0], int(word[1])) for word in operands.split()], strict=True)
    dtypes = {"f": "float64", "i": "int64", "b": "bool"}
    inputs = [
        pt.tensor(dtype=dtypes[k], shape=[None] * n) for k, n in zip(kinds, ndims, strict=True)
    ]
    with warnings.catch_warnings(action="ignore"):
        outputs = build(*inputs)
        ours, c = (function(inputs, outputs, m) for m in (plain(), reference))
    found = []
    for shapes in shapes_to_try(ndims):
        values = list(map(operand, kinds, shapes))
        result, expected = outcome(ours, values), outcome(c, values)
        if not agree(result, expected, values):
            found.append((shapes, *[r and [x.shape for x in r] for r in (result, expected)]))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("case", **table(OPS))
def test_shapes_against_the_c_backend(case):
    # PyTensor 2 checks the broadcasting of an update only after a rewrite of this group.
    reference = C.including("specialize") if case is OPS["add to rows"] else C
    found = disagreements(*case, reference)
    if case in (OPS["solve"], OPS["solve a stack"]):
        # SciPy divides any right-hand side by a matrix of one element. We refuse the mismatch.
        found = [row for row in found if row[0][0][-2:] != (1, 1) or row[1] is not None]
    if case is OPS["add to rows"]:
        # PyTensor 2 refuses one row for one index, although nothing is broadcast.
        found = [row for row in found if row != ([(2, 2), (1,), (1, 2)], [(2, 2)], None)]
    assert found == []


@pytest.mark.parametrize("backend", [plain(), mode(compile=False)], ids=["plain", "rewritten"])
def test_stacks_broadcast_only_where_their_types_say_so(backend):
    a, b = pt.dtensor3(), pt.dtensor3()
    f = function([a, b], gradient(pt.matmul)(a, b), backend)
    with pytest.raises(ValueError, match="specify_broadcastable"):
        f(np.ones((1, 2, 2)), np.ones((3, 2, 2)))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("batched dot", [(1, 2, 2), (3, 2, 2)]),
        ("softmax gradient", [(2, 1), (2, 2)]),
        ("permute", [(1, 2), (2, 2)]),
        ("searchsorted", [(2,), (3,)]),
    ],
)
def test_shapes_that_torch_would_accept_are_refused(name, shapes):
    build, operands = OPS[name]
    values = [operand(word[0], shape) for word, shape in zip(operands.split(), shapes, strict=True)]
    inputs = [pt.tensor(dtype=v.dtype.name, shape=[None] * v.ndim) for v in values]
    with warnings.catch_warnings(action="ignore"):
        f = function(inputs, build(*inputs), plain())
    message = "mismatch|broadcasting"
    if name == "softmax gradient" and USES_SOFTMAX_GRAD:
        message = r"could not broadcast shape \(2, 2\) into \(2, 1\)"
    with pytest.raises(ValueError, match=message):
        f(*values)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("softmax gradient", (2, 1)), ("softmax gradient", (1, 3)), ("permute", (2, 1))],
)
def test_undeclared_broadcasts_that_pytensor_2_accepts(name, shape):
    inputs, values = pt.dmatrices("x", "y"), [operand("f", (2, 3)), operand("f", shape)]
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = (function(inputs, OPS[name][0](*inputs), m) for m in (plain(), PYTHON))
    if name == "softmax gradient" and not USES_SOFTMAX_GRAD:
        for f in (ours, theirs):
            with pytest.raises(ValueError, match="Runtime broadcasting not allowed"):
                f(*values)
    else:
        np.testing.assert_allclose(ours(*values), theirs(*values), atol=1e-15, strict=True)
