"""What the package promises as a whole."""

import inspect
import subprocess
import sys

import pytest

import torchferry

SIGNATURES = {
    "Flat": "axis offsets lengths positions owners shift_by",
    "Pad": "value axis side multiple_of length truncate mask lengths",
    "allow_numpy": "",
    "collate": "samples / pad keep dtype dtypes fill_value categories nan_is_missing flat stack",
    "debug_callback": "fn / args kwargs",
    "hand_over": "batch /",
    "numpy_function": "fn / coerce_to_numpy dtype device scalars",
    "numpy_op": "fn / signature out dtype vectorized finite_differences workers name version "
    "writable state",
    "tensor": "data / dtype device requires_grad pin_memory pad layout fill_value "
    "categories nan_is_missing",
    "to_numpy": "x / dtype copy",
    "to_torch": "x / dtype device copy fill_value pad dtypes categories nan_is_missing flat stack",
}


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_public_names():
    assert torchferry.__all__ == list(SIGNATURES)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_public_arguments(name):
    parameters = inspect.signature(getattr(torchferry, name)).parameters.values()
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_ONLY]
    others = [p.name for p in parameters if p.kind != p.POSITIONAL_ONLY]
    assert (positional + ["/"] * bool(positional) + others) == SIGNATURES[name].split()


def test_importing_and_converting_patch_nothing_and_load_no_other_library():
    loaded = run("""
import sys, numpy, torch
owners = [torch, torch.Tensor, numpy]
modules, before = set(sys.modules), [dict(vars(owner)) for owner in owners]
import torchferry
torchferry.to_torch(torchferry.to_numpy(torchferry.collate([torchferry.tensor([1.0])])))
assert all(vars(o)[k] is v for o, names in zip(owners, before) for k, v in names.items())
assert vars(torch.Tensor).keys() == before[1].keys()
print(*set(sys.modules) - modules)
""")
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages <= {"torchferry", "numpy", "ml_dtypes", "cloudpickle"}


def test_an_integration_without_its_library_names_its_extra():
    messages = run("""
import sys
sys.modules.update(scipy=None, ray=None, pytensor=None, pymc=None, jax=None)
import torchferry
for name in ("scipy", "ray", "pytensor", "pymc", "jax"):
    try:
        getattr(torchferry, name)
    except ImportError as error:
        print(error)
""")
    extras = ("scipy", "ray", "pytensor", "pymc", "jax")
    assert {f"torchferry[{extra}]." for extra in extras} <= set(messages)


def test_a_function_may_first_be_used_in_compiled_code():
    printed = run("""
import torch, torchferry
def double(x):
    torchferry.debug_callback(print, torchferry.collate([torchferry.tensor([x, 1])]).sum())
    return 2 * x
torch.compile(double, fullgraph=True, backend="aot_eager")(torch.tensor(3))
""")
    assert printed == ["4"]
