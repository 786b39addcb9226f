"""What goes into a function and what comes out."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
import torch
from pytensor.compile.mode import Mode, get_mode

from torchferry.pytensor import TorchLinker, mode

X = pt.dvector("x")
TENSORS = mode(coerce_to_numpy=False)


def test_the_mode_is_registered_beside_pytensors_own():
    assert isinstance(get_mode("TORCHFERRY").linker, TorchLinker)
    assert type(get_mode("PYTORCH").linker).__name__ == "PytorchLinker"


def test_importing_loads_no_compiler():
    code = "import sys, torchferry.pytensor; assert not {'torch._dynamo', 'pymc'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "option",
    [
        {"compile": "yes"},
        {"compile": 1},
        {"fallback": None},
        {"coerce_to_numpy": "no"},
        {"device": "gpu"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        mode(**option)


@pytest.mark.parametrize(
    "derive",
    [
        lambda m: m.excluding("fusion"),
        lambda m: m.clone(),
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: Mode(m.linker, "fast_compile"),
    ],
)
def test_options_survive_a_derived_mode_and_a_second_function(derive):
    derived = derive(TENSORS)
    for _ in range(2):
        assert pytensor.function([X], X.sum(), mode=derived)([1, 2]) == torch.tensor(3.0)
    assert "coerce_to_numpy=False" in repr(derived.linker)


def test_every_output_is_a_tensor_or_none_is():
    outputs = [X * 2, X.shape, X.shape[0], pt.constant(np.float32(1)), X > 0, X]
    arrays = pytensor.function([X], outputs, mode="TORCHFERRY")([1, -2])
    tensors = pytensor.function([X], outputs, mode=TENSORS)([1, -2])
    for variable, array, tensor in zip(outputs, arrays, tensors, strict=True):
        assert type(array) is np.ndarray
        assert array.dtype == variable.dtype
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize("coerce", [True, False])
def test_outputs_share_memory_with_nothing(coerce):
    state, given = pytensor.shared(np.zeros(2)), np.ones(2)
    total = state + X
    outputs = [X, X[::-1], state, total, total, pt.constant([5.0, 6]), pt.alloc(X[0], 2)]
    f = pytensor.function([X], outputs, updates={state: total}, mode=mode(coerce))
    first = f(given)
    for i, output in enumerate(first):
        output[0] = 100 + i
    second = f(given)
    assert [output[0] for output in first] == list(range(100, 107))
    assert [output.tolist() for output in second] == [[n, n] for n in (1, 1, 1, 2, 2)] + [
        [5, 6],
        [1, 1],
    ]
    assert first[-1][1] == 1
    assert given.tolist() == [1, 1]


@pytest.mark.parametrize(
    "value",
    [
        np.arange(3.0)[::-1],
        np.broadcast_to(2.0, 3),
        np.frombuffer(np.arange(3.0).tobytes()),
        np.arange(3.0)[::-1][:1],
        np.arange(3, dtype=">f8"),
        torch.arange(6.0)[::2],
        torch.arange(3),
        torch.ones(3, dtype=torch.float64, requires_grad=True),
    ],
)
def test_inputs_of_any_layout(value):
    f = pytensor.function([X], X[0].inc(1), mode=mode())
    expected = np.array(value.tolist(), float)
    expected[0] += 1
    for result in (f(value), f(x=value)):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.ones(2, 2), "number of dimensions"),
        (torch.ones(3), "shape"),
        (torch.ones(2, dtype=torch.float64), "allow_input_downcast"),
        (torch.ones(2).to_sparse(), "dense"),
        (np.ones(3, "float32"), "shape"),
        (np.ones(2), "precision"),
    ],
)
def test_inputs_are_held_to_their_type(value, message):
    x = pt.vector(dtype="float32", shape=(2,))
    f = pytensor.function([x], x + 1, mode=TENSORS)
    f(np.ones(2, "float32"))
    with pytest.raises(TypeError, match=message):
        f(value)


def test_downcasting_on_request():
    x = pt.fvector()
    f = pytensor.function([x], x + 1, mode=TENSORS, allow_input_downcast=True)
    torch.testing.assert_close(f(torch.ones(2, dtype=torch.float64)), torch.full((2,), 2.0))


def test_outputs_stay_on_the_device():
    # Meta tensors hold no data, so any transfer would raise.
    w = pytensor.shared(np.ones((3, 2)))
    outputs = [pt.tanh(X @ w)[::-1] + pt.arange(2), X[[0, 2]].sum() / X.size, X.shape]
    f = pytensor.function([X], outputs, updates={w: w * 2}, mode=mode(False, "meta"))
    for value in (np.ones(3), torch.ones(3), torch.ones(3, device="meta")):
        assert [(y.device.type, y.shape) for y in f(value)] == [
            ("meta", s) for s in ((2,), (), (1,))
        ]


def test_the_default_device_is_read_when_the_function_is_made():
    with torch.device("meta"):
        f = pytensor.function([X], X * 2, mode=TENSORS)
    assert f([1.0]).is_meta


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
)
def test_a_duplicate_keeps_its_options(duplicate):
    f = duplicate(pytensor.function([X], (X**2).sum(), mode=TENSORS))
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    assert torch.autograd.grad(f(x), x)[0].tolist() == [2, 4]


@pytest.mark.filterwarnings("ignore:xtensor module is experimental")
def test_named_axes():
    from pytensor.xtensor import xtensor

    x = xtensor("x", dims=("row", "column"))
    f = pytensor.function([x], x.sum("row"), mode=mode(False, fallback="raise"))
    assert f(torch.ones(2, 3)).tolist() == [2, 2, 2]


def test_autocast_does_not_lower_the_precision():
    x = pt.fmatrix()
    f = pytensor.function([x], x @ x, mode=TENSORS)
    with torch.autocast("cpu"):
        assert f(torch.tensor([[1001.0]])) == 1001**2


def test_as_the_default_mode():
    with pytensor.config.change_flags(mode=TENSORS):
        assert (X + 1).eval({X: [1.0]}) == torch.tensor([2.0])


def test_an_error_names_the_node():
    with pytest.raises(IndexError) as caught:
        pytensor.function([X], X[3], mode=mode())([1.0])
    assert "Subtensor" in caught.value.__notes__[0]


def test_an_output_indexes_a_sparse_matrix():
    index = pt.ivector()
    rows = pytensor.function([index], index + 1, mode=mode())([0, 1])
    assert scipy.sparse.csr_array(np.diag([1, 2, 3]))[rows, rows].tolist() == [2, 3]
    rows.flags.writeable = False
    rows.flags.writeable = True


def test_an_output_of_scalar_type_is_a_numpy_scalar():
    result = pytensor.function([X], pt.scalar_from_tensor(X.sum()), mode=mode())([1, 2])
    assert (type(result), result) == (np.float64, 3)


@pytest.mark.skipif(not hasattr(pt, "default"), reason="this PyTensor has no Default Op")
@pytest.mark.parametrize("coerce", [True, False])
def test_none_selects_a_default(coerce):
    x = pt.dscalar("x")
    f = pytensor.function([x], pt.default(x, np.float64(2.5)) * 2, mode=mode(coerce))
    assert [f(None), f(x=None), f(1.0)] == [5, 5, 2]
