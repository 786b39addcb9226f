"""Run torch's OpInfo database on copy-on-write tensors and print a JSON report.

    python -m tests.memory.readonly.sweep MECHANISM [NUMBER_OF_OPS]

It is a program of its own because importing the database changes torch's global settings.
"""

import collections
import functools
import json
import mmap
import random
import sys
import warnings

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

from torchferry._memory.readonly import file_map, write_hook
from torchferry._memory.system import linux
from torchferry._rules import dtypes as _dtypes

MECHANISMS = {mechanism.NAME: mechanism for mechanism in (file_map, write_hook)}
SAMPLES_PER_DTYPE = 25
DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bfloat16)

# These return memory that nothing has written to, in some samples at least.
UNDEFINED_VALUES = ("empty", "resize", "linalg.lstsq")


class Twins:
    """Makes tensors equal to given ones, shared or plain, and remembers their sources."""

    def __init__(self, mechanism=None):
        self.mechanism = mechanism
        self.sources = []

    def __call__(self, tensor):
        if tensor.layout != torch.strided or tensor.dtype not in _dtypes.TO_NUMPY:
            return tensor.detach().clone()
        if tensor.numel() == 0:
            return tensor.detach().clone()
        # The whole storage, since some ops reach outside the tensor with as_strided.
        flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).clone()
        if self.mechanism is not None:
            content = _dtypes.view_as_array(flat).tobytes()
            array = np.frombuffer(self._memory(content), _dtypes.TO_NUMPY[tensor.dtype])
            self.sources.append((array, content))
            share = functools.partial(file_map.share, may_copy=False)
            flat = (write_hook.share if self.mechanism is write_hook else share)(array)
        twin = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
        return twin.requires_grad_(tensor.requires_grad)

    def _memory(self, content):
        # Writable underneath, so that a stray write is reported and does not crash the sweep.
        if self.mechanism is write_hook:
            return memoryview(bytearray(content)).toreadonly()
        with open(linux.anonymous_file("sweep"), "r+b", buffering=0) as file:
            file.write(content)
            return memoryview(mmap.mmap(file.fileno(), 0)).toreadonly()

    def sources_changed(self):
        return any(array.tobytes() != content for array, content in self.sources)


def variants(op):
    """Each way to call `op`, as a function of the twin maker and the arguments."""

    def functional(twin, args, kwargs):
        return op(*args, **kwargs)

    def in_place(twin, args, kwargs):
        return op.inplace_variant(*args, **kwargs)

    def out(twin, args, kwargs):
        result = op(*args, **kwargs)
        result = tuple(result) if isinstance(result, tuple) else result
        targets = tree_map_only(torch.Tensor, lambda t: twin(torch.ones_like(t)), result)
        op(*args, **kwargs, out=targets)
        return targets

    def backward(twin, args, kwargs):
        inputs = [t for t in tensors_in((args, kwargs)) if t.requires_grad]
        outputs = [t for t in tensors_in(op(*args, **kwargs)) if t.requires_grad]
        seeds = [twin(torch.ones_like(t)) for t in outputs]
        return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)

    yield functional
    if op.inplace_variant is not None:
        yield in_place
    if op.supports_out:
        yield out
    if op.supports_autograd:
        yield backward


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def call(variant, sample, twin):
    """The results of one call, and its arguments as they are afterwards."""
    args, kwargs = tree_map_only(torch.Tensor, twin, ((sample.input, *sample.args), sample.kwargs))
    torch.default_generator.manual_seed(0)
    tensors = tensors_in((variant(twin, args, kwargs), args, kwargs))
    # assert_close takes no tolerance for float8.
    return [t.float() if "float8" in str(t.dtype) else t for t in tensors]


def fault(op, variant, sample, mechanism, expected):
    """How a call on shared tensors departs from the same call on plain ones."""
    twins = Twins(mechanism)
    try:
        actual = call(variant, sample, twins)
    except Exception as error:
        # Like every tensor made from an array, these cannot grow.
        if "not resizable" not in str(error):
            return f"raised {error!r}"
        actual = expected
    if twins.sources_changed():
        return "changed its source"
    if not any(word in op.name for word in UNDEFINED_VALUES):
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-3, atol=1e-3)
        except AssertionError:
            return "gave other values"
    return None


def samples(op, variant):
    supported = op.supported_dtypes("cpu")
    dtypes = [dtype for dtype in DTYPES if dtype in supported] or sorted(supported, key=str)[:1]
    for dtype in dtypes:
        grad = variant.__name__ == "backward"
        if grad and dtype not in op.supported_backward_dtypes("cpu"):
            continue
        found = list(op.sample_inputs("cpu", dtype, requires_grad=grad))
        yield from random.Random(0).sample(found, min(len(found), SAMPLES_PER_DTYPE))


def sweep(mechanism, ops):
    calls, faults = collections.Counter(), set()
    for op in ops:
        for variant in variants(op):
            for sample in samples(op, variant):
                try:
                    expected = call(variant, sample, Twins())
                except Exception:
                    continue  # Not every sample suits every variant.
                calls[variant.__name__] += 1
                if problem := fault(op, variant, sample, mechanism, expected):
                    faults.add(f"{op.full_name} ({variant.__name__}) {problem}")
    return {"ops": len(ops), "calls": calls, "faults": sorted(faults)}


def main(name, count=None):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    groups = [key for key in dir(database) if key.startswith("foreach_") and key.endswith("_db")]
    ops = [op for key in ["op_db", *groups] for op in getattr(database, key)]
    if count is not None:
        ops = random.Random(0).sample(ops, int(count))
    print(json.dumps(sweep(MECHANISMS[name], ops)))


if __name__ == "__main__":
    main(*sys.argv[1:])
