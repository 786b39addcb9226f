"""Transfers. The CPU tests run the staging code with the host standing in for a device."""

import functools
import warnings

import numpy as np
import pytest
import torch

from tests.convert.support import bits
from torchferry import _memory, to_numpy, to_torch
from torchferry._convert import devices, tensor_casts
from torchferry._convert.to_numpy import leaf
from torchferry._errors import Refusal
from torchferry._readers import device_arrays, protocols
from torchferry._rules import dtypes
from torchferry._rules.options import CPU, Options


def assortment():
    return [
        *(torch.arange(n, dtype=torch.float32) for n in (3, 0, 5)),
        torch.tensor(2.5),
        torch.arange(6).reshape(2, 3),
        torch.arange(6).reshape(2, 3).T,
        torch.tensor([7]),
        torch.tensor([True, False]),
        torch.tensor([1.5, 2], dtype=torch.bfloat16),
        torch.tensor([3.0], dtype=torch.bfloat16),
        torch.tensor([1.5]).to(torch.float8_e5m2),
        torch.tensor([1 + 2j]),
        torch.ones(1).expand(3),
        torch.arange(100_000.0),
        torch.arange(24.0).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    ]


def assert_copies(results, originals):
    for result, original in zip(results, originals, strict=True):
        tensor = to_torch(result).cpu()
        assert (tensor.dtype, tensor.shape) == (original.dtype, original.shape)
        assert bits(tensor) == bits(original)
        assert tensor.stride() == original.clone().stride() or not tensor.numel()
    addresses = [
        to_torch(t).untyped_storage().data_ptr() for t in results + originals if 0 not in t.shape
    ]
    assert len(set(addresses)) == len(addresses)


@pytest.fixture
def waits(monkeypatch):
    """Stage every transfer, through ordinary memory. Gives the devices that were waited for."""
    waited = []
    monkeypatch.setattr(devices, "_has_staging", lambda source, target: True)
    monkeypatch.setattr(devices, "_pinned_like", torch.empty_like)
    monkeypatch.setattr(devices, "_wait_for", waited.append)
    return waited


def download(tree, options=None):
    finish = options and functools.partial(leaf, options)
    transfer = devices.Transfer(CPU, finish)
    return transfer.complete([transfer.add(tensor) for tensor in tree])


@pytest.mark.parametrize("options", [None, Options("to_numpy")], ids=["tensors", "arrays"])
def test_a_download_waits_once_and_gives_separate_copies(waits, options):
    originals = assortment()
    results = download(originals, options)
    assert_copies(results, originals)
    assert {type(result) for result in results} == {np.ndarray if options else torch.Tensor}
    assert waits == [CPU]


def test_autocast_does_not_touch_a_transfer(waits):
    originals = [torch.ones(2, dtype=dtype) for dtype in [torch.float16, torch.float32] * 2]
    with torch.autocast("cpu", torch.bfloat16):
        assert_copies(download(originals), originals)


def test_staging_is_bounded(waits, monkeypatch):
    monkeypatch.setattr(devices, "STAGING_BYTES", 100)
    originals = [torch.full((size,), float(i)) for i, size in enumerate([10, 10, 10, 99, 10, 10])]
    assert_copies(download(originals), originals)
    assert len(waits) == 3


def test_a_download_is_cast_and_checked_with_its_place(waits):
    originals = [torch.tensor([1.5]), torch.tensor([2.0, 300.0])]
    assert [a.tolist() for a in download(originals, Options("to_numpy", dtype=torch.int16))] == [
        [1],
        [2, 300],
    ]
    with pytest.raises(Refusal) as caught:
        download(originals, Options("to_numpy", dtype=torch.int8))
    assert caught.value.path == [1, 1]


def test_a_write_to_one_uploaded_tensor_does_not_break_autograd_on_another(waits):
    originals = [torch.ones(2), torch.full((2, 2), 3.0)]
    first, second = devices.upload(originals, CPU)
    assert_copies([first, second], originals)
    weight = torch.ones(2, requires_grad=True)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


def test_an_upload_does_not_set_off_copy_on_write(waits):
    source = np.frombuffer(bytes(1 << 17), "f4")
    shared = to_torch(source)
    before = _memory.shared_view(shared) is not None
    devices.upload([shared, torch.ones(2)], CPU)
    to_torch([shared, source], device="meta")
    assert (_memory.shared_view(shared) is not None) == before


def test_a_structure_goes_to_its_device_with_one_wait(waits):
    array = np.ones((2, 3))
    weight = torch.ones(2, requires_grad=True)
    rows = np.fromiter([np.ones(1), np.ones(2)], object)
    batch = {"a": array, "same": array, "w": weight, "s": np.array(["s"]), "rows": rows, "n": 1}
    result = to_torch(batch, device="meta", dtype={"float64": "float32"})
    assert result["a"] is result["same"]
    assert (result["a"].is_meta, result["a"].shape, result["a"].dtype) == (
        True,
        (2, 3),
        torch.float32,
    )
    assert [(row.is_meta, len(row)) for row in result["rows"]] == [(True, 1), (True, 2)]
    assert result["w"].is_meta and result["w"].requires_grad
    assert result["s"] is batch["s"]
    assert len(waits) == 1


