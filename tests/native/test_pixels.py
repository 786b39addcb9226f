"""PIL images, however Pillow stores them, give what np.array gives."""

import numpy as np
import pytest
from PIL import Image

from torchferry import collate, to_numpy, to_torch

RGB = np.random.default_rng(0).integers(0, 256, (301, 403, 3), np.uint8)


def assert_read(image):
    expected = np.array(image)
    np.testing.assert_array_equal(to_numpy(image), expected, strict=True)
    np.testing.assert_array_equal(to_torch(image, dtype="float64"), expected)
    np.testing.assert_array_equal(collate([image, image])[1], expected)


@pytest.mark.parametrize("mode", ["L", "P", "LA", "I", "F", "RGB", "RGBA", "CMYK", "YCbCr", "HSV"])
def test_each_mode(mode):
    assert_read(Image.fromarray(RGB).convert(mode))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("suffix", ["bmp", "png", "tiff"])
def test_a_file_that_pillow_may_map(tmp_path, mode, suffix):
    Image.fromarray(RGB).convert(mode).save(tmp_path / f"a.{suffix}")
    with Image.open(tmp_path / f"a.{suffix}") as image:
        assert_read(image)


def test_borrowed_memory_with_its_rows_in_reverse():
    assert_read(Image.frombuffer("L", (3, 2), bytes(range(8)), "raw", "L", 4, -1))


@pytest.mark.parametrize(("setting", "value"), [("alignment", 64), ("block_size", 4096)])
def test_other_settings_of_pillows_allocator(setting, value):
    before, change = getattr(Image.core, f"get_{setting}")(), getattr(Image.core, f"set_{setting}")
    change(value)
    try:
        assert_read(Image.fromarray(RGB))
    finally:
        change(before)


def test_the_result_and_the_image_are_independent():
    image = Image.new("L", (2, 1), 5)
    made = to_torch(image)
    image.putpixel((0, 0), 9)
    made[0, 1] = 7
    assert (made.tolist(), np.array(image).tolist()) == ([[5, 7]], [[9, 5]])
