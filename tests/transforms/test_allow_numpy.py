"""What allow_numpy changes, and where. test_reading.py has its behaviour under transforms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import torch
from torch.func import grad

from torchferry import allow_numpy

# NumPy says this of any tensor.
pytestmark = pytest.mark.filterwarnings("ignore:__array(_wrap)?__ :DeprecationWarning")


def is_allowed():
    try:
        torch.ones(1, requires_grad=True).numpy()
    except RuntimeError:
        return False
    return True


def test_it_nests_and_leaves_nothing_behind():
    attributes = dict(vars(torch.Tensor))
    with allow_numpy():
        with pytest.raises(KeyError), allow_numpy():
            assert is_allowed()
            raise KeyError
        assert is_allowed()
        assert dict(vars(torch.Tensor)) == attributes
    assert not is_allowed()
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_it_affects_only_its_own_thread():
    with ThreadPoolExecutor(1) as pool, allow_numpy():
        assert not pool.submit(is_allowed).result()
        assert pool.submit(allow_numpy()(is_allowed)).result()
        assert is_allowed()


def test_a_decorated_function_can_call_itself():
    @allow_numpy()
    def depth(n):
        """Doc."""
        return is_allowed() + (depth(n - 1) if n else 0)

    assert (depth(2), depth.__name__, depth.__doc__) == (3, "depth", "Doc.")


@pytest.mark.parametrize(
    ("foreign", "expected"),
    [
        (lambda t: t.detach().cpu().numpy(), [3, 1, 2]),
        (lambda t: t.numpy(force=True), [3, 1, 2]),
        (lambda t: np.array(t, dtype=np.int8), [3, 1, 2]),
        (lambda t: np.array([t, t])[1], [3, 1, 2]),
        (lambda t: np.square(t), [9, 1, 4]),
        (lambda t: np.median(t), 2),
        (lambda t: t[0].tolist(), 3),
        (scipy.stats.rankdata, [3, 1, 2]),
    ],
)
def test_foreign_code_reads_values_under_grad(foreign, expected):
    def f(x):
        with allow_numpy():
            assert np.asarray(foreign(x)).tolist() == expected
            return x.square().sum()

    assert grad(f)(torch.tensor([3.0, 1.0, 2.0])).tolist() == [6, 2, 4]


def test_ordinary_tensors_still_share_and_guarded_ones_are_read_only():
    plain, weight = torch.zeros(1), torch.nn.Parameter(torch.zeros(1))
    with allow_numpy():
        plain.numpy()[0] = 5
        np.array(weight)[0] = 5
        assert not np.asarray(weight).flags.writeable
    assert (plain.item(), weight.item()) == (5, 0)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.complex64]
)
def test_tolist_gives_the_python_numbers_that_torch_gives(dtype):
    tensor = torch.tensor([[0, 1]]).to(dtype)
    with allow_numpy():
        result = tensor.tolist()
    assert repr(result) == repr(tensor.tolist())


def test_sparse_tensors_become_dense_where_an_ndarray_is_required():
    sparse = torch.eye(2).to_sparse()
    with allow_numpy():
        assert np.asarray(sparse).tolist() == sparse.tolist() == [[1, 0], [0, 1]]


def test_printing_and_other_modes_still_work():
    with allow_numpy(), torch.device("meta"):
        assert torch.ones(1).is_meta
    with allow_numpy():
        assert repr(torch.ones(1)) == "tensor([1.])"


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from Dynamo, at any graph break
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("read", [lambda t: t.numpy(), np.asarray, lambda t: t.tolist()])
def test_compiled_code_reads_each_input(read, is_inside):
    def f(x):
        return x * float(read(x * 2)[0])

    torch.compiler.reset()
    if is_inside:
        fast = torch.compile(allow_numpy()(f), backend="eager")
    else:
        fast = allow_numpy()(torch.compile(f, backend="eager"))
    for value in (1.0, 3.0):
        x = torch.tensor([value], requires_grad=True)
        assert fast(x).item() == 2 * value**2
