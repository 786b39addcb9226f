"""Conversions in functions under torch.compile. Each runs at two inputs, to catch baked values."""

import dataclasses
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.special
import torch
from torch.func import grad, vmap

from tests.platforms import needs_compiler
from tests.versions import HAS_OLD_DYNAMO, needs_lazy_inputs
from torchferry import to_numpy, to_torch

Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    name: str


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(fn, backend="eager", **options):
    return torch.compile(fn, backend=backend, **options)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[needs_compiler, pytest.mark.slow])]
)
def test_round_trip_through_scipy_sees_each_input_and_each_write(backend):
    def f(x):
        y = x * 2
        y[0] += 1
        return to_torch(scipy.special.erf(to_numpy(y))) + x

    fast = compiled(f, backend)
    for x in torch.tensor([[0.1, 0.2], [-0.3, 0.4]]):
        torch.testing.assert_close(fast(x), torch.erf(2 * x + torch.tensor([1, 0])) + x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bfloat16, torch.complex64])
def test_to_numpy_gives_the_eager_types(dtype):
    def f(x):
        return to_numpy({"a": [x + x], "b": Batch(x.sum(), "n")})

    fast = compiled(f)
    for x in torch.tensor([[1, 2], [3, 4]]).to(dtype):
        result, expected = fast(x), f(x)
        assert type(result["b"]) is Batch
        assert type(result["b"].x) is np.ndarray
        np.testing.assert_array_equal(result["a"][0], expected["a"][0], strict=True)
        np.testing.assert_array_equal(result["b"].x, expected["b"].x, strict=True)


def test_the_array_of_a_parameter_is_usable_and_cannot_change_it():
    def f(w):
        array = to_numpy(w)
        array *= 2
        return w * to_torch(array)

    w = torch.tensor([1.0, 2.0], requires_grad=True)
    compiled(f, "aot_eager")(w).sum().backward()
    assert w.tolist() == [1, 2]
    assert w.grad.tolist() == [2, 4]
    with pytest.raises(ValueError, match="copy=False"):
        compiled(lambda w: to_numpy(w, copy=False))(w)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from Dynamo, at any graph break
@pytest.mark.skipif(HAS_OLD_DYNAMO, reason="this Dynamo fails after a break inside a transform")
def test_to_numpy_inside_compiled_transforms():
    def f(x):
        return (x * to_torch(to_numpy(x).copy())).sum()

    for x in torch.tensor([[1.0, 2.0], [3.0, 4.0]]):
        assert torch.equal(compiled(grad(f))(x), x)
    with pytest.raises(RuntimeError, match="numpy_op"):
        compiled(vmap(f))(torch.ones(2, 2))


def test_to_numpy_names_the_remedy_where_one_graph_is_required():
    with pytest.raises(RuntimeError, match="numpy_op.*debug_callback"):
        compiled(lambda x: to_numpy(x + 1), fullgraph=True)(torch.ones(2))


@needs_lazy_inputs
def test_many_kinds_of_input_do_not_exhaust_the_compiler():
    def run(x):
        return to_torch([to_numpy(x), pd.Series([1])])[0]

    # On Windows, `disable` alone lets `run` compile: torch 2.13 looks for a path with slashes.
    torch._dynamo.eval_frame.skip_code(run.__code__)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for ndim in range(12):
            caller = eval("lambda x: run(x + 1)", {"run": torch.compiler.disable(run, False)})
            x = torch.full((1,) * ndim, float(ndim))
            assert torch.equal(compiled(caller, "eager")(x), x + 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"copy": True},
        {"device": "cpu"},
        {"fill_value": 0},
        {"dtype": torch.float32},
        {"dtype": "bfloat16"},
        {"dtype": np.float16},
        {"dtype": np.dtype("float32")},
        {"dtype": float},
        {"dtype": {"float64": "float32"}},
        {"dtype": {np.int64: torch.int32}},
    ],
    ids=str,
)
def test_to_torch_is_one_graph_and_matches_eager(options):
    def f(array, tensor):
        return to_torch([array, {"t": tensor}, (array * 2, None, "a", 3)], **options)

    fast = compiled(f, fullgraph=True)
    for start in (0, 5):
        args = np.arange(start, start + 3.0), torch.arange(start, start + 2)
        result, expected = fast(*args), f(*args)
        assert result[2][1:] == (None, "a", 3)
        torch.testing.assert_close(result[:2], expected[:2])
        torch.testing.assert_close(result[2][0], expected[2][0])


@pytest.mark.parametrize("specs", [("float32", "int8"), (np.float32, np.int8)], ids=str)
@pytest.mark.parametrize("make", [lambda spec: spec, np.dtype], ids=["plain", "dtype object"])
def test_a_dtype_argument_is_not_baked_in(specs, make):
    fast = compiled(lambda x, dtype: to_torch(x + 1, dtype=dtype))
    assert [fast(torch.ones(1), make(spec)).dtype for spec in specs] == [torch.float32, torch.int8]


