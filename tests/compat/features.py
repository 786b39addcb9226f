"""For each feature that needs private torch names, a call of the public API that uses it."""

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx


def plain_calls(torchferry):
    """What has to work whichever name is gone."""
    weight = torch.ones(2, requires_grad=True)
    assert torchferry.to_numpy({"w": weight})["w"].tolist() == [1, 1]
    assert torchferry.to_numpy(weight, dtype="int8").tolist() == [1, 1]
    assert torchferry.to_torch([np.arange(2)[::-1]], dtype="uint8")[0].tolist() == [1, 0]
    assert torchferry.to_torch(np.frombuffer(bytes(1 << 17), "u1")).add_(1).sum() == 1 << 17
    assert torchferry.tensor([[1, 2], [3]], pad=0).tolist() == [[1, 2], [3, 0]]
    assert torchferry.tensor([weight[0], 2.0]).requires_grad
    batch = torchferry.collate([{"x": torch.ones(1), "y": np.ones(1), "z": 1}] * 2)
    assert [value.sum() for value in batch.values()] == [2, 2, 2]


def sine(torchferry, **options):
    op = torchferry.numpy_op(np.sin, **options)
    op.register_vjp(lambda inputs, output, grad: (grad * inputs[0].cos(),))
    return op


def _under_default_device(torchferry):
    with torch.device("cpu"):
        torchferry.tensor([1, None], fill_value=0)


def _batched_gradients(torchferry):
    op = torchferry.numpy_op(np.negative, signature="()->()")
    op.register_vjp(lambda inputs, output, grad: (op(grad),))
    x = torch.ones(2, requires_grad=True)
    torch.autograd.grad(op(x), x, torch.eye(2), is_grads_batched=True)


def _sparse_gradient(torchferry):
    values = torch.ones(1, requires_grad=True)
    matrix = torch.sparse_coo_tensor([[0], [0]], values, check_invariants=True)
    torchferry.scipy.spsolve(matrix, torch.ones(1)).backward()


def _linked(torchferry, **options):
    import pytensor.tensor as pt
    from pytensor import function

    x = pt.dvector()
    return function([x], x.sum(), mode=torchferry.pytensor.mode(coerce_to_numpy=False, **options))


def _compiled(f):
    return torch.compile(f, backend="eager")(torch.ones(2, dtype=torch.float64))


def _one():
    return torch.ones(2, dtype=torch.float64)


CALLS = {
    "working under modes and tracers": _under_default_device,
    "reading tensors under transforms": lambda t: torch.vmap(t.to_numpy)(_one()),
    "converting under torch.compile": lambda t: _compiled(lambda x: t.to_torch(x)),
    "sharing read-only memory": lambda t: t.to_torch(
        np.frombuffer(bytes(1 << 17), "u1"), copy=False
    ),
    "numpy_function": lambda t: t.numpy_function(torch.exp)(np.ones(2)),
    "numpy_op": lambda t: sine(t)(_one()),
    "numpy_op of a Python function": lambda t: t.numpy_op(lambda x: abs(x))(_one()),
    "numpy_op with out=": lambda t: t.numpy_op(np.sin, out=torch.empty_like)(_one()),
    "numpy_op under transforms and tracers, and arrays under torch.compile": (
        lambda t: make_fx(sine(t))(_one().requires_grad_())
    ),
    "derivatives of a numpy_op, and arrays under torch.compile": (
        lambda t: make_fx(sine(t))(_one())
    ),
    "tracing a numpy_op": lambda t: make_fx(lambda x: sine(t)(x), tracing_mode="fake")(_one()),
    "numpy_op under torch.func": lambda t: torch.vmap(sine(t))(_one()),
    "numpy_op under functionalize": lambda t: torch.func.functionalize(sine(t))(_one()),
    "numpy_op with is_grads_batched=True": _batched_gradients,
    "derivatives of a numpy_op": lambda t: sine(t)(_one().requires_grad_()),
    "derivatives of a numpy_op under torch.func": lambda t: torch.func.grad(sine(t))(_one()[0]),
    "derivatives of spsolve": _sparse_gradient,
    "debug_callback": lambda t: make_fx(lambda x: t.debug_callback(len, x))(_one()),
    "static arguments in compiled code": lambda t: _compiled(lambda x: t.debug_callback(len, x)),
    "compiling PyTensor graphs": lambda t: _linked(t, compile=True)(_one()),
    "transforms of PyTensor functions": lambda t: torch.vmap(_linked(t))(_one()[None]),
    "autograd inside an operator": lambda t: _compiled(_linked(t, compile=False)),
}
