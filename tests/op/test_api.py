"""What the function is given, and what becomes of its results."""

import dataclasses
import enum
import functools
import inspect
import pickle
import sys
import threading
import traceback
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest
import scipy.special
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.op.subjects import assignment, expm, jv, sample, solve
from tests.platforms import needs_compiler
from tests.versions import needs_torch_2_12
from torchferry import numpy_op

Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Scaled:
    value: object
    factor: float


class Side(enum.Enum):
    LEFT = 1


def compiled(f, backend="aot_eager", **options):
    return torch.compile(lambda *args: f(*args), backend=backend, fullgraph=True, **options)


@pytest.fixture(params=["eager", "functionalize", "compile"])
def run(request):
    """The three routes to the kernel: around the dispatcher, through it, and from a graph."""
    wrap = {"eager": lambda f: f, "functionalize": torch.func.functionalize, "compile": compiled}
    return lambda f, *args: wrap[request.param](f)(*args)


@pytest.mark.parametrize("options", [{}, {"workers": 3}, {"vectorized": True}], ids=str)
@pytest.mark.parametrize(
    ("left", "right"),
    [((3,), (3,)), ((2, 1, 3), (4, 3)), ((0, 3), (3,)), ((2, 0), (0,)), ((1, 3), (5, 1, 3))],
)
def test_leading_dimensions_broadcast(options, left, right):
    dot = numpy_op(lambda a, b: (a * b).sum(-1), signature="(n),(n)->()", **options)
    a, b = sample(0, *left), sample(1, *right)
    assert_close(dot(a, b), (a * b).sum(-1))


@pytest.mark.parametrize(("vectorized", "shapes"), [(False, [(4,)] * 6), (True, [(2, 3, 4)])])
@pytest.mark.parametrize("declared", [{"signature": "(n)->(n)"}, {"out": torch.empty_like}])
def test_function_is_called_per_slice_unless_vectorized(vectorized, shapes, declared):
    seen = []
    op = numpy_op(lambda x: seen.append(x.shape) or x, vectorized=vectorized, **declared)
    torch.vmap(torch.vmap(op))(torch.ones(2, 3, 4))
    assert seen == shapes


def test_workers_run_slices_at_once():
    barrier = threading.Barrier(3, timeout=30)
    op = numpy_op(lambda x: barrier.wait() * 0 + 2 * x, signature="()->()", workers=3)
    assert op(torch.arange(6)).tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    ("order", "dtype", "expected"),
    [
        (2, torch.float32, torch.float32),
        (2.3, torch.float32, torch.float32),
        (2.3, torch.bfloat16, torch.bfloat16),
        (2.3, torch.float16, torch.float16),
        (2.3, torch.int64, torch.float32),
        (True, torch.complex64, torch.complex64),
        (np.float64(2.3), torch.float32, torch.float32),
        (np.array([1.0, 2.0]), torch.float32, torch.float64),
        (torch.tensor([1, 2]), torch.float32, torch.float32),
        ([1.5, 2.5], torch.float64, torch.float64),
    ],
)
def test_numbers_and_arrays_are_arguments(run, order, dtype, expected):
    x = torch.tensor([1, 3]).to(dtype)
    reference = torch.from_numpy(scipy.special.jv(np.asarray(order), [1.0, 3.0]))
    assert_close(run(lambda x: jv(order, x), x), reference.to(expected))


def test_changing_numbers_are_not_baked_into_a_graph():
    power = numpy_op(lambda x, a, *, n: x * a + n, signature="(),()->()", vectorized=True)
    f = compiled(lambda x, a, n: power(x, a, n=n) + power(x, x.shape[0], n=0), dynamic=True)
    for size, a, n in [(2, 0.5, 2), (3, 1.5, 2), (4, 2.5, 3.5), (5, 3.5, 4.5)]:
        assert f(torch.ones(size), a, n).tolist() == [a + n + size] * size


def test_half_precision_is_widened_for_the_function():
    total = numpy_op(lambda x: x.sum(), signature="(n)->()")
    assert total(torch.ones(1024, dtype=torch.bfloat16)) == 1024
    with torch.autocast("cpu"):
        product = torch.eye(2) @ torch.eye(2)
        assert_close(expm(product), torch.eye(2).mul(np.e).bfloat16())


