"""Which function runs: among namesakes, after redefinition, and in other processes."""

import copy
import gc
import io
import json
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch
from torch._C import _dispatch_get_all_op_names
from torch.testing import assert_close

from tests.modules import Calls
from tests.op.subjects import jv, sample
from tests.snippets import ROOT
from torchferry import numpy_op

ONE = torch.ones(())


def scaler(factor, **options):
    @numpy_op(signature="()->()", vectorized=True, **options)
    def scale(x):
        return factor * x

    scale.register_vjp(lambda x, y, g: factor * g)
    return scale


def export(f):
    return torch.export.export(Calls(f), (ONE,))


def value_and_slope(f):
    x = ONE.clone().requires_grad_()
    y = f(x)
    return y.item(), torch.autograd.grad(y, x)[0].item()


def op_nodes(program):
    return [node for node in program.graph.nodes if "torchferry" in str(node.target)]


def run_python(source, cwd, **env):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]), **env}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("options", [{}, {"name": "my::scale", "version": "1"}], ids=str)
@pytest.mark.parametrize(
    "trace",
    [
        lambda f: f,
        lambda f: torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True),
        lambda f: export(f).module(),
    ],
    ids=["eager", "compile", "export"],
)
def test_namesakes_keep_their_own_function(trace, options):
    traced = [trace(scaler(factor, **options)) for factor in (2, 3)]
    gc.collect()
    assert [value_and_slope(f) for f in traced] == [(2, 2), (3, 3)]


@pytest.mark.parametrize("name", ["<lambda>", "name", "class", "a.b c", "add_", "größe", "_"])
def test_any_name_will_do(name):
    op = scaler(2, name=name)
    assert torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)(ONE) == 2


def test_redefinition_and_new_rules_never_run_a_stale_graph():
    notebook = {"numpy_op": numpy_op}
    exec("def model(x): return op(x)", notebook)
    model = torch.compile(notebook["model"], backend="aot_eager", fullgraph=True)
    for cell, expected in [
        ("op = numpy_op(lambda x: 2 * x); op.register_vjp(lambda x, y, g: 2 * g)", (2, 2)),
        ("op.register_vjp(lambda x, y, g: 5 * g)", (2, 5)),
        ("op = numpy_op(lambda x: 3 * x); op.register_vjp(lambda x, y, g: slope(g))", None),
        ("slope = numpy_op(lambda g: 7 * g, name='slope')", (3, 7)),
        ("slope = numpy_op(lambda g: 9 * g, name='slope')", (3, 9)),
    ]:
        exec(cell, notebook)
        assert expected is None or value_and_slope(model) == expected


def test_compiled_exported_program_follows_a_new_rule():
    op = scaler(2, name="recompiled")
    model = torch.compile(export(op).module())
    assert value_and_slope(model) == (2, 2)
    op.register_vjp(lambda x, y, g: g)
    assert value_and_slope(model) == (2, 1)


@pytest.mark.slow
def test_caches_on_disk_never_give_a_stale_gradient(tmp_path):
    source = """
        import os, torch, torchferry
        op = torchferry.numpy_op(lambda x: 2 * x, version="1")
        op.register_vjp(lambda x, y, g: int(os.environ["SLOPE"]) * g)

        class Module(torch.nn.Module):
            def forward(self, x):
                return op(x)

        def slope(f):
            x = torch.ones((), requires_grad=True)
            return int(torch.autograd.grad(f(x), x)[0])

        direct = torch.compile(Module())
        print(slope(direct))
        exported = torch.compile(torch.export.export(Module(), (torch.ones(()),)).module())
        print(slope(exported))
        op.register_vjp(lambda x, y, g: -g)
        print(slope(direct), slope(exported))
    """
    for slope in "35":
        assert run_python(source, tmp_path, SLOPE=slope) == [slope, slope, "-1 -1"]


def test_saved_programs_run_in_a_process_that_defines_the_op(tmp_path):
    for name, op in {"jv": lambda x: jv(1, x), "two": scaler(2), "four": scaler(4)}.items():
        torch.export.save(export(op), tmp_path / f"{name}.pt2")
    (tmp_path / "op.pickle").write_bytes(pickle.dumps(scaler(6)))
    output = run_python(
        """
        import pickle, torch
        from tests.op.calls.test_identity import scaler, value_and_slope
        ops = scaler(3), scaler(2), scaler(5)
        print(value_and_slope(pickle.load(open("op.pickle", "rb"))))
        for name in ("jv", "two", "four"):
            try:
                print(value_and_slope(torch.export.load(f"{name}.pt2").module()))
            except RuntimeError as error:
                print(error.__cause__ or error)
        """,
        tmp_path,
    )
    assert output[:3] == ["(6.0, 6.0)", str(value_and_slope(lambda x: jv(1, x))), "(2.0, 2.0)"]
    assert "numpy_op 'scale'" in output[3]
    assert "not defined here" in output[3]


# What releases have stored. These must keep working, and so must not be edited.
STORED_SCHEMA = "torchferry::numpy_stored_op(Tensor[] tensors, str call) -> Tensor[]"
STORED_CALL = (
    '{"format":1,"name":"stored.op","version":"2824f81645fe25f9",'
    '"args":["tuple",["dict",["x",["tensor"]]],2],'
    '"kwargs":["dict",["shift",["list",0.5,["object",0]]]],'
    '"objects":[["complex",0.0,1.0]],"batch":0,"wrt":[]}'
)
if sys.version_info >= (3, 14):  # what release 0.1 stores there, since the bytecode differs
    STORED_CALL = STORED_CALL.replace("2824f81645fe25f9", "2859e46f85782bd7")
