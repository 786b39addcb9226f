"""DLPack capsules, and raw bytes that were bfloat16."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.dlpack import to_dlpack

from tests.convert.support import assert_tensor
from tests.readers.support import ENTRIES, over
from torchferry import collate, tensor, to_numpy, to_torch

needs_flags = pytest.mark.skipif(np.__version__ < "2.1", reason="no DLPack 1.0")


@over("convert", ENTRIES)
@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16])
def test_a_capsule_is_read(dtype, convert):
    is_widened = dtype == torch.bfloat16 and convert is ENTRIES["to_numpy"]
    made = convert(to_dlpack(torch.arange(6, dtype=dtype)[::2]))
    assert_tensor(made, [0, 2, 4], torch.float32 if is_widened else dtype)


def test_a_capsule_with_a_negative_stride():
    assert to_torch(np.arange(3)[::-1].__dlpack__()).tolist() == [2, 1, 0]


def test_a_used_capsule_is_refused():
    capsule = to_dlpack(torch.ones(2))
    assert to_numpy(capsule).tolist() == [1, 1]
    with pytest.raises(ValueError, match=r'x\["c"\] is a DLPack capsule that has been used'):
        to_torch({"c": capsule})


def test_any_other_capsule_passes_through():
    capsule = np.ones(1).__array_struct__
    assert to_torch([capsule])[0] is capsule


@needs_flags
@pytest.mark.parametrize("is_writable", [True, False])
def test_a_write_reaches_the_source_only_if_the_capsule_allows_it(is_writable):
    array = np.ones(2)
    array.setflags(write=is_writable)
    to_torch(array.__dlpack__(max_version=(1, 0))).zero_()
    assert array.tolist() == [1 - is_writable] * 2


@pytest.mark.gpu
def test_a_capsule_stays_on_its_device():
    x = torch.arange(3.0, device="cuda")
    assert to_torch(to_dlpack(x)).data_ptr() == x.data_ptr()
    assert to_numpy(to_dlpack(x)).tolist() == [0, 1, 2]


def test_bfloat16_from_a_file_is_explained(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2, ml_dtypes.bfloat16))
    advice = r"V2 is raw bytes.*view\(ml_dtypes.bfloat16\)"
    with np.load(tmp_path / "a.npz") as loaded:
        for convert in to_torch, tensor:
            with pytest.raises(TypeError, match=advice):
                convert(loaded["w"])
        for convert, x in (to_torch, loaded), (collate, [loaded["w"]]):
            with pytest.raises(TypeError, match=advice):
                convert(x)
        assert_tensor(to_torch(loaded["w"].view(ml_dtypes.bfloat16)), [1, 1], torch.bfloat16)