def test_a_move_is_a_copy():
    with pytest.raises(ValueError, match="is on cpu, and the device asked for is meta"):
        to_torch(np.ones(2), device="meta", copy=False)
    there = torch.ones(2, device="meta")
    assert to_torch(there, device="meta", copy=False) is there
    with pytest.raises(ValueError, match="no values to move"):
        to_torch(there, device="cpu")


def test_the_default_device_does_not_move_an_array():
    with torch.device("meta"):
        assert to_torch(np.ones(2), dtype="bfloat16").tolist() == [1, 1]


def test_two_extremes_settle_a_range_check():
    int8 = dtypes.TO_NUMPY[torch.int8]
    assert tensor_casts._extremes_fit(torch.tensor([-128.0, 127.5]), int8)
    assert not tensor_casts._extremes_fit(torch.tensor([1.0, 128.0]), int8)
    assert not tensor_casts._extremes_fit(torch.tensor([1.0, np.nan, 2.0]), int8)


class DeviceArray:
    """Says that it lies on a GPU, and offers only DLPack."""

    def __init__(self, values):
        self.values, self.strides = values, values.strides

    def __dlpack__(self, **options):
        raise AssertionError("there is no GPU to export from")

    def __dlpack_device__(self):
        return 2, 0

    def copy(self):
        return DeviceArray(self.values.copy())


def test_a_device_array_crosses_by_dlpack(monkeypatch):
    monkeypatch.setattr(device_arrays, "from_dlpack", lambda x: torch.from_numpy(x.values))
    values = np.arange(3.0)
    assert to_torch(DeviceArray(values), copy=False).data_ptr() == values.ctypes.data
    assert to_torch(DeviceArray(values[::-1])).tolist() == [2, 1, 0]
    assert to_numpy([DeviceArray(values[::-1])])[0].tolist() == [2, 1, 0]
    monkeypatch.setattr(protocols, "_is_immutable", lambda x: True)
    to_torch(DeviceArray(values)).zero_()
    assert values.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="is immutable"):
        to_torch(DeviceArray(values), copy=False)


@pytest.mark.gpu
def test_a_structure_makes_the_round_trip_through_a_gpu():
    originals = assortment()
    there = to_torch(originals, device="cuda")
    assert all(tensor.is_cuda for tensor in there)
    assert_copies(there, originals)
    assert_copies(to_numpy(there), originals)
    back = to_torch(there, device="cpu")
    assert_copies(back, originals)
    assert not any(tensor.is_pinned() for tensor in back)


@pytest.mark.gpu
def test_each_direction_synchronises_once():
    arrays = [np.full(8, i, "f4" if i % 2 else "i8") for i in range(200)]
    there = to_torch(arrays, device="cuda")
    for convert in (lambda: to_torch(arrays, device="cuda"), lambda: to_numpy(there)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                convert()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(w.message) for w in caught) == 1


@pytest.mark.gpu
def test_a_download_comes_after_the_work_on_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        there = [torch.zeros(8, device="cuda") for _ in range(3)]
        torch.cuda._sleep(200_000_000)
        for tensor in there:
            tensor += 1
        assert [array.sum() for array in to_numpy(there)] == [8, 8, 8]


@pytest.mark.gpu
def test_an_upload_has_arrived_for_any_stream():
    arrays = [np.ones(1 << 22, "f4"), np.ones(8, "f4"), np.ones(8, "f4")]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        there = to_torch(arrays, device="cuda")
    assert [tensor.sum().item() for tensor in there] == [1 << 22, 8, 8]


@pytest.mark.gpu
def test_a_gpu_transfer_keeps_gradients_checks_ranges_and_leaves_memory_shared():
    weight = torch.ones(2, requires_grad=True)
    shared = to_torch(np.frombuffer(bytes(1 << 17), "f4"))
    before = _memory.shared_view(shared) is not None
    to_torch([weight, shared], device="cuda")[0].sum().backward()
    assert weight.grad.tolist() == [1, 1]
    assert (_memory.shared_view(shared) is not None) == before
    for convert in (to_numpy, to_torch):
        with pytest.raises(OverflowError, match=r"x\[0\]\[1\] is 300"):
            convert([torch.tensor([1, 300], device="cuda")], dtype="int8")


@pytest.mark.gpu
def test_cupy_is_shared_on_its_device():
    values = pytest.importorskip("cupy").arange(3.0)
    assert to_torch(values, copy=False).data_ptr() == values.data.ptr
    assert to_torch(values[::-1]).tolist() == [2, 1, 0]
    assert to_numpy(values).tolist() == [0, 1, 2]


@pytest.mark.gpu
def test_jax_is_copied_on_its_device():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    values = jax.numpy.ones(3)
    assert to_torch(values).zero_().is_cuda
    assert to_numpy(values).tolist() == [1, 1, 1]