@pytest.mark.parametrize(
    "x",
    [
        sample(0).T,
        sample(0, 6, 6)[::2, 1::2],
        sample(0, 3).expand(3, 3),
        sample(0, dtype=torch.complex128).conj(),
        sample(0, dtype=torch.complex128).conj().imag,
        torch.nn.Parameter(sample(0)),
    ],
)
def test_any_layout_is_read(x):
    result = expm(x)
    assert result.is_contiguous()
    assert_close(result, torch.linalg.matrix_exp(x.resolve_conj().resolve_neg().contiguous()))


@pytest.mark.parametrize("signature", [None, "()->()", "(n)->(n)"])
def test_inputs_are_read_only(signature):
    x = torch.ones(2)
    with pytest.raises(ValueError, match="read-only"):
        numpy_op(lambda a: np.negative(a, out=a), signature=signature)(x)
    assert x.tolist() == [1, 1]


def needs_writable_memory(name):
    if name == "numba":
        return pytest.importorskip("numba").njit("float64[:](float64[:])")(lambda x: -x)
    return lambda x: np.negative(x, out=x)


@pytest.mark.parametrize("name", ["numba", "in place"])
def test_writable_gives_private_copies(run, name):
    function, x = needs_writable_memory(name), sample(0, 3)
    with pytest.raises((TypeError, ValueError), match="writable=True"):
        run(numpy_op(function), x)
    op = numpy_op(function, writable=True, finite_differences=True)
    assert_close((run(op, x), x), (-sample(0, 3), sample(0, 3)))
    assert_close(torch.func.jacrev(op)(x), -torch.eye(3).double())


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("place", ["operand", "list", "dict", "keyword"])
@needs_torch_2_12
def test_compiled_call_leaves_an_array_read_only(place, step):
    first = numpy_op(lambda x: x[0], signature="(n)->()")
    nested = numpy_op(lambda d: d["x"][0], out=lambda d: d["x"].new_empty(()))
    static = numpy_op(lambda x, w: x + w[0])
    calls = {
        "operand": lambda a: first(a),
        "list": lambda a: first([a]),
        "dict": lambda a: nested({"x": a}),
        "keyword": lambda a: static(torch.zeros(()), w=a),
    }
    f = torch.compile(calls[place], backend="eager", fullgraph=step > 0)
    for start in (1.0, 5.0):
        array = np.arange(start, start + 3)[::step]
        array.setflags(write=False)
        assert (f(array).item(), array.flags.writeable) == (array[0], False)


def test_outputs_alias_nothing():
    table = np.zeros(2, np.float32)
    x = torch.ones(2)
    results = numpy_op(lambda a: (a, a[::-1], table, table), signature="(n)->(n),(n),(n),(n)")(x)
    for result in results:
        result += 1
    assert [result.tolist() for result in results] == [[2, 2], [2, 2], [1, 1], [1, 1]]
    assert (x.tolist(), table.tolist()) == ([1, 1], [0, 0])


@needs_compiler
def test_inductor_gets_numpy_values_in_the_declared_dtype_and_strides():
    cbrt = numpy_op(np.cbrt)
    cumsum = numpy_op(np.cumsum, signature="(n)->(n)", dtype="int64")
    wide = numpy_op(lambda a: np.asfortranarray(a, np.float64), signature="(m,n)->(m,n)")
    f = compiled(lambda a, b: (cbrt(a), cumsum(b), wide(a.T) + 1), "inductor")
    for a in (torch.full((2, 3), -27.0), torch.arange(6.0).reshape(2, 3) ** 3):
        root, total, same = f(a, torch.tensor([200, 200], dtype=torch.uint8))
        assert_close(root**3, a)
        assert_close(same, a.T + 1)
        assert total.tolist() == [200, 400]


def test_function_stays_numpy_when_dynamo_skips_the_call():
    cbrt = numpy_op(lambda x: np.cbrt(x))
    call = torch.compiler.disable(lambda x: cbrt(x), recursive=False)
    f = torch.compile(lambda x: call(x) + cbrt(x), backend="eager")
    assert_close(f(torch.tensor(-27.0)), torch.tensor(-6.0))