@pytest.mark.parametrize("make", [Pair, Batch, lambda x, name: OrderedDict(x=x, name=name)])
@pytest.mark.parametrize(
    "source",
    [
        np.array,
        pytest.param(lambda v: np.frombuffer(np.array(v).tobytes()), marks=needs_lazy_inputs),
    ],
    ids=["writable", "read-only"],
)
def test_structures_keep_their_type_in_one_graph(make, source):
    if make is Batch and HAS_OLD_DYNAMO:
        pytest.skip("this Dynamo cannot count the attributes of a dataclass")
    fast = compiled(lambda batch: to_torch(batch), fullgraph=True)
    for value in (1.0, 2.0):
        batch = make(source([value]), "n")
        result = fast(batch)
        assert type(result) is type(batch)
        assert (result["x"] if isinstance(result, dict) else result.x).tolist() == [value]


def test_to_torch_keeps_gradients_and_dynamic_sizes():
    fast = compiled(
        lambda x: to_torch(x, dtype="float64").square().sum(), fullgraph=True, dynamic=True
    )
    for size in (2, 5):
        x = torch.arange(float(size), requires_grad=True)
        fast(x).backward()
        assert torch.equal(x.grad, 2 * x)


@needs_lazy_inputs
def test_a_closed_over_array_is_read_afresh_inside_compiled_transforms():
    weights = np.array([1.0, 2.0])
    fast = compiled(vmap(grad(lambda x: (x * to_torch(weights)).sum())), fullgraph=True)
    for weights[0] in (1.0, 5.0):
        assert fast(torch.ones(3, 2)).tolist() == [weights.tolist()] * 3


def test_misaligned_complex_numbers_do_not_crash():
    array = np.zeros(200, "u1")[3:51].view("c16")
    array[:] = [1j, 2, 3]
    assert compiled(lambda a: to_torch(a) * 2, fullgraph=True)(array).tolist() == [2j, 4, 6]


def read_only(array):
    array.setflags(write=False)
    return array


AWKWARD = {
    "reversed": lambda values: np.array(values[::-1])[::-1],
    "big-endian": lambda values: np.array(values, ">f8"),
    "bytes": lambda values: np.frombuffer(np.array(values).tobytes()),
    "read-only": lambda values: read_only(np.array(values)),
    "field": lambda values: np.array([(0, v) for v in values], "u1,f8")["f1"],
    "bfloat16": lambda values: np.array(values, ml_dtypes.bfloat16),
    "series": pd.Series,
    "masked": lambda values: np.ma.array([values[0], -1.0], mask=[0, 1]),
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")  # from Dynamo's guard
@pytest.mark.parametrize("after_plain", [False, True])
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=needs_lazy_inputs if k == "bytes" else ()) for k in AWKWARD]
)
def test_awkward_sources_convert_as_in_eager_mode(kind, after_plain):
    fast = compiled(lambda x: to_torch(x, fill_value=7) + 1)
    if after_plain:
        assert fast(np.array([0.0, 0.0])).tolist() == [1, 1]
    for first in (1.0, 2.0):
        assert fast(AWKWARD[kind]([first, 7.0])).tolist() == [first + 1, 8]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("after_plain", [False, True])
@pytest.mark.parametrize("kind", ["bytes", "read-only"])
@needs_lazy_inputs
def test_a_write_never_reaches_read_only_memory(kind, after_plain):
    fast = compiled(lambda batch: to_torch(batch)["x"].mul_(2))
    if after_plain:
        fast({"x": np.zeros(2)})
    source = AWKWARD[kind]([1.0, 2.0])
    assert fast({"x": source}).tolist() == [2, 4]
    assert source.tolist() == [1, 2]
    assert not source.flags.writeable


def test_a_write_never_reaches_read_only_memory_after_a_graph_break():
    source = AWKWARD["read-only"]([1.0, 2.0])
    batch = {"x": source, "table": pd.DataFrame({"a": [1]})}
    assert compiled(lambda batch: to_torch(batch)["x"].mul_(2))(batch).tolist() == [2, 4]
    assert source.tolist() == [1, 2]


def test_an_array_is_never_shared_since_it_may_be_read_only():
    with pytest.raises(ValueError, match="copy=False"):
        compiled(lambda a: to_torch(a, copy=False))(AWKWARD["read-only"]([1.0]))


def test_a_table_converts_between_graphs():
    fast = compiled(lambda frame, x: to_torch(frame)["a"] * x)
    for value in (1.0, 2.0):
        assert fast(pd.DataFrame({"a": [value]}), torch.tensor(3.0)).tolist() == [3 * value]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": "nonsense"}, TypeError),
        ({"dtype": "float32"}, TypeError),
        ({"dtype": "complex128", "copy": False}, ValueError),
        ({"copy": "yes"}, TypeError),
    ],
    ids=str,
)
def test_errors_are_the_eager_ones(options, error):
    with pytest.raises(error, match="to_torch"):
        compiled(lambda x: to_torch(x + 1, **options))(torch.ones(2, dtype=torch.complex64))
