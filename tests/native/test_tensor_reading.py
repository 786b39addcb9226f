"""The C core copies plain tensors, and leaves all others as torch's own functions would."""

import mmap
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from tests.platforms import needs_truncation
from tests.snippets import ROOT
from torchferry import collate, tensor, to_numpy, to_torch
from torchferry._compat import libtorch


def escaped(transform):
    """A wrapper that has outlived its transform, with the values 2, 4 and 6."""
    kept = []
    transform(lambda x: (kept.append(2 * x), x.sum())[1])(torch.tensor([1.0, 2.0, 3.0]))
    return kept[0]


VALUES = [2.0, 4.0, 6.0]
FORMS = {
    "plain": lambda: torch.tensor(VALUES),
    "strided": lambda: torch.arange(7.0)[2::2],
    "bfloat16": lambda: torch.tensor(VALUES).bfloat16(),
    "parameter": lambda: torch.nn.Parameter(torch.tensor(VALUES)),
    "inference": torch.inference_mode()(lambda: torch.tensor(VALUES)),
    "negated": lambda: (torch.tensor(VALUES) * -1j).conj().imag.contiguous(),
    "negated in place": lambda: torch._neg_view(-torch.tensor(VALUES)),
    "sparse": lambda: torch.tensor(VALUES).to_sparse(),
    "escaped from grad": lambda: escaped(torch.func.grad),
}
COPIES = {
    "alone": tensor,
    "first": lambda t: tensor([t, torch.ones(3)])[0],
    "last": lambda t: tensor([torch.ones(3), t])[1],
    "padded": lambda t: tensor([[1.0], t], pad=0)[1],
    "jagged": lambda t: tensor([[1.0], t], layout=torch.jagged)[1],
    "field": lambda t: collate([{"x": torch.ones(3)}, {"x": t}], dtype="float64")["x"][1],
    "to_numpy": lambda t: to_numpy(t.to_dense() if t.is_sparse else t, dtype="complex128"),
}


def test_this_torch_has_the_functions():
    assert libtorch.find(["float32"]) is not None


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_its_values(form, copy):
    assert COPIES[copy](FORMS[form]()).tolist() == VALUES


def test_a_lazy_conjugate_is_carried_out():
    lazy = torch.tensor([1j]).conj()
    assert tensor([lazy.conj(), lazy]).tolist() == [[1j], [-1j]]
    assert to_numpy(lazy, dtype="complex128").tolist() == [-1j]


@pytest.mark.parametrize("copy", COPIES)
def test_a_tensor_of_zeros_with_no_memory_is_not_read(copy):
    assert COPIES[copy](torch._efficientzerotensor(5)[2:]).tolist() == [0, 0, 0]


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("held", [0, 19])
def test_a_storage_that_is_too_small_is_refused(copy, held):
    view = torch.ones(5)[2:]
    view.untyped_storage().resize_(held)
    with pytest.raises(ValueError, match="storage"):
        COPIES[copy](view)


def test_a_later_tensor_keeps_its_gradient_and_its_tangent():
    x = torch.ones(2, requires_grad=True)
    tensor([torch.ones(2), 3 * x.detach(), x]).sum().backward()
    assert x.grad.tolist() == [1, 1]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.full((1,), 5.0))
        assert forward_ad.unpack_dual(tensor([torch.ones(1), dual])).tangent.tolist() == [[0], [5]]


def test_a_tracer_and_a_mode_see_the_tensors():
    graph = make_fx(lambda x: tensor([x, x]))(torch.zeros(1))
    assert graph(torch.ones(1)).tolist() == [[1], [1]]

    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return 2 * result if func is torch.stack else result

    x = torch.ones(1)
    with Doubling():
        assert tensor([x, x]).tolist() == [[2], [2]]


def test_a_subclass_keeps_its_class():
    class Tagged(torch.Tensor):
        pass

    assert type(tensor([torch.ones(1), torch.ones(1).as_subclass(Tagged)])) is Tagged


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its C interface has no const pointer")
@pytest.mark.parametrize("length", [3, 100_000])
def test_reading_a_lazy_clone_does_not_copy_it(length):
    original = torch.ones(length)
    clone = torch._lazy_clone(original)
    assert tensor([clone]).sum() == length
    assert torch._C._is_cow_tensor(clone)


