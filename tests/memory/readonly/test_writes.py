"""A write to a shared tensor, by any route, changes that tensor alone."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.platforms import needs_compiler
from torchferry import to_numpy, to_torch


def descend(t):
    parameter = torch.nn.Parameter(t)
    parameter.grad = torch.ones_like(t)
    torch.optim.Adam([parameter], lr=0.5, fused=True).step()


def add_under_inference_mode(t):
    with torch.inference_mode():
        t.add_(1)


def write_through_sparse(t):
    indices = torch.arange(len(t))[None]
    torch.sparse_coo_tensor(indices, t, is_coalesced=True, check_invariants=False).neg_()


WRITES = {
    "method": lambda t: t.mul_(2),
    "itself as operand": lambda t: t.add_(t),
    "item": lambda t: t.__setitem__(5, -1),
    "mask": lambda t: t.__setitem__(t > 9, 0),
    "view": lambda t: t.view(512, -1).T[3].zero_(),
    "view of another dtype": lambda t: t.view(torch.uint8)[::7].fill_(1),
    "data": lambda t: t.data.neg_(),
    "out": lambda t: torch.add(t, 1, out=t),
    "foreach": lambda t: torch._foreach_add_([t[:9], t[9:]], 1),
    "optimizer": descend,
    "running statistics": lambda t: torch.nn.functional.batch_norm(
        torch.eye(3), t[:3], t[3:6], training=True
    ),
    "embedding max_norm": lambda t: torch.nn.functional.embedding(
        torch.tensor([1]), t.view(-1, 4), max_norm=1
    ),
    "sparse values": write_through_sparse,
    "inference mode": add_under_inference_mode,
    "vmap": lambda t: torch.vmap(torch.Tensor.neg_)(t.view(2, -1)),
    "numpy": lambda t: t.numpy().fill(3),
    "asarray": lambda t: np.asarray(t[4:]).fill(3),
    "dlpack": lambda t: torch.from_dlpack(t).fill_(3),
    "dlpack capsule": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)).fill_(3),
    "storage": lambda t: t.untyped_storage().fill_(0),
    "storage item": lambda t: t.untyped_storage().__setitem__(3, 0),
    "storage slice": lambda t: t.untyped_storage()[8:16].fill_(0),
    "storage byteswap": lambda t: t.untyped_storage().byteswap(torch.float32),
    "set_ on another tensor": lambda t: torch.empty(0).set_(t).zero_(),
    "set_ to another tensor": lambda t: t.set_(torch.ones(3)).zero_(),
    "resize_": lambda t: t.resize_(10).zero_(),
    "share_memory_": lambda t: t.share_memory_().zero_(),
}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_changes_that_tensor_alone(source, values, write):
    tensor, sibling = to_torch(source, copy=False), to_torch(source, copy=False)
    expected = torch.tensor(values)
    write(tensor)
    write(expected)
    assert type(tensor) is torch.Tensor
    assert tensor.numpy().tobytes() == expected.numpy().tobytes() != values.tobytes()
    assert np.array_equal(source, values)
    assert np.array_equal(sibling.numpy(), values)


@needs_compiler
def test_compiled_code_writes_to_the_tensor_alone(source, values):
    tensor = to_torch(source, copy=False)
    torch.compile(lambda t: t.mul_(2), fullgraph=True)(tensor)
    assert np.array_equal(tensor.numpy(), 2 * values)
    assert np.array_equal(source, values)


def test_an_earlier_view_sees_the_write(source):
    tensor = to_torch(source, copy=False)
    view = tensor[2:4]
    tensor.neg_()
    assert view.tolist() == [-3, -4]


def save_and_load(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, save_and_load, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_duplicates_are_independent(source, values, duplicate):
    tensor = to_torch(source, copy=False)
    assert np.array_equal(duplicate(tensor).neg_().numpy(), -values)
    assert np.array_equal(tensor.numpy(), values)
    assert np.array_equal(source, values)


def test_the_storage_cannot_grow_like_that_of_any_array(source):
    with pytest.raises(RuntimeError, match="not resizable"):
        to_torch(source, copy=False).untyped_storage().resize_(2 * source.nbytes)


def test_autograd_notices_writes_to_the_saved_tensor_only(source, values):
    tensor, sibling = to_torch(source, copy=False), to_torch(source, copy=False)
    weight = torch.ones(len(values), requires_grad=True)
    loss = (weight * tensor).sum()
    sibling.zero_()
    tensor.numpy()  # Moves the tensor to a copy, and is not a change.
    loss.backward(retain_graph=True)
    assert np.array_equal(weight.grad.numpy(), values)
    tensor.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "transform", [torch.func.grad, torch.func.functionalize, lambda f: torch.vmap(f, in_dims=0)]
)
def test_sharing_works_inside_a_transform(source, values, transform):
    def scaled(x):
        return (to_torch(source, copy=False).mul_(2)[2] * x).sum()

    assert transform(scaled)(torch.ones(1)).item() == 6
    assert np.array_equal(source, values)


def test_a_traced_write_spares_the_source(source, values):
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda x: to_torch(source).mul_(x))(torch.tensor(2.0))
    assert np.array_equal(graph(torch.tensor(3.0)).numpy(), 3 * values)
    assert np.array_equal(source, values)


def test_racing_writers_lose_nothing_and_readers_see_no_garbage(source, values):
    writers = 4
    barrier = threading.Barrier(writers + 1)

    def write(part):
        barrier.wait()
        part.neg_()

    def read(tensor):
        barrier.wait()
        return np.array_equal(abs(to_numpy(tensor)), values) and tensor.abs().min() == 1

    with ThreadPoolExecutor(writers + 1) as pool:
        for _ in range(200):
            tensor = to_torch(source, copy=False)
            writes = [pool.submit(write, part) for part in tensor.chunk(writers)]
            assert pool.submit(read, tensor).result()
            for done in writes:
                done.result()
            assert np.array_equal(tensor.numpy(), -values)
    assert np.array_equal(source, values)
