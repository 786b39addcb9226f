"""Imports torchferry into a torch that lacks one name, once for each name, and prints what fails.

Its argument is JSON: a list of pairs of a name and its feature, which is null for an optional name.
"""

import contextlib
import enum
import importlib
import json
import os
import pkgutil
import sys
import traceback
import warnings

import torch
import torch._dynamo

from tests.compat.features import CALLS, plain_calls

# These give the right result another way, by a copy or in eager torch, and report the cause so.
FALLBACKS = {"sharing read-only memory": ValueError, "compiling PyTensor graphs": RuntimeWarning}


def hide_from_lookup(path, resolve=pkgutil.resolve_name):
    def resolve_others(name):
        if name == path:
            raise AttributeError(name)
        return resolve(name)

    pkgutil.resolve_name = resolve_others


@contextlib.contextmanager
def deleted(path):
    """Take the name out of torch, unless an enum or a base class written in C holds it."""
    *parents, name = path.replace(":", ".").split(".")
    owner = pkgutil.resolve_name(".".join(parents))
    value = None if isinstance(owner, enum.EnumType) else vars(owner).get(name)
    if value is not None:
        delattr(owner, name)
    yield
    if value is not None:
        setattr(owner, name, value)


def check(path, feature):
    hide_from_lookup(path)
    with deleted(path):
        torchferry = importlib.import_module("torchferry")
        plain_calls(torchferry)
    if feature is None:
        return
    # The name is back for torch's own code, which needs it here. torchferry still cannot find it.
    warnings.filterwarnings("error", category=RuntimeWarning)
    try:
        CALLS[feature](torchferry)
    except FALLBACKS.get(feature, RuntimeError) as error:
        assert torch.__version__ in str(error), error
    else:
        raise AssertionError(f"{feature} did not raise")


if __name__ == "__main__":
    # Each child would otherwise load these again.
    for module in ("cloudpickle", "ml_dtypes", "pytensor.tensor"):
        importlib.import_module(module)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    for path, feature in json.loads(sys.argv[1]):
        try:
            pkgutil.resolve_name(path.partition(":")[0])
        except AttributeError:
            assert feature is None, path
            continue  # This torch lacks the optional module, so every test runs without it.
        if os.fork() == 0:
            try:
                check(path, feature)
            except BaseException:
                print(f"Without {path}:\n{traceback.format_exc(limit=-3)}", flush=True)
            os._exit(0)
        if os.wait()[1]:
            print(f"Without {path}: a crash", flush=True)