@pytest.mark.parametrize("width", [4, 100_000])
def test_reading_a_tensor_on_read_only_memory_leaves_it_shared(tmp_path, width):
    np.save(tmp_path / "a.npy", np.ones((800_000 // width, width), np.float32))
    source = np.load(tmp_path / "a.npy", mmap_mode="r")
    shared = to_torch(source)
    before = to_numpy(shared).ctypes.data
    assert collate([shared[0], shared[5]]).sum() == 2 * width
    assert to_numpy(shared[1], dtype="float64").sum() == width
    assert to_numpy(shared).ctypes.data == before


def test_a_tensor_that_was_read_can_still_be_resized():
    x = torch.ones(2)
    tensor([x]), to_numpy(x, dtype="float64")
    assert x.resize_(100).shape == (100,)


def test_a_large_integer_is_rounded_as_torch_rounds_it():
    number = 2**53 + 2**29 + 1  # a double drops the last 1, and a float32 then rounds down
    exact = torch.tensor([number])
    assert to_numpy(exact, dtype="float32")[0] == exact.float() == 2.0**53 + 2**30
    assert tensor([exact.numpy()], dtype=torch.float32) == exact.float()
    assert tensor([number], dtype=torch.float32) == torch.tensor([number], dtype=torch.float32)


@pytest.mark.parametrize("offset", [0, 3])
def test_a_batch_too_large_for_the_cache_is_exact(offset):
    rows = list(torch.randint(256, (9, 1_000_003), dtype=torch.uint8)[:, offset:])
    for _ in range(3):  # the later batches lie in recycled memory
        assert torch.equal(collate(rows), torch.stack(rows))
        rows.reverse()


@pytest.mark.parametrize(
    "convert",
    [
        to_numpy,
        to_torch,
        tensor,
        lambda a: tensor([a[0], a[-1]]),
        lambda a: collate([{"x": a[0]}, {"x": a[-1]}]),
        lambda a: to_torch([a], dtype="float32"),
        lambda a: to_numpy([a], copy=True),
    ],
)
@pytest.mark.parametrize("view", [lambda a: a, np.asarray])
@pytest.mark.parametrize("harm", ["closed", pytest.param("cut", marks=needs_truncation)])
def test_a_map_that_is_gone_is_refused(tmp_path, convert, view, harm):
    path = tmp_path / "a"
    mapped = np.memmap(path, np.float64, "w+", shape=(4, mmap.PAGESIZE))
    mapped._mmap.close() if harm == "closed" else path.write_bytes(bytes(8 * mmap.PAGESIZE))
    with pytest.raises(ValueError, match=harm):
        convert(view(mapped))


@needs_truncation
def test_the_rows_that_a_cut_file_still_has_are_read(tmp_path):
    mapped = np.memmap(tmp_path / "a", np.uint8, "w+", shape=(4, mmap.PAGESIZE))
    (tmp_path / "a").write_bytes(b"\1" * 2 * mmap.PAGESIZE)
    assert tensor([mapped[0], mapped[1]]).min() == 1


@pytest.mark.gpu
def test_a_stream_before_a_device_tensor_is_read_once():
    batch = pa.record_batch({"a": [1, 2]})
    stream = pa.RecordBatchReader.from_batches(batch.schema, [batch])
    table, array = to_numpy([stream, torch.ones(1, device="cuda")])
    assert (table["a"].tolist(), array.tolist()) == ([1, 2], [1])


@pytest.mark.gpu
def test_a_device_tensor_among_others_is_not_read_as_host_memory():
    made = tensor([torch.zeros(2), torch.ones(2, device="cuda")])
    assert made.is_cuda
    assert made.tolist() == [[0, 0], [1, 1]]


needs_exchange = pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch's structs")
WITHOUT_LIBTORCH = """
import ctypes, random, sys, pytest, torch
look_up = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda self, name: look_up(self, name.replace("get_strides", "absent"))
if sys.argv[1] == "Python":
    torch.Tensor.__dlpack_c_exchange_api__ = None
import torchferry
from torchferry._compat import libtorch
from torchferry._native import core
assert libtorch.find([]) is None
assert (core.build([torch.ones(3)]) is None) == (sys.argv[1] == "Python")
chosen = "not the_functions and not reading_a_lazy_clone"  # To DLPack, reading is writing.
assert pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[2], "-k", chosen]) == 0
from fuzz.cases import check
for seed in range(400):
    check(random.Random(seed).randbytes(300))
"""


@pytest.mark.parametrize("reader", [pytest.param("DLPack", marks=needs_exchange), "Python"])
def test_without_the_functions_of_libtorch_results_are_the_same(reader):
    command = [sys.executable, "-c", WITHOUT_LIBTORCH, reader, __file__]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
