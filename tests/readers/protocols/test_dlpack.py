"""DLPack exports that torch cannot take are refused, and do not end the process."""

import ctypes

import numpy as np
import pytest
import torch

from tests.readers.support import FILLING, over
from torchferry import to_numpy, to_torch

BFLOAT16, FLOAT8_E5M2 = 4, 12
# Where the fields of a DLTensor lie.
DATA, NDIM, TYPE_CODE, LANES, SHAPE, STRIDES, BYTE_OFFSET = 0, 16, 20, 22, 24, 32, 40
pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export:
    """Offers the bits of an array as a type that NumPy refuses, by DLPack alone."""

    def __init__(self, array, code=BFLOAT16, edit=lambda address: None):
        self.array, self.code, self.edit = array, code, edit

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        address = pointer_of(capsule, b"dltensor")
        ctypes.c_uint8.from_address(address + TYPE_CODE).value = self.code
        self.edit(address)
        return capsule


def setting(offset, value, kind=ctypes.c_int64, is_pointer=False):
    def edit(address):
        at = address + offset
        kind.from_address(
            ctypes.c_void_p.from_address(at).value if is_pointer else at
        ).value = value

    return edit


ONE_TO_FOUR = np.array([0x3F80, 0x4000, 0x4040, 0x4080], np.uint16)
BAD = {
    "reversed": Export(ONE_TO_FOUR[::-1]),
    "reversed float8": Export(np.ones((2, 2), np.uint8)[:, ::-1], FLOAT8_E5M2),
    "negative size": Export(ONE_TO_FOUR, edit=setting(SHAPE, -1, is_pointer=True)),
    "huge size": Export(ONE_TO_FOUR, edit=setting(SHAPE, 2**62, is_pointer=True)),
    "huge stride": Export(ONE_TO_FOUR[::2], edit=setting(STRIDES, 2**62, is_pointer=True)),
    "no data": Export(ONE_TO_FOUR, edit=setting(DATA, 0)),
    "lanes": Export(ONE_TO_FOUR, edit=setting(LANES, 2, ctypes.c_uint16)),
    "unknown type": Export(ONE_TO_FOUR, 99),
}


@over("convert", {**FILLING, "to_numpy": to_numpy})
@over("export", BAD)
def test_a_layout_that_torch_cannot_take_is_refused(export, convert):
    for given in export, export.__dlpack__():
        with pytest.raises((TypeError, ValueError), match="DLPack|cannot be read"):
            convert(given)


def test_strides_and_a_byte_offset_are_followed():
    assert to_torch(Export(ONE_TO_FOUR[::2])).tolist() == [1, 3]
    offset = Export(ONE_TO_FOUR[::2], edit=setting(BYTE_OFFSET, 2))
    if torch.from_dlpack(offset).tolist() == [2, 4]:
        assert to_torch(offset).tolist() == [2, 4]
    else:
        with pytest.raises(ValueError, match="byte offset"):
            to_torch(offset)
