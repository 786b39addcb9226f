"""Transfers between the host and a device, and the arrays that other libraries keep there."""

import contextlib
import ctypes
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

from tests.convert.support import bits
from torchferry import Pad, collate, tensor, to_numpy, to_torch

gpu = pytest.mark.gpu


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


@contextlib.contextmanager
def waits_for_the_device(expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(w.message) for w in caught) == expected


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=gpu)])
def test_every_leaf_of_a_structure_goes_to_its_device(device):
    array = np.ones((2, 3))
    weight = torch.ones(2, requires_grad=True)
    rows = np.fromiter([np.ones(1), np.ones(2)], object)
    batch = {"a": array, "same": array, "w": weight, "s": np.array(["s"]), "rows": rows, "n": 1}
    result = to_torch(batch, device=device, dtype={"float64": "float32"})
    assert result["a"] is result["same"]
    assert (result["a"].shape, result["a"].dtype) == ((2, 3), torch.float32)
    assert [len(row) for row in result["rows"]] == [1, 2]
    assert {t.device.type for t in (result["a"], result["w"], *result["rows"])} == {device}
    assert result["w"].requires_grad and result["s"] is batch["s"]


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


@gpu
@pytest.mark.parametrize(
    "dtype", [None, "float64", {"bfloat16": "bfloat16"}, {"float32": "float64"}]
)
def test_a_structure_on_a_gpu_gives_the_arrays_that_it_gives_on_the_host(dtype):
    originals = [tensor for tensor in assortment() if not tensor.is_complex()]
    arrays = to_numpy(to_torch(originals, device="cuda"), dtype=dtype)
    for array, expected in zip(arrays, to_numpy(originals, dtype=dtype), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


@gpu
def test_a_structure_makes_the_round_trip_through_a_gpu():
    originals = assortment()
    there = to_torch(originals, device="cuda")
    assert all(tensor.is_cuda for tensor in there)
    assert_copies(there, originals)
    keep = {name: name for name in ("bfloat16", "float8_e5m2")}
    assert_copies(to_numpy(there, dtype=keep), originals)
    back = to_torch(there, device="cpu")
    assert_copies(back, originals)
    assert not any(tensor.is_pinned() for tensor in back)


@gpu
@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        lambda: torch.device("cuda"),
        lambda: torch.autocast("cuda"),
        torch.inference_mode,
    ],
    ids=["plain", "default device", "autocast", "inference mode"],
)
def test_each_direction_waits_once(context):
    arrays = [np.full(8, i, ["f4", "f2", "i8"][i % 3]) for i in range(200)]
    with context():
        with waits_for_the_device(1):
            there = to_torch(arrays, device="cuda")
        with waits_for_the_device(1):
            back = to_numpy(there)
    for array, original in zip(back, arrays, strict=True):
        np.testing.assert_array_equal(array, original, strict=True)


@gpu
def test_a_transfer_waits_once_for_each_256_megabytes():
    arrays = [np.full(100 << 20, i, np.uint8) for i in range(3)]
    with waits_for_the_device(2):
        there = to_torch(arrays, device="cuda")
    assert [tensor[-1].item() for tensor in there] == [0, 1, 2]


@gpu
@pytest.mark.simulated_gpu
def test_the_simulation_notices_a_missing_wait(monkeypatch):
    arrays = [np.ones(8, "f4"), np.ones(8, "f4")]
    there = to_torch(arrays, device="cuda")
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda stream: None)
    assert np.isnan(to_numpy(there)).all()
    with torch.cuda.stream(torch.cuda.Stream()):
        there = to_torch([*arrays, np.ones(1 << 20, "f4")], device="cuda")
    assert there[-1].isnan().all()


@gpu
def test_a_write_to_one_uploaded_tensor_does_not_break_autograd_on_another():
    first, second = to_torch([np.ones(2), np.ones(3)], device="cuda")
    weight = torch.ones(2, device="cuda", requires_grad=True)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


@gpu
@pytest.mark.parametrize("read", [to_numpy, tensor, lambda t: to_torch(t, device="cpu")])
def test_a_tensor_whose_storage_was_freed_is_refused(read):
    freed = torch.ones(4, device="cuda")
    freed.untyped_storage().resize_(0)
    for x in (freed, [freed, torch.ones(4, device="cuda")]):
        with pytest.raises(ValueError, match="storage has been freed"):
            read(x)


@gpu
def test_options_give_on_a_device_what_they_give_on_the_host():
    table = pd.DataFrame({"ids": [[1, 2, 3], [4]], "x": [0.5, np.nan]})
    pad = {"ids": Pad(9, side="left", multiple_of=4, mask="mask", lengths="n")}
    options = {"pad": pad, "nan_is_missing": True, "fill_value": 0, "dtypes": {"x": "float32"}}
    expected = to_torch(table, **options)
    samples = [
        {"ids": torch.tensor(ids, device="cuda"), "x": torch.tensor(x, device="cuda")}
        for ids, x in zip(table["ids"], table["x"], strict=True)
    ]
    for batch in (to_torch(table, device="cuda", **options), collate(samples, **options)):
        assert all(value.is_cuda for value in batch.values())
        torch.testing.assert_close(batch, expected, check_device=False)