STORED_CALL_IN_FORMAT_2 = (
    '{"format":2,"name":"stored.op","version":"79f69ebe5f840c64",'
    '"args":["tuple",["dict",["x",["tensor"]]],2],'
    '"kwargs":["dict",["shift",["list",0.5,["object",0]]]],'
    '"objects":[["complex",0.0,1.0]],"batch":0,"rule":null,"wrt":[],"along":[]}'
)


def stored_op(factor=3.0, table=(1, "a")):
    return numpy_op(
        lambda data, power, shift: factor * data["x"] ** power + np.abs(shift).sum() * table[0],
        out=lambda data, power: data["x"],
        name="stored.op",
    )


def test_stored_format():
    op = stored_op()
    assert torch.ops.torchferry.numpy_stored_op([ONE], STORED_CALL)[0] == 4.5
    (node,) = op_nodes(export(lambda x: op({"x": x}, 2, shift=[0.5, 1j])))
    assert (str(node.target._schema), node.args[1]) == (STORED_SCHEMA, STORED_CALL_IN_FORMAT_2)


def foreign_call(op, **changes):
    """Calls `op` as a program that was saved in another process would."""
    (node,) = op_nodes(export(op))
    key = json.dumps({**json.loads(node.args[1]), "revision": "elsewhere", **changes})
    return lambda: node.target([ONE], key)[0]


def test_program_refuses_what_it_cannot_identify():
    with pytest.raises(RuntimeError, match="newer torchferry"):
        foreign_call(scaler(2), format=3)()
    op = numpy_op(lambda x, f: f(x), name="apply")
    with pytest.raises(RuntimeError, match="stayed in the process"):
        foreign_call(lambda x: op(x, f=np.sin))()

    ops = [scaler(factor, name="twin", version="1") for factor in (2, 3)]
    with pytest.raises(RuntimeError, match="2 ops here could be that one"):
        foreign_call(ops[0])()


def test_program_takes_the_newest_of_identical_ops():
    call = foreign_call(scaler(7))
    again = scaler(7)
    assert call() == again(ONE) == 7


class Holder:
    def __init__(self, value):
        self.value = value

    def __call__(self, x):
        return x * self.value


def closing_over(value):
    return lambda x: x * value


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda x: x + 1, lambda x: x - 1),
        (lambda x: x + 1, lambda x: x + 2),
        (lambda x: np.sin(x), lambda x: np.cos(x)),
        (lambda x, k=1: x * k, lambda x, k=2: x * k),
        (lambda x: x if x else 1, lambda x: x if not x else 1),
        (closing_over(np.ones(())), closing_over(np.zeros(()))),
        (closing_over({"a": {1, 2}}), closing_over({"a": {1, 3}})),
        (closing_over(np.sin), closing_over(np.cos)),
        (closing_over(Holder(1)), closing_over(Holder(2))),
        (closing_over(Holder(1).__call__), closing_over(Holder(2).__call__)),
        (closing_over(threading.Lock()), closing_over(None)),
    ],
)
def test_default_version_tells_functions_apart(one, other):
    def version(function):
        return json.loads(op_nodes(export(numpy_op(function)))[0].args[1])["version"]

    assert version(one) == version(one) != version(other)


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_pickling(module):
    dumps = module.dumps
    assert pickle.loads(dumps(jv)) is jv
    exp = numpy_op(lambda x: np.exp(x))
    exp.register_vjp(lambda x, y, g: g * exp(x[0]))
    clone = pickle.loads(dumps(exp))
    assert_close(torch.func.hessian(clone)(ONE), ONE.exp())


class Owner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2
        self.op = numpy_op(self.scale)

    def scale(self, x):
        return self.gain * x


def torch_round_trip(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, torch_round_trip])
def test_op_of_a_copied_module_follows_the_copy(duplicate):
    original = Owner()
    clone = duplicate(original)
    clone.gain = 5
    assert (original.op(ONE), clone.op(ONE)) == (2, 5)
    assert copy.deepcopy(jv) is jv


def test_op_that_no_graph_holds_is_freed():
    data = Holder(2.0)
    op = numpy_op(data, finite_differences=True)
    torch.vmap(torch.func.grad(op))(torch.ones(2))
    alive = weakref.ref(data)
    del data, op
    gc.collect()
    assert alive() is None


def test_dropped_ops_leave_no_operator_behind():
    def operators():
        return sum(name.startswith("torchferry::") for name in _dispatch_get_all_op_names())

    def use(numbers):
        for number in numbers:
            assert torch.vmap(scaler(2, name=f"dropped_{number}"))(ONE[None]) == 2

    use(range(150))
    before = operators()
    use(range(150, 200))
    assert operators() == before


def test_threads_define_and_call_at_once():
    def work(factor):
        x = sample(factor, 4)
        return torch.vmap(torch.func.grad(scaler(factor, name="threaded")))(x).tolist()

    torch.func.grad(torch.sin)(ONE)  # torch's first use imports modules, which is not our subject
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(32))) == [[factor] * 4 for factor in range(32)]
