"""Inputs on which two copies of one rule would disagree."""

import dataclasses
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree

from tests.modules import Calls
from tests.platforms import needs_memory_limit
from torchferry import allow_numpy, collate, numpy_op, tensor, to_numpy, to_torch

negative = numpy_op(np.negative, signature="()->()", vectorized=True, name="owners_negative")


def freed():
    t = torch.ones(1000)
    t.untyped_storage().resize_(0)
    return t


def shrunk():
    t = torch.ones(1000)
    t.untyped_storage().resize_(8)
    return t


def wrongly_resized():
    t = torch.from_numpy(np.ones(2, "f4"))
    with pytest.raises(RuntimeError):
        t.resize_(1000)
    if len(t) == 2:
        pytest.skip("this torch keeps the shape when it refuses to resize")
    return t


def read_under_allow_numpy(t):
    with allow_numpy():
        return np.asarray(t)


READS = {
    "to_numpy": to_numpy,
    "to_numpy with a dtype": lambda t: to_numpy(t, dtype="float64"),
    "to_numpy of a structure": lambda t: to_numpy({"a": [torch.ones(1), t]}),
    "to_torch with a copy": lambda t: to_torch(t, copy=True),
    "to_torch with a dtype": lambda t: to_torch(t, dtype="int8"),
    "tensor": tensor,
    "tensor of tensors": lambda t: tensor([torch.ones(1000), t]),
    "tensor with padding": lambda t: tensor([[1.0], t], pad=0),
    "tensor under vmap": lambda t: torch.vmap(lambda row: tensor([row, row]))(t),
    "tensor of a parameter": lambda t: tensor([torch.nn.Parameter(t)] * 2),
    "collate": lambda t: collate([{"x": torch.ones(1000)}, {"x": t}]),
    "an op": negative,
    "an op with gradients": lambda t: negative(t.requires_grad_()),
    "allow_numpy": read_under_allow_numpy,
}


@pytest.mark.parametrize("make", [freed, shrunk, wrongly_resized])
@pytest.mark.parametrize("name", READS)
def test_a_tensor_that_lacks_its_memory_is_refused(name, make):
    with pytest.raises(ValueError, match="its storage has"):
        READS[name](make())


def test_a_traced_graph_checks_its_casts():
    def narrow(t):
        return to_torch(t, dtype="uint8")

    fits, overflows = torch.tensor([1, 2]), torch.tensor([1, 300])
    graph = make_fx(narrow)(fits)
    with pytest.raises(OverflowError, match="is 300"):
        graph(overflows)
    exported = torch.export.export(Calls(narrow), (fits,)).module()
    assert exported(fits).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="uint8"):
        exported(overflows)


@dataclasses.dataclass
class Scaled:
    data: object
    scale: object


_pytree.register_pytree_node(
    Scaled, lambda x: ([x.data], x.scale), lambda children, scale: Scaled(*children, scale)
)


def test_the_context_of_a_registered_class_is_never_converted():
    def scale_is_a_tensor(t):
        return t + isinstance(to_torch(Scaled(t, np.ones(2))).scale, torch.Tensor)

    for call in (scale_is_a_tensor, torch.compile(scale_is_a_tensor, backend="eager")):
        assert call(torch.zeros(())) == 0


class ReadOnce:
    def __init__(self):
        self.reader = pa.table({"a": [1, 2], "b": [3, 4]}).to_reader()

    def __arrow_c_stream__(self, requested_schema=None):
        return self.reader.__arrow_c_stream__(requested_schema)


def test_a_source_is_read_once():
    assert tensor(ReadOnce()).tolist() == [[1, 3], [2, 4]]
    assert tensor([ReadOnce(), ReadOnce()], dtype="int8").tolist() == [[[1, 3], [2, 4]]] * 2
    assert collate([ReadOnce(), ReadOnce()])["b"].tolist() == [[3, 4]] * 2
    assert to_torch([ReadOnce(), np.ones(1)[::-1]])[0]["a"].tolist() == [1, 2]
    assert to_numpy([ReadOnce(), torch.ones(1).conj()])[0]["a"].tolist() == [1, 2]


@needs_memory_limit
def test_a_result_that_does_not_fit_in_memory_is_a_memory_error():
    program = """
import resource, numpy as np, pytest, torch
from torchferry import collate, tensor, to_numpy, to_torch
resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
for x in torch.ones(1).expand(2**20, 2**14), np.broadcast_to(np.float32(1), (2**20, 2**14)):
    for call in (
        lambda: to_torch(x, copy=True),
        lambda: to_torch(x, dtype="float64"),
        lambda: to_numpy(x, copy=True),
        lambda: to_numpy(x, dtype="float64"),
        lambda: tensor(x),
        lambda: tensor([x, x]),
        lambda: collate([x, x]),
    ):
        pytest.raises(MemoryError, call)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("function", "data", "options"),
    [
        (collate, [np.ones(2, "u2"), np.ones(1, "u2")], {"pad": -100}),
        (collate, [np.ones(2), np.ones(1)], {}),
        (collate, [np.uint64(1), np.int64(1)], {}),
        (collate, [1, None], {}),
        (tensor, [[1], []], {}),
        (tensor, ["a"], {}),
        (to_numpy, pa.array([1, None]), {}),
        (to_torch, pa.array([[1], []]), {}),
    ],
)
def test_advice_names_only_arguments_that_can_be_passed(function, data, options):
    with pytest.raises((TypeError, ValueError)) as caught:
        function(data, **options)
    advice = str(caught.value)
    offered = set(function.__kwdefaults__)
    for other in (tensor, to_torch):
        if re.search(rf"(torchferry\.|use ){other.__name__}\b", advice):
            offered |= set(other.__kwdefaults__)
    assert set(re.findall(r"(\w+)=", advice)) <= offered