@gpu
@pytest.mark.simulated_gpu
def test_float64_is_made_on_the_side_that_has_it(without_float64):
    there = to_torch(np.array([0.5]), device="cuda", dtype="float32")
    results = [
        to_torch(there, device="cpu", dtype="float64"),
        to_torch([there, there + 1], device="cpu", dtype="float64")[0],
        tensor([there[0]], device="cpu", dtype="float64"),
        to_torch(to_numpy(there, dtype="float64")),
    ]
    assert [(r.dtype, r.tolist()) for r in results] == [(torch.float64, [0.5])] * 4
    mixed = tensor([there[0], torch.tensor(2.0, dtype=torch.float64)], dtype="float32")
    assert (mixed.device, mixed.tolist()) == (there.device, [0.5, 2])


class DLPackArray:
    """The memory of a CUDA tensor, as another library would export it."""

    def __init__(self, values, read_only=False, managed=False):
        self.values, self.read_only, self.managed = values, read_only, managed

    def __dlpack_device__(self):
        return 13 if self.managed else 2, 0

    def __dlpack__(self, **options):
        capsule = self.values.__dlpack__(stream=-1, max_version=(1, 0))
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        address = pointer(capsule, b"dltensor_versioned")
        ctypes.c_uint64.from_address(address + 24).value = self.read_only
        ctypes.c_int32.from_address(address + 40).value = self.__dlpack_device__()[0]
        return capsule


class InterfaceArray:
    def __init__(self, values, read_only=False):
        self.values = values
        interface = values.__cuda_array_interface__
        self.__cuda_array_interface__ = {**interface, "data": (values.data_ptr(), read_only)}


DEVICE_ARRAYS = {
    "DLPack": DLPackArray,
    "managed": lambda values, read_only=False: DLPackArray(values, read_only, managed=True),
    "CUDA array interface": InterfaceArray,
}


@gpu
@pytest.mark.parametrize("make", DEVICE_ARRAYS.values(), ids=DEVICE_ARRAYS)
def test_a_device_array_is_shared_and_stays_on_its_device(make):
    values = torch.arange(3.0, device="cuda")
    assert to_torch(make(values), copy=False).data_ptr() == values.data_ptr()
    assert to_numpy({"x": make(values)})["x"].tolist() == [0, 1, 2]
    for build in (tensor, collate):
        made = build([make(values), make(values + 1)])
        assert (made.device, made.tolist()) == (values.device, [[0, 1, 2], [1, 2, 3]])


@gpu
@pytest.mark.parametrize("make", DEVICE_ARRAYS.values(), ids=DEVICE_ARRAYS)
def test_a_write_never_reaches_a_read_only_device_array(make):
    values = torch.ones(3, device="cuda")
    assert to_torch(make(values, read_only=True)).mul_(2).tolist() == [2, 2, 2]
    assert values.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="is immutable"):
        to_torch(make(values, read_only=True), copy=False)


@gpu
def test_a_download_comes_after_the_work_on_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        there = [torch.zeros(8, device="cuda") for _ in range(3)]
        torch.cuda._sleep(200_000_000)
        for values in there:
            values += 1
        assert [array.sum() for array in to_numpy(there)] == [8, 8, 8]


@gpu
def test_an_upload_has_arrived_for_any_stream():
    arrays = [np.ones(1 << 22, "f4"), np.ones(8, "f4"), np.ones(8, "f4")]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        there = to_torch(arrays, device="cuda")
    assert [tensor.sum().item() for tensor in there] == [1 << 22, 8, 8]


@gpu
def test_a_gpu_transfer_keeps_gradients_checks_ranges_and_leaves_memory_shared():
    weight = torch.ones(2, requires_grad=True)
    shared = to_torch(np.frombuffer(bytes(1 << 17), "f4"))
    before = to_numpy(shared).flags.writeable
    to_torch([weight, shared], device="cuda")[0].sum().backward()
    assert weight.grad.tolist() == [1, 1]
    assert to_numpy(shared).flags.writeable == before
    for convert in (to_numpy, to_torch):
        with pytest.raises(OverflowError, match=r"x\[0\]\[1\] is 300"):
            convert([torch.tensor([1, 300], device="cuda")], dtype="int8")


@gpu
@pytest.mark.real_gpu
def test_cupy_is_shared_on_its_device():
    values = pytest.importorskip("cupy").arange(3.0)
    assert to_torch(values, copy=False).data_ptr() == values.data.ptr
    assert to_torch(values[::-1]).tolist() == [2, 1, 0]
    assert to_numpy(values).tolist() == [0, 1, 2]


@gpu
@pytest.mark.real_gpu
def test_jax_is_copied_on_its_device():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    values = jax.numpy.ones(3)
    assert to_torch(values).zero_().is_cuda
    assert to_numpy(values).tolist() == [1, 1, 1]


@gpu
@pytest.mark.parametrize("is_frozen", [True, False])
def test_parameters_whose_gradient_need_not_follow_move_with_one_wait(is_frozen):
    weights = [torch.nn.Parameter(torch.full((3,), i / 2), not is_frozen) for i in range(20)]
    with torch.set_grad_enabled(is_frozen), waits_for_the_device(1):
        moved = to_torch(weights, device="cuda")
    assert [t.tolist() for t in moved] == [w.tolist() for w in weights]
    assert all(t.is_cuda and not t.requires_grad for t in moved)


@gpu
def test_a_cuda_interface_array_stays_on_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    values = torch.arange(3.0, device="cuda:1")
    for default in "cpu", "cuda:0":
        with torch.device(default):
            made = to_torch(InterfaceArray(values), copy=False)
        assert (made.device, made.data_ptr()) == (values.device, values.data_ptr())
