"""tensor and collate under transforms and tracers. Each graph is run at a second input."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx

from tests.building.strategies import assert_identical
from tests.modules import Calls
from tests.platforms import needs_compiler
from tests.versions import HAS_OLD_DYNAMO, needs_lazy_inputs
from torchferry import collate, tensor

Pair = collections.namedtuple("Pair", "x y", defaults=[1])
OUTSIDE = np.array([1.5, 2.5])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, x, graphs, backend="aot_eager"):
    def record(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        made = torch.compile(function, fullgraph=True, dynamic=True, backend=record)
        made(x)
    return made


def exported(strict):
    def trace(function, x, graphs):
        shapes = ({0: torch.export.Dim("n", min=3)},)
        program = torch.export.export(Calls(function), (x,), dynamic_shapes=shapes, strict=strict)
        graphs.append(program.graph_module)
        return program.module()

    return trace


def symbolic(function, x, graphs):
    graphs.append(make_fx(function, tracing_mode="symbolic")(x))
    return graphs[0]


TRACERS = {"compile": compiled, "strict": exported(True), "export": exported(False), "fx": symbolic}
FUNCTIONS = {
    "size": lambda x: tensor([x.shape[0], 2]),
    "lone size": lambda x: tensor(x.shape[0]),
    "shape": lambda x: tensor(x.shape),
    "float": lambda x: tensor([x.shape[0] / 3, 1]),
    "bool": lambda x: tensor([x.shape[0] > 5, True]),
    "bool and int": lambda x: tensor([x.shape[0] > 5, 7]),
    "large": lambda x: tensor([x.shape[0] + 2**53, 1]),
    "dtype": lambda x: tensor([x.shape[0], 0.1], dtype=torch.float64),
    "mixed": lambda x: tensor([[x.shape[0], 0.5], x[:2], (x.sum(), True)]),
    "rows": lambda x: tensor([x, x * 2]),
    "array": lambda x: tensor([np.array([1.0, 2.0]), x[:2]]),
    "outside array": lambda x: tensor([OUTSIDE, x[:2]]),
    "numpy scalar": lambda x: tensor([np.float64(0.1), x.shape[0]]),
    "constants": lambda x: tensor([[1, 2], [3, 4]]) + x[0],
    "unbacked": lambda x: tensor([(x > 1).sum().item(), x.sum().item(), 2]),
    "unbacked bool": lambda x: tensor([(x > 1).sum().item() > 3, False]),
    "padded": lambda x: tensor([x, [1.0], torch.cat([x, x])], pad=-1),
    "collate": lambda x: collate(
        [{"x": x, "n": x.shape[0], "w": 0.1}, {"x": -x, "n": 1, "w": 1.0}]
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_one_graph_serves_all_sizes(tracer, name):
    if HAS_OLD_DYNAMO and (tracer, name) == ("strict", "outside array"):
        pytest.skip("this Dynamo cannot export a closed-over array")
    graphs = []
    traced = TRACERS[tracer](FUNCTIONS[name], torch.arange(4.0), graphs)
    for size in (4, 7, 9):
        x = torch.arange(float(size))
        assert_identical(traced(x), FUNCTIONS[name](x))
    assert len(graphs) == 1


@needs_compiler
def test_inductor_gives_the_eager_result():
    # The Inductor of torch 2.9 writes C++ that does not compile for a float from item().
    unbacked = "unbacked bool" if HAS_OLD_DYNAMO else "unbacked"

    def function(x):
        return [FUNCTIONS[name](x) for name in ("mixed", "bool", "large", "float", unbacked)]

    traced = compiled(function, torch.arange(4.0), [], "inductor")
    assert_identical(traced(torch.arange(7.0)), function(torch.arange(7.0)))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_run_of_constants_is_one_constant(tracer):
    def function(x):
        numbers = [*range(500), x.shape[0], *range(499)]
        return tensor([numbers[i : i + 10] for i in range(0, 1000, 10)])

    graphs = []
    traced = TRACERS[tracer](function, torch.ones(4), graphs)
    assert len(graphs[0].graph.nodes) < 50
    assert traced(torch.ones(6))[50, 0] == 6


def test_a_traced_constant_is_new_in_each_call():
    traced = make_fx(lambda x: tensor([1.0, 2.0]).add_(x))(torch.ones(2))
    assert [traced(torch.ones(2)).tolist() for _ in range(2)] == [[2, 3], [2, 3]]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_follows_tensor_leaves():
    traced = torch.jit.trace(lambda x: tensor([x.sum(), 2.0]), torch.ones(3))
    assert traced(torch.full((3,), 2.0)).tolist() == [6, 2]


def test_compiled_code_takes_data_that_cannot_be_traced():
    function = torch.compile(lambda x, data: tensor(data) + x, backend="eager")
    for text in (b"ab", b"cd"):
        assert function(torch.ones(2), [bytearray(text)]).tolist() == [[c + 1 for c in text]]


def test_compiled_code_reports_ragged_rows():
    with pytest.raises(ValueError, match=r"data\[1\]"):
        torch.compile(lambda x: tensor([x, x[1:]]), backend="eager")(torch.ones(3))


def test_derivatives():
    def function(x):
        return tensor([x * x, 2 * x, 5]).sum() + x

    two = torch.tensor(2.0)
    assert func.grad(function)(two) == 7
    assert func.jvp(function, (two,), (torch.tensor(1.0),))[1] == 7
    assert func.grad(func.grad(function))(two) == 2
    assert torch.compile(func.grad(function), fullgraph=True, backend="aot_eager")(two) == 7


def test_vmap_gives_a_batch_of_matrices():
    angles = torch.tensor([0.0, 1.0, 2.0])
    cos, sin = angles.cos(), angles.sin()
    made = func.vmap(lambda a: tensor([[a.cos(), -a.sin(), 0], [a.sin(), a.cos(), 1]]))(angles)
    expected = torch.stack([cos, -sin, 0 * cos, sin, cos, 0 * cos + 1], 1).view(3, 2, 3)
    torch.testing.assert_close(made, expected)


@pytest.mark.parametrize("transform", [func.functionalize, func.vmap, func.jacrev, func.jacfwd])
def test_constants_padding_and_collate_inside_transforms(transform):
    def ours(x):
        batch = collate([{"x": x, "n": 1}, {"x": x[:1], "n": 2}], pad=0)
        return batch["x"] * batch["n"][:, None] * tensor([[1.0], [2.0]]).mul_(2)

    def plain(x):
        return torch.stack([2 * x, torch.cat([8 * x[:1], 0 * x[1:]])])

    x = torch.arange(1.0, 7).view(2, 3) if transform is func.vmap else torch.arange(1.0, 4)
    torch.testing.assert_close(transform(ours)(x), transform(plain)(x))


@dataclasses.dataclass
class Sample:
    x: object


@pytest.mark.parametrize("make", [Sample, Pair, lambda x: collections.OrderedDict(x=x)])
def test_compiled_collate_pads_named_fields(make):
    if HAS_OLD_DYNAMO and make is Sample:
        pytest.skip("this Dynamo cannot open a dataclass")

    def function(x):
        return collate([make(x), make(x[1:])], pad={"x": 9})

    batch = torch.compile(function, fullgraph=True, backend="eager")(torch.tensor([1, 2]))
    assert type(batch) is type(make(0))
    assert (batch["x"] if isinstance(batch, dict) else batch.x).tolist() == [[1, 2], [2, 9]]


@pytest.mark.parametrize("dtype", ["float64", np.float64])
def test_compiled_code_takes_numpy_dtypes_and_number_arguments(dtype):
    function = torch.compile(
        lambda n, x: tensor([n, x], dtype=dtype), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    assert [function(3, 0.1).tolist(), function(5, 0.3).tolist()] == [[3, 0.1], [5, 0.3]]


@needs_lazy_inputs
@pytest.mark.parametrize(
    "build", [lambda a: tensor([a, a]), lambda a: collate([{"x": a}, {"x": a}])["x"]]
)
def test_compiled_code_leaves_a_read_only_array_read_only(build):
    function = torch.compile(build, fullgraph=True, backend="aot_eager")
    for text in (b"ab", b"cd"):
        array = np.frombuffer(text, np.uint8)
        assert function(array).tolist() == [list(text)] * 2
        assert not array.flags.writeable