def test_several_outputs_have_their_own_dtypes(run):
    op = numpy_op(lambda x: (x.max(), x.argmax()), signature="(n)->(),()", dtype=(None, "int32"))
    value, index = run(op, torch.tensor([[1.0, 5.0], [7.0, 2.0]]))
    assert_close(value, torch.tensor([5.0, 7.0]))
    assert_close(index, torch.tensor([1, 0], dtype=torch.int32))


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda a, b: [a, (b, None, "text")], lambda s: (s[0], s[1][0])),
        (lambda a, b: {"a": a, 2: b}, lambda s: (s["a"], s[2])),
        (lambda a, b: OrderedDict(a=a, b=b), lambda s: (s["a"], s["b"])),
        (Pair, lambda s: (s.low, s.high)),
        (lambda a, b: Scaled([a, b], 2.0), lambda s: s.value),
    ],
    ids=["sequences", "dict", "ordered", "namedtuple", "dataclass"],
)
def test_out_takes_and_gives_structures(run, pack, unpack):
    def swap(structure):
        return pack(*reversed(unpack(structure)))

    op = numpy_op(swap, out=swap)
    result = run(lambda a, b: op(pack(a, b)), torch.ones(2), torch.arange(3))
    assert type(result) is type(pack(0, 0))
    assert_close(tuple(unpack(result)), (torch.arange(3), torch.ones(2)))


def test_a_named_tuple_may_be_a_result_alone(run):
    op = numpy_op(lambda x: Pair(x - 1, x + 1), out=lambda x: Pair(x, x))
    result = run(op, torch.ones(1))
    assert (type(result), result.low.item(), result.high.item()) == (Pair, 0, 2)


def test_other_mappings_keep_their_type():
    op = numpy_op(lambda d: UserDict(y=-d["x"]), out=lambda d: UserDict(y=d["x"]))
    result = op(UserDict(x=torch.ones(2)))
    assert (type(result), result["y"].tolist()) == (UserDict, [-1, -1])


def test_out_sees_meta_tensors_and_static_arguments(run):
    def out(x, n, *, copies):
        assert x.is_meta
        return torch.empty(copies, n, dtype=x.dtype)

    op = numpy_op(lambda x, n, *, copies, sign: sign * np.tile(x[:n], (copies, 1)), out=out)
    assert run(lambda x: op(x, 2, copies=1, sign=-1), torch.arange(4)).tolist() == [[0, -1]]


def test_op_needs_no_tensor(run):
    window = numpy_op(np.hanning, out=lambda n: torch.empty(n))
    assert run(lambda x: x + window(3), torch.ones(3)).tolist() == [1, 2, 1]


STATICS = [None, 1j, b"a", float("inf"), (1, [2.5]), {"a": 1}, torch.int8, np.float32, Side.LEFT]


@pytest.mark.parametrize(
    "value", [*STATICS, np.sin, object(), Scaled(1, 2.0)], ids=lambda value: type(value).__name__
)
def test_keywords_reach_the_function(run, value):
    op = numpy_op(lambda x, option: x + (type(option) is type(value) and option == value))
    assert run(lambda x: op(x, option=value), torch.zeros(())) == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_arrays_as_keywords_in_compiled_code(fullgraph):
    op = numpy_op(lambda x, weights: x * weights)
    f = torch.compile(lambda x, w: op(x, weights=w), backend="aot_eager", fullgraph=fullgraph)
    for weights in (np.arange(3.0), np.ones(3), np.float64(5)):
        assert f(torch.ones(3), weights).tolist() == (np.ones(3) * weights).tolist()


def test_static_arguments_survive_graph_breaks():
    op = numpy_op(lambda x, weights, f: f(x * weights))

    def model(x):
        shift = x + 1
        return op(x, weights=np.arange(3.0) + 2, f=lambda y: y + shift.numpy())

    f = torch.compile(model, backend="aot_eager")
    assert f(torch.ones(3)).tolist() == [4, 5, 6]
    assert f(torch.zeros(3)).tolist() == [1, 1, 1]


def _unique_out(x):
    size = torch.library.get_ctx().new_dynamic_size()
    return x.new_empty(size), x.new_empty(size + 1, dtype=torch.int64)


@numpy_op(out=_unique_out)
def runs(x):
    values, counts = np.unique(x, return_counts=True)
    return values, np.append(0, counts.cumsum())


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: f,
        lambda f, x: compiled(f),
        lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    ],
)
def test_sizes_may_depend_on_the_data(trace):
    f = trace(lambda x: runs(x), torch.ones(3))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # for torch 2.9
        assert [r.tolist() for r in f(torch.tensor([2.0, 1.0, 2.0]))] == [[1, 2], [0, 1, 3]]
        assert [r.tolist() for r in f(torch.ones(3))] == [[1], [0, 3]]


