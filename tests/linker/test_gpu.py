"""The linker on CUDA. Shared variables on CUDA are in test_state.py."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch

from tests.linker.lowerings import test_control_flow, test_elemwise, test_linalg, test_tensor_ops
from tests.linker.ops import SmoothCbrt
from tests.linker.oracle import check, normal, plain, table
from torchferry.pytensor import mode

pytestmark = pytest.mark.gpu

X = pt.dvector("x")
CASES = test_elemwise.CASES | test_tensor_ops.CASES | test_linalg.CASES


@pytest.mark.parametrize("case", **table(CASES))
def test_ops_give_numpy_arrays_as_on_the_cpu(case):
    check(*case, mode=plain(device="cuda"), rtol=2e-5)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.real_gpu)])
def test_steps_never_wait_for_the_device(compile):
    w = pytensor.shared(np.zeros(3))
    loss = ((w - X) ** 2).mean()
    step = pytensor.function(
        [X], loss, updates={w: w - pytensor.grad(loss, w)}, mode=mode(False, "cuda", compile)
    )
    x = torch.arange(3.0, dtype=torch.float64, device="cuda")
    step(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step(x) for _ in range(100)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1].is_cuda
    np.testing.assert_allclose(w.get_value(), [0, 1, 2])


def test_gradients_cross_a_fallback():
    f = pytensor.function([X], SmoothCbrt()(X * 2), mode=mode(False, "cuda"))
    assert torch.autograd.gradcheck(f, torch.tensor(normal(3), device="cuda", requires_grad=True))


def test_a_bad_index_leaves_the_device_usable():
    index = pt.lvector()
    f = pytensor.function([X, index], X[index], mode=mode(device="cuda"))
    with pytest.raises(IndexError):
        f([1.0], [5])
    assert f([1.0], [0]) == [1]


def test_float32_needs_no_float64_on_the_device(without_float64):
    def build(x):
        return [x.sum(), x.prod(0), pt.gamma(x), pt.j0(x), pt.signal.convolve1d(x[0], x[1])]

    check(build, np.abs(normal(3, 4)).astype("float32"), mode=plain(device="cuda"))


def test_a_float32_convolution_is_not_left_to_tf32():
    dtypes = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.conv1d:
                dtypes.append(args[0].dtype)
            return func(*args, **(kwargs or {}))

    with Watcher():
        check(pt.signal.convolve1d, *normal(2, 9).astype("float32"), mode=plain(device="cuda"))
    assert set(dtypes) == {torch.float64}


@pytest.mark.parametrize("case", **table(test_control_flow.SCANS))
def test_scan(case):
    check(*case, mode=plain(device="cuda"))
