import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from torchferry import _torch_internals as internals


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.func.vmap,
        torch.func.functionalize,
        make_fx,
        lambda f: lambda x: torch.jit.trace(f, x, check_trace=False),
    ],
)
def test_transforms_and_tracers_are_seen(wrap):
    seen = []
    wrap(lambda x: (seen.append(internals.is_intercepted()), x + 1)[1])(torch.ones(1))
    assert seen == [True]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (contextlib.nullcontext, False),
        (torch.no_grad, False),
        (lambda: torch.device("meta"), True),
        (lambda: FlopCounterMode(display=False), True),
    ],
)
def test_modes_are_seen(mode, expected):
    with mode():
        assert internals.is_intercepted() is expected


def test_the_forward_ad_level():
    assert internals.forward_ad_level() == -1
    with forward_ad.dual_level():
        assert internals.forward_ad_level() == 0


def test_the_pytree_registry():
    assert internals.pytree_node(list).flatten_fn([1, 2])[0] == [1, 2]
    assert internals.pytree_node(set) is None


def test_torch_registers_no_custom_collate_function():
    assert internals.custom_collate_functions() == []


def test_shared_storage():
    storage = internals.new_shared_storage(24)
    assert storage.is_shared() and storage.nbytes() == 24


def test_jagged_view():
    made = internals.jagged_view()(
        torch.arange(3), torch.tensor([0, 1, 3]), min_seqlen=1, max_seqlen=2
    )
    assert [row.tolist() for row in made.unbind()] == [[0], [1, 2]]


def test_a_missing_name_is_reported_with_its_feature():
    with pytest.raises(RuntimeError, match="torch._C._gone for this feature"):
        internals.private("torch._C._gone", "this feature")