def test_data_dependent_sizes_are_checked():
    with pytest.raises(ValueError, match=r"output 1 has shape \(2,\).*\(3,\)"):
        numpy_op(lambda x: (x, x.astype(int)), out=_unique_out)(torch.ones(2))
    with pytest.raises(RuntimeError, match="vmap cannot stack"):
        torch.vmap(runs)(torch.ones(2, 3))


def test_meta_tensors_give_meta_tensors():
    result = expm(torch.empty(5, 2, 2, device="meta"))
    assert (result.shape, result.is_meta) == ((5, 2, 2), True)


def test_default_device_does_not_move_results():
    x = sample(0)
    with torch.device("meta"):
        assert jv(1, x).is_cpu


def test_empty_batch_under_vmap():
    empty = torch.ones(0, 3, 3)
    assert torch.vmap(expm)(empty).shape == (0, 3, 3)
    assert torch.vmap(lambda a: solve({"a": a, "b": a[0]}))(empty)["x"].shape == (0, 3)


def test_vmap_keeps_batches_apart_from_loop_dimensions():
    orders, x = torch.tensor([0.0, 1.0]), torch.tensor([1.0, 2.0])
    assert_close(torch.vmap(jv, (0, None))(orders, x), jv(orders[:, None], x))
    with pytest.raises(ValueError, match="at least 2 dimensions"):
        torch.vmap(expm)(torch.ones(3, 3))


@pytest.mark.parametrize("vectorized", [False, True])
def test_op_with_no_declaration_broadcasts_within_each_example(vectorized):
    op = numpy_op(lambda x, scale: x * scale, vectorized=vectorized)
    x, scale = sample(0), sample(1, 3)
    assert_close(torch.vmap(op)(x, scale), x * scale[:, None])


def test_numba_function():
    numba = pytest.importorskip("numba")
    op = numpy_op(numba.njit(lambda x: x[::-1].cumsum()), signature="(n)->(n)", workers=2)
    assert op(torch.tensor([[1.0, 2.0], [3.0, 4.0]])).tolist() == [[2, 3], [4, 7]]


