"""The private torch names behind compiling still behave."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.platforms import needs_compiler
from torchferry._compat import inductor as compat_inductor
from torchferry._compat import modes

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def trace(fn, *inputs):
    return compat_inductor.trace_without_data(fn, inputs, compat_inductor.inductor_decompositions())


def test_transforms_and_tracers_are_noticed():
    seen = []

    def probe(x):
        seen.append(modes.is_traced_or_transformed())
        return x * 2

    for run in (probe, torch.vmap(probe), make_fx(probe)):
        run(torch.ones(2))
    assert seen == [False, True, True]


def test_a_trace_has_no_mutation():
    module = trace(lambda x: ((x + 1).mul_(2),), torch.zeros(2))
    assert "mul_(" not in module.code and "mul_." not in module.code
    assert module(torch.ones(2))[0].tolist() == [4, 4]


@pytest.mark.parametrize("read", [torch.Tensor.item, bool, torch.Tensor.tolist, torch.Tensor.numpy])
def test_reading_a_value_stops_a_trace(read):
    with pytest.raises((RuntimeError, TypeError)):
        trace(lambda x: (x * float(read(x)),), torch.ones(()))


@needs_compiler
def test_compiled_code_takes_a_list_and_calls_kernels_of_known_names():
    module = trace(lambda x: (torch.cat([x.sin(), x * 2]),), torch.zeros(3))
    code = compat_inductor.inductor_compile(module, {"compile_threads": 1})
    calls = []

    def noting(kernel):
        return lambda *args: calls.append(args) or kernel(*args)

    x = torch.arange(3.0)
    for run in (code, compat_inductor.with_wrapped_kernels(code, noting)):
        torch.testing.assert_close(run([x])[0], torch.cat([x.sin(), x * 2]))
    assert [args[0] is x for args in calls] == [True]
