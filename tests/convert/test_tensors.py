"""Tensors of every kind, to NumPy."""

import numpy as np
import pytest
import torch

from tests.convert.support import assert_array, quiet_torch
from torchferry import to_numpy

pytestmark = quiet_torch


class Tagged(torch.Tensor):
    pass


class Halved(torch.Tensor):
    """A wrapper whose values are half of what it stores."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(a.inner / 2 if isinstance(a, cls) else a for a in args), **(kwargs or {}))


def ramp():
    return torch.tensor([1.0, 2.0])


def inference():
    with torch.inference_mode():
        return ramp()


COPIED = {
    "conjugated": (lambda: torch.tensor([1 + 2j]).conj(), [1 - 2j], "c8"),
    "negated": (lambda: torch.tensor([1 + 2j]).conj().imag, [-2], "f4"),
    "zeros": (lambda: torch._efficientzerotensor(2), [0, 0], "f4"),
    "quantized": (lambda: torch.quantize_per_tensor(ramp(), 0.5, 3, torch.quint8), [1, 2], "f4"),
    "quantized by channel": (
        lambda: torch.quantize_per_channel(
            ramp(), ramp() / 4, torch.tensor([0, 1]), 0, torch.qint8
        ),
        [1, 2],
        "f4",
    ),
    "mkldnn": (lambda: ramp().to_mkldnn(), [1, 2], "f4"),
    "wrapper": (lambda: Halved(ramp()), [0.5, 1], "f4"),
}


@pytest.mark.parametrize("name", COPIED)
def test_a_tensor_that_no_array_can_view_gives_its_values(name):
    make, values, dtype = COPIED[name]
    assert_array(to_numpy(make()), values, dtype)
    assert_array(to_numpy([make()])[0], values, dtype)
    assert_array(to_numpy(make(), dtype="complex128", copy=True), values, "c16")
    with pytest.raises(ValueError, match="cannot be shared"):
        to_numpy(make(), copy=False)


def test_a_lazy_negation_is_seen_by_the_range_check():
    with pytest.raises(OverflowError, match="is -2"):
        to_numpy(torch.tensor([1 + 2j]).conj().imag, dtype="uint8")


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize(
    ("make", "writable"),
    [
        (ramp, True),
        (inference, True),
        (lambda: ramp().as_subclass(Tagged), True),
        (lambda: torch.nn.Parameter(ramp(), requires_grad=False), True),
        (lambda: torch.nn.Parameter(ramp()), False),
        (lambda: ramp().requires_grad_() * 1, False),
        (lambda: ramp().requires_grad_().as_subclass(Tagged), False),
        (lambda: ramp().bfloat16().requires_grad_(), False),
    ],
)
def test_a_view_is_read_only_where_autograd_depends_on_it(make, writable, copy):
    tensor = make()
    array = to_numpy({"w": tensor}, dtype={"bfloat16": "bfloat16"}, copy=copy)["w"]
    assert type(array) is np.ndarray
    assert array.astype(float).tolist() == [1, 2]
    assert (array.ctypes.data == tensor.data_ptr()) == (not copy)
    assert array.flags.writeable == (writable or bool(copy))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_nested_tensor_gives_a_list_of_arrays(layout, requires_grad):
    rows = [torch.ones(1, 2), torch.full((3, 2), 2.0)]
    nested = torch.nested.nested_tensor(rows, layout=layout, requires_grad=requires_grad)
    arrays = to_numpy(nested)
    assert type(arrays) is list
    assert [array.tolist() for array in arrays] == [row.tolist() for row in rows]
    assert [array.flags.writeable for array in arrays] == [not requires_grad] * 2
    assert [a.dtype for a in to_numpy({"n": nested}, dtype="int8")["n"]] == [np.int8] * 2


def test_a_jagged_tensor_with_holes_gives_only_its_rows():
    nested = torch.nested.nested_tensor_from_jagged(
        torch.arange(6.0), torch.tensor([0, 3, 6]), torch.tensor([1, 2])
    )
    assert [row.tolist() for row in to_numpy(nested)] == [[0], [3, 4]]


def test_a_masked_tensor_never_loses_its_mask():
    full = torch.masked.masked_tensor(ramp(), torch.tensor([True, True]))
    assert_array(to_numpy(full), [1, 2], "f4")
    with pytest.raises(ValueError, match="1 missing value"):
        to_numpy(torch.masked.masked_tensor(ramp(), torch.tensor([True, False])))


def test_complex32_keeps_its_values():
    assert to_numpy(torch.tensor([1 + 2j]).to(torch.complex32)).astype("c8").tolist() == [1 + 2j]


def freed():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: torch.ones(2, device="meta"), ValueError, "meta device"),
        (freed, ValueError, "storage has been freed"),
        (torch.nn.UninitializedParameter, ValueError, "not initialised"),
        (
            lambda: torch.ones(2).byte().view(torch.float4_e2m1fn_x2),
            TypeError,
            r"view\(torch.uint8",
        ),
    ],
)
def test_a_tensor_with_no_values_for_numpy_is_refused(make, error, words):
    with pytest.raises(error, match=rf'to_numpy: x\["a"\]\[0\] .*{words}'):
        to_numpy({"a": [make()]})


@pytest.fixture
def mesh():
    # Torch's stand-in back end opens no socket. With one rank there is nothing to exchange.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_a_dtensor_gives_its_full_value(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    for placement in (Replicate(), Shard(0), Partial()):
        local = ramp().requires_grad_()
        spread = DTensor.from_local(local, mesh, [placement], run_check=False)
        array = to_numpy({"w": spread})["w"]
        assert_array(array, [1, 2], "f4")
        assert not (array.flags.writeable and array.ctypes.data == local.data_ptr())
        assert to_numpy(spread, copy=True).ctypes.data != local.data_ptr()


LARGE = {
    "transposed": lambda t: t.T,
    "expanded": lambda t: t[:1].expand_as(t),
    "with a gradient": lambda t: t.requires_grad_(),
    "bfloat16": lambda t: t.bfloat16(),
    "integers": lambda t: (t * 2**40).long(),
    "negated lazily": lambda t: torch.complex(t, t).conj().imag,
}


@pytest.mark.parametrize("dtype", [None, torch.float64, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_a_large_copy_has_the_bits_of_torchs_cast_and_memory_of_its_own(make, dtype):
    tensor = make(torch.rand(2048, 1025, generator=torch.Generator().manual_seed(0)))
    expected = tensor.detach().to(dtype or tensor.dtype, copy=True).contiguous()
    array = to_numpy(tensor, dtype=dtype or {"bfloat16": "bfloat16"}, copy=True)
    assert array.shape == expected.shape
    assert array.tobytes() == expected.view(torch.uint8).numpy().tobytes()
    array[...] = 0
    assert tensor.any()
    assert tensor.untyped_storage().resizable()