class Gain(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.bound = numpy_op(self._shift, finite_differences=True)

    def _shift(self, x):
        return x + self.gain

    @numpy_op(signature="()->()", vectorized=True)
    def scale(self, x):
        return x * self.gain

    @scale.register_vjp
    def _(self, inputs, output, grad_output):
        return grad_output * self.gain

    def forward(self, x):
        return self.bound(self.scale(x))


def test_methods_keep_their_instance(run):
    x = torch.tensor(1.0)
    for module in (Gain(2.0), Gain(3.0)):
        assert run(module, x) == 2 * module.gain
        assert_close(torch.func.grad(module)(x), torch.tensor(module.gain))


def test_op_looks_like_its_function():
    assert (jv.__name__, jv.__module__) == ("jv", "tests.op.subjects")
    assert list(inspect.signature(jv).parameters) == ["order", "x"]
    assert repr(numpy_op(functools.partial(np.roll, shift=1))) == "<numpy_op roll>"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier Pythons evaluate annotations")
def test_annotations_may_name_what_is_not_imported():
    def scale(x: Missing, factor: Missing = 2.0) -> Missing:  # noqa: F821
        return factor * x

    def like(x: Missing) -> Missing:  # noqa: F821
        return x

    op = numpy_op(scale, out=like)

    @op.register_vjp
    def _(inputs: Missing, output, grad_output, factor):  # noqa: F821
        return factor * grad_output

    x = torch.ones(())
    assert torch.func.grad(pickle.loads(pickle.dumps(op)))(x) == 2
    assert compiled(lambda x: op(x, factor=3.0))(x) == 3


def test_profiler_sees_the_op():
    with torch.autograd.profiler.profile() as profile:
        jv(1, torch.ones(2))
    assert "torchferry::numpy_jv" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("workers", [1, 2])
def test_exceptions_arrive_with_their_traceback(run, workers):
    def fails_here(x):
        raise np.linalg.LinAlgError("singular")

    with pytest.raises(np.linalg.LinAlgError, match="singular") as caught:
        run(numpy_op(fails_here, signature="()->()", workers=workers), torch.ones(2))
    assert "fails_here" in [frame.name for frame in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda x: x[:1], {"signature": "(n)->(n)"}, ValueError, r"shape \(1,\).*\(2,\)"),
        (lambda x: x.sum(), {}, ValueError, "signature= or out="),
        (lambda x: x, {"dtype": "int64"}, TypeError, "float32.*torch.int64"),
        (lambda x: x * 1j, {}, TypeError, "complex64.*dtype="),
        (lambda x: [300, 1], {"dtype": "uint8"}, OverflowError, "300"),
        (lambda x: None, {}, TypeError, "None"),
        (lambda x: ["a", "b"], {}, TypeError, "dtype"),
        (lambda x: np.ma.array(x, mask=[0, 1]), {}, ValueError, "masked"),
        (lambda x: (x, x, x), {"signature": "(n)->(n),(n)"}, ValueError, "3 items"),
        (lambda x: x, {"signature": "(n)->(n),(n)"}, ValueError, "container of 2"),
        (lambda x: {"a": x}, {"out": lambda x: {"b": x}}, ValueError, "no item 'b'"),
        (lambda x: x, {"out": lambda x: x.shape}, TypeError, "must return a tensor"),
    ],
)
def test_bad_results_raise(function, options, error, message):
    with pytest.raises(error, match=message):
        numpy_op(function, **options)(torch.ones(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jv(x), TypeError, "2 inputs, but 1"),
        (lambda x: jv("1", x), TypeError, "argument 0 is a str"),
        (lambda x: jv(1, x, scale=x), TypeError, "scale= holds a tensor"),
        (lambda x: jv(x[0, :2], x), ValueError, "do not broadcast"),
        (lambda x: jv(1, x.to_sparse()), TypeError, "to_dense"),
        (lambda x: jv(1, x.long()), TypeError, "Pass dtype="),
        (lambda x: expm(x[0]), ValueError, "at least 2 dimensions"),
        (lambda x: assignment(x[:2]), ValueError, "size 2 for its dimension 'n'"),
        (lambda x: numpy_op(abs, signature="n->n"), ValueError, "not a gufunc signature"),
        (lambda x: numpy_op(abs, signature="(n)->(m)"), ValueError, "'m'.*out="),
        (lambda x: numpy_op(abs, signature="()->()", out=abs), TypeError, "one of them"),
        (lambda x: numpy_op(abs, workers=0), ValueError, "workers=0"),
        (lambda x: numpy_op(abs, dtype="U3"), TypeError, "dtype"),
        (lambda x: numpy_op("(n)->(n)"), TypeError, "must be callable"),
        (lambda x: jv.register_vjp(None), TypeError, "must be callable"),
    ],
)
def test_bad_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(sample(0))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from opcheck itself, in torch 2.14
@pytest.mark.parametrize(
    "f", [lambda x: jv(1, x), expm, assignment, lambda x: solve({"a": x, "b": x[0]}, shift=1.0)]
)
def test_opcheck(f):
    (node,) = (
        n for n in make_fx(lambda x: f(x))(sample(0)).graph.nodes if "ferry" in str(n.target)
    )
    metas = [arg.meta["val"] for arg in node.args[0]]
    tensors = [
        sample(0, *m.shape).requires_grad_() if m.is_floating_point() else torch.tensor(1)
        for m in metas
    ]
    assert set(torch.library.opcheck(node.target, (tensors, node.args[1])).values()) == {"SUCCESS"}


def test_a_list_is_one_operand(run):
    add = numpy_op(np.add)
    result = run(lambda x: add([[0.1, x], [2, True]], 1), torch.tensor(3.0))
    assert (result.dtype, result.tolist()) == (torch.float64, [[1.1, 4], [3, 2]])


def test_a_ragged_list_is_refused_with_its_place():
    with pytest.raises(ValueError, match=r"add: argument 1\[1\] has shape \(2,\)"):
        numpy_op(np.add)(1, [[1], [2, 3]])


def test_foreign_result_keeps_its_mask():
    masked = pytest.importorskip("astropy.utils.masked").Masked
    op = numpy_op(lambda x: masked(x, mask=x < 0))
    assert op(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(ValueError, match="output 0 has masked values"):
        op(torch.tensor([1.0, -999.0]))


def test_capsule_and_tensorclass_are_arguments():
    assert numpy_op(lambda x: -x)(torch.ones(2).__dlpack__()).tolist() == [-1, -1]

    @pytest.importorskip("tensordict").tensorclass
    class Sample:
        x: torch.Tensor

    op = numpy_op(lambda data: -data["x"], out=lambda data: torch.empty(2))
    assert op(Sample(torch.ones(2), batch_size=[2])).tolist() == [-1, -1]
